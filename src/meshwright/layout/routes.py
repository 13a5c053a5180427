"""The route from one layout to another: which collectives it takes, and in which order.

    Partial -> Shard         reduce_scatter
    Shard(0) -> Shard(1)     all_to_all
    Replicate -> Shard       slice, which sends nothing

Each of these is a hop along one mesh axis. `comm.redistribute` says what a rank does in one.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from meshwright.layout.placement import REPLICATED, Layout, Pending, Placement, Replicated, Split

CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "transfer"]
HopKind = CollectiveKind | Literal["slice", "keep_one"]


@dataclass(frozen=True)
class Hop:
    """A change of placement along one axis, or (with no axis) a transfer between meshes."""

    kind: HopKind
    axis: int | None
    source: Layout
    target: Layout


def hop_kinds(source: Placement, target: Placement) -> tuple[HopKind, ...]:
    """The hops that turn one placement into another on one axis."""
    match source, target:
        case _ if source == target:
            return ()
        case Replicated(), Split():
            return ("slice",)
        case Replicated(), Pending():
            return ("keep_one",)
        case Split(), Replicated():
            return ("all_gather",)
        case Split(), Split():
            return ("all_to_all",)
        case Pending(), Replicated():
            return ("all_reduce",)
        case Pending(), Split():
            return ("reduce_scatter",)
    return (*hop_kinds(source, REPLICATED), "keep_one")


_SHRINKING_FIRST = ("slice", "reduce_scatter", "all_reduce", "all_to_all", "all_gather", "keep_one")


@lru_cache(maxsize=4096)
def route(source: Layout, target: Layout) -> tuple[Hop, ...]:
    """The hops from one layout to another. Those that shrink the local tensor come first."""
    if source.mesh != target.mesh:
        leaving, arriving = source.reduced(), target.reduced()
        transfer = Hop("transfer", None, leaving, arriving)
        return (*route(source, leaving), transfer, *route(arriving, target))
    wanted = [
        (kind, axis)
        for axis, pair in enumerate(zip(source.placements, target.placements))
        for kind in hop_kinds(*pair)
    ]
    hops = []
    for kind, axis in sorted(wanted, key=lambda hop: _SHRINKING_FIRST.index(hop[0])):
        to_whole = kind in ("all_reduce", "all_gather")
        after = source.along(axis, REPLICATED if to_whole else target.placements[axis])
        hops.append(Hop(kind, axis, source, after))
        source = after
    return tuple(hops)


def hop_groups(hop: Hop) -> tuple[tuple[int, ...], ...]:
    """Every group of ranks that needs a process group of its own for this hop."""
    if hop.axis is None or hop.kind in ("slice", "keep_one") or hop.source.mesh.shape[hop.axis] < 2:
        return ()
    return hop.source.mesh.groups(hop.axis)
