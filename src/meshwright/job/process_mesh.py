"""`ProcessMesh`, the mesh that users hold: a grid of ranks that is joined to a running job."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from meshwright.comm.transport import Transport
from meshwright.errors import MeshError, UnsupportedError
from meshwright.job.current import current_size, current_transport
from meshwright.job.process_transport import ProcessTransport
from meshwright.job.unmarked import marks_are_off
from meshwright.layout.mesh import Mesh, resolve_sizes


class ProcessMesh:
    """Ranks of the job on a grid with named axes.

    Every rank of the job makes every mesh, also those that it is not part of. The first one
    starts the process group.

    Args:
        mesh: A nested list or array of distinct ranks, in any order.
        dim_names: A name for each axis. The default is `d0`, `d1`, ...

    Attributes:
        grid: The mesh as a plain value, which is all that the planner and the compiler see.
        transport: This rank's connection to the others.
    """

    grid: Mesh
    transport: Transport

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        self.grid = _checked_grid(mesh, dim_names, current_size())
        self.transport = current_transport()
        self.open_groups()

    @classmethod
    def of(cls, grid: Mesh, transport: Transport) -> "ProcessMesh":
        mesh = cls.__new__(cls)
        mesh.grid, mesh.transport = grid, transport
        return mesh

    def open_groups(self) -> None:
        self.transport.open_groups(
            group for axis in range(self.ndim) for group in self.grid.groups(axis)
        )

    @property
    def rank(self) -> int:
        """This process's rank in the job."""
        return self.transport.rank

    @property
    def is_main(self) -> bool:
        """True on rank 0 of the job alone: the place to print and to write files."""
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        """This process's device."""
        return self.transport.device

    @property
    def shape(self) -> list[int]:
        return list(self.grid.shape)

    @property
    def ndim(self) -> int:
        return len(self.grid.shape)

    @property
    def dim_names(self) -> list[str]:
        return list(self.grid.names)

    @property
    def process_ids(self) -> list[int]:
        """The ranks, in row-major order."""
        return list(self.grid.ranks)

    @property
    def mesh(self) -> np.ndarray:
        """The ranks, as an array of the mesh's shape."""
        return np.array(self.grid.ranks).reshape(self.grid.shape)

    def axis_number(self, dim: str | int | None) -> int:
        names = self.grid.names
        if dim is None and len(names) == 1:
            return 0
        if isinstance(dim, int) and -len(names) <= dim < len(names):
            return dim % len(names)
        for name in (dim, {"mp": "tp", "tp": "mp", "sep": "cp", "cp": "sep"}.get(str(dim))):
            if name in names:
                return names.index(name)
        raise MeshError(f"the mesh {self.grid} has no axis {dim!r}. Name one of {list(names)}.")

    def get_dim_size(self, dim: str | int) -> int:
        return self.grid.shape[self.axis_number(dim)]

    def get_rank_by_dim_and_process_id(self, dim: str | int, process_id: int) -> int:
        """The coordinate of a rank along an axis, or -1 if it is not in the mesh."""
        axis = self.axis_number(dim)
        return self.grid.coordinate(process_id)[axis] if process_id in self.grid else -1

    def get_group(self, dim_name: str | int | None = None) -> Any:
        """The torch process group along an axis through this rank; None outside the mesh."""
        axis = self.axis_number(dim_name)
        if not isinstance(self.transport, ProcessTransport):
            raise UnsupportedError("a simulated mesh has no process groups. Start real processes.")
        self.open_groups()
        if self.rank not in self.grid:
            return None
        return self.transport.group(self.grid.group(self.rank, axis))

    def get_submesh_with_dim(self, dim_name: str) -> "ProcessMesh | None":
        """The mesh of one axis through this rank; None outside the mesh."""
        axis = self.axis_number(dim_name)
        if self.rank not in self.grid:
            return None
        return self._part(np.array(self.grid.group(self.rank, axis)), [self.grid.names[axis]])

    def get_mesh_with_dim(self, dim_name: str, index: int | None = None) -> "ProcessMesh":
        """The mesh with that axis moved to the front, or with `index` its slice along that axis."""
        axis = self.axis_number(dim_name)
        names = self.dim_names
        names.insert(0, names.pop(axis))
        moved = self._part(np.moveaxis(self.mesh, axis, 0), names)
        return moved if index is None else moved[index]

    def __getitem__(self, index: Any) -> "ProcessMesh":
        """A sub-mesh. An integer removes its axis, and a slice keeps it.

        The name of an axis gives the mesh along it through this rank.
        """
        if isinstance(index, str):
            if (line := self.get_submesh_with_dim(index)) is None:
                raise MeshError(
                    f'rank {self.rank} is not in the mesh {self.grid}, so it has no ["{index}"] '
                    "of it. Use get_submesh_with_dim, which gives None there."
                )
            return line
        keys = index if isinstance(index, tuple) else (index,)
        if len(keys) > self.ndim or not all(isinstance(k, int | np.integer | slice) for k in keys):
            raise MeshError(
                f"cannot index the mesh {self.grid} with {index!r}. "
                f"Give at most {self.ndim} integers or slices, or the name of an axis."
            )
        ranks = self.mesh[keys]
        dropped = [axis for axis, key in enumerate(keys) if not isinstance(key, slice)]
        names = [name for axis, name in enumerate(self.grid.names) if axis not in dropped]
        return self._part(np.atleast_1d(ranks), names or self.dim_names[-1:])

    def _part(self, ranks: np.ndarray, names: Sequence[str]) -> "ProcessMesh":
        return self.of(_checked_grid(ranks, names, self.transport.world_size), self.transport)

    def __contains__(self, rank: int) -> bool:
        return rank in self.grid

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and self.grid == other.grid

    def __hash__(self) -> int:
        return hash(self.grid)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProcessMesh":
        return self

    def __repr__(self) -> str:
        return f"ProcessMesh({self.mesh.tolist()}, dim_names={self.dim_names})"


