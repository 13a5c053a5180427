"""Micro-batches as one more mesh axis, whose ranks are one process at different times.

Each micro-batch runs the model's code on global shapes, and holds its own rows, as a rank of `dp`
does. The rules carry that split along, so a sum over rows is a partial sum, a loss is normalised
over the whole batch, and random numbers go by global indices. To communicate along this axis, the
micro-batches have to meet: that is always right, and costs the memory that they were to save.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from meshwright.comm.redistribute import move, redistribute
from meshwright.comm.transport import Collective, Pieces, Transport, Wait
from meshwright.dynamic.micro_threads import MicroThreads
from meshwright.errors import UnsupportedError
from meshwright.introspection import callsite
from meshwright.layout import cuts, pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import (
    REPLICATED,
    Layout,
    Pending,
    Placement,
    Shape,
    Split,
    interned,
)
from meshwright.layout.routes import Hop
from meshwright.program.schedules import Action

T = TypeVar("T")
AXIS = "micro-batch"
"""The first axis of every mesh inside a micro-batch."""

_SENDS_UNDER_WAY = 2
_abandoned: list[Wait] = []
"""Exchanges that a failed step has left behind. The back end may still write to their memory."""


class _Running(threading.local):
    transport: "MicroTransport | None" = None


_running = _Running()


def has_axis(mesh: Mesh) -> bool:
    return mesh.names[:1] == (AXIS,)


def placement_of(layout: Layout) -> Placement:
    """How the micro-batches share a tensor."""
    return layout.placements[0] if has_axis(layout.mesh) else REPLICATED


def placed_like(layout: Layout, other: Layout) -> Layout:
    """`layout`, shared by the micro-batches as `other` is."""
    return layout.along(0, placement_of(other)) if has_axis(layout.mesh) else layout


def running() -> "MicroTransport | None":
    """The micro-batch that this thread runs."""
    return _running.transport


def refuse(call: str) -> None:
    if running() is not None:
        raise UnsupportedError(
            f"{call} {callsite.here()} works on a rank's whole piece, and in dynamic mode a "
            'micro-batch holds only some of its rows. Give micro_batches=1, or mode="static".'
        )


@lru_cache(maxsize=256)
def _with_axis(mesh: Mesh, count: int, world: int) -> Mesh:
    ranks = tuple(micro * world + rank for micro in range(count) for rank in mesh.ranks)
    return Mesh((AXIS, *mesh.names), (count, *mesh.shape), ranks)


@lru_cache(maxsize=4096)
def _lifted(layout: Layout, placement: Placement, count: int, world: int) -> Layout:
    if has_axis(layout.mesh):
        return layout
    return interned(Layout(_with_axis(layout.mesh, count, world), (placement, *layout.placements)))


@lru_cache(maxsize=256)
def _without_axis(mesh: Mesh) -> Mesh:
    return Mesh(mesh.names[1:], mesh.shape[1:], mesh.ranks[: len(mesh.ranks) // mesh.shape[0]])


def real_layout(layout: Layout, part: tuple[int, cuts.Runs] | None = None) -> Layout:
    return Layout(_without_axis(layout.mesh), layout.placements[1:], part)


def joined(locals_: Sequence[Tensor], shape: Shape, layout: Layout, rank: int) -> Tensor:
    """A real rank's piece for the whole batch, from its piece in each micro-batch."""
    placement = layout.placements[0]
    if placement == REPLICATED or rank not in layout.mesh:
        return locals_[0]
    if isinstance(placement, Pending):
        return reduce(pieces.FOLDS[placement.reduction], locals_)
    step = move(Hop("all_gather", 0, layout, layout.along(0, REPLICATED)), shape, rank)
    assert step.shape is not None
    return pieces.join(locals_, step.places, step.shape)


class MicroPipeline:
    """What the micro-batches of one call share on a rank.

    Attributes:
        stages: The mesh of each stage.
        meetings: Where in the model's code the micro-batches have had to meet.
        paths: For each micro-batch, a hash of its operations and of the plain numbers in them.
    """

    def __init__(self, real: Transport, threads: MicroThreads, stages: Sequence[Mesh]) -> None:
        self.real, self.threads, self.stages = real, threads, stages
        self.meetings: list[str] = []
        self.paths = [0] * threads.count
        self._sends: deque[Wait] = deque()
        self._arrivals: dict[int, Wait] = {}

    def hand_over(self, action: Action, wait: Wait | None, receives: bool) -> list[Tensor]:
        """Let other micro-batches work while a transfer is under way. A sender does not wait."""
        assert action.micro is not None
        if wait is not None and receives:
            self._arrivals[action.micro] = wait
        elif wait is not None:
            self._sends.append(wait)
            if len(self._sends) > _SENDS_UNDER_WAY:
                self._sends.popleft()()
        self.threads.wait_for(action)
        return self._arrivals.pop(action.micro, list)()

    @contextmanager
    def flowing(self) -> Iterator[None]:
        try:
            yield
            while self._sends:
                self._sends.popleft()()
        finally:
            _abandoned.extend((*self._sends, *self._arrivals.values()))


