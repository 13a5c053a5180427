"""Checking that the ranks which hold the same part of a tensor hold the same bits."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.comm.transport import digest
from meshwright.layout.placement import Split
from meshwright.runtime.store import Store

_ROW, _ROWS_AT_ONCE = 1 << 16, 128
_TERM_BITS = 40
"""Leaves room in 64 bits for the terms of millions of ranks."""
_INTEGERS = {1: torch.int8, 2: torch.int16}
_RANKS_NAMED = 8


def find_drift(
    store: Store, states: Mapping[str, Mapping[str, Any]], whole: Collection[str]
) -> str | None:
    """Name a weight or an optimizer state whose replicas differ. Every rank gets the same answer.

    For each parameter, every replica adds its checksum to a sum over all ranks, and the first one
    takes its own away once for each replica. So one all-reduce, with a number for each parameter,
    gives zeros unless something differs. The states of the parameters in `whole` are on all ranks.
    """
    transport = store.transport
    if transport.world_size == 1:
        return None
    checksum, terms, held = Checksum(), [], []
    for name, plan in store.plans.items():
        bucket, layout, share = store.storage_of[name].bucket, plan.stored, store.share(name)
        state = {
            f'the optimizer\'s "{key}" of {name}': entry
            for key, entry in states.get(name, {}).items()
            if isinstance(entry, Tensor)
        }
        shards = math.prod(layout.mesh.shape[axis] for axis in layout.axes(Split))
        count = len(layout.mesh.ranks) // shards // len(bucket.sharers) if share.numel() else 1
        part = (
            layout.region(plan.shape, transport.rank),
            store.storage_of[name].bucket.owned_range(name),
        )
        sets: list[tuple[Any, dict[str, Tensor], int, bool]] = [
            (part, {name: share} | ({} if name in whole else state), count, bucket.counts)
        ]
        if name in whole:
            sets.append(((), state, transport.world_size, transport.rank == 0))
        for which, tensors, replicas, is_first in sets:
            sums = {label: checksum(t) for label, t in tensors.items()} if replicas > 1 else {}
            term = digest((which, sorted(sums.items()))) % (1 << _TERM_BITS) if sums else 0
            terms.append(term * (1 - replicas * is_first))
            held.append((which, sums) if replicas > 1 else None)
    own = torch.tensor(terms, dtype=torch.int64, device="cpu").to(transport.device)
    totals = transport.all_reduce(own)
    wrong = next((position for position, total in enumerate(totals.tolist()) if total), None)
    if wrong is None:
        return None
    return transport.broadcast_object(_explained(transport.gather_object(held[wrong])))


def _explained(by_rank: Sequence[tuple[Any, dict[str, int]] | None]) -> str | None:
    replicas: dict[Any, dict[int, dict[str, int]]] = {}
    for rank, held in enumerate(by_rank):
        if held is not None:
            replicas.setdefault(held[0], {})[rank] = held[1]
    for sums in replicas.values():
        first = min(sums)
        for label in dict.fromkeys(label for each in sums.values() for label in each):
            if others := [r for r in sums if sums[r].get(label) != sums[first].get(label)]:
                named = ", ".join(map(str, others[:_RANKS_NAMED]))
                more = f" and {len(others) - _RANKS_NAMED} more" * (len(others) > _RANKS_NAMED)
                ranks = "ranks" if len(others) > 1 else "rank"
                return f"{label} on {ranks} {named}{more} differs from its replica on rank {first}"
    return None


class Checksum:
    """A tensor's bits as integers, each times an odd number of its own, summed on its device.

    A plain sum would miss one element that was rounded up beside another that was rounded down.
    """

    def __init__(self) -> None:
        self._factors: dict[torch.device, Tensor] = {}

    def __call__(self, tensor: Tensor) -> int:
        if tensor.device not in self._factors:
            generator = torch.Generator().manual_seed(0)
            drawn = torch.randint(1 << 30, (_ROW,), generator=generator, device="cpu")
            self._factors[tensor.device] = (2 * drawn + 1).to(tensor.device)
        factors, flat = self._factors[tensor.device], tensor.detach().reshape(-1).contiguous()
        if not len(flat):
            return 0
        bits = flat.view(_INTEGERS.get(flat.element_size(), torch.int32))
        full = len(bits) // _ROW * _ROW
        blocks = (*bits[:full].view(-1, _ROW).split(_ROWS_AT_ONCE), bits[None, full:])
        sums = [(block * factors[: block.shape[1]]).sum(1) for block in blocks]
        return digest(torch.cat(sums).tolist())
