"""Pipeline stages and Megatron's tensor parallelism for transformers' own Llama and Qwen2."""

import copy
import re
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from meshwright.errors import BatchError, UnsupportedError
from meshwright.manual.axes import Axes
from meshwright.manual.blocks import compiled
from meshwright.manual.family import Batch, Family, ModelPart
from meshwright.strategy import Strategy

_IGNORED = -100
_BATCHES = (
    {"input_ids", "targets"},
    {"input_ids", "labels"},
    {"input_ids", "labels", "attention_mask"},
)


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
    return loss.to_local() if isinstance(loss, DTensor) else loss


class Stage(nn.Module):
    """Some of a model's layers. The first stage takes tokens, and the last gives a summed loss."""

    def __init__(self, whole: Any, layers: range, compile: bool) -> None:
        super().__init__()
        body = whole.model
        self.first, self.last = layers.start == 0, layers.stop == len(body.layers)
        self.tied = whole.lm_head.weight is body.embed_tokens.weight
        self.summed_loss = compiled(_summed_loss) if compile else _summed_loss
        self.model: Any = nn.Module()
        if self.first:
            self.model.embed_tokens = body.embed_tokens
        elif self.last and self.tied:  # never called: it gives the head's weight its name
            self.model.embed_tokens = copy.deepcopy(body.embed_tokens)
        self.model.layers = nn.ModuleDict({str(index): body.layers[index] for index in layers})
        self.model.rotary_emb = body.rotary_emb
        if self.last:
            self.model.norm, self.lm_head = body.norm, whole.lm_head
        self.tie()

    def tie(self) -> None:
        if self.last and self.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, x: Tensor, targets: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if self.first:
            x = self.model.embed_tokens(x)
            if type(x) is not Tensor:  # a collective's wrapper, for which a block compiles again
                x = x.clone()
        positions = torch.arange(targets.shape[1], device=x.device)
        rotary = self.model.rotary_emb(x, positions[None])
        mask = None  # with no mask, transformers asks for causal attention
        if attention_mask is not None:
            mask = (positions[:, None] >= positions) & attention_mask.bool()[:, None, None, :]
        for layer in self.model.layers.values():
            x = layer(x, attention_mask=mask, position_embeddings=rotary)
        return self.summed_loss(self.lm_head(self.model.norm(x)), targets) if self.last else x


