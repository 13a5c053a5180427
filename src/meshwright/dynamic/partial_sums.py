"""Finishing the partial sums of many small tensors, such as gradients, with few all-reduces."""

import math
from collections.abc import Iterable, Sequence

import torch

from meshwright.comm.redistribute import redistribute
from meshwright.dynamic import lockstep
from meshwright.dynamic.shards import Piece, Shards
from meshwright.layout.placement import REPLICATED, Layout, Pending

BUCKET_BYTES = 32 << 20


def settle_together(tensors: Iterable[Shards]) -> None:
    """`Shards.settle` on each, with one all-reduce for many small tensors."""
    buckets: dict[tuple[Layout, torch.dtype], list[Shards]] = {}
    filled: dict[tuple[Layout, torch.dtype], int] = {}
    for root in dict.fromkeys(shards.root for shards in tensors):
        local, layout = root.piece
        if not layout.axes(Pending):
            continue
        flat = tuple(p if isinstance(p, Pending) else REPLICATED for p in layout.placements)
        key = (Layout(layout.mesh, flat), local.dtype)
        buckets.setdefault(key, []).append(root)
        # By global sizes, so that all ranks close a bucket at the same tensor.
        filled[key] = filled.get(key, 0) + math.prod(root.shape) * local.itemsize
        if filled[key] >= BUCKET_BYTES:
            _reduce(buckets.pop(key), key[0])
            del filled[key]
    for (layout, _), bucket in buckets.items():
        _reduce(bucket, layout)


def _reduce(bucket: Sequence[Shards], layout: Layout) -> None:
    shapes, labels = (hash(tuple(each)) for each in zip(*((r.shape, r.label) for r in bucket)))
    lockstep.of(bucket[0].transport).meet(shapes, labels, layout.mesh)
    terms = [root.piece.local for root in bucket]
    flat = torch.cat([term.reshape(-1) for term in terms])
    flat = redistribute(flat, (len(flat),), layout, layout.reduced(), bucket[0].transport)
    for root, term, total in zip(bucket, terms, flat.split([term.numel() for term in terms])):
        root.replace(Piece(total.view(term.shape), root.layout.reduced()))
