"""Translation between the placements that users write, such as `Shard(0)`, and our layouts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch.distributed.tensor import Partial, Placement, Replicate
from torch.distributed.tensor import Shard as TorchShard

from meshwright.errors import ShardingError
from meshwright.layout import cuts
from meshwright.layout import placement as ours
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout, Pending, Shape, Split

__all__ = ["Partial", "Replicate", "SegmentedShard", "Shard", "to_layout", "to_placements"]

Placements = Sequence[Placement]


if TYPE_CHECKING:
    _TorchType = type
else:
    _TorchType = type(TorchShard)


class _StandsForTorchShard(_TorchType):
    """With no `shard_order`, `Shard(dim)` is torch's own object, which torch's tools can read."""

    def __call__(cls, dim: int, shard_order: int | None = None) -> Any:
        return TorchShard(dim) if shard_order is None else super().__call__(dim, shard_order)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, TorchShard)


class Shard(TorchShard, metaclass=_StandsForTorchShard):
    """The ranks along a mesh axis cut the dimension `dim`, as `torch.chunk` does.

    Args:
        dim: The dimension.
        shard_order: Where several axes cut one dimension, the lowest number cuts first, and the
            next one cuts each of its pieces. The default is the order of the mesh's axes.
    """

    def __init__(self, dim: int, shard_order: int | None = None) -> None:
        super().__init__(dim)
        self.shard_order = shard_order

    def __eq__(self, other: object) -> bool:
        return type(other) is Shard and self.__reduce__() == other.__reduce__()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.dim, self.shard_order))

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.dim, self.shard_order)

    def __repr__(self) -> str:
        return f"Shard(dim={self.dim}, shard_order={self.shard_order})"

    __str__ = __repr__


def has_order(placement: Placement) -> bool:
    return type(placement) is Shard


class SegmentedShard(TorchShard):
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
    given = padded(mesh, placements, name)
    wanted = tuple(_wanted(p, ranks, shape, name) for p, ranks in zip(given, mesh.shape))
    if len({want for want in wanted if isinstance(want, Pending)}) > 1:
        raise ShardingError(
            f"{name} has the placements {list(placements)}, whose result depends on the order of "
            "the reductions. Use one kind of Partial."
        )
    layout = Layout.chunked(mesh, shape, wanted, _cutting_order(given, len(shape), name))
    layout.check(shape, name)
    return layout


def _cutting_order(placements: Placements, ndim: int, name: str) -> list[int]:
    """The mesh axes by their `shard_order`. Empty if none has one."""
    if not any(map(has_order, placements)):
        return []
    orders = [getattr(placement, "shard_order", None) for placement in placements]
    by_dim: dict[int, list[Any]] = {}
    for placement, order in zip(placements, orders):
        if isinstance(placement, TorchShard):
            by_dim.setdefault(placement.dim % ndim, []).append(order)
    for dim, own in by_dim.items():
        are_distinct = all(isinstance(order, int) for order in own) and len(set(own)) == len(own)
        if not are_distinct and any(order is not None for order in own):
            raise ShardingError(
                f"{name} has the placements {list(placements)}. Give each Shard of dimension "
                f"{dim} another whole number as its shard_order, or give none of them one."
            )
    return sorted(range(len(placements)), key=lambda axis: orders[axis] or 0)


def padded(mesh: Mesh, placements: Placements, name: str) -> tuple[Placement, ...]:
    """One placement for each axis of the mesh."""
    if not isinstance(placements, list | tuple) or not all(
        type(placement) in (TorchShard, Shard, SegmentedShard, Replicate, Partial)
        for placement in placements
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


def split_dim(placement: TorchShard, ndim: int, name: str) -> int:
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
                found.append(TorchShard(placement.dim))
            else:
                wanted[axis] = placement
                found.append(SegmentedShard(placement.dim, placement.cut))
        elif isinstance(placement, Pending):
            found.append(Partial(placement.reduction))
        else:
            found.append(Replicate())
    return tuple(found)