def init_mesh(**sizes: int) -> ProcessMesh:
    """Join the job, and lay all of its ranks out on the axes `pp`, `dp`, `ep`, `cp` and `tp`.

    Each axis is optional, one size may be -1, and the sizes multiply to the number of ranks.
    `mp` is accepted for `tp`. With no launcher the job is this process alone.
    """
    mesh = ProcessMesh.of(Mesh.of(resolve_sizes(sizes, current_size())), current_transport())
    if not marks_are_off() and (found := mesh.transport.disagreement(str(mesh.grid))):
        raise MeshError(
            "rank 0 asks for the mesh {} and rank {} for {}. "
            "Give every rank the same sizes.".format(*found)
        )
    mesh.open_groups()
    return mesh


def _checked_grid(mesh: Any, dim_names: Sequence[str] | None, world_size: int) -> Mesh:
    try:
        ranks = np.array(mesh)
    except ValueError:
        ranks = np.array([])
    if ranks.ndim == 0 or ranks.size == 0 or ranks.dtype.kind not in "iu":
        raise MeshError(
            f"{mesh!r} is not a mesh. Give ranks as nested lists of equal lengths, "
            "such as [[0, 1], [2, 3]]."
        )
    flat = ranks.ravel().tolist()
    for rank, times in Counter(flat).items():
        if times > 1:
            raise MeshError(f"the mesh {ranks.tolist()} names rank {rank} twice. Name it once.")
        if not 0 <= rank < world_size:
            raise MeshError(
                f"the mesh {ranks.tolist()} names rank {rank}, but the job has the ranks 0 to "
                f"{world_size - 1}. Use those, or start more processes with torchrun."
            )
    names = [f"d{axis}" for axis in range(ranks.ndim)] if dim_names is None else list(dim_names)
    if isinstance(dim_names, str) or len(names) != ranks.ndim or len(set(names)) != len(names):
        raise MeshError(
            f"the mesh {ranks.tolist()} has {ranks.ndim} axes, and dim_names is {dim_names!r}. "
            "Give a list with a different name for each axis."
        )
    return Mesh(tuple(names), ranks.shape, tuple(flat))
