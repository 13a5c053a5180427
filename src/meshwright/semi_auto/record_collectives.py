"""`record_collectives`, which lists the collectives that some code starts, and what caused each."""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from meshwright import _torch
from meshwright.comm.transport import Collective, Transport
from meshwright.introspection import callsite
from meshwright.job.current import current_transport
from meshwright.job.process_mesh import ProcessMesh
from meshwright.layout.mesh import Mesh
from meshwright.program.traffic import Exchange, Traffic


@contextmanager
def record_collectives(mesh: ProcessMesh | None = None) -> Iterator[Traffic]:
    """List this rank's collectives on any mesh of the job. `mesh` gives the names of the axes.

    Recording does not communicate, so one rank alone may do it.
    """
    transport, grid = (current_transport(), None) if mesh is None else (mesh.transport, mesh.grid)
    with CollectiveLog(transport, grid).recording() as traffic:
        yield traffic


def are_alike(first: Traffic, second: Traffic) -> bool:
    """Whether two lists differ at most in bytes, and in places outside the model's forward."""

    def outline(each: Exchange) -> tuple[str, ...]:
        place = (each.module, each.source) if each.module and each.phase != "backward" else ()
        return each.kind, each.axis, each.phase, *place

    return list(map(outline, first)) == list(map(outline, second))


class _Trail:
    """Where a thread's autograd nodes were made, and what it is doing for no line of the model."""

    def __init__(self) -> None:
        self.ends = [_torch.next_autograd_node_number()]
        self.places = [("", "")]
        self.label: tuple[str, str, str] | None = None


class CollectiveLog(TorchFunctionMode):
    """As a mode, it notes where each autograd node is made. Autograd numbers them in that order.

    That walks the stack in every operation. So given an earlier list, it is no mode. If the
    collectives then turn out to be `like` those, the backward pass's get their places from there.
    """

    def __init__(
        self,
        transport: Transport,
        mesh: Mesh | None,
        model: nn.Module | None = None,
        like: Traffic | None = None,
    ) -> None:
        super().__init__()
        self._transport, self._mesh, self._like = transport, mesh, like
        self._paths = callsite.Paths(model)
        self._first, self._of_thread = _Trail(), threading.local()

    @property
    def _trail(self) -> _Trail:
        return getattr(self._of_thread, "trail", self._first)

    def follow_this_thread(self) -> None:
        """For a further thread that runs the model while this is recording."""
        self._of_thread.trail = _Trail()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (end := _torch.next_autograd_node_number()) > self._trail.ends[-1]:
            self._trail.ends.append(end)
            self._trail.places.append((self._paths.running(), callsite.source_line()))
        return result

    @contextmanager
    def recording(self) -> Iterator[Traffic]:
        traffic = Traffic()
        with (
            self._transport.observed_by(lambda *started: traffic.append(self._exchange(*started))),
            self if self._like is None else nullcontext(),
        ):
            yield traffic
        if self._like is not None and are_alike(traffic, self._like):
            for at, (old, new) in enumerate(zip(self._like, traffic)):
                if new.phase == "backward":
                    traffic[at] = replace(old, bytes=new.bytes)

    @contextmanager
    def labelled(self, phase: str, module: str) -> Iterator[None]:
        """For collectives that no line of the model causes."""
        self._trail.label = (phase, module, "")
        try:
            yield
        finally:
            self._trail.label = None

    def _exchange(self, collective: Collective, dtype: torch.dtype) -> Exchange:
        rank, kind = self._transport.rank, collective.label(self._transport.rank)
        axis = self._axis(sorted({rank, *collective.to, *collective.sources}))
        return Exchange(kind, axis, collective.elements_sent(rank) * dtype.itemsize, *self._cause())

    def _axis(self, ranks: list[int]) -> str:
        mesh = self._mesh
        if mesh is None or not all(rank in mesh for rank in ranks):
            return f"ranks {','.join(map(str, ranks))}"
        return mesh.axes_across(ranks)

    def _cause(self) -> tuple[str, str, str]:
        if self._trail.label is not None:
            return self._trail.label
        if not _torch.in_backward():
            return "forward", self._paths.running(), callsite.source_line()
        index = bisect_right(self._trail.ends, _torch.autograd_node_number())
        return "backward", *self._trail.places[index if index < len(self._trail.places) else 0]
