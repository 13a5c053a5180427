"""What a distributed tensor holds on one rank, and how it is read and written.

On one device a view shares its base's memory. Here that is not always possible: `x[0]` of a
tensor split by rows has to gather them first. So a view remembers how it was made. A write to it
is carried back to its base, and a write to the base makes the view compute itself again.

Whatever decides whether to communicate must be the same on all ranks. Nothing here depends on
local shapes, local strides or when an object is freed, except to choose between local steps.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from meshwright.comm.redistribute import redistribute
from meshwright.comm.transport import Transport, digest
from meshwright.dynamic import lineage, lockstep, micro_batches
from meshwright.dynamic.micro_batches import MicroTransport, placement_of
from meshwright.errors import ShardingError
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import (
    REPLICATED,
    Layout,
    Pending,
    Replicated,
    Shape,
    Split,
    interned,
)
from meshwright.layout.routes import hop_groups, route

COPIES_KEPT = 2
"""How many of a mesh's latest gathered tensors are kept for their next reader."""

_holders: "weakref.WeakKeyDictionary[Transport, dict[Mesh, deque[weakref.ref[Shards]]]]" = (
    weakref.WeakKeyDictionary()
)


class Piece(NamedTuple):
    """A rank's part of a tensor. Outside the layout's mesh it is an empty tensor."""

    local: Tensor
    layout: Layout


class Viewer(Protocol):
    """An operation that makes a view."""

    def needs(self, layout: Layout) -> Layout:
        """The layout in which it can read a base that has the given one."""

    def apply(self, rank: int, piece: Piece) -> Piece:
        """The operation itself, on a piece in such a layout. It does not communicate."""


class View(NamedTuple):
    """What a view is of, and how it is made."""

    base: "Shards"
    viewer: Viewer

    def needs(self, layout: Layout) -> Layout:
        return self.viewer.needs(layout)

    def apply(self, piece: Piece) -> Piece:
        return self.viewer.apply(self.base.transport.rank, piece)


class Prefetched(Protocol):
    """Has a weight that ZeRO stage 3 shards along `axis` all-gathered ahead, in a bucket."""

    @property
    def axis(self) -> int: ...

    def gathered(self, shards: "Shards") -> Tensor | None:
        """Its local tensor, whole along that axis. With None it has to be gathered by itself."""

    def for_cast(self, weight: "Shards", cast: "Shards") -> "Prefetched | None":
        """What does the same for a copy of it in another type."""


