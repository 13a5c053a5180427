"""Training steps in stock PyTorch: the peer of `meshwright verify` and `meshwright bench`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.optim import Optimizer
from transformers import LlamaForCausalLM, Qwen2ForCausalLM

from meshwright.errors import BatchError, UnsupportedError
from meshwright.manual.axes import Axes
from meshwright.manual.blocks import compiling, wrap_blocks
from meshwright.manual.data_parallel import accumulating, replicate, shard, uses_fsdp
from meshwright.manual.diffusion import DiffusionFamily
from meshwright.manual.family import Batch, Family, ModelPart
from meshwright.manual.gradients import Clipper, group_by_mesh, reduce_partial_gradients
from meshwright.manual.language import LanguageFamily
from meshwright.manual.pipeline import Pipeline, check_schedule, own_stages
from meshwright.manual.precision import Bf16Copies, read_dtype, run_under_autocast, with_cudas_table
from meshwright.models.dit.dit import DiT
from meshwright.models.dit.large import LargeDiT
from meshwright.strategy import Strategy, changed_fields

_FAMILIES: dict[type, type[LanguageFamily | DiffusionFamily]] = {
    LlamaForCausalLM: LanguageFamily,
    Qwen2ForCausalLM: LanguageFamily,
    DiT: DiffusionFamily,
    LargeDiT: DiffusionFamily,
}
_CARRIED_OUT = {
    *("micro_batches", "sharding_stage", "sharding_degree", "sequence_parallel", "schedule"),
    *("virtual_stages", "pipeline_cuts", "recompute", "precision", "autocast", "clip_grad_norm"),
    "compile",
}
"""The fields of `Strategy` that this package implements. Any other must have its default."""


def check_supported(
    model: nn.Module, example_batch: Batch, sizes: Mapping[str, int], strategy: Strategy
) -> None:
    """Raise an `InputError` that names what `ManualRun` cannot carry out.

    It needs no process group, and the model may be on the meta device.
    """
    _check_batch(family_of(model, sizes, strategy), example_batch)


class ManualRun:
    """One rank's share of a model, parallelised by hand. Every call is collective.

    Args:
        model: Whole, with the same weights on every rank, in fp32 unless frozen. It is consumed.
        make_optimizer: Is given a module whose parameter names end with the model's own.
        sizes: Of pp, dp and tp. The default process group's ranks are laid out in that order.

    Attributes:
        optimizer: With more groups than `make_optimizer` made, where one spanned two meshes.
        grad_norm: The last step's global norm before clipping, if the strategy clips.
    """

    def __init__(
        self,
        model: nn.Module,
        make_optimizer: Callable[[nn.Module], Optimizer],
        example_batch: Batch,
        sizes: Mapping[str, int],
        strategy: Strategy,
        device: torch.device | str,
    ) -> None:
        self._family = family = family_of(model, sizes, strategy)
        _check_batch(family, example_batch)
        for parameter in model.parameters():  # FSDP2 wants one type, even for frozen weights.
            parameter.data = parameter.data.float()
        self._axes = axes = family.axes
        self._strategy, self._device = strategy, torch.device(device)
        self._mesh = mesh = axes.mesh(self._device)
        self._dp_rank = dist.get_rank() // axes.tp % axes.dp
        self._parts = family.take_stages(
            model, own_stages(mesh.get_local_rank("pp"), axes.pp, strategy)
        )
        for part in self._parts:
            self._parallelise(part)
        casts = read_dtype(strategy) != torch.float32 and not uses_fsdp(axes)
        self._copies = Bf16Copies(self._parts if casts else ())

        modules = [part.module for part in self._parts]
        self._owned = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
        self._parameters = list(self._owned.parameters())
        self._module = modules[0]
        self._pipeline = None
        if axes.pp > 1:
            assert isinstance(family, LanguageFamily)
            example = self._own_rows(family.prepare(example_batch)[0])
            self._pipeline = Pipeline(self._parts, family, mesh["pp"], example)
        elif axes.dp > 1 and not uses_fsdp(axes):
            self._module = replicate(self._parts[0])

        self.optimizer = make_optimizer(self._owned)
        group_by_mesh(self.optimizer)
        self._clipper = Clipper(self.optimizer, self._parts, mesh)
        self.grad_norm: Tensor | None = None

    def __call__(self, batch: Batch) -> Tensor:
        """One update on the global batch, which every rank is given. Gives the global loss."""
        _check_batch(self._family, batch)
        batch, divisor = self._family.prepare(batch)
        # DDP and FSDP2 divide the gradients by dp, and the divisor is global already.
        scale = (self._axes.dp / divisor).to(self._device, non_blocking=True)
        for parameter in self._parameters:
            parameter.grad = None
        losses = self._forward_and_backward(self._own_rows(batch), scale)

        limit = self._strategy.clip_grad_norm
        totals = torch.zeros(2, device=self._device)
        if losses and self._mesh.get_local_rank("tp") == 0:
            totals[0] = torch.stack(losses).sum() / self._axes.dp
        if limit is not None:
            totals[1] = self._clipper.own_square()
        summing = dist.all_reduce(totals, async_op=True)
        if limit is not None:
            summing.wait()
            self.grad_norm = totals[1].sqrt()
            self._clipper.clip(limit, self.grad_norm)
        self.optimizer.step()
        summing.wait()
        return totals[0]

    def gradients(self) -> dict[str, Tensor]:
        """Those that the last update used, laid out as `weights` gives the weights."""
        return self._gathered(lambda parameter: parameter.grad)

    def weights(self) -> dict[str, Tensor]:
        """Whole CPU copies of the parameters of this rank's stages, from its own replicas."""
        return self._gathered(lambda parameter: parameter)

    def _parallelise(self, part: ModelPart) -> None:
        if self._axes.tp > 1:
            trained = {name: p.requires_grad for name, p in part.module.named_parameters()}
            self._family.apply_tensor_parallel(part, self._mesh["tp"])
            for name, parameter in part.module.named_parameters():
                parameter.requires_grad_(trained[name])  # SequenceParallel thaws a frozen norm
        wrap_blocks(part, self._strategy)
        if self._strategy.precision == "bf16":
            run_under_autocast(part, self._device)
        if uses_fsdp(self._axes):
            shard(part, self._mesh, self._strategy)  # moves one unit at a time to the device
        else:
            part.module.to(self._device)

    def _own_rows(self, batch: Batch) -> Batch:
        return {
            name: rows.chunk(self._axes.dp)[self._dp_rank].to(self._device, non_blocking=True)
            for name, rows in batch.items()
        }

    def _forward_and_backward(self, batch: Batch, scale: Tensor) -> list[Tensor]:
        with ExitStack() as stack:
            if self._axes.tp > 1 and isinstance(self._family, LanguageFamily):
                # It does not clean up after an error, so it must not be shown one.
                splitting = loss_parallel()
                splitting.__enter__()
                stack.callback(splitting.__exit__, None, None, None)
            if self._strategy.compile:
                stack.enter_context(compiling())
            if self._strategy.precision == "bf16":
                stack.enter_context(with_cudas_table(self._device))
            stack.callback(self._copies.drop)
            losses = (self._pipeline.run if self._pipeline else self._accumulate)(batch, scale)
        reduce_partial_gradients(self._parameters)
        if self._pipeline:
            self._pipeline.add_tied_gradients()
        return losses

    def _accumulate(self, batch: Batch, scale: Tensor) -> list[Tensor]:
        count, losses = self._strategy.micro_batches, []
        for index in range(count):
            micro_batch = {name: rows.chunk(count)[index] for name, rows in batch.items()}
            with accumulating(self._module, self._strategy.sharding_stage, index == count - 1):
                loss = self._family.loss(self._module, micro_batch) * scale
                loss.backward()
            # Autograd would reach older copies last of all, too late for DDP to overlap.
            self._copies.drop()
            losses.append(loss.detach())
        return losses

    @torch.no_grad()
    def _gathered(self, pick: Callable[[Tensor], Tensor | None]) -> dict[str, Tensor]:
        gathered = {}
        for part in self._parts:
            for name, parameter in part.module.named_parameters():
                if (own := pick(parameter)) is not None:
                    whole = own.full_tensor() if isinstance(own, DTensor) else own
                    gathered[name] = self._family.restored(name, whole.to("cpu", copy=True))
        return gathered


