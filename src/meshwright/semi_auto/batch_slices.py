"""Cutting a batch into micro-batches, for a pipeline schedule in the user's own loop."""

import math
from typing import Any

from torch import Tensor

from meshwright import _torch
from meshwright.dynamic import reshard
from meshwright.dynamic.tensors import MeshTensor, shards_of
from meshwright.errors import BatchError
from meshwright.layout.placement import Layout, Split


def micro_batches_of(batch: Any, count: int) -> tuple[list[Any], list[float]]:
    """Batches of the same nesting, and each one's share of the rows.

    Where the sizes allow it, each takes the same stretch of every rank's rows, so nothing moves.
    Numbers, and tensors with one row or no dimension, go to every micro-batch whole.
    """
    leaves, structure = _torch.tree_flatten(batch)
    with_rows = [leaf for leaf in leaves if _has_rows(leaf)]
    sizes = sorted({len(tensor) for tensor in with_rows}) or [1]
    if len(sizes) > 1 or sizes[0] < count:
        raise BatchError(
            f"the tensors of the batch have {' and '.join(map(str, sizes))} rows, for {count} "
            "micro-batches. Give all of them one number of rows, which is at least n_microbatches."
        )
    rows, ranks = sizes[0], math.lcm(*map(_ranks_for_rows, with_rows))
    lengths = [rows // count + (micro < rows % count) for micro in range(count)]

    def part(leaf: Any, micro: int) -> Any:
        if not _has_rows(leaf) or count == 1:
            return leaf
        if rows % (ranks * count) == 0:
            found = leaf.unflatten(0, (ranks, count, -1)).select(1, micro).flatten(0, 1)
        else:
            found = leaf.narrow(0, sum(lengths[:micro]), lengths[micro])
        return _placed_like(found, leaf).clone()

    parts = [structure.unflatten([part(leaf, micro) for leaf in leaves]) for micro in range(count)]
    return parts, [length / rows for length in lengths]


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0 and len(leaf) != 1


def _cuts_rows(placement: object) -> bool:
    return isinstance(placement, Split) and placement.dim == 0


def _ranks_for_rows(tensor: Tensor) -> int:
    if not isinstance(tensor, MeshTensor):
        return 1
    layout = shards_of(tensor).layout
    return math.prod(n for n, p in zip(layout.mesh.shape, layout.placements) if _cuts_rows(p))


def _placed_like(part: Tensor, whole: Tensor) -> Tensor:
    if not isinstance(whole, MeshTensor):
        return part
    shards = shards_of(whole)
    wanted = tuple(0 if _cuts_rows(p) else p for p in shards.layout.placements)
    return reshard.move(
        part, Layout.chunked(shards.mesh, tuple(part.shape), wanted), shards.transport
    )
