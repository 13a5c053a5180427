"""Fewer and larger chunks, for a checkpoint of a job in which ZeRO leaves each rank a sliver.

If 10,000 ranks wrote their own stretches, the index would list millions of chunks, and every rank
that loads it would have to read them all. So such a bucket is gathered, as it is in every step,
and its ranks share out pieces of a fixed size. The index then grows with the model alone.
"""

import math
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from meshwright.checkpoint.boxes import Box, boxes_of
from meshwright.runtime.buckets import Bucket
from meshwright.runtime.storage import Storage
from meshwright.runtime.store import Store

CHUNK_BYTES = 8 << 20
"""Loading reads and checks whole chunks, so larger ones would have a rank read far too much."""
FEW_RANKS = 32


def is_coalesced(bucket: Bucket) -> bool:
    shard_bytes = bucket.shard_size * bucket.types.master.itemsize
    return bucket.counts and len(bucket.sharers) > FEW_RANKS and shard_bytes < CHUNK_BYTES


def coalesced_boxes(
    store: Store, storage: Storage, shares: Mapping[str, Tensor | None], dtype: torch.dtype
) -> dict[str, list[Box]]:
    """What this rank writes of some of a bucket's parameters, or of one kind of their state.

    All the bucket's sharers call this with the same names. A share is None where it is empty.
    """
    bucket, transport = storage.bucket, store.transport
    ranks, position = len(bucket.sharers), bucket.sharers.index(transport.rank)
    flat = torch.empty(bucket.size, dtype=dtype, device=transport.device)
    own = flat[bucket.owned].zero_()
    for name, share in shares.items():
        if share is not None:
            storage.owned(own, name).copy_(share.detach())
    shards = flat.view(ranks, bucket.shard_size)
    transport.start(bucket.gather(), [own], dtype, into=shards)()
    found: dict[str, list[Box]] = {}
    for name in shares:
        plan, local = store.plans[name], storage.slot(flat, name)
        region, size = plan.stored.region(plan.shape, transport.rank), CHUNK_BYTES // dtype.itemsize
        widths = (math.prod(local.shape[dim:]) for dim in range(local.ndim + 1))
        size -= size % next(width for width in widths if 0 < width <= size)  # whole rows
        turn = (position - zlib.crc32(name.encode())) % ranks
        found[name] = [
            box
            for start in range(turn * size, local.numel(), ranks * size)
            for box in boxes_of(
                local.view(-1)[start : start + size].to("cpu", copy=True), region, start
            )
        ]
    return found