def family_of(model: nn.Module, sizes: Mapping[str, int], strategy: Strategy) -> Family:
    if type(model) not in _FAMILIES:
        known = ", ".join(kind.__name__ for kind in _FAMILIES)
        raise UnsupportedError(
            f"the manual run has no layout for {type(model).__name__}. Give one of {known}."
        )
    for name, parameter in model.named_parameters():
        if parameter.dtype != torch.float32 and parameter.requires_grad:
            raise UnsupportedError(
                f"{name} is {parameter.dtype}. Give the manual run fp32 weights."
            )
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and module.p and module.training:
            raise UnsupportedError(
                f"{name} is dropout, and stock PyTorch draws other masks on each layout. Take it "
                "out for the manual run."
            )
    if strategy.precision not in ("fp32", "bf16"):
        raise UnsupportedError(
            f'the manual run has no precision "{strategy.precision}". Give "bf16" or "fp32".'
        )
    for option in changed_fields(strategy):
        if option not in _CARRIED_OUT:
            raise UnsupportedError(f"the manual run has no {option}. Leave it out.")
    axes = Axes.of(sizes, strategy)
    if hasattr(model, "peft_config"):
        _check_adapted(model, axes)
    family = _FAMILIES[type(model)](model, axes, strategy)
    if axes.pp > 1:
        check_schedule(axes, strategy)
    return family


def _check_adapted(model: Any, axes: Axes) -> None:
    if axes.tp > 1:
        raise UnsupportedError("the manual run has no tensor parallelism for LoRA. Give tp=1.")
    if (type(model.model.embed_tokens), type(model.lm_head)) != (nn.Embedding, nn.Linear):
        raise UnsupportedError(
            "the manual run has no LoRA on the embedding or the head. Adapt other modules."
        )


def _check_batch(family: Family, batch: Batch) -> None:
    if not isinstance(batch, Mapping) or not all(
        isinstance(rows, Tensor) and rows.dim() for rows in batch.values()
    ):
        raise BatchError("the manual run takes a dict of tensors, each with a row for a sample.")
    family.check_batch(batch)
    counts = sorted({len(rows) for rows in batch.values()})
    if len(counts) > 1:
        raise BatchError(f"the tensors of the batch have {counts} rows. Give all as many.")
    dp, micro_batches = family.axes.dp, family.strategy.micro_batches
    if not counts[0] or counts[0] % (dp * micro_batches):
        raise UnsupportedError(
            f"the manual run cannot cut {counts[0]} rows evenly for dp={dp} and "
            f"micro_batches={micro_batches}. Give a multiple of {dp * micro_batches}."
        )
