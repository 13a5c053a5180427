"""The static, dynamic and manual runs behind one interface, which shows what each rank holds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from meshwright.api.dist_model import DistModel
from meshwright.api.distribute import compiled_if_possible, distribute
from meshwright.checkpoint.boxes import Box, whole_box
from meshwright.errors import InputError, UnsupportedError
from meshwright.introspection.reachable import has_memory
from meshwright.job.process_mesh import ProcessMesh
from meshwright.planner.plan import Plan
from meshwright.runtime.optimizer_kinds import Optimizers
from meshwright.verification.case import Case
from meshwright.verification.reference import plain_model
from meshwright.verification.shards import BoxesByName


@dataclass(frozen=True)
class Snapshot:
    """One rank, at the start or after a step.

    Attributes:
        in_use: The copies of the weights that the next step will read, where they are kept.
        gradients: As the optimizer got them: after clipping.
        skipped: The step overflowed in fp16, at `loss_scale`.
    """

    weights: BoxesByName
    in_use: BoxesByName = field(default_factory=dict)
    buffers: BoxesByName = field(default_factory=dict)
    results: BoxesByName = field(default_factory=dict)
    gradients: BoxesByName = field(default_factory=dict)
    grad_norm: float = 0.0
    skipped: bool = False
    loss_scale: float = 1.0


class ParallelRun(ABC):
    """A run that is being verified. Every rank makes the same calls."""

    plan: Plan | None = None

    @abstractmethod
    def start(self) -> Snapshot: ...

    @abstractmethod
    def step(self, step: int) -> Snapshot: ...


def start_parallel_run(name: str, case: Case, mesh: ProcessMesh) -> ParallelRun:
    return _Manual(case, mesh) if name == "manual" else _Ours(case, mesh, name)


def distribute_case(case: Case, mesh: ProcessMesh, mode: str) -> tuple[DistModel, Optimizers]:
    """Build the case's model and optimizer anew, and put them on the mesh."""
    case = case if mode == "static" else case.outside_static_mode()
    case.seed_generators()
    model = case.make_model()
    for tensor in (*model.parameters(), *model.buffers()):
        if has_memory(tensor):  # The other runs' models may be built on the same tensors.
            tensor.data = tensor.data.clone()
    if (optimizer := case.make_optimizer(model)) is None:
        raise InputError("make_optimizer gives None. Have it give the optimizer.")
    run = distribute(
        model,
        optimizer,
        case.batches[0],
        mesh,
        loss_fn=case.loss_fn,
        forward_fn=case.forward_fn,
        strategy=case.strategy,
        mode=mode,
        plan=case.plan,
        weights=case.weights,
    )
    return run, optimizer


def manual_run(case: Case, mesh: ProcessMesh, device: torch.device) -> Any:
    """The case in stock PyTorch. Each rank first builds the whole model, on `device`."""
    case = case.outside_static_mode()
    from meshwright.manual.run import ManualRun, check_supported  # This loads transformers.

    batch, sizes = case.batches[0], mesh.grid.sizes
    with mesh.transport.failing_together():
        model = plain_model(case, device).model
        check_supported(model, batch, sizes, case.strategy)
        if isinstance(made := case.make_optimizer(model), Sequence):
            kinds = " with ".join(type(each).__name__ for each in made)
            raise UnsupportedError(f"the manual run has no optimizer {kinds}. Give adamw.")
    mesh.get_group(0)  # One process alone has no process group until it asks for one.
    return ManualRun(
        model, cast(Any, case.make_optimizer), batch, sizes, case.strategy, mesh.device
    )


class _Ours(ParallelRun):
    def __init__(self, case: Case, mesh: ProcessMesh, mode: str) -> None:
        self._case, (self._run, self._optimizer) = case, distribute_case(case, mesh, mode)
        self.plan = self._run.plan
        self._gradients: BoxesByName = {}
        self._run.watch_gradients(self._note_gradients)

    def _note_gradients(self, gradients: BoxesByName) -> None:
        """They are copied now, because an optimizer, or a hook on it, may write to them."""
        self._gradients = _copied(gradients)

    def start(self) -> Snapshot:
        return Snapshot(*self._state())

    def step(self, step: int) -> Snapshot:
        run, case = self._run, self._case
        updates, scale = run.steps, run.loss_scale
        case.before_update(self._optimizer, updates + 1)
        case.seed_generators(step)
        batch = case.batch(step)
        loss = run.accumulate(case.accumulate(batch)) if case.accumulate else run(batch)
        gradients, self._gradients = self._gradients, {}
        assert run.grad_norm is not None
        return Snapshot(
            *self._state(),
            results=_wholes({**run.metrics, "loss": loss}),
            gradients=gradients,
            grad_norm=float(run.grad_norm),
            skipped=run.steps == updates,
            loss_scale=scale,
        )

    def _state(self) -> tuple[BoxesByName, BoxesByName, BoxesByName]:
        weights, in_use, buffers = map(_copied, self._run.local_shards())
        return weights, in_use, buffers


class _Manual(ParallelRun):
    def __init__(self, case: Case, mesh: ProcessMesh) -> None:
        case = replace(case, strategy=compiled_if_possible(case.strategy, mesh.transport))
        self._case, self._run = case, manual_run(case, mesh, torch.device("cpu"))

    def start(self) -> Snapshot:
        return Snapshot(_wholes(self._run.weights()))

    def step(self, step: int) -> Snapshot:
        run = self._run
        self._case.before_update(run.optimizer, step)
        loss = run(self._case.batch(step))
        assert run.grad_norm is not None
        return Snapshot(
            _wholes(run.weights()),
            results=_wholes({"loss": loss}),
            gradients=_wholes(run.gradients()),
            grad_norm=float(run.grad_norm),
        )


def _wholes(tensors: dict[str, Tensor]) -> BoxesByName:
    return _copied({name: whole_box(tensor) for name, tensor in tensors.items()})


def _copied(tensors: BoxesByName) -> BoxesByName:
    return {
        name: [Box(corner, data.to("cpu", copy=True)) for corner, data in boxes]
        for name, boxes in tensors.items()
    }
