"""The contender "marks": a training loop of the user's own, on the model parts of the stock run."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import meshwright as mw
from meshwright.errors import UnsupportedError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.manual.family import Batch, ModelPart
from meshwright.manual.language import LanguageFamily
from meshwright.manual.precision import Bf16Copies, read_dtype, run_under_autocast, with_cudas_table
from meshwright.manual.run import family_of
from meshwright.strategy import Strategy, changed_fields

_CARRIED_OUT = {"micro_batches", "sharding_stage", "precision", "autocast", "clip_grad_norm"}
_STAGES = None, mw.ShardingStage1(), mw.ShardingStage2(), mw.ShardingStage3()


class MarkedRun:
    """One call is one update. The model is whole, and is consumed."""

    def __init__(
        self,
        model: nn.Module,
        make_optimizer: Callable[[nn.Module], Any],
        mesh: ProcessMesh,
        strategy: Strategy,
    ) -> None:
        sizes, self._strategy, self._mesh = mesh.grid.sizes, strategy, mesh
        self._family = family_of(model, sizes, strategy)
        if not isinstance(self._family, LanguageFamily) or hasattr(model, "peft_config"):
            raise UnsupportedError("the loop with marks is written for a plain Llama or Qwen2.")
        for option in sorted(
            changed_fields(strategy).keys() - _CARRIED_OUT - {"compile", "schedule"}
        ):
            raise UnsupportedError(f"the loop with marks has no {option}. Leave it out.")
        count = sizes.get("pp", 1)
        if count > 1 and self._family.config.tie_word_embeddings:
            raise UnsupportedError("the loop with marks has no pipeline for tied weights.")
        parts = self._family.take_stages(model, list(range(count)))
        meshes = [mesh.get_mesh_with_dim("pp", i) for i in range(count)] if count > 1 else [mesh]
        for part, own in zip(parts, meshes):
            _mark(part, own)
            if strategy.precision == "bf16":
                run_under_autocast(part, mesh.device)
        self._copies = Bf16Copies(parts if read_dtype(strategy) != torch.float32 else ())
        self._modules = nn.ModuleList(part.module for part in parts)
        sharding = _STAGES[strategy.sharding_stage] if "dp" in sizes else None
        self._optimizer = mw.shard_optimizer(make_optimizer(self._modules), sharding)
        self._first = meshes[0]
        stages = [
            mw.PipelineStage(self._stage(part), part.index, count, own)
            for part, own in zip(parts, meshes)
        ]
        self._schedule = mw.Schedule1F1B(stages, strategy.micro_batches, _share, scale_grads=False)

    def _stage(self, part: ModelPart) -> Callable[..., Any]:
        def forward(x: Tensor, *others: Tensor) -> Any:
            self._copies.drop()
            result = part.module(x, *others)
            return result if part.module.last else (result, *others)

        return forward

    def __call__(self, batch: Batch) -> Tensor:
        read, labels = self._family.prepare(batch)
        rows = [mw.Shard(0) if name == "dp" else mw.Replicate() for name in self._first.dim_names]
        given = [read[name] for name in ("x", "targets", "attention_mask") if name in read]
        self._optimizer.zero_grad()
        is_mixed = self._strategy.precision == "bf16"
        with with_cudas_table(self._mesh.device) if is_mixed else nullcontext():
            inputs = (mw.reshard(tensor, self._first, rows) for tensor in given)
            if len(self._modules) > 1 or self._strategy.micro_batches > 1:
                loss = self._schedule.step(*inputs, target=labels)
            else:
                (loss := _share(self._modules[0](*inputs), labels)).backward()
        self._copies.drop()
        if self._strategy.clip_grad_norm is not None:
            mw.clip_grad_norm_(self._modules.parameters(), self._strategy.clip_grad_norm)
        self._optimizer.step()
        return mw.unshard_dtensor(loss.detach())


def _share(summed: Tensor, labels: Tensor) -> Tensor:
    return summed / labels


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def _mark(part: ModelPart, mesh: ProcessMesh) -> None:
    """Megatron's layout."""

    def mark(name: str, module: nn.Module, mesh: ProcessMesh) -> None:
        if "tp" in mesh.dim_names and isinstance(module, nn.Linear | nn.Embedding):
            split = mw.Shard(int(name.endswith(("o_proj", "down_proj"))))
            places = [split if axis == "tp" else mw.Replicate() for axis in mesh.dim_names]
            for key, parameter in list(module.named_parameters()):
                if split.dim < parameter.ndim:
                    setattr(module, key, mw.shard_tensor(parameter, mesh, places))

    stage: Any = part.module
    rotary, stage.model.rotary_emb = (
        stage.model.rotary_emb,
        None,
    )  # Stages share it: it stays plain.
    mw.shard_layer(stage, mesh, mark)
    stage.model.rotary_emb, stage.summed_loss = rotary.to(mesh.device), _summed_loss
