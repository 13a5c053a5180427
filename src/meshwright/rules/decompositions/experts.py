"""Torch's grouped matrix products, written with our products that have an expert for each row."""

from typing import Any

import torch
from torch import Tensor

from meshwright.ir import experts
from meshwright.ir.call import TensorType
from meshwright.rules.decompositions.context import Context, Table

EXPERTS = Table()


@EXPERTS.of("routed_mm")
def _routed_mm(context: Context, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    result = TensorType((len(x), weights.shape[2]), x.dtype)
    return context.emit(experts.ROUTED_MM, (x, weights, ids, ((0, len(weights)),)), [result])[0]


@EXPERTS.of("routed_outer")
def _routed_outer(context: Context, x: Tensor, y: Tensor, ids: Tensor, count: int) -> Tensor:
    result = TensorType((count, x.shape[1], y.shape[1]), x.dtype)
    return context.emit(experts.ROUTED_OUTER, (x, y, ids, ((0, count),)), [result])[0]


@EXPERTS.of("_grouped_mm")
def _grouped_mm(
    context: Context,
    a: Tensor,
    b: Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> Any:
    """Torch's form, for rows that are sorted by expert, and the gradient of its weights."""
    if offs is None or bias is not None or out_dtype not in (None, a.dtype) or a.ndim != 2:
        return NotImplemented
    rows = len(a) if b.ndim == 3 else len(b)
    ids = (torch.arange(rows, device=offs.device)[:, None] >= offs).sum(1)
    if b.ndim == 3:
        return _routed_mm(context, a, b, ids)
    return _routed_outer(context, a.T, b, ids, len(offs))
