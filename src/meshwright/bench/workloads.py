"""Steps of which a part is needless, such as logits for ignored labels or masked attention.

Each workload has a model of two layers. Where it has two variants, the first is the step in which
nothing can be left out, and the second is compared with it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from meshwright.api.distribute import distribute
from meshwright.bench.contenders import Contender, lent_kernels
from meshwright.bench.results import STOCK
from meshwright.capture.precision import LOW_TYPES
from meshwright.errors import UnsupportedError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.process_transport import join_job
from meshwright.strategy import Strategy, changed_fields
from meshwright.train.tasks.base import Batch

_HEAD, _IGNORED, _DOCUMENTS = 64, -100, 16


@dataclass(frozen=True)
class Variant:
    """`rows` are those of each rank of `dp`, and `options` go into the model's config."""

    name: str
    length: int
    kind: str = "llama"
    width: int = 256
    vocabulary: int = 1000
    rows: int = 1
    ignored: float = 0.0
    documents: int = 1
    options: tuple[tuple[str, Any], ...] = ()

    def model(self) -> nn.Module:
        heads = max(self.width // _HEAD, 1)
        config = AutoConfig.for_model(
            self.kind,
            num_hidden_layers=2,
            hidden_size=self.width,
            intermediate_size=3 * self.width,
            vocab_size=self.vocabulary,
            head_dim=_HEAD,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            **dict(self.options),
        )
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config)

    def batch(self, ranks: int) -> Batch:
        shape, generator = (self.rows * ranks, self.length), torch.Generator().manual_seed(0)
        ids, targets = torch.randint(self.vocabulary, (2, *shape), generator=generator)
        targets[:, : int(self.ignored * self.length)] = _IGNORED
        batch = {"input_ids": ids, "targets": targets}
        if self.documents > 1:
            positions = torch.arange(self.length) % (self.length // self.documents)
            batch["position_ids"] = positions.repeat(len(ids), 1)
        return batch


def variants(workload: str, length: int | None, width: int | None) -> list[Variant]:
    """`length` and `width` replace the workload's own."""
    short, long = length or 1024, length or 4096
    piece = max(long // _DOCUMENTS, 1)
    experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
    found = {
        "logits": [Variant("logits", long, width=64, vocabulary=100_000)],
        "labels": [
            Variant("all labels", short, vocabulary=32_000),
            Variant("ignored labels", short, vocabulary=32_000, ignored=0.75),
        ],
        "documents": [
            Variant("rows", piece, rows=_DOCUMENTS),
            Variant("packed rows", piece * _DOCUMENTS, documents=_DOCUMENTS),
        ],
        "window": [
            Variant(name, long, "mistral", options=(("sliding_window", size),))
            for name, size in (("no window", None), ("window", piece))
        ],
        "experts": [Variant("experts", short, "qwen3_moe", options=tuple(experts.items()))],
    }
    return [replace(each, width=width or each.width) for each in found[workload]]


def _loss(model: Any, batch: Batch) -> Tensor:
    inputs = {name: tensor for name, tensor in batch.items() if name != "targets"}
    logits = model(**inputs, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch["targets"].flatten())


def _hidden(model: Any, batch: Batch) -> Tensor:
    return model.model(input_ids=batch["input_ids"], use_cache=False).last_hidden_state


def _loss_of_counted_rows(model: Any, batch: Batch) -> Tensor:
    counted = batch["targets"] != _IGNORED
    logits = model.lm_head(_hidden(model, batch)[counted])
    return F.cross_entropy(logits.float(), batch["targets"][counted])


def _loss_in_chunks(model: Any, batch: Batch) -> Tensor:
    hidden, targets = _hidden(model, batch).flatten(0, 1), batch["targets"].flatten()
    options = nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(hidden, model.lm_head.weight, targets, options=options)


class _Stock(nn.Module):
    """The model with the loss that a user would write by hand to save what the variant wastes."""

    def __init__(self, model: nn.Module, variant: Variant, compiled: bool) -> None:
        super().__init__()
        self.model, self._loss = model, _loss_of_counted_rows if variant.ignored else _loss
        if variant.name == "logits" and not compiled and hasattr(F, "linear_cross_entropy"):
            self._loss = _loss_in_chunks

    def forward(self, batch: Batch) -> Tensor:
        return self._loss(self.model, batch)


def build_variant(
    name: str, variant: Variant, strategy: Strategy, mesh: ProcessMesh, same_kernel: bool | None
) -> Contender:
    ranks = mesh.grid.sizes.get("dp", 1)
    model, batch = variant.model(), variant.batch(ranks)
    if name not in STOCK:
        if name == "bitwise":
            name, strategy = "static", replace(strategy, bitwise=True)
        optimizer = torch.optim.AdamW(model.parameters())
        run = distribute(
            model, optimizer, batch, mesh, forward_fn=_loss, strategy=strategy, mode=name
        )
        return Contender(run, batch, run.plan)
    others = changed_fields(strategy).keys() - {"precision", "compile", "cuda_graphs"}
    if ranks < mesh.transport.world_size or others or strategy.precision not in ("fp32", "bf16"):
        raise UnsupportedError("it has these workloads for plain `dp` alone, in fp32 or bf16.")
    own = {key: t.chunk(ranks)[mesh.transport.rank].to(mesh.device) for key, t in batch.items()}
    stock = _Stock(model, variant, name == "compiled").to(mesh.device)
    step = _stock_step(stock, name == "compiled", LOW_TYPES.get(strategy.precision), mesh)
    notes, setting = lent_kernels(strategy, mesh, same_kernel is not False)
    return Contender(step, own, None, notes, setting)


def _stock_step(
    stock: nn.Module, compiled: bool, low: torch.dtype | None, mesh: ProcessMesh
) -> Callable[[Batch], Tensor]:
    optimizer, ranks = torch.optim.AdamW(stock.parameters(), fused=True), mesh.transport.world_size
    group = join_job().group(tuple(range(ranks)))
    if compiled:
        stock.compile(dynamic=False)
    if ranks > 1:
        stock = nn.parallel.DistributedDataParallel(
            stock, process_group=group, gradient_as_bucket_view=True
        )
    autocast = partial(torch.autocast, mesh.device.type, low, enabled=low is not None)

    def step(batch: Batch) -> Tensor:
        with autocast():
            loss = stock(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.distributed.all_reduce(mean := loss.detach() / ranks, group=group)
        return mean

    return step
