"""Pipeline schedules in the user's own loop.

Every rank goes through the passes of all stages, in the order of one timetable. Those of other
ranks' stages compute nothing and wait for nothing, so the stages work at the same time. Each pass
has an autograd graph of its own, whose leaves are the tensors that the stage has received.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.marks import capturing
from meshwright.dynamic import reshard
from meshwright.dynamic.micro_threads import timetable
from meshwright.dynamic.randomness import RandomKeys, keys_serving
from meshwright.dynamic.scope import Scope, entered, scope_of, settle_checks
from meshwright.dynamic.tensors import MeshTensor, layout_of, mesh_of, name_of, plain_copy
from meshwright.errors import InputError, ShardingError, UnsupportedError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.program import schedules
from meshwright.semi_auto.batch_slices import micro_batches_of
from meshwright.semi_auto.stage_transfers import Arrival, Transfers
from meshwright.strategy import Schedule, Strategy


class PipelineStage:
    """One part of a model. Every rank makes all stages, also those that other ranks compute.

    Args:
        layer: A module or a function. It takes the result of the stage before, and a tuple as
            several arguments.
        stage_index: Its position, from 0.
        num_stages: The number of stages.
        mesh: The ranks that compute it. The default is the mesh of its marked parameters.
    """

    def __init__(
        self,
        layer: Callable[..., Any],
        stage_index: int,
        num_stages: int,
        mesh: ProcessMesh | None = None,
    ) -> None:
        self.layer, self.stage_index, self.num_stages = layer, stage_index, num_stages
        if mesh is None:
            meshes = {mesh_of(p) for p in self.parameters() if isinstance(p, MeshTensor)}
            if len(meshes) != 1:
                raise ShardingError(
                    f"the parameters of stage {stage_index} are on {len(meshes)} meshes. Mark them "
                    "on one, or name the stage's own with mesh=."
                )
            (mesh,) = meshes
        if not isinstance(mesh, ProcessMesh):
            raise ShardingError(f"the mesh of stage {stage_index} is {mesh!r}. Give a ProcessMesh.")
        self.mesh: ProcessMesh = mesh

    def parameters(self) -> list[Tensor]:
        return list(self.layer.parameters()) if isinstance(self.layer, nn.Module) else []


class PipelineSchedule:
    """The forward and backward passes of one batch, in micro-batches.

    Args:
        stages: All stages of the model, on every rank.
        n_microbatches: Into how many parts the rows of a batch are cut.
        loss_fn: `loss_fn(output, target)` gives the loss of one micro-batch.
        scale_grads: Weight each loss by its share of the rows, as suits a mean over rows. With
            False the losses are added up.
    """

    _name: ClassVar[Schedule]

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: Callable[[Any, Any], Tensor],
        *,
        scale_grads: bool = True,
    ) -> None:
        self._stages = _in_order(stages)
        if type(n_microbatches) is not int or n_microbatches < 1:
            raise InputError(f"n_microbatches is {n_microbatches!r}. Give a whole number from 1.")
        if not callable(loss_fn):
            raise InputError(f"loss_fn is {loss_fn!r}. Give a function of (output, target).")
        self._count, self._loss_fn, self._scales = n_microbatches, loss_fn, scale_grads
        strategy = Strategy(
            schedule=self._name, micro_batches=self._count, virtual_stages=self._stages_per_rank()
        )
        times = timetable(strategy, len(self._stages))
        self._actions = sorted(times, key=lambda action: (times[action], action.micro))
        self._transport = self._stages[0].mesh.transport
        self._draws = RandomKeys(self._transport.broadcast_object(torch.initial_seed()))

    def _stages_per_rank(self) -> int:
        return 1

    def step(
        self, *args: Any, target: Any = None, losses: list[Tensor] | None = None, **kwargs: Any
    ) -> Tensor:
        """Add one batch's gradients to the parameters, and give its loss. Every rank calls this.

        The first stage gets `args` and `kwargs`. `losses` is filled with those of the
        micro-batches. Under `torch.no_grad()` there is no backward pass.
        """
        transport, stages = self._transport, self._stages
        if capturing() or scope_of(transport) is not None:
            raise UnsupportedError(
                "a pipeline schedule is for your own training loop, and cannot run inside a run or "
                "another schedule. Give the run Strategy(schedule=..., micro_batches=...)."
            )
        given = _on(stages[0].mesh, (args, kwargs)), _on(stages[-1].mesh, target)
        batch = _torch.tree_map_only(Tensor, _as_leaf, given)
        parts, shares = micro_batches_of(batch, self._count)
        weights = shares if self._scales else [1.0] * self._count
        passes = _Passes(stages, self._loss_fn, parts, weights)
        served = keys_serving(p for stage in stages for p in stage.parameters())
        draws = RandomKeys((served or self._draws).next_key())
        # In a scope, checks of indices wait until the end. Otherwise all ranks would meet at each.
        scope = Scope(draws)
        try:
            with entered(scope, transport):
                for phase, stage, micro in self._actions:
                    assert micro is not None
                    if phase == "forward":
                        draws.begin(micro * len(stages) + stage)
                        passes.forward(stage, micro)
                    elif torch.is_grad_enabled():
                        passes.backward(stage, micro)
                    passes.transfers.free_old_sends()
            passes.transfers.free_old_sends(keep=0)
        finally:
            passes.transfers.abandon()
        settle_checks(scope.checks, transport)
        _backward(_tensors(given), [leaf.grad for leaf in _tensors(batch)])
        found = [passes.losses[micro] for micro in range(self._count)]
        if losses is not None:
            losses[:] = found
        return torch.stack([loss * weight for loss, weight in zip(found, weights)]).sum()


class ScheduleFThenB(PipelineSchedule):
    """All forward passes, and then all backward passes. A stage holds every micro-batch."""

    _name = "gpipe"


class Schedule1F1B(PipelineSchedule):
    """Forward and backward passes in turn. Stage s of p holds at most p - s micro-batches."""

    _name = "1f1b"


class ScheduleVPP(PipelineSchedule):
    """Interleaved 1F1B. On p meshes, stage i is on mesh i mod p, and each mesh has several."""

    _name = "interleaved"

    def _stages_per_rank(self) -> int:
        meshes = [stage.mesh for stage in self._stages]
        ranks = len(set(meshes))
        each = len(meshes) // ranks
        if min(ranks, each) < 2 or meshes != meshes[:ranks] * each:
            raise ShardingError(
                f"ScheduleVPP got {len(meshes)} stages on {ranks} meshes. It needs p meshes, from "
                "2, with stage i on mesh i mod p and at least two stages on each. Mark the stages "
                "so, or use Schedule1F1B."
            )
        if not schedules.takes(self._name, ranks, self._count):
            raise InputError(
                f"ScheduleVPP on {ranks} meshes cannot take {self._count} micro-batches. Give "
                f"n_microbatches a multiple of {ranks}."
            )
        return each


class _Passes:
    """The work of one step, and what is under way between its stages. Keys are (stage, micro)."""

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        loss_fn: Callable[[Any, Any], Tensor],
        parts: Sequence[Any],
        weights: Sequence[float],
    ) -> None:
        self._stages, self._loss_fn, self._parts, self._weights = stages, loss_fn, parts, weights
        self.transfers = Transfers()
        self.losses: dict[int, Tensor] = {}
        self._arriving: dict[tuple[int, int], Callable[[], Any]] = {}
        self._inputs: dict[tuple[int, int], list[Tensor]] = {}
        self._outputs: dict[tuple[int, int], list[Tensor]] = {}
        self._gradients: dict[tuple[int, int], list[Arrival | None]] = {}

    def forward(self, stage: int, micro: int) -> None:
        key, ((args, kwargs), target) = (stage, micro), self._parts[micro]
        if stage:
            received = self._arriving.pop(key)()
            args, kwargs = received if type(received) is tuple else (received,), {}
        output = self._stages[stage].layer(*args, **kwargs)
        if stage + 1 < len(self._stages):
            self._arriving[stage + 1, micro] = self._send(output, self._stages[stage + 1].mesh)
        else:
            output = self._loss(output, target, micro)
        if torch.is_grad_enabled():
            self._inputs[key], self._outputs[key] = (
                _tensors(args if stage else ()),
                _tensors(output),
            )

    def _loss(self, output: Any, target: Any, micro: int) -> Tensor:
        loss = self._loss_fn(output, target)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise InputError(f"loss_fn gives {name_of(loss)}. Give a tensor with no dimension.")
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise InputError(
                "the loss does not depend on anything that needs a gradient. Look for detach() "
                "and requires_grad=False, or call step under torch.no_grad()."
            )
        self.losses[micro] = loss.detach()
        return loss * self._weights[micro]

    def _send(self, output: Any, mesh: ProcessMesh) -> Callable[[], Any]:
        leaves, structure = _torch.tree_flatten(output)

        def start(leaf: Any) -> Callable[[], Any]:
            if not isinstance(leaf, MeshTensor):
                return partial(_as_leaf, leaf) if isinstance(leaf, Tensor) else lambda: leaf
            layout = reshard.carried_over(layout_of(leaf), mesh.grid, tuple(leaf.shape))
            arrive, is_trained = self.transfers.start(leaf, layout), leaf.requires_grad
            return lambda: arrive().requires_grad_(is_trained)

        arrivals = list(map(start, leaves))
        return lambda: structure.unflatten([arrive() for arrive in arrivals])

    def backward(self, stage: int, micro: int) -> None:
        inputs, outputs = self._inputs.pop((stage, micro)), self._outputs.pop((stage, micro))
        if stage + 1 < len(self._stages):
            arrivals = self._gradients.pop((stage, micro))
            _backward(outputs, [arrive() if arrive else None for arrive in arrivals])
        else:
            _backward(outputs, [torch.ones_like(outputs[0])])
        if stage:
            origins = self._outputs[stage - 1, micro]
            self._gradients[stage - 1, micro] = list(map(self._send_back, inputs, origins))

    def _send_back(self, leaf: Tensor, origin: Tensor) -> Arrival | None:
        if (gradient := leaf.grad) is None:
            return None
        if not isinstance(origin, MeshTensor):
            return partial(plain_copy, gradient)
        own = reshard.move(gradient, layout_of(leaf), mesh_of(leaf).transport)
        return self.transfers.start(own, layout_of(origin).reduced())


def _in_order(stages: Sequence[PipelineStage]) -> list[PipelineStage]:
    listed: list[Any] = list(stages) if isinstance(stages, list | tuple) else [stages]
    if not listed or not all(isinstance(stage, PipelineStage) for stage in listed):
        raise InputError(f"stages is {stages!r}. Give a list of PipelineStage.")
    found = sorted((stage.stage_index, stage.num_stages) for stage in listed)
    if found != [(index, len(listed)) for index in range(len(listed))]:
        raise InputError(
            f"the schedule got the stages {', '.join(f'{i} of {n}' for i, n in found)}. Every rank "
            "runs the same script, so give every rank the list of all stages."
        )
    return sorted(listed, key=lambda stage: stage.stage_index)


def _on(mesh: ProcessMesh, tree: Any) -> Any:
    def brought(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, MeshTensor) or mesh_of(tensor) == mesh:
            return tensor
        layout = reshard.carried_over(layout_of(tensor), mesh.grid, tuple(tensor.shape))
        return reshard.move(tensor, layout, mesh.transport)

    return _torch.tree_map_only(Tensor, brought, tree)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _backward(outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    """Outside autocast, as a backward pass of the user's own would be."""
    pairs = [(o, given) for o, given in zip(outputs, gradients, strict=True) if given is not None]
    if pairs:
        with torch.autocast(pairs[0][0].device.type, enabled=False):
            torch.autograd.backward([output for output, _ in pairs], [given for _, given in pairs])