class LanguageFamily(Family):
    def __init__(self, model: Any, axes: Axes, strategy: Strategy) -> None:
        super().__init__(axes, strategy)
        self.config = config = model.config
        self.sequence_parallel = bool(strategy.sequence_parallel) and axes.tp > 1
        if config.attention_dropout and model.training:
            raise UnsupportedError(
                f"attention_dropout is {config.attention_dropout}, and stock PyTorch draws other "
                "masks on each layout. Set it to 0 for the manual run."
            )
        if config._attn_implementation != "sdpa":
            raise UnsupportedError(
                f'the manual run has no attn_implementation "{config._attn_implementation}". '
                'Give "sdpa".'
            )
        self.require_divisible(
            num_attention_heads=config.num_attention_heads,
            num_key_value_heads=config.num_key_value_heads,
            intermediate_size=config.intermediate_size,
        )
        count = axes.pp * strategy.stages_per_rank if axes.pp > 1 else 1
        depth = len(model.model.layers)
        if count > depth:
            raise UnsupportedError(
                f"the model's {depth} layers cannot fill {count} stages. Give a smaller pp, or "
                "fewer virtual_stages."
            )
        named = strategy.pipeline_cuts
        cuts = _named_cuts(named, count, depth) if named else _balanced_cuts(model, count)
        self._layers = [range(*ends) for ends in pairwise([0, *cuts, depth])]

    def check_batch(self, batch: Batch) -> None:
        if set(batch) not in _BATCHES:
            raise BatchError(
                f"the manual run cannot read a batch of {', '.join(batch)}. Give input_ids with "
                "targets, or with labels and perhaps an attention_mask."
            )
        shape = batch["input_ids"].shape
        for name, tensor in batch.items():
            if tensor.dim() != 2 or tensor.shape != shape:
                raise BatchError(
                    f"{name} has shape {list(tensor.shape)}. Give all of a batch one shape, "
                    "[rows, length]."
                )
        if self.sequence_parallel and shape[1] % self.axes.tp:
            raise UnsupportedError(
                f"torch's sequence_parallel cannot split {shape[1]} tokens over tp={self.axes.tp}. "
                "Give a length that tp divides."
            )
        slides = "sliding_attention" in (getattr(self.config, "layer_types", None) or ())
        if slides and shape[1] > self.config.sliding_window:
            raise UnsupportedError(
                f"the manual run has no sliding_window, and rows of {shape[1]} tokens are longer "
                f"than the model's {self.config.sliding_window}. Give shorter rows."
            )

    def take_stages(self, model: nn.Module, stages: list[int]) -> list[ModelPart]:
        parts = []
        for index in stages:
            stage = Stage(model, self._layers[index], self.strategy.compile)
            part = ModelPart(stage, list(stage.model.layers.values()), index)
            if stage.last:
                part.extras.append(stage.model.norm)
            if not stage.tied:
                part.entry = stage.model.embed_tokens if stage.first else None
                part.exit = stage.lm_head if stage.last else None
            elif stage.first != stage.last:
                part.tied = "model.embed_tokens.weight"
            parts.append(part)
        del model.model, model.lm_head  # or the caller's reference keeps the other stages alive
        return parts

    def apply_tensor_parallel(self, part: ModelPart, mesh: DeviceMesh) -> None:
        stage: Any = part.module
        between = Shard(1) if self.sequence_parallel else Replicate()
        # One DTensor feeds all sibling projections, so that their gradients are reduced once.
        block: dict[str, ParallelStyle] = {
            "self_attn": PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": between},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            ),
            **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
            "self_attn.o_proj": RowwiseParallel(output_layouts=between),
            "mlp": PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
            "mlp.gate_proj": ColwiseParallel(),
            "mlp.up_proj": ColwiseParallel(),
            "mlp.down_proj": RowwiseParallel(output_layouts=between),
        }
        ends: dict[str, ParallelStyle] = {}
        if hasattr(stage.model, "embed_tokens"):
            ends["model.embed_tokens"] = RowwiseParallel(
                input_layouts=Replicate(), output_layouts=between
            )
        if stage.last:
            ends["lm_head"] = ColwiseParallel(input_layouts=between, use_local_output=False)
        if self.sequence_parallel:
            block["input_layernorm"] = block["post_attention_layernorm"] = SequenceParallel()
            if stage.last:
                ends["model.norm"] = SequenceParallel()
        for layer in part.blocks:
            parallelize_module(layer, mesh, block, src_data_rank=None)
        parallelize_module(stage, mesh, ends, src_data_rank=None)
        stage.tie()

    def prepare(self, batch: Batch) -> tuple[Batch, Tensor]:
        read = dict(batch)
        if "labels" in read:
            read["targets"] = F.pad(read.pop("labels")[:, 1:], (0, 1), value=_IGNORED)
        read["x"] = read.pop("input_ids")
        return read, (read["targets"] != _IGNORED).sum()

    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        return module(**batch)

    def hidden_shape(self, rows: int, length: int) -> tuple[int, int, int]:
        """Of what one rank hands to the next stage."""
        own = length // self.axes.tp if self.sequence_parallel else length
        return rows, own, self.config.hidden_size


def _balanced_cuts(model: Any, count: int) -> list[int]:
    """Each layer goes to the stage with the least work, the head's included."""
    layers = model.model.layers
    head = model.lm_head.weight.numel() / sum(p.numel() for p in layers[0].parameters())
    taken = [1] * count
    for _ in range(len(layers) - count):
        taken[min(range(count), key=lambda s: taken[s] + head * (s == count - 1))] += 1
    return list(accumulate(taken[:-1]))


def _named_cuts(names: tuple[str, ...], count: int, depth: int) -> list[int]:
    found = [re.fullmatch(r"model\.layers\.(\d+)", name) for name in names]
    cuts = [int(match[1]) for match in found if match]
    rising = all(start < stop for start, stop in pairwise([0, *cuts, depth]))
    if not (rising and len(cuts) == len(names) == count - 1):
        raise UnsupportedError(
            f"pipeline_cuts is {list(names)}, and the manual run cuts between layers alone. For "
            f"{count} stages give {count - 1} of model.layers.1 to model.layers.{depth - 1}, "
            "in order."
        )
    return cuts