class MicroTransport(Transport):
    """One micro-batch on one rank. Its tensors move over the real ranks' transport."""

    def __init__(self, pipeline: MicroPipeline, micro: int) -> None:
        self.real, self.micro, self._pipeline = pipeline.real, micro, pipeline
        self._threads, self.device = pipeline.threads, self.real.device
        self.rank = micro * self.real.world_size + self.real.rank
        self.world_size = self._threads.count * self.real.world_size

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        _running.transport = self
        try:
            yield
        finally:
            _running.transport = None

    def lift(self, layout: Layout, placement: Placement = REPLICATED) -> Layout:
        """A layout on a real mesh, with the micro-batches' axis added."""
        return _lifted(layout, placement, self._threads.count, self.real.world_size)

    def note(self, func: Any, args: Sequence[Any] = (), writes: bool = False) -> None:
        """All micro-batches must do the same, or they are not parts of one batch."""
        numbers = []
        for position, item in enumerate(args):
            if isinstance(item, (int, float)):
                numbers.append(item)
            elif type(item) is Tensor and position >= writes and item.is_cpu and item.numel() == 1:
                numbers.append(item.item())
        paths = self._pipeline.paths
        paths[self.micro] = hash((paths[self.micro], id(func), repr(numbers) if numbers else 0))

    def wait_for_backward(self) -> None:
        self._threads.wait_for(Action("backward", len(self._pipeline.stages) - 1, self.micro))

    def put_off_weight_gradient(self, work: Callable[[], None]) -> None:
        action = self._threads.action_of(self.micro)
        self._threads.do_at(action._replace(phase="weight gradient"), work)

    def redistribute(self, local: Tensor, shape: Shape, source: Layout, target: Layout) -> Tensor:
        """As `comm.redistribute`."""
        wanted = target.placements[0]
        if source.placements[0] != wanted:
            whole, shared = source.along(0, REPLICATED), source.along(0, wanted)
            if source != whole:
                self._pipeline.meetings.append(callsite.here())
                join = partial(joined, shape=shape, layout=source, rank=self.real.rank)
                local = self._threads.meet(self.micro, (shape, source), local.clone(), join).clone()
            local = redistribute(local, shape, whole, shared, self)
        part = None
        if isinstance(wanted, Split):
            part = (wanted.dim, cuts.held(wanted.cut, shape[wanted.dim], self.micro))
        source, target = real_layout(source, part), real_layout(target, part)
        if (action := self._next_action(source.mesh, target.mesh)) is not None:
            hop = Hop("transfer", None, source.reduced(), target.reduced())
            local = redistribute(local, shape, source, hop.source, self.real)
            local, source = self._to_next_stage(action, local, shape, hop), hop.target
        return redistribute(local, shape, source, target, self.real)

    def _next_action(self, source: Mesh, target: Mesh) -> Action | None:
        """The action that begins, if this move takes the pass on to its next stage."""
        action, stages = self._threads.action_of(self.micro), self._pipeline.stages
        step = 1 if action.phase == "forward" else -1
        stage = action.stage + step
        if 0 <= stage < len(stages) and stages[stage] == stages[action.stage]:
            stage += step  # Where ZBV turns round, two stages on the same ranks run as one.
        if 0 <= stage < len(stages) and (source, target) == (stages[action.stage], stages[stage]):
            return (
                action._replace(stage=stage) if set(source.ranks).isdisjoint(target.ranks) else None
            )
        return None

    def _to_next_stage(self, action: Action, local: Tensor, shape: Shape, hop: Hop) -> Tensor:
        step, wait = move(hop, shape, self.real.rank), None
        if step.collective is not None:
            parts = [pieces.take(local, region).clone() for region in step.takes]
            wait = self.real.start(step.collective, parts, local.dtype)
        arrived = self._pipeline.hand_over(action, wait, bool(step.places))
        if step.shape is None or not arrived:
            return local.new_empty(0 if step.shape is None else step.shape)
        return pieces.join(arrived, step.places, step.shape)

    def open_groups(self, groups: Iterable[tuple[int, ...]]) -> None:
        """The real transport opens them, as it comes to need them."""

    def _start(
        self, collective: Collective, tensors: Pieces, dtype: torch.dtype, into: Pieces | None
    ) -> Wait:
        raise UnsupportedError(
            f"the code {callsite.here()} starts an exchange of its own inside a micro-batch. "
            "Give micro_batches=1."
        )

    def broadcast(self, tensor: Tensor) -> None:
        self.real.broadcast(tensor)

    def all_gather_object(self, item: T) -> list[T]:
        return self.real.all_gather_object(item) * self._threads.count

    def broadcast_object(self, item: T, source: int = 0) -> T:
        return self.real.broadcast_object(item, source % self.real.world_size)

    def start_largest(self, *numbers: int) -> Callable[[], list[int]]:
        return self.real.start_largest(*numbers)


def lifted(layout: Layout, transport: Transport, placement: Placement = REPLICATED) -> Layout:
    """A layout as the tensors on this transport have it."""
    return transport.lift(layout, placement) if isinstance(transport, MicroTransport) else layout
