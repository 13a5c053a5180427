"""Recording selections by a mask that depends on no weight: `x[mask]`, `masked_scatter` and more.

The host counts the mask, so the shapes are known. All of them are written with two operations,
each of which is the other's gradient. `capture/masking.py` then rewrites those for a mesh.

    compress(x, mask)   the rows of x where the mask is true
    spread(x, mask)     the rows of x put where the mask is true, and zeros elsewhere
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from meshwright.capture.recording.constants import compact
from meshwright.ir.call import TensorType
from meshwright.ir.graph import Graph
from meshwright.ir.kernels import COMPRESS, SPREAD
from meshwright.ir.node import structure
from meshwright.rules.decompositions.context import Context

aten = torch.ops.aten


class _Host(Context, Protocol):
    def query(self, *tensors: Tensor) -> Graph | None: ...

    def from_host(self, query: Graph, function: Callable[..., Any]) -> Any: ...


class _Mask(NamedTuple):
    """`flat` comes from the host, so that it agrees with `size` however a device would round.

    Attributes:
        groups: The size of the mask's dimension 0, if each index of it has as many; otherwise 1.
    """

    flat: Tensor
    size: int
    groups: int


def _counted(mask: Tensor) -> tuple[Tensor, int, int]:
    counts = mask.flatten(1).sum(1) if mask.ndim > 1 else mask.sum()[None]
    is_even = bool((counts == counts[:1]).all())
    return mask.flatten(), int(counts.sum()), len(counts) if is_even else 1


def _identity(query: Graph) -> Hashable:
    """Equal for a mask that is written twice, as in `f(x[labels >= 0], labels[labels >= 0])`."""
    sources = tuple(source.value for source in query.inputs)
    values = [*sources, *(value for node in query.nodes for value in node.outputs)]
    return sources, structure(query.nodes, sources), values.index(query.outputs[0].value)


class Selections:
    """The context of `SELECTIONS`. The backward pass gets the masks that the forward pass had."""

    def __init__(self, host: _Host) -> None:
        self._host = host
        self._masks: dict[Hashable, _Mask] = {}

    def mask(self, mask: Tensor, dims: int) -> _Mask | None:
        """Of a mask that varies along its first `dims` dimensions alone."""
        while mask.ndim > dims:
            mask = mask[..., 0]
        if (query := self._host.query(mask.bool())) is None:
            return None
        if (key := _identity(query)) not in self._masks:
            self._masks[key] = _Mask(*self._host.from_host(query, _counted))
        return self._masks[key]

    def compress(self, x: Tensor, mask: _Mask) -> Tensor:
        return self._emit(COMPRESS, x, mask, mask.size)

    def spread(self, x: Tensor, mask: _Mask) -> Tensor:
        return self._emit(SPREAD, x, mask, len(mask.flat))

    def _emit(self, op: str, x: Tensor, mask: _Mask, rows: int) -> Tensor:
        if not mask.size:
            return x.new_zeros(rows, *x.shape[1:])
        result = TensorType((rows, *x.shape[1:]), x.dtype)
        return self._host.emit(op, (x, mask.flat, mask.groups), [result])[0]


def _varying_dims(mask: Tensor) -> int:
    """A mask of tokens that is expanded along the width selects whole rows."""
    sizes = compact(mask).shape if mask.numel() else mask.shape
    return max((dim + 1 for dim, size in enumerate(sizes) if size != 1), default=min(mask.ndim, 1))


def _as_rows(x: Tensor, dims: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:dims]), *x.shape[dims:])


class _Place(NamedTuple):
    """Where in a tensor a mask selects: `before` dimensions come first, then its own."""

    mask: _Mask
    before: int
    own: int
    varying: int

    def rows(self, x: Tensor) -> Tensor:
        own = list(range(self.before, self.before + self.own))
        return _as_rows(x.movedim(own, list(range(self.own))), self.varying)

    def selected(self, rows: Tensor) -> Tensor:
        return _as_rows(rows, 1 + self.own - self.varying).movedim(0, self.before)


def _place(context: Selections, x: Tensor, indices: Sequence[Tensor | None]) -> _Place | None:
    used = [dim for dim, index in enumerate(indices) if index is not None]
    mask = indices[used[0]] if len(used) == 1 else None
    if mask is None or mask.dtype not in (torch.bool, torch.uint8):
        return None
    if x.shape[used[0] : used[0] + mask.ndim] != mask.shape:
        return None
    found = context.mask(mask, varying := _varying_dims(mask))
    return found and _Place(found, used[0], mask.ndim, varying)


def _index(context: Selections, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if (place := _place(context, x, indices)) is None:
        return NotImplemented
    return place.selected(context.compress(place.rows(x), place.mask))


def _index_put(
    context: Selections, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False
) -> Any:
    if (place := _place(context, x, indices)) is None:
        return NotImplemented
    rows, own = place.rows(x), list(range(place.before, place.before + place.own))
    shape = (place.mask.size, *rows.shape[1:])
    values = values.to(x.dtype).expand(place.selected(rows.new_empty(shape)).shape)
    new = context.spread(values.movedim(place.before, 0).reshape(shape), place.mask)
    chosen = place.mask.flat.view(-1, *[1] * (rows.ndim - 1))
    rows = rows + new if accumulate else torch.where(chosen, new, rows)
    first = list(range(place.own))
    return rows.reshape(x.movedim(own, first).shape).movedim(first, own)


def _masked_select(context: Selections, x: Tensor, mask: Tensor) -> Any:
    x, mask = (torch.atleast_1d(tensor) for tensor in torch.broadcast_tensors(x, mask))
    return _index(context, x, [mask]) if mask.dtype == torch.bool else NotImplemented


def _masked_scatter(context: Selections, x: Tensor, mask: Tensor, source: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    if mask.dtype != torch.bool or source.dtype != x.dtype or not x.ndim:
        return NotImplemented
    if (place := _place(context, x, [mask])) is None:
        return NotImplemented
    wanted = place.mask.size * math.prod(x.shape[place.varying :])
    if source.numel() < wanted:
        raise RuntimeError(
            f"masked_scatter has {wanted} places to fill, and a source of {source.numel()} elements"
        )
    return _index_put(context, x, [mask], source.flatten()[:wanted])


def _masked_scatter_backward(
    context: Selections, gradient: Tensor, mask: Tensor, shape: Sequence[int]
) -> Any:
    if (used := _masked_select(context, gradient, mask)) is NotImplemented:
        return NotImplemented
    return torch.constant_pad_nd(used, (0, math.prod(shape) - len(used))).reshape(shape)


SELECTIONS: dict[Any, Callable[..., Any]] = {
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.masked_select.default: _masked_select,
    aten.masked_scatter.default: _masked_scatter,
    aten.masked_scatter_backward.default: _masked_scatter_backward,
}
"""Decompositions. Each gives NotImplemented where the host cannot compute the mask."""
