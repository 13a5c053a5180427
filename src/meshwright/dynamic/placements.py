"""Translation between the placements that users write, such as `Shard(0)`, and our layouts."""

from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from meshwright.errors import ShardingError
from meshwright.layout import cuts
from meshwright.layout import placement as ours
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout, Pending, Shape, Split

__all__ = ["Partial", "Replicate", "SegmentedShard", "Shard", "to_layout", "to_placements"]

Placements = Sequence[Placement]


class SegmentedShard(Shard):
    """A dimension made of segments, end to end, that are each cut on their own.

    This is how a fused weight is split by head, and what reshaping an uneven shard gives.

    Args:
        dim: The dimension.
        segments: Each one's length, or a pair of its length and the size of a rank's piece.
            They repeat until the dimension is covered.
    """

    def __init__(self, dim: int, segments: Sequence[int | tuple[int, int]]) -> None:
        super().__init__(dim)
        self.segments = tuple(segments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SegmentedShard) and self.__reduce__() == other.__reduce__()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.dim, self.segments))

    def __reduce__(self) -> tuple[Any, ...]:
        return SegmentedShard, (self.dim, self.segments)

    def __repr__(self) -> str:
        return f"SegmentedShard(dim={self.dim}, segments={list(self.segments)})"

    __str__ = __repr__


def to_layout(mesh: Mesh, placements: Placements, shape: Shape, name: str) -> Layout:
    """The layout of the tensor `name`. Mesh axes with no placement replicate it."""
    wanted = tuple(
        _wanted(placement, ranks, shape, name)
        for placement, ranks in zip(padded(mesh, placements, name), mesh.shape)
    )
    if len({want for want in wanted if isinstance(want, Pending)}) > 1:
        raise ShardingError(
            f"{name} has the placements {list(placements)}, whose result depends on the order of "
            "the reductions. Use one kind of Partial."
        )
    layout = Layout.chunked(mesh, shape, wanted)
    layout.check(shape, name)
    return layout


def padded(mesh: Mesh, placements: Placements, name: str) -> tuple[Placement, ...]:
    """One placement for each axis of the mesh."""
    if not isinstance(placements, list | tuple) or not all(
        type(placement) in (Shard, SegmentedShard, Replicate, Partial) for placement in placements
    ):
        raise ShardingError(
            f"the placements of {name} are {placements!r}. Give a list with one of Shard(dim), "
            "Replicate() and Partial() for each mesh axis."
        )
    missing = len(mesh.shape) - len(placements)
    if missing < 0:
        raise ShardingError(
            f"{name} has {len(placements)} placements, but the mesh {mesh} has only the axes "
            f"{list(mesh.names)}. Give one placement for each mesh axis, not each tensor dimension."
        )
    return (*placements, *[Replicate()] * missing)


def split_dim(placement: Shard, ndim: int, name: str) -> int:
    """The dimension that a shard cuts, counted from the front."""
    if not -ndim <= placement.dim < ndim:
        remedy = f"Name a dimension from 0 to {ndim - 1}" if ndim else "Use Replicate()"
        raise ShardingError(f"{name} has no dimension {placement.dim} to shard. {remedy}.")
    return placement.dim % ndim


def _wanted(placement: Placement, ranks: int, shape: Shape, name: str) -> int | ours.Placement:
    if isinstance(placement, Partial):
        if placement.reduce_op not in ("sum", "max", "min"):
            raise ShardingError(
                f'{name} cannot be Partial("{placement.reduce_op}"). Use "sum", "max" or "min". '
                '"avg" is for local pieces: dtensor_from_local and the outputs of local_map.'
            )
        return Pending(placement.reduce_op)  # type: ignore[arg-type]
    if not isinstance(placement, Shard):
        return REPLICATED
    dim = split_dim(placement, len(shape), name)
    if not isinstance(placement, SegmentedShard):
        return dim
    cut = tuple(
        cuts.chunked(segment, ranks)[0] if isinstance(segment, int) else segment
        for segment in placement.segments
    )
    return Split(dim, cuts.shortest(cut))


def to_placements(layout: Layout, shape: Shape) -> tuple[Placement, ...]:
    """Torch's placements for a layout. `to_layout` is the inverse."""
    found: list[Placement] = []
    wanted = list[int | ours.Placement](layout.placements)
    for axis, placement in enumerate(layout.placements):
        if isinstance(placement, Split):
            wanted[axis] = placement.dim
            if Layout.chunked(layout.mesh, shape, tuple(wanted)).placements[axis] == placement:
                found.append(Shard(placement.dim))
            else:
                wanted[axis] = placement
                found.append(SegmentedShard(placement.dim, placement.cut))
        elif isinstance(placement, Pending):
            found.append(Partial(placement.reduction))
        else:
            found.append(Replicate())
    return tuple(found)
