"""Pipeline parallelism for a language model, with `torch.distributed.pipelining`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh

from meshwright.errors import BatchError, UnsupportedError
from meshwright.manual.axes import Axes
from meshwright.manual.family import Batch, ModelPart
from meshwright.manual.gradients import local
from meshwright.manual.language import LanguageFamily
from meshwright.manual.precision import read_dtype
from meshwright.strategy import Strategy

_ONE_STAGE: dict[str, Any] = {"1f1b": pipelining.Schedule1F1B, "gpipe": pipelining.ScheduleGPipe}
_MANY_STAGES: dict[str, Any] = {
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
}


def _schedule_of(strategy: Strategy) -> str:
    return "1f1b" if strategy.schedule == "auto" else strategy.schedule


def check_schedule(axes: Axes, strategy: Strategy) -> None:
    name, count, pp = _schedule_of(strategy), strategy.micro_batches, axes.pp
    splits_backward = name in ("zero_bubble", "zbv")
    rounds = max(1, count // pp)
    for fails, reason in (
        (
            name in _ONE_STAGE and strategy.stages_per_rank > 1,
            'has one stage on each rank. Leave virtual_stages out, or give "interleaved"',
        ),
        (
            name == "1f1b" and count < pp,
            f'needs at least {pp} micro_batches, not {count}. Give more, or "gpipe"',
        ),
        (
            name in ("interleaved", "zero_bubble") and count % rounds,
            f"cannot deal {count} micro_batches into {rounds} equal rounds. Give a multiple of pp",
        ),
        (
            splits_backward and strategy.compile,
            "cannot split a compiled backward pass. Give compile=False",
        ),
        (
            splits_backward and strategy.recompute == "selective",
            'runs the backward pass in two halves, which recompute="selective" forbids. Give '
            '"full" or "none"',
        ),
        (
            splits_backward and strategy.sharding_stage == 3 and axes.dp > 1,
            "loses the gradients of weights that sharding_stage=3 has freed. Give 2",
        ),
    ):
        if fails:
            raise UnsupportedError(f'torch\'s schedule "{name}" {reason}.')


def own_stages(rank: int, pp: int, strategy: Strategy) -> list[int]:
    if pp == 1:
        return [0]
    if strategy.schedule == "zbv":
        return [rank, 2 * pp - 1 - rank]
    return [rank + turn * pp for turn in range(strategy.stages_per_rank)]


class Pipeline:
    """This rank's stages and their schedule. They serve one shape of batch, as their buffers do."""

    def __init__(
        self, parts: Sequence[ModelPart], family: LanguageFamily, mesh: DeviceMesh, example: Batch
    ) -> None:
        strategy, tokens = family.strategy, example["x"]
        self._parts, self._mesh, self._shape = parts, mesh, tokens.shape
        self._micro_batches = strategy.micro_batches
        tokens = tokens[: len(tokens) // strategy.micro_batches]
        # Given no shapes, torch would find them by running a micro-batch through all stages.
        shape, device = family.hidden_shape(*tokens.shape), tokens.device
        hidden = torch.empty(shape, dtype=read_dtype(strategy), device=device, requires_grad=True)
        loss = torch.empty((), device=device, requires_grad=True)
        count = mesh.size() * strategy.stages_per_rank
        stages = [
            pipelining.PipelineStage(
                part.module,
                part.index,
                count,
                device,
                input_args=(tokens if part.index == 0 else hidden,),
                output_args=(loss if part.index == count - 1 else hidden,),
                group=mesh.get_group(),
            )
            for part in parts
        ]
        name = _schedule_of(strategy)
        self._schedule = (_ONE_STAGE | _MANY_STAGES)[name](
            stages[0] if name in _ONE_STAGE else stages,
            strategy.micro_batches,
            loss_fn=lambda summed, scale: summed * scale[0],
            scale_grads=False,
        )

    def run(self, batch: Batch, scale: Tensor) -> list[Tensor]:
        """All forward and backward passes. The last stage gives its scaled losses."""
        others = dict(batch)
        tokens = others.pop("x")
        if tokens.shape != self._shape:
            raise BatchError(
                f"torch's pipeline was built for {list(self._shape)} tokens on each dp rank, and "
                f"this batch has {list(tokens.shape)}. Keep the shape of the example batch."
            )
        losses: list[Tensor] = []
        self._schedule.step(
            *([tokens] if self._parts[0].index == 0 else []),
            target=scale.expand(self._micro_batches),
            losses=losses,
            return_outputs=False,
            **others,
        )
        return [loss.detach() for loss in losses]

    @torch.no_grad()
    def add_tied_gradients(self) -> None:
        """Sum the gradients of a tied embedding, whose copies are on the first and last stage."""
        copies = [part.module.get_parameter(part.tied) for part in self._parts if part.tied]
        gradients = [local(copy.grad) for copy in copies if copy.grad is not None]
        if len(gradients) == 2:
            gradients[1].copy_(gradients[0].add_(gradients[1]))
        elif gradients:
            (own,), group = gradients, self._mesh.get_group()
            peer = dist.get_global_rank(group, self._mesh.size() - 1 - group.rank())
            theirs = torch.empty_like(own, memory_format=torch.contiguous_format)
            exchange = [
                dist.P2POp(dist.isend, own.contiguous(), peer, group),
                dist.P2POp(dist.irecv, theirs, peer, group),
            ]
            for work in dist.batch_isend_irecv(exchange):
                work.wait()
            own.add_(theirs)
