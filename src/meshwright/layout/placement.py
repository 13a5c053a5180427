"""Placements and layouts: which part of a tensor each rank of a mesh holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

from meshwright.errors import ShardingError
from meshwright.layout import cuts
from meshwright.layout.cuts import Cut, Runs
from meshwright.layout.mesh import Mesh

Shape = tuple[int, ...]
Region = tuple[Runs, ...]
"""The indices held along each dimension. The elements held are all their combinations."""

Reduction = Literal["sum", "max", "min"]


@dataclass(frozen=True)
class Replicated:
    """Every rank along the axis holds the same numbers."""

    def __str__(self) -> str:
        return "replicate"


@dataclass(frozen=True)
class Pending:
    """Every rank along the axis holds a term; the value is their sum, maximum or minimum."""

    reduction: Reduction = "sum"

    def __str__(self) -> str:
        return f"partial({self.reduction})"


@dataclass(frozen=True)
class Split:
    """The ranks along the axis share out dimension `dim`."""

    dim: int
    cut: Cut

    def __str__(self) -> str:
        return f"shard({self.dim})"


Placement = Replicated | Pending | Split
REPLICATED = Replicated()
SUMMED = Pending("sum")


@dataclass(frozen=True)
class Layout:
    """One placement for each axis of a mesh.

    Every `Split` speaks of global indices, and a rank holds the indices that all of its axes give
    it. So the axes do not depend on each other, and can be planned and changed in any order.

    `part` narrows the tensor to some indices of one dimension: those of one micro-batch.
    """

    mesh: Mesh
    placements: tuple[Placement, ...]
    part: tuple[int, Runs] | None = None

    @cached_property
    def _hash(self) -> int:
        """Of numbers alone, which hash alike in the process that unpickles this."""
        splits = [
            (p.dim, p.cut) if isinstance(p, Split) else p == REPLICATED for p in self.placements
        ]
        return hash((self.mesh, *splits, self.part or ()))

    def __hash__(self) -> int:
        return self._hash

    @classmethod
    def replicated(cls, mesh: Mesh) -> "Layout":
        return cls(mesh, (REPLICATED,) * len(mesh.shape))

    @classmethod
    def chunked(
        cls,
        mesh: Mesh,
        shape: Shape,
        wanted: tuple[int | Placement, ...],
        order: Sequence[int] = (),
    ) -> "Layout":
        """A layout in which an integer stands for `torch.chunk` along that dimension.

        Where several axes cut one dimension, a later one cuts the pieces of the earlier ones,
        as DTensor does. `order` lists all axes, from the first that cuts to the last.
        """
        lengths = [[size] for size in shape]
        axes = list(zip(mesh.shape, wanted, strict=True))
        placements: list[Placement] = [REPLICATED] * len(axes)
        for axis in order or range(len(axes)):
            ranks, want = axes[axis]
            if not isinstance(want, int):
                placements[axis] = want
                continue
            cut = tuple(cuts.chunked(length, ranks)[0] for length in lengths[want])
            placements[axis] = Split(want, cuts.shortest(cut))
            lengths[want] = [
                min(piece, length - start)
                for length, piece in cut
                for start in range(0, length, piece)
            ]
        return cls(mesh, tuple(placements))

    def along(self, axis: int, placement: Placement) -> "Layout":
        """This layout with another placement on one axis."""
        placements = (*self.placements[:axis], placement, *self.placements[axis + 1 :])
        return Layout(self.mesh, placements, self.part)

    def axes(self, kind: type[Placement]) -> tuple[int, ...]:
        """The axes of more than one rank whose placement is of that kind."""
        return tuple(
            axis
            for axis, placement in enumerate(self.placements)
            if isinstance(placement, kind) and self.mesh.shape[axis] > 1
        )

    def reduced(self) -> "Layout":
        """This layout once every pending reduction has been carried out."""
        placements = (REPLICATED if isinstance(p, Pending) else p for p in self.placements)
        return Layout(self.mesh, tuple(placements), self.part)

    def region(self, shape: Shape, rank: int) -> Region:
        """The indices that `rank` holds. Outside the mesh there are none."""
        return _region(self, shape, rank)

    def local_shape(self, shape: Shape, rank: int) -> Shape:
        return _local_shape(self, shape, rank)

    def is_first_replica(self, rank: int) -> bool:
        """Whether `rank` is the one that speaks for its shard, among those that hold it."""
        return rank in self.mesh and not any(
            self.mesh.coordinate(rank)[axis] for axis in self.axes(Replicated)
        )

    def check(self, shape: Shape, name: str) -> None:
        """Raise unless the ranks together hold each element of a tensor of `shape`."""
        if len(self.placements) != len(self.mesh.shape):
            raise ShardingError(
                f"{name} has {len(self.placements)} placements on the mesh {self.mesh}. "
                "Give one for each axis."
            )
        for placement, (axis, ranks) in zip(self.placements, self.mesh.sizes.items()):
            if isinstance(placement, Split) and not (
                0 <= placement.dim < len(shape)
                and placement.cut
                and all(0 < piece <= length <= piece * ranks for length, piece in placement.cut)
                and shape[placement.dim] % cuts.period(placement.cut) == 0
            ):
                raise ShardingError(
                    f"{name} has the shape {list(shape)}, which the {ranks} ranks of mesh axis "
                    f'"{axis}" cannot cut along dimension {placement.dim} into the segments '
                    f"(length, piece) {list(placement.cut)}. Make the plan for this model again."
                )


@lru_cache(maxsize=4096)
def interned(layout: Layout) -> Layout:
    """An equal layout that was seen before. A cache compares the same object at no cost."""
    return layout


def extent(region: Region) -> Shape:
    return tuple(map(cuts.count, region))


def whole(shape: Shape) -> Region:
    return tuple(cuts.merged([(0, size)]) for size in shape)


def within(region: Region, holder: Region) -> Region:
    """The positions, in a tensor that holds `holder`, of what it has of `region`."""
    return tuple(cuts.positions(cuts.common(a, b), b) for a, b in zip(region, holder))


@lru_cache(maxsize=16384)
def _region(layout: Layout, shape: Shape, rank: int) -> Region:
    if rank not in layout.mesh:
        return ((),) * len(shape)
    region = list(whole(shape))
    if layout.part is not None:
        region[layout.part[0]] = layout.part[1]
    for placement, index in zip(layout.placements, layout.mesh.coordinate(rank)):
        if isinstance(placement, Split):
            mine = cuts.held(placement.cut, shape[placement.dim], index)
            region[placement.dim] = cuts.common(region[placement.dim], mine)
    return tuple(region)


@lru_cache(maxsize=16384)
def _local_shape(layout: Layout, shape: Shape, rank: int) -> Shape:
    return extent(_region(layout, shape, rank))


def describe(placement: Placement, shape: Shape, ranks: int) -> str:
    """A placement in words, with its segments where `torch.chunk` would cut otherwise."""
    if not isinstance(placement, Split):
        return str(placement)
    size = shape[placement.dim]
    if placement.cut == cuts.chunked(size, ranks):
        return str(placement)
    if len(placement.cut) > 1:
        detail = "segments " + "+".join(str(length) for length, _ in placement.cut)
    elif placement.cut[0][0] < size:
        detail = f"{size // placement.cut[0][0]} segments"
    else:
        detail = f"pieces of {placement.cut[0][1]}"
    return f"shard({placement.dim}, {detail})"


def placement_to_json(placement: Placement) -> Any:
    if isinstance(placement, Split):
        return {"shard": placement.dim, "segments": [list(segment) for segment in placement.cut]}
    return {"partial": placement.reduction} if isinstance(placement, Pending) else "replicate"


def placement_from_json(data: Any) -> Placement:
    match data:
        case "replicate":
            return REPLICATED
        case {"partial": "sum" | "max" | "min" as reduction}:
            return Pending(reduction)
        case {"shard": int(dim), "segments": list(segments)}:
            return Split(dim, tuple((int(length), int(piece)) for length, piece in segments))
    raise ValueError(f"{data!r} is not a placement")
