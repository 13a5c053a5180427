"""ZeRO in the user's own loop, where `shard_optimizer` splits each tensor along the data axis.

A run shards flat buckets instead. Here each state stays a distributed tensor with placements, so
that any optimizer works on it, and the user can read it. Tensors share a bucket only to travel.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from meshwright.dynamic.buckets import bucket_bytes
from meshwright.dynamic.shards import Piece, weight_prices
from meshwright.dynamic.tensors import MeshTensor, layout_of, mesh_of, name_of, shards_of
from meshwright.errors import MeshError, MeshwrightWarning, ShardingError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.layout import cuts
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout, Shape, Split
from meshwright.semi_auto.default_mesh import get_mesh
from meshwright.semi_auto.prefetching import Prefetcher


@dataclass(frozen=True)
class ShardingStage1:
    """Each rank along an axis keeps a part of the optimizer state, and updates that part.

    Args:
        sharding_mesh_dim: The axis, by name or by position.
        mesh: The mesh that a position refers to, and that of plain parameters. The default is
            `get_mesh()`, or else the parameters' own.
    """

    sharding_mesh_dim: str | int = "dp"
    mesh: ProcessMesh | None = None
    stage: ClassVar[int] = 1


class ShardingStage2(ShardingStage1):
    """As stage 1, and a rank keeps only its part of each gradient, as soon as that is computed."""

    stage = 2


class ShardingStage3(ShardingStage1):
    """As stage 2, and parameters stay in parts. They are gathered just ahead of their use."""

    stage = 3


def share_out(
    sharding: ShardingStage1, parameters: Sequence[Tensor]
) -> dict[Tensor, tuple[Layout, ProcessMesh]]:
    """Prepare the parameters for a stage, and give the layout of each one's optimizer state."""
    marked = [parameter for parameter in parameters if isinstance(parameter, MeshTensor)]
    default = sharding.mesh or get_mesh() or (mesh_of(marked[0]) if marked else None)
    if default is None:
        raise MeshError(
            f"{type(sharding).__name__} has no mesh, and no parameter is on one. "
            "Pass mesh=, or mark the model with shard_layer before building the optimizer."
        )
    name = sharding.sharding_mesh_dim
    if not isinstance(name, str):
        name = default.dim_names[default.axis_number(name)]
    if sharding.stage > 1 and len(marked) < len(parameters):
        warnings.warn(
            f"{type(sharding).__name__} shares out only the optimizer state of plain parameters. "
            "Mark the model with shard_layer before building the optimizer.",
            MeshwrightWarning,
            stacklevel=3,
        )

    found = {}
    for parameter in parameters:
        mesh = mesh_of(parameter) if isinstance(parameter, MeshTensor) else default
        try:
            axis = mesh.axis_number(name)
        except MeshError as error:
            raise ShardingError(f"cannot share out {name_of(parameter)}: {error}") from None
        own = Layout.replicated(mesh.grid)
        if isinstance(parameter, MeshTensor):
            own = layout_of(parameter).reduced()
        found[parameter] = (_cut_further(own, tuple(parameter.shape), axis), mesh)
    limit, prefetchers = bucket_bytes(map(shards_of, marked)), dict[Mesh, Prefetcher]()
    for parameter in marked:
        shards, (layout, mesh) = shards_of(parameter), found[parameter]
        shards.updated_in = layout
        if sharding.stage == 3:
            axis = mesh.axis_number(name)
            shards.replace(Piece(shards.read(layout).clone(), layout))
            shards.prices, shards.is_parameter = weight_prices(layout.mesh, axis), True
            shards.prefetched = prefetchers.setdefault(layout.mesh, Prefetcher(axis, limit))
    return found


def _cut_further(layout: Layout, shape: Shape, axis: int) -> Layout:
    """Split the free dimension that leaves the least on the fullest rank, or else each piece."""
    ranks = layout.mesh.shape[axis]
    if ranks == 1 or layout.placements[axis] != REPLICATED:
        return layout
    taken = {p.dim: p.cut for p in layout.placements if isinstance(p, Split)}
    options = [
        Split(dim, cuts.chunked(size, ranks))
        for dim, size in enumerate(shape)
        if dim not in taken and size > 1
    ]
    for dim, cut in taken.items() if not options else ():
        pieces = (min(piece, n - start) for n, piece in cut for start in range(0, n, piece))
        options.append(Split(dim, cuts.shortest(tuple(cuts.chunked(n, ranks)[0] for n in pieces))))
    options.sort(key=lambda split: cuts.largest_share(split.cut))
    return layout.along(axis, options[0]) if options else layout
