"""The layout that a result should have, where its operands leave that open.

A gradient is best laid out as the tensor that it belongs to, which some backward operations are not
given. A hint is followed only where it needs no communication, and never changes a value.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from meshwright import _torch
from meshwright.comm.transport import Transport
from meshwright.dynamic.scope import scope_of
from meshwright.dynamic.shards import Shards
from meshwright.dynamic.tensors import MeshTensor
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Shape

Hint = tuple[Shape, Layout]
_SLICES_KEPT = 1 << 14
_hint: ContextVar[Hint | None] = ContextVar("layout hint", default=None)
current = _hint.get
_sliced: "weakref.WeakKeyDictionary[Transport, OrderedDict[int, Hint]]" = (
    weakref.WeakKeyDictionary()
)


def _slices_of(transport: Transport) -> OrderedDict[int, Hint]:
    """A run's notes end with its pass. In a loop of the user's own, the latest are kept."""
    if scope := scope_of(transport):
        return scope.sliced
    return _sliced.get(transport) or _sliced.setdefault(transport, OrderedDict())


def note_slice(base: Shards) -> None:
    """Call this in the forward pass, so that a fused projection gets its segments back."""
    by_node = _slices_of(base.transport)
    by_node[_torch.next_autograd_node_number() - 1] = (base.shape, base.layout)
    if len(by_node) > _SLICES_KEPT:
        by_node.popitem(last=False)


def of_slice(transport: Transport) -> Hint | None:
    """What the slice was taken from, whose backward pass is running."""
    return _slices_of(transport).get(_torch.autograd_node_number())


@contextmanager
def during(name: str, args: Any, transport: Transport) -> Iterator[None]:
    """For the decomposition of the operation `name`."""
    hint, model = _hint.get(), None
    if name == "slice_backward":
        hint = of_slice(transport)
    elif name == "embedding_dense_backward":
        model = _torch.leaf_in_backward()
    elif name.startswith("nll_loss"):  # or else each rank would compare labels with all classes
        model = args["backward" in name]
    if isinstance(model, MeshTensor):
        hint = (model._shards.shape, model._shards.layout)
    token = _hint.set(hint)
    try:
        yield
    finally:
        _hint.reset(token)


def for_result(mesh: Mesh, shape: Shape) -> Layout | None:
    hint = _hint.get()
    return hint[1] if hint is not None and (hint[0], hint[1].mesh) == (shape, mesh) else None
