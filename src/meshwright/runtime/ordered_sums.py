"""Reductions that add their terms in the order of the ranks, whatever the network is like.

NCCL picks its rings and trees by the hosts and links that it finds. Here each rank is sent the
terms of its own part of the result, which takes as many bytes as a ring does.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from meshwright.comm.transport import Collective, Transport, Wait


def depends_on_order(collective: Collective, dtype: torch.dtype) -> bool:
    is_sum = collective.reduces and collective.reduction == "sum"
    return is_sum and len(collective.to) > 2 and (dtype.is_floating_point or dtype.is_complex)


def start_ordered(transport: Transport, collective: Collective, tensors: Sequence[Tensor]) -> Wait:
    group, dtype, is_whole = collective.to, tensors[0].dtype, collective.kind == "all_reduce"
    parts = tensors[0].reshape(-1).tensor_split(len(group)) if is_whole else tensors
    shapes = tuple(tuple(part.shape) for part in parts)
    own = (shapes[group.index(transport.rank)],)
    wait = transport.start(
        Collective("all_to_all", group, group, shapes, own * len(group)), parts, dtype
    )

    def finish() -> list[Tensor]:
        first, *others = wait()
        total = reduce(torch.add, others, first.to(torch.promote_types(dtype, torch.float32))).to(
            dtype
        )
        if not is_whole:
            return [total]
        gathered = transport.start(
            Collective("all_gather", group, group, own, shapes), [total], dtype
        )
        return [torch.cat(gathered()).view(collective.received[0])]

    return finish
