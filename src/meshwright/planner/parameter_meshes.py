"""The mesh that stores a parameter, which takes in the meshes of all the stages that read it."""

from collections.abc import Sequence

from meshwright.errors import ShardingError
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import SUMMED, Layout, Placement, Split


def stacked(meshes: Sequence[Mesh]) -> Mesh | None:
    """Meshes of one shape that share no rank, as one mesh with a new first axis."""
    first, ranks = meshes[0], tuple(rank for mesh in meshes for rank in mesh.ranks)
    alike = all((mesh.names, mesh.shape) == (first.names, first.shape) for mesh in meshes)
    if not alike or len(set(ranks)) < len(ranks) or "pp" in first.names:
        return None
    return Mesh(("pp", *first.names), (len(meshes), *first.shape), ranks)


def layers(mesh: Mesh) -> list[Mesh]:
    """The meshes along the first axis."""
    size = len(mesh.ranks) // mesh.shape[0]
    starts = range(0, len(mesh.ranks), size)
    return [Mesh(mesh.names[1:], mesh.shape[1:], mesh.ranks[i : i + size]) for i in starts]


def on_all(meshes: Sequence[Mesh], placement: Placement) -> Layout:
    """One placement over every rank of meshes that do not stack."""
    ranks = tuple(sorted({rank for mesh in meshes for rank in mesh.ranks}))
    return Layout(Mesh(("all",), (len(ranks),), ranks), (placement,))


def can_train(gradient: Layout, mesh: Mesh) -> bool:
    """Whether a stage on `mesh` has the parameter, and its gradient there reaches every copy."""
    storing, summed = gradient.mesh, [placement == SUMMED for placement in gradient.placements]
    if storing == mesh or (storing.shape and mesh in layers(storing) and summed[0]):
        return True
    return bool(summed) and all(summed) and set(mesh.ranks) <= set(storing.ranks)


def seen_from(layout: Layout, mesh: Mesh, name: str) -> Layout:
    """A parameter's layout, or its gradient's, as a stage on `mesh` has it."""
    storing = layout.mesh
    if storing == mesh:
        return layout
    if storing.shape and mesh in layers(storing) and not isinstance(layout.placements[0], Split):
        return Layout(mesh, layout.placements[1:])
    uniform = len(set(layout.placements)) == 1 and not isinstance(layout.placements[0], Split)
    if uniform and set(mesh.ranks) <= set(storing.ranks):
        return Layout(mesh, layout.placements[:1] * len(mesh.shape))
    raise ShardingError(
        f"{name} is stored on the mesh {storing}, and this call uses it on {mesh}. Give "
        "`distribute` an example batch that uses it there too, or move it with `reshard`."
    )