class Shards:
    """The value of a distributed tensor. Tensors that are detached from each other share one.

    Attributes:
        prices: For each mesh axis, what moving an element of this tensor costs, next to moving
            one of an activation. None for activations.
        stored: Others hold the local tensor and may write to it, as an optimizer does.
        updated_in: For a parameter, the layout of its optimizer state, where that is another.
        gradient_buckets: For a parameter of the user's own loop, what its gradient is sent in.
        lineage: A hash of how it was made. `edits` is a sum of such hashes, of the writes since.
        block: For a weight of ZeRO stage 3 and its views, a hash of what is gathered with it.
        before_write: Of a root: what is called before the next write to it, or to a view of it.
        readers: Of a root: tensors that are yet to be computed from its present value.
    """

    # Every operation makes one, so it sets only the fields that differ from these.
    prices: tuple[float, ...] | None = None
    updated_in: Layout | None = None
    gradient_buckets: Any = None
    prefetched: Prefetched | None = None
    before_write: "Callable[[Shards], None] | None" = None
    readers: "tuple[weakref.ref[Shards], ...]" = ()
    stored = is_parameter = False
    edits = block = _writes = _changes = 0
    _view: View | None = None
    _root: "Shards | None" = None
    _arrival: Callable[[], Tensor] | None = None
    _lent: tuple[tuple[Tensor, int], ...] = ()
    _copy: tuple[Piece, int] | None = None
    _recipe: "tuple[Callable[[], Shards], int] | None" = None

    def __init__(
        self,
        piece: Piece,
        shape: Shape,
        transport: Transport,
        *,
        view: View | None = None,
        stored: bool = False,
    ) -> None:
        self._piece, self.shape, self.transport = piece, shape, transport
        self.lineage = lineage.current()
        if view is not None:
            self._view, self._root = view, view.base._root or view.base
            self._writes = self._root._writes
        if stored:
            self.stored = True

    @property
    def recipe(self) -> "Callable[[], Shards] | None":
        """In a micro-batch, what computes this value for the whole batch. A write ends that."""
        if self._recipe is None or self._recipe[1] != self.root._changes:
            return None
        return self._recipe[0]

    @recipe.setter
    def recipe(self, recipe: "Callable[[], Shards] | None") -> None:
        self._recipe = recipe and (recipe, self.root._changes)

    @property
    def changes(self) -> int:
        """How often its memory has been written to."""
        return self.root._changes

    @property
    def label(self) -> int:
        """What the ranks compare before they exchange this value."""
        return (self.lineage + (self._root or self).edits) % lineage.PRIME

    @property
    def root(self) -> "Shards":
        """The tensor that owns the memory."""
        return self._root or self

    @property
    def piece(self) -> Piece:
        if (view := self._view) is None:
            if self._arrival is not None:
                self.arrive()
        elif self._writes != (writes := (self._root or self)._writes):
            layout = view.needs(view.base.layout)
            self._piece, self._writes = view.apply(Piece(view.base.read(layout), layout)), writes
        return self._piece

    @property
    def last_piece(self) -> Piece:
        """As `piece`, but never communicates or waits. It may be out of date, or empty."""
        return self._piece

    @property
    def layout(self) -> Layout:
        return (self._piece if self._view is None else self.piece).layout

    @property
    def mesh(self) -> Mesh:
        return self._piece.layout.mesh

    def lend(self) -> Tensor:
        """The local tensor, for the user. If they write to it, a gathered copy is out of date."""
        local, root = self.piece.local, self.root
        root._serve_readers()
        if not (root.stored or local.is_inference() or any(local is t for t, _ in root._lent)):
            root._lent += ((local, local._version),)
        return local.detach()

    def moved(self, piece: Piece, layout: Layout) -> Tensor:
        """A piece of this tensor in another layout, with no copy kept."""
        local, transport = piece.local, self.transport
        if local.is_meta:
            inside = transport.rank in layout.mesh
            return local.new_empty(layout.local_shape(self.shape, transport.rank) if inside else 0)
        if local.device != transport.device and _communicates(piece.layout, layout):
            local = local.to(transport.device)
        if not isinstance(transport, MicroTransport):
            self.meet(piece.layout, layout)
            local = redistribute(local, self.shape, piece.layout, layout, transport)
        elif (
            placement_of(piece.layout) not in (REPLICATED, placement_of(layout))
            and piece is self._piece
            and (recipe := self.recipe) is not None
        ):
            whole = recipe()
            local = whole.moved(whole.piece, layout)
        else:
            self.meet(piece.layout, layout)
            local = transport.redistribute(local, self.shape, piece.layout, layout)
        return local.to(piece.local.device)

    def meet(self, source: Layout, target: Layout, kind: lockstep.Deferrable | None = None) -> bool:
        """`Lockstep.meet`, if the move takes an exchange between ranks."""
        watch = lockstep.of(self.transport)
        if not watch.is_on or (exchange := _exchange(source, target)) is None:
            return True
        return watch.meet(hash((exchange[0], self.shape)), self.label, exchange[1], kind)

    def read(self, layout: Layout) -> Tensor:
        """The local tensor in some layout. The caller must not write to it.

        A sum that is finished here stays finished. Readers that follow each other share one
        gather, even through different views: the query, key and value projections do.
        """
        local, own = self.piece
        if own is layout or own == layout:
            return local
        if layout.mesh != self.mesh:
            return self.moved(self._piece, layout)
        if (ahead := self.root.prefetched) is not None and (
            ahead.axis in own.axes(Split)
            and layout.placements[ahead.axis] == REPLICATED
            and self._rearranges_root()
        ):
            return self.moved(self._replicated_along((ahead.axis,)), layout)
        if self.root.stored:
            return self.moved(self._piece, layout)
        whole = layout.axes(Replicated) if self._rearranges_root() else ()
        self.settle([axis for axis in self.layout.axes(Pending) if axis in whole])
        piece = self.piece
        if gathered := tuple(axis for axis in piece.layout.axes(Split) if axis in whole):
            piece = self._replicated_along(gathered)
        elif self._view is None and _communicates(piece.layout, layout):
            piece = self._copy_in(layout)
        return self.moved(piece, layout)

    def _rearranges_root(self) -> bool:
        view = self._view
        return view is None or (
            math.prod(self.shape) == math.prod(view.base.shape)
            and view.needs(view.base.layout) == view.base.layout
            and view.base._rearranges_root()
        )

    def _replicated_along(self, axes: tuple[int, ...]) -> Piece:
        view = self._view
        if view is None:
            layout, ahead = _replicated(self.layout, axes), self.prefetched
            if ahead is None or axes != (ahead.axis,):
                return self._copy_in(layout)
            local = ahead.gathered(self)
            return Piece(self.moved(self.piece, layout) if local is None else local, layout)
        whole = view.base._replicated_along(axes)
        layout = view.needs(whole.layout)
        return view.apply(Piece(view.base.moved(whole, layout), layout))

    def _copy_in(self, layout: Layout) -> Piece:
        edits = sum(local._version - version for local, version in self._lent)
        if self._copy is not None and (self._copy[0].layout, self._copy[1]) == (layout, edits):
            return self._copy[0]
        holders = _holders.setdefault(self.transport, {}).setdefault(self.mesh, deque())
        if len(holders) == COPIES_KEPT and (oldest := holders.popleft()()) is not None:
            oldest._copy = None
        holders.append(weakref.ref(self))
        self._copy = (Piece(self.moved(self.piece, layout), layout), edits)
        return self._copy[0]

    def replace(self, piece: Piece) -> None:
        """Give a tensor that is not a view new memory, in any layout on its mesh."""
        assert self._view is None
        self._piece, self._lent, self._arrival = piece, (), None
        self.written()

    def expect(self, layout: Layout, arrival: Callable[[], Tensor]) -> None:
        """As `replace`, with the same value. The first read calls `arrival` for the local tensor.

        That may wait for an exchange, but must not start one, since one rank alone may read.
        """
        self.replace(Piece(self._piece.local.new_empty(0), interned(layout)))
        self._arrival = arrival
        self._changes -= 1

    def arrive(self) -> None:
        if self._arrival is not None:
            self._piece, self._arrival = Piece(self._arrival(), self._piece.layout), None

    def _serve_readers(self) -> None:
        if self.readers:
            for reader in filter(None, (each() for each in vars(self).pop("readers"))):
                reader.arrive()

    def settle(self, axes: Iterable[int] | None = None) -> None:
        """Carry out the pending reductions for good: all of them, or those along some axes."""
        root = self.root
        layout = root.layout.reduced() if axes is None else _replicated(root.layout, axes)
        if layout != root.layout:
            root.replace(Piece(root.moved(root.piece, layout), interned(layout)))
            root._changes -= 1  # the value is the same

    def prepare_write(self) -> None:
        root = self.root
        root._serve_readers()
        if root.before_write is not None:
            root.before_write(root)
            root.before_write = None

    def write(self, piece: Piece) -> None:
        """Overwrite the value, and keep the layout."""
        local, layout = self.piece
        local.copy_(self.moved(piece, layout))
        self.written()

    def written(self) -> None:
        """Tell the base and the other views that the local tensor has changed."""
        view = self._view
        if view is None:
            self._writes, self._changes, self._copy = self._writes + 1, self._changes + 1, None
            return
        base, local = view.base._piece, self._piece.local
        layout = view.needs(base.layout)
        if layout != base.layout or not shares_memory(local, base.local):
            whole = view.base.moved(base, layout).clone(memory_format=torch.contiguous_format)
            part = view.apply(Piece(whole, layout)).local
            if part.numel() and not shares_memory(part, whole):
                raise ShardingError(
                    f"cannot write through this view of a tensor of shape {list(view.base.shape)}. "
                    "Use the operation that returns a new tensor."
                )
            part.copy_(local)
            base.local.copy_(view.base.moved(Piece(whole, layout), base.layout))
        view.base.written()


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _replicated(layout: Layout, axes: Iterable[int]) -> Layout:
    for axis in axes:
        layout = layout.along(axis, REPLICATED)
    return layout


def _communicates(source: Layout, target: Layout) -> bool:
    return any(hop.kind not in ("slice", "keep_one") for hop in route(source, target))


@lru_cache(maxsize=4096)
def _exchange(source: Layout, target: Layout) -> tuple[int, Mesh | None] | None:
    """A hash of a move's exchanges, and the mesh that they stay within. None if it has none."""
    if micro_batches.has_axis(source.mesh):
        source, target = micro_batches.real_layout(source), micro_batches.real_layout(target)
    found: list[object] = []
    for hop in route(source, target):
        ranks = hop.source.mesh.ranks, hop.target.mesh.ranks
        if hop_groups(hop):
            found.append((hop.kind, hop.axis))
        elif hop.axis is None and (hop.source.axes(Split) or not {*ranks[1]} <= {*ranks[0]}):
            found.append(ranks)
    return (digest(found), source.mesh if source.mesh == target.mesh else None) if found else None


def weight_prices(mesh: Mesh, storing: int | None = None) -> tuple[float, ...]:
    """Whoever splits a weight wants it to stay split, except along an axis that only stores it."""
    return tuple(
        1e-6 if axis == storing or name == "dp" else 1e6 for axis, name in enumerate(mesh.names)
    )
