"""Moving a tensor from one layout to another: what each rank sends and receives in each hop.

Every hop has one form: cut pieces out of the local tensor, exchange them, and join what arrives.
The compiler writes hops into a Program, and `redistribute` carries them out at once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from torch import Tensor

from meshwright.comm.transport import Collective, Transport
from meshwright.layout import pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import (
    SUMMED,
    Layout,
    Pending,
    Region,
    Shape,
    Split,
    extent,
    within,
)
from meshwright.layout.routes import Hop, hop_groups, route


@dataclass(frozen=True)
class Move:
    """What one rank does in a hop.

    Attributes:
        takes: The positions of the outgoing pieces in the local tensor.
        collective: How they are exchanged. With None they stay on this rank.
        places: The positions of the incoming pieces in the result. With none, the result is
            filled with zeros.
        shape: The local shape of the result; None on a rank outside the target's mesh.
    """

    takes: tuple[Region, ...]
    collective: Collective | None
    places: tuple[Region, ...]
    shape: Shape | None

    def carry_out(self, local: Tensor, transport: Transport) -> Tensor:
        parts = [pieces.take(local, region) for region in self.takes]
        if self.collective is not None:
            parts = transport.start(self.collective, parts, local.dtype)()
        if self.shape is None:
            return local.new_empty(0)
        return (
            pieces.join(parts, self.places, self.shape)
            if self.places
            else local.new_zeros(self.shape)
        )


@lru_cache(maxsize=4096)
def move(hop: Hop, shape: Shape, rank: int) -> Move:
    """The part of `rank` in a hop of a tensor whose global shape is `shape`."""
    if hop.axis is None:
        return _transfer(hop.source, hop.target, shape, rank)
    mesh = hop.source.mesh
    if rank not in mesh:
        return Move((), None, (), None)
    have, want = hop.source.region(shape, rank), hop.target.region(shape, rank)
    everything, result = (within(have, have),), (within(want, want),)
    group = mesh.group(rank, hop.axis)
    if hop.kind == "keep_one":
        if rank != group[0] and hop.target.placements[hop.axis] == SUMMED:
            return Move((), None, (), extent(want))
        return Move(everything, None, result, extent(want))
    if hop.kind == "slice" or len(group) == 1:
        return Move((within(want, have),), None, result, extent(want))

    takes: tuple[Region, ...] = everything
    places: tuple[Region, ...] = result
    if hop.kind in ("reduce_scatter", "all_to_all"):
        takes = tuple(within(hop.target.region(shape, peer), have) for peer in group)
    if hop.kind in ("all_gather", "all_to_all"):
        places = tuple(within(hop.source.region(shape, peer), want) for peer in group)
    placement = hop.source.placements[hop.axis]
    collective = Collective(
        hop.kind,
        to=group,
        sources=group,
        sent=tuple(map(extent, takes)),
        received=tuple(map(extent, places)),
        reduction=placement.reduction if isinstance(placement, Pending) else "sum",
    )
    return Move(takes, collective, places, extent(want))


def _transfer(source: Layout, target: Layout, shape: Shape, rank: int) -> Move:
    """Each receiver gets each element that it needs once, from one of the ranks that hold it."""
    have, want = source.region(shape, rank), target.region(shape, rank)
    takes, places = {}, {}
    if rank in source.mesh:
        receivers = _receivers(source, target, rank)
        takes = {peer: within(target.region(shape, peer), have) for peer in receivers}
    if rank in target.mesh:
        places = {
            sender: within(source.region(shape, sender), want)
            for sender in _senders(source, target, rank)
        }
    takes = {peer: region for peer, region in takes.items() if all(extent(region))}
    places = {peer: region for peer, region in places.items() if all(extent(region))}
    collective = None
    if {*takes, *places} - {rank}:
        sent, received = (tuple(map(extent, side.values())) for side in (takes, places))
        collective = Collective("transfer", tuple(takes), tuple(places), sent, received)
    result = extent(want) if rank in target.mesh else None
    return Move(tuple(takes.values()), collective, tuple(places.values()), result)


def _senders(source: Layout, target: Layout, receiver: int) -> tuple[int, ...]:
    """One whole replica of the source: the receiver's own, or else each replica in turn."""
    anchor, ranks = receiver, source.mesh.ranks
    if receiver not in source.mesh:
        anchor = ranks[target.mesh.position(target.mesh.coordinate(receiver)) % len(ranks)]
    return source.mesh.group(anchor, *_axes_to_cross(source, target))


def _receivers(source: Layout, target: Layout, sender: int) -> Iterable[int]:
    if _are_twins(source.mesh, target.mesh):
        twin = target.mesh.rank_at(source.mesh.coordinate(sender))
        return target.mesh.group(twin, *_axes_to_cross(source, target))
    return (rank for rank in target.mesh.ranks if sender in _senders(source, target, rank))


def _axes_to_cross(source: Layout, target: Layout) -> list[int]:
    """Between twins, a rank has all that it needs of an equal split at its own place."""
    twins, theirs = _are_twins(source.mesh, target.mesh), target.placements
    return [a for a in source.axes(Split) if not (twins and source.placements[a] == theirs[a])]


@lru_cache(maxsize=1024)
def _are_twins(first: Mesh, second: Mesh) -> bool:
    return first.shape == second.shape and set(first.ranks).isdisjoint(second.ranks)


def redistribute(
    local: Tensor, shape: Shape, source: Layout, target: Layout, transport: Transport
) -> Tensor:
    """This rank's piece of the same tensor in another layout. It may be a view of `local`.

    Every rank of the job calls this. Outside a layout's mesh the piece is an empty tensor.
    """
    for hop in route(source, target):
        transport.open_groups(hop_groups(hop))
        local = move(hop, shape, transport.rank).carry_out(local, transport)
    return local
