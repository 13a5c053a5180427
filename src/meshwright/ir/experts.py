"""Products in which each row has a matrix of its own: that of the expert which its id names.

In a Graph they are *routed*. Rows keep their order, so the shapes do not depend on the routing, and
no row is dropped. An id that names no expert gives zeros. The compiler turns them into *grouped*
products, of rows that are sorted by expert once for all the products of a layer.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from meshwright.backends import grouped_matmul
from meshwright.backends.async_copies import upload
from meshwright.backends.registry import backend_of

ROUTED_MM, ROUTED_OUTER = "mw.routed_mm", "mw.routed_outer"
SORT, GROUPED_MM, GROUPED_OUTER = "mw.sort_by_expert", "mw.grouped_mm", "mw.grouped_outer"


@cache
def _table(groups: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(torch.tensor(groups, dtype=torch.int32, device="cpu"), device)


@torch.library.custom_op("meshwright::sort_by_expert", mutates_args=())
def _sort(ids: Tensor, groups: Sequence[int], count: int) -> tuple[Tensor, Tensor, Tensor]:
    experts, device = len(groups) - 1, ids.device
    named = torch.where((ids >= 0) & (ids < experts), ids, experts)
    keys, order = _table(tuple(groups), device).index_select(0, named).sort(stable=True)
    inverse = torch.empty_like(order).index_copy_(0, order, torch.arange(len(ids), device=device))
    each = torch.arange(count, dtype=torch.int32, device=device)
    return order, inverse, torch.searchsorted(keys, each, right=True, out_int32=True)


@_sort.register_fake
def _(ids: Tensor, groups: Sequence[int], count: int) -> tuple[Tensor, Tensor, Tensor]:
    order, inverse = (ids.new_empty(ids.shape, dtype=torch.int64) for _ in range(2))
    return order, inverse, ids.new_empty(count, dtype=torch.int32)


def sort_by_expert(ids: Tensor, groups: Sequence[int], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order of the rows by group, its inverse, and where each of the `count` groups ends.

    `groups` has each expert's group, and then that of the ids which name no expert.
    """
    return _sort(ids, groups, count)


def _of_part(matrices: Tensor, ends: Tensor, part: int) -> Tensor:
    size = ends.shape[0] - 1
    return matrices[part * size : (part + 1) * size]


@torch.library.custom_op("meshwright::grouped_mm", mutates_args=())
def _grouped_mm(x: Tensor, weights: Tensor, ends: Tensor, part: int, kernel: str) -> Tensor:
    return grouped_matmul.product(kernel, x.contiguous(), _of_part(weights, ends, part), ends)


_grouped_mm.register_fake(lambda x, weights, *_: x.new_empty(x.shape[0], weights.shape[2]))


def grouped_mm(
    x: Tensor, weights: Tensor, ends: Tensor, part: int, _parts: int, kernel: str = "aten"
) -> Tensor:
    """For sorted rows, of the experts in one of the equal parts of `weights`."""
    result = _grouped_mm(x, weights, ends, part, kernel)
    if not backend_of(x.device.type).is_asynchronous:
        return result
    rows = torch.arange(x.shape[0], device=x.device)  # Compiled, this joins the next kernel.
    return torch.where((rows < ends[-2])[:, None], result, 0)


def grouped_outer_into(kernel: str, total: Tensor, operands: Sequence[Tensor], add: bool) -> None:
    """`operands` are an x, a y and their ends for each part of the experts."""
    for part in range(len(operands) // 3):
        x, y, ends = operands[3 * part : 3 * part + 3]
        own = _of_part(total, ends, part)
        grouped_matmul.outer_into(kernel, own, x.contiguous(), y.contiguous(), ends, add)


def _blank_outer(operands: Sequence[Tensor], experts: int, kernel: str) -> Tensor:
    return operands[0].new_empty(experts, operands[0].shape[1], operands[1].shape[1])


@torch.library.custom_op("meshwright::grouped_outer", mutates_args=())
def _grouped_outer(operands: Sequence[Tensor], experts: int, kernel: str) -> Tensor:
    total = _blank_outer(operands, experts, kernel)
    grouped_outer_into(kernel, total, operands, add=False)
    return total


_grouped_outer.register_fake(_blank_outer)


def grouped_outer(operands: Sequence[Tensor], experts: int, kernel: str = "aten") -> Tensor:
    return _grouped_outer(list(operands), experts, kernel)


@torch.library.custom_op("meshwright::routed_mm", mutates_args=())
def routed_mm(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Row i of the result is `x[i] @ weights[ids[i]]`."""
    order, inverse, ends = _sort(ids, [*range(len(weights) + 1)], len(weights) + 1)
    return grouped_mm(x.index_select(0, order), weights, ends, 0, 1).index_select(0, inverse)


@torch.library.custom_op("meshwright::routed_outer", mutates_args=())
def routed_outer(x: Tensor, y: Tensor, ids: Tensor, experts: int) -> Tensor:
    """Matrix e of the result is `x[ids == e].T @ y[ids == e]`."""
    order, _, ends = _sort(ids, [*range(experts + 1)], experts + 1)
    return grouped_outer([x.index_select(0, order), y.index_select(0, order), ends], experts)


routed_mm.register_fake(lambda x, weights, ids: x.new_empty(x.shape[0], weights.shape[2]))
routed_outer.register_fake(lambda x, y, ids, experts: x.new_empty(experts, x.shape[1], y.shape[1]))


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, ids = ctx.saved_tensors
    wants_x, wants_weights, _ = ctx.needs_input_grad
    of_x = routed_mm(gradient, weights.mT, ids) if wants_x else None
    if not wants_weights:
        return of_x, None, None
    if weights.mT.is_contiguous():  # so that the gradient lies as its weight is stored
        return of_x, routed_outer(gradient, x, ids, len(weights)).mT, None
    return of_x, routed_outer(x, gradient, ids, len(weights)), None


routed_mm.register_autograd(_gradients, setup_context=_keep)
