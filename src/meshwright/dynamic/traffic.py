"""A list of the collectives that a stretch of code starts, and what caused each."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright import _torch
from meshwright.dynamic import callsite
from meshwright.layout.process_mesh import ProcessMesh
from meshwright.layout.process_transport import join_job
from meshwright.layout.transport import Collective, Wait


@dataclass(frozen=True)
class Exchange:
    """One collective, as this rank saw it.

    Attributes:
        kind: `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all` or `transfer`.
        ranks: The ranks that this one exchanged data with, and itself.
        bytes: What this rank sent, with an all-reduce counted as a ring does it.
        backward: Whether autograd caused it. `module` and `source` then name the forward code.
    """

    kind: str
    ranks: tuple[int, ...]
    bytes: int
    backward: bool
    module: str
    source: str


class Traffic(list[Exchange]):
    """Collectives in the order in which they began. Prints as a table."""

    @property
    def bytes(self) -> int:
        return sum(exchange.bytes for exchange in self)

    def __str__(self) -> str:
        rows = [("collective", "ranks", "bytes sent", "pass", "module", "source")]
        for e in self:
            ranks, direction = ",".join(map(str, e.ranks)), "backward" if e.backward else "forward"
            rows.append((e.kind, ranks, f"{e.bytes:,}", direction, e.module, e.source))
        rows.append((f"{len(self)} in all", "", f"{self.bytes:,}", "", "", ""))
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join(
            "  ".join(f"{c:{side}{w}}" for c, side, w in zip(row, "<<><<<", widths)).rstrip()
            for row in rows
        )


class _Origins(TorchFunctionMode):
    """Notes where each autograd node was made. Autograd numbers its nodes in that order."""

    def __init__(self) -> None:
        super().__init__()
        self._ends = [_torch.next_autograd_node_number()]
        self._places = [("", "")]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (end := _torch.next_autograd_node_number()) > self._ends[-1]:
            self._ends.append(end)
            self._places.append((callsite.module_path(), callsite.source_line()))
        return result

    def place_of(self, node: int) -> tuple[str, str]:
        index = bisect_right(self._ends, node)
        return self._places[index] if index < len(self._places) else ("", "")


@contextmanager
def record_collectives(mesh: ProcessMesh | None = None) -> Iterator[Traffic]:
    """List this rank's collectives, on every mesh of the job that `mesh` belongs to.

    Recording does not communicate, so one rank alone may do it.
    """
    transport = join_job() if mesh is None else mesh._transport
    traffic, origins, start = Traffic(), _Origins(), transport.start

    def recording(
        collective: Collective, tensors: Sequence[Tensor], dtype: torch.dtype, **options: Any
    ) -> Wait:
        backward = _torch.in_backward()
        if backward:
            place = origins.place_of(_torch.autograd_node_number())
        else:
            place = callsite.module_path(), callsite.source_line()
        ranks = tuple(sorted({transport.rank, *collective.to, *collective.sources}))
        sent = collective.elements_sent(transport.rank) * dtype.itemsize
        traffic.append(Exchange(collective.kind, ranks, sent, backward, *place))
        return start(collective, tensors, dtype, **options)

    transport.start = recording  # type: ignore[method-assign]
    try:
        with origins:
            yield traffic
    finally:
        transport.start = start  # type: ignore[method-assign]
