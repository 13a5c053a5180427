"""The mesh that `parallelize` uses when it is given none."""

from contextvars import ContextVar

from meshwright.errors import MeshError
from meshwright.job.process_mesh import ProcessMesh

_default: ContextVar[ProcessMesh | None] = ContextVar("default mesh", default=None)


def set_mesh(mesh: ProcessMesh | None) -> None:
    """Make `mesh` this thread's default. None clears it."""
    if not isinstance(mesh, ProcessMesh | None):
        raise MeshError(f"set_mesh got {mesh!r}. Give a ProcessMesh.")
    _default.set(mesh)


def get_mesh() -> ProcessMesh | None:
    """The mesh last given to `set_mesh`, if any."""
    return _default.get()


def mesh_or_default(mesh: ProcessMesh | None, caller: str) -> ProcessMesh:
    found = get_mesh() if mesh is None else mesh
    if not isinstance(found, ProcessMesh):
        raise MeshError(f"the mesh of {caller} is {found!r}. Pass a ProcessMesh, or call set_mesh.")
    return found
