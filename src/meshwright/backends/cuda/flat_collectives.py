"""An exchange within a group as one call on flat buffers, which is what NCCL is fast at.

Pieces of unequal sizes are padded to the largest for an all-gather or a reduce-scatter. Sent one by
one, they would open a connection between every two ranks of the group.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.comm.transport import Collective, Pieces
from meshwright.layout.placement import Shape

T = TypeVar("T")
OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# torch 2.13 renamed these two, and warns of their old names.
_ALL_GATHER, _REDUCE_SCATTER = (
    ("all_gather_single", "reduce_scatter_single")
    if hasattr(dist, "all_gather_single")
    else ("all_gather_into_tensor", "reduce_scatter_tensor")
)


def start(
    collective: Collective, tensors: Pieces, into: Pieces | None, group: Any
) -> tuple[Any, Callable[[], list[Tensor]]]:
    """The work to wait for, and what then gives the results."""
    members = sorted(collective.to)
    in_order = collective.to == tuple(members)

    def ordered(items: Sequence[T]) -> Sequence[T]:
        """As the process group has its ranks."""
        return items if in_order else [*map(dict(zip(collective.to, items)).__getitem__, members)]

    if collective.kind == "reduce_scatter":
        rows = _rows(tensors if isinstance(tensors, Tensor) and in_order else ordered([*tensors]))
        total, op = rows.new_empty(rows.shape[1]), OPS[collective.reduction]
        work = getattr(dist, _REDUCE_SCATTER)(total, rows.view(-1), op, group, async_op=True)
        return work, lambda: collective.combine([_piece(total, collective.received[0])], into)

    shapes, own = ordered(collective.received), tensors[0]
    if collective.kind == "all_gather" and isinstance(into, Tensor) and in_order:
        work = getattr(dist, _ALL_GATHER)(into.view(-1), own.reshape(-1), group, async_op=True)
        return work, list
    if collective.kind == "all_gather":
        rows = own.new_empty(len(members), max(map(math.prod, shapes)))
        sent = _rows([own], rows.shape[1]).view(-1)
        work = getattr(dist, _ALL_GATHER)(rows.view(-1), sent, group, async_op=True)
        arrived = rows.unbind()
    else:
        going, coming = ordered([*tensors]), list(map(math.prod, shapes))
        flat = _joined([*into]) if into is not None and in_order else own.new_empty(sum(coming))
        sizes = [piece.numel() for piece in going]
        work = dist.all_to_all_single(flat, _joined(going), coming, sizes, group, async_op=True)
        arrived = flat.split(coming)
    pieces = dict(zip(members, map(_piece, arrived, shapes)))
    return work, lambda: collective.combine([pieces[rank] for rank in collective.sources], into)


def _piece(flat: Tensor, shape: Shape) -> Tensor:
    return flat[: math.prod(shape)].view(shape)


def _rows(pieces: Pieces, width: int = 0) -> Tensor:
    """A contiguous matrix with a row for each piece, which zeros fill to at least `width`."""
    if isinstance(pieces, Tensor):
        return pieces.contiguous().view(len(pieces), -1)
    sizes = {piece.numel() for piece in pieces}
    if sizes == {width := max(width, *sizes)}:
        return _joined(pieces).view(len(pieces), width)
    rows = pieces[0].new_zeros(len(pieces), width)
    for row, piece in zip(rows, pieces):
        _piece(row, tuple(piece.shape)).copy_(piece)
    return rows


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    """The pieces end to end. It is a view where they lie like that already."""
    first = pieces[0]
    end = first.storage_offset()
    for piece in pieces:
        follows = piece.untyped_storage() is first.untyped_storage() and piece.is_contiguous()
        if not follows or piece.storage_offset() != end:
            return torch.cat([piece.reshape(-1) for piece in pieces])
        end += piece.numel()
    return first.as_strided((end - first.storage_offset(),), (1,))
