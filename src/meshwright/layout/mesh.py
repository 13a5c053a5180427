"""A mesh as a plain value: ranks on a grid with named axes. This module does not load torch."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from meshwright.errors import MeshError
from meshwright.limits import check_limit

AXES = ("pp", "dp", "ep", "cp", "tp")
"""The axes of `init_mesh`, outermost first, so that `tp` ranks are neighbours."""


@dataclass(frozen=True)
class Mesh:
    """`ranks`, in row-major order, on a grid of `shape` whose axes are called `names`."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, sizes: Mapping[str, int]) -> "Mesh":
        """Ranks 0 to n - 1 on the given axes, in the order given."""
        return cls(tuple(sizes), tuple(sizes.values()), tuple(range(math.prod(sizes.values()))))

    @cached_property
    def _hash(self) -> int:
        """Of numbers alone, which hash alike in the process that unpickles this."""
        return hash((self.shape, self.ranks))

    def __eq__(self, other: object) -> bool:
        """Without a walk over thousands of ranks, in the usual cases."""
        if not isinstance(other, Mesh) or self._hash != other._hash:
            return False
        same_ranks = self.ranks is other.ranks or self.ranks == other.ranks
        return same_ranks and (self.names, self.shape) == (other.names, other.shape)

    def __hash__(self) -> int:
        return self._hash

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.names, self.shape))

    @cached_property
    def _coordinates(self) -> dict[int, tuple[int, ...]]:
        return dict(zip(self.ranks, itertools.product(*map(range, self.shape))))

    def __contains__(self, rank: int) -> bool:
        return rank in self._coordinates

    def coordinate(self, rank: int) -> tuple[int, ...]:
        return self._coordinates[rank]

    def position(self, coordinate: tuple[int, ...]) -> int:
        position = 0
        for index, size in zip(coordinate, self.shape):
            position = position * size + index
        return position

    def rank_at(self, coordinate: tuple[int, ...]) -> int:
        return self.ranks[self.position(coordinate)]

    def group(self, rank: int, *axes: int) -> tuple[int, ...]:
        """The ranks whose coordinates differ from those of `rank` only along `axes`."""
        positions = [0]
        for axis, (own, size) in enumerate(zip(self.coordinate(rank), self.shape)):
            indices = range(size) if axis in axes else (own,)
            positions = [position * size + index for position in positions for index in indices]
        return tuple(map(self.ranks.__getitem__, positions))

    def groups(self, *axes: int) -> tuple[tuple[int, ...], ...]:
        """Every `group` along these axes."""
        return _groups(self, axes)

    def axes_across(self, ranks: Iterable[int]) -> str:
        """The axes along which some ranks differ, such as "dp+cp"."""
        columns = zip(self.names, zip(*map(self.coordinate, ranks)))
        return "+".join(name for name, indices in columns if len(set(indices)) > 1)

    def __str__(self) -> str:
        if not self.names:
            return f"rank {self.ranks[0]}"
        sizes = format_sizes(self.sizes)
        if self.ranks == tuple(range(len(self.ranks))):
            return sizes
        return f"{sizes} on ranks {list(self.ranks)}"


@lru_cache(maxsize=256)
def _groups(mesh: Mesh, axes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    others = [axis for axis in range(len(mesh.shape)) if axis not in axes]
    return tuple(mesh.group(rank, *axes) for rank in mesh.group(mesh.ranks[0], *others))


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items())


def resolve_sizes(sizes: Mapping[str, int], world_size: int | None) -> dict[str, int]:
    """Check a request such as `{"mp": 2, "dp": -1}`, and give its axes in the order of `AXES`.

    With no axis, every rank goes to `dp`. `world_size` is None where the mesh decides it.
    """
    if "mp" in sizes and "tp" in sizes:
        raise MeshError('"mp" is another name for "tp". Give only one of them.')
    named = {"tp" if name == "mp" else name: size for name, size in sizes.items()} or {"dp": -1}
    for name, size in named.items():
        if name not in AXES:
            raise MeshError(f'"{name}" is not a mesh axis. Choose from {", ".join(AXES)}.')
        if isinstance(size, bool) or not isinstance(size, int) or (size < 1 and size != -1):
            raise MeshError(
                f'mesh axis "{name}" has size {size!r}. '
                "Give a whole number from 1, or -1 for all the ranks that are left."
            )
    asked = format_sizes(named)
    free = [name for name, size in named.items() if size == -1]
    fixed = math.prod(size for size in named.values() if size != -1)
    check_limit("the number of devices", world_size, "ranks")
    check_limit(f"the number of ranks in the mesh {asked}", fixed, "ranks")
    if len(free) > 1:
        raise MeshError(f"the mesh {asked} has more than one size of -1. Keep at most one.")
    if free and world_size is None:
        raise MeshError(f"the mesh {asked} leaves its size open. Replace -1 with a number.")
    if world_size is not None:
        if free and world_size % fixed == 0:
            named[free[0]] = world_size // fixed
        elif free or fixed != world_size:
            raise MeshError(
                f"the mesh {asked} needs {'a multiple of ' if free else ''}{fixed} ranks, but the "
                f"job has {world_size}. Give sizes that multiply to {world_size}, or start "
                f"{fixed} processes (torchrun --nproc-per-node {fixed})."
            )
    return {name: named[name] for name in AXES if name in named}


def searchable(sizes: Mapping[str, int]) -> dict[str, int]:
    """Check the sizes that a search is to keep. One of -1 is left to it."""
    fixed = {name: size for name, size in sizes.items() if size != -1 or name not in AXES}
    return resolve_sizes(fixed, None) if fixed else {}
