"""The state that the operations of one step of a dynamic run share, such as its random keys."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from meshwright import _torch
from meshwright.comm.transport import Transport
from meshwright.dynamic.randomness import RandomKeys
from meshwright.dynamic.shards import Piece
from meshwright.errors import BatchError
from meshwright.introspection.python_state import PythonState
from meshwright.ir.call import Call
from meshwright.ir.flops import KEPT_BY_SELECTIVE_RECOMPUTE
from meshwright.layout.placement import Layout, Shape


@dataclass(frozen=True)
class KeptMatmuls:
    """The results of matrix work that a block keeps for its second run, or `reuses` in that."""

    kept: deque[tuple[Call, list[Piece]]]
    reuses: bool = False
    names: frozenset[str] = frozenset(KEPT_BY_SELECTIVE_RECOMPUTE)

    def taken(self) -> "KeptMatmuls":
        """For the second run. It may stop early, so a third must not find what it leaves."""
        taken = KeptMatmuls(self.kept.copy(), reuses=True, names=self.names)
        self.kept.clear()
        return taken


@dataclass
class Scope:
    """Outside a scope, a check is settled at once, and `randomness` finds the keys.

    Attributes:
        checks: Messages, each with whether this rank has found a reason for it.
        is_of_a_run: If not, it is that of a schedule or of `recompute` in the user's own loop.
        sliced: What each slice was taken from, by the number of its autograd node.
        states: The snapshots of Python's state that are to hear of each write to a tensor.
    """

    draws: RandomKeys | None
    kernel: str = "aten"
    is_of_a_run: bool = False
    checks: list[tuple[str, Tensor]] = field(default_factory=list)
    matmuls: KeptMatmuls | None = None
    sliced: OrderedDict[int, tuple[Shape, Layout]] = field(default_factory=OrderedDict)
    states: list[PythonState] = field(default_factory=list)


# By transport and not by thread, since autograd runs CUDA's backward in a thread of its own.
_scopes: "weakref.WeakKeyDictionary[Transport, Scope]" = weakref.WeakKeyDictionary()


def scope_of(transport: Transport) -> Scope | None:
    return _scopes.get(transport)


@contextmanager
def entered(scope: Scope, transport: Transport) -> Iterator[None]:
    _scopes[transport] = scope
    try:
        yield
    finally:
        del _scopes[transport]


def settle_checks(checks: Sequence[tuple[str, Tensor]], transport: Transport) -> None:
    """Those on the host cost one agreement. A GPU makes its own, and is not waited for."""
    on_host = sorted((check for check in checks if check[1].is_cpu), key=lambda check: check[0])
    if on_host:
        left = (len(on_host) - n for n, (_, found) in enumerate(on_host) if found)
        if failed := transport.largest(max(left, default=0))[0]:
            raise BatchError(on_host[-failed][0])
    for message, found in checks:
        if not found.is_cpu:
            _torch.assert_on_device(~found, message)
