"""Joining the ranks' local pieces, of any sizes, into one distributed tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshwright.comm.redistribute import Move, redistribute
from meshwright.comm.transport import Collective, Transport
from meshwright.dynamic.placements import (
    Partial,
    Placements,
    SegmentedShard,
    Shard,
    has_order,
    padded,
    split_dim,
    to_layout,
)
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, local_in
from meshwright.errors import ShardingError
from meshwright.layout import cuts
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Pending, Region, Shape, Split, extent, within


@dataclass(frozen=True)
class PieceType:
    """What a rank tells the others about its piece."""

    shape: Shape
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, local: Tensor) -> "PieceType":
        return cls(tuple(local.shape), local.dtype, local.requires_grad)


@dataclass(frozen=True)
class Assembly:
    """How pieces become one tensor, and how its gradient becomes theirs.

    Attributes:
        ragged: Where each rank's piece lies, if that is not where `layout` keeps it.
        terms: For an average, how many terms it has.
    """

    shape: Shape
    dtype: torch.dtype
    requires_grad: bool
    layout: Layout
    ragged: dict[int, Region] | None
    terms: int

    @classmethod
    def of(
        cls, sketches: Sequence[PieceType | None], mesh: Mesh, placements: Placements, name: str
    ) -> "Assembly":
        """From every rank's sketch. All ranks reach the same result, or the same error."""
        wanted = padded(mesh, placements, name)
        known = _checked(sketches, mesh, name)
        first = known[mesh.ranks[0]]
        dims = [
            split_dim(p, len(first.shape), name) if isinstance(p, Shard) else None for p in wanted
        ]
        spans = [_spans(known, mesh, dims, dim, name) for dim in range(len(first.shape))]
        shape = tuple(max(stop for _, stop in span.values()) for span in spans)
        averaged = [p == Partial("avg") for p in wanted]
        summed = [Partial() if mean else p for p, mean in zip(wanted, averaged)]
        layout = to_layout(mesh, summed, shape, name)

        ragged = None
        if any(layout.local_shape(shape, rank) != known[rank].shape for rank in mesh.ranks):
            if any(isinstance(p, SegmentedShard) or has_order(p) for p in wanted):
                raise ShardingError(
                    f"the pieces of {name} do not have the sizes that {list(wanted)} gives them. "
                    "Give the segments that they have, as a SegmentedShard."
                )
            ragged = {r: tuple(cuts.merged([span[r]]) for span in spans) for r in mesh.ranks}
        trained = any(sketch.requires_grad for sketch in known.values())
        terms = math.prod(ranks for ranks, mean in zip(mesh.shape, averaged) if mean)
        return cls(shape, first.dtype, trained, layout, ragged, terms)

    def join(self, local: Tensor | None, transport: Transport) -> MeshTensor:
        """The distributed tensor. It shares the memory of `local` where that is in place."""
        if local is None or transport.rank not in self.layout.mesh:
            local = torch.empty(0, dtype=self.dtype, device=transport.device)
        else:
            local = local.detach().to(local.device if local.is_meta else transport.device)
            if self.ragged is not None:
                local = self._exchange(local, self.ragged.__getitem__, self._region, transport)
        if self.terms > 1:
            local = local / self.terms
        return MeshTensor(Shards(Piece(local, self.layout), self.shape, transport, stored=True))

    def divide(self, gradient: Tensor, term: Tensor, transport: Transport) -> Tensor:
        """The gradient of this rank's piece. `term` is the local tensor that `join` gave."""
        layout = self.layout.reduced()
        local = local_in(gradient, layout, transport)
        if any(p in (Pending("max"), Pending("min")) for p in self.layout.placements):
            local = local * self._share_of_extreme(term, transport)
        if self.ragged is not None and transport.rank in layout.mesh:
            local = self._exchange(local, self._region, self.ragged.__getitem__, transport)
        return local / self.terms if self.terms > 1 else local

    def _share_of_extreme(self, term: Tensor, transport: Transport) -> Tensor:
        """As `amax` does, equal winners share the gradient."""
        reduced = self.layout.reduced()
        won = (term == redistribute(term, self.shape, self.layout, reduced, transport)).to(
            term.dtype
        )
        counted = tuple(Pending() if isinstance(p, Pending) else p for p in self.layout.placements)
        return won / redistribute(
            won, self.shape, Layout(reduced.mesh, counted), reduced, transport
        )

    def _region(self, rank: int) -> Region:
        return self.layout.region(self.shape, rank)

    def _exchange(
        self,
        local: Tensor,
        have: Callable[[int], Region],
        want: Callable[[int], Region],
        transport: Transport,
    ) -> Tensor:
        rank = transport.rank
        peers = self.layout.mesh.group(rank, *self.layout.axes(Split))
        takes = tuple(within(want(peer), have(rank)) for peer in peers)
        places = tuple(within(have(peer), want(rank)) for peer in peers)
        sent, received = (tuple(map(extent, side)) for side in (takes, places))
        collective = Collective("transfer", peers, peers, sent, received)
        return Move(takes, collective, places, extent(want(rank))).carry_out(local, transport)


def _checked(sketches: Sequence[PieceType | None], mesh: Mesh, name: str) -> dict[int, PieceType]:
    known: dict[int, PieceType] = {}
    for rank in mesh.ranks:
        sketch = sketches[rank]
        if sketch is None:
            raise ShardingError(
                f"rank {rank} of the mesh {mesh} has no piece of {name}. "
                "Give it a tensor, which may be empty."
            )
        first = known.setdefault(mesh.ranks[0], sketch)
        if (len(sketch.shape), sketch.dtype) != (len(first.shape), first.dtype):
            raise _misfit(known, mesh.ranks[0], rank, sketch, name)
        known[rank] = sketch
    return known


def _spans(
    known: dict[int, PieceType], mesh: Mesh, dims: list[int | None], dim: int, name: str
) -> dict[int, tuple[int, int]]:
    """Each rank's range along one dimension, with the pieces laid end to end."""
    axes = [axis for axis, split in enumerate(dims) if split == dim]
    model = mesh.group(mesh.ranks[0], *axes)
    spans = {}
    for rank in mesh.ranks:
        index = mesh.group(rank, *axes).index(rank)
        if known[rank].shape[dim] != known[model[index]].shape[dim]:
            raise _misfit(known, model[index], rank, known[rank], name)
        start = sum(known[peer].shape[dim] for peer in model[:index])
        spans[rank] = (start, start + known[rank].shape[dim])
    return spans


def _misfit(
    known: dict[int, PieceType], first: int, rank: int, other: PieceType, name: str
) -> ShardingError:
    return ShardingError(
        f"the pieces of {name} do not fit together: rank {first} has {list(known[first].shape)} of "
        f"{known[first].dtype}, and rank {rank} has {list(other.shape)} of {other.dtype}. "
        "They may differ only in the size of a sharded dimension."
    )
