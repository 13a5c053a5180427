"""`embedding_bag`, written as an embedding and a sum over each bag, so the table may be split."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import outside_dispatch_modes
from meshwright.rules.decompositions.context import Context, Table
from meshwright.rules.decompositions.reductions import wide

aten = torch.ops.aten
BAGS = Table()
_MEAN, _MAX = 1, 2  # torch's codes for the modes


@dataclass(frozen=True)
class _Bags:
    """Equal bags, as ids of two dimensions give, are a reshape. That keeps a batch's rows apart.

    Attributes:
        length: That of every bag, if it is known to be the same.
    """

    ids: Tensor
    offsets: Tensor
    length: int | None

    @classmethod
    def of(cls, context: Context, ids: Tensor, offsets: Tensor) -> "_Bags":
        known, (length, rest) = context.numbers(offsets), divmod(len(ids), len(offsets))
        equal = [bag * length for bag in range(len(offsets))]
        with outside_dispatch_modes():
            are_equal = known is not None and not rest and known.tolist() == equal
        return cls(ids, offsets, length if are_equal else None)

    def of_each_id(self) -> Tensor:
        places = torch.arange(len(self.ids), device=self.ids.device, dtype=self.offsets.dtype)
        return (torch.searchsorted(self.offsets, places, right=True) - 1).clamp(min=0)

    def summed(self, terms: Tensor) -> Tensor:
        """From a row for each id to a row for each bag."""
        shape = (len(self.offsets), terms.shape[1])
        if self.length is None:
            return terms.new_zeros(shape).index_add(0, self.of_each_id(), terms)
        return terms.reshape(shape[0], self.length, shape[1]).sum(1)

    def spread(self, rows: Tensor) -> Tensor:
        """From a row for each bag to a row for each id."""
        if self.length is None:
            return rows.index_select(0, self.of_each_id())
        return rows.unsqueeze(1).expand(-1, self.length, -1).flatten(0, 1)

    def counted(self, padding: int) -> Tensor:
        return (self.ids != padding).unsqueeze(1)

    def sizes(self, padding: int) -> Tensor:
        return self.summed(self.counted(padding).long())


def _is_served(ids: Tensor, offsets: Tensor, bags: int, mode: int, *unusual: bool) -> bool:
    """Both passes must answer alike, since torch's backward kernel reads what its forward left."""
    is_plain = ids.ndim == 1 and ids.numel() > 0 and len(offsets) == bags > 0
    return is_plain and mode != _MAX and not any(unusual)


@BAGS.of("_embedding_bag.default", "_embedding_bag_forward_only.default")
def embedding_bag(
    context: Context,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> Any:
    if not _is_served(ids, offsets, len(offsets) - has_last_offset, mode, by_frequency, sparse):
        return NotImplemented
    bags = _Bags.of(context, ids, offsets)
    if bags.length is None:
        ends = torch.cat([offsets[1:], offsets.new_full((1,), len(ids))])
        context.require_none(
            (offsets > ends) | (offsets[0] != 0),
            f"the bags are out of order. Let their offsets rise from 0 to at most {len(ids)}.",
        )
    terms = wide(aten.embedding(table, ids))
    terms = terms if weights is None else terms * weights.unsqueeze(1)
    total, sizes = bags.summed(torch.where(bags.counted(padding), terms, 0)), bags.sizes(padding)
    result = total / sizes.clamp(min=1) if mode == _MEAN else total
    saved = (bags.of_each_id(), sizes.squeeze(1), sizes.squeeze(1))
    return result.to(table.dtype), *(tensor.to(ids.dtype) for tensor in saved)


@BAGS.of("_embedding_bag_backward.default")
def embedding_bag_backward(
    context: Context, gradient: Tensor, ids: Tensor, offsets: Tensor, *rest: Any
) -> Any:
    rows, by_frequency, mode, sparse, weights = rest[3:8]
    padding = rest[8] if len(rest) > 8 else -1
    if not _is_served(ids, offsets, len(gradient), mode, by_frequency, sparse):
        return NotImplemented
    bags, shares = _Bags.of(context, ids, offsets), wide(gradient)
    terms = bags.spread(shares / bags.sizes(padding).clamp(min=1) if mode == _MEAN else shares)
    terms = terms if weights is None else terms * weights.unsqueeze(1)
    return aten.embedding_dense_backward(terms, ids, rows, padding, False).to(gradient.dtype)


@BAGS.of("_embedding_bag_per_sample_weights_backward.default")
def weights_backward(
    context: Context,
    gradient: Tensor,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    bag_of_each_id: Tensor,
    mode: int,
    padding: int = -1,
) -> Any:
    if not _is_served(ids, offsets, len(gradient), mode):
        return NotImplemented
    bags = _Bags.of(context, ids, offsets)
    products = bags.spread(wide(gradient)) * aten.embedding(table, ids)
    return torch.where(bags.counted(padding), products, 0).sum(1).to(gradient.dtype)
