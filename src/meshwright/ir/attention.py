"""Attention as one operation, whose fused kernel is chosen once the device is known.

Tensors are `(batch, heads, length, width)`. Keys and values may have fewer heads than queries.
The forward also gives the log-sum-exp of each row of scores, which the backward needs.

Where the queries are some of a causal sequence's rows, `causal` has their positions.
"""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from meshwright.backends.registry import backend_of
from meshwright.layout.cuts import Runs


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool | Runs, scale: float
) -> tuple[Tensor, Tensor]:
    if not isinstance(causal, bool):
        return _forward_in_runs(q, k, v, causal, scale)
    q, k, v = map(_dense_rows, (q, k, v))
    return backend_of(q.device.type).attention(q, k, v, _bias(mask, q), causal, scale)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    causal: bool | Runs,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if not isinstance(causal, bool):
        return _backward_in_runs(grad, q, k, v, out, lse, causal, scale)
    operands = *map(_dense_rows, (grad, q, k, v, out)), lse, _bias(mask, q)
    return backend_of(q.device.type).attention_backward(*operands, causal, scale)


def _tiles(runs: Runs, keys: int) -> Iterator[tuple[slice, list[tuple[slice, bool]]]]:
    """Each run of rows sees all the keys before it, and its own causally. No other is touched."""
    offset = 0
    for start, stop in runs:
        spans = ((0, min(start, keys), False), (start, min(stop, keys), True))
        yield slice(offset, offset + stop - start), [(slice(a, b), c) for a, b, c in spans if a < b]
        offset += stop - start


def _forward_in_runs(
    q: Tensor, k: Tensor, v: Tensor, runs: Runs, scale: float
) -> tuple[Tensor, Tensor]:
    outs, lses = [], []
    for rows, spans in _tiles(runs, k.shape[2]):
        parts = [
            forward(q[:, :, rows], k[:, :, at], v[:, :, at], None, c, scale) for at, c in spans
        ]
        lses.append(lse := reduce(torch.logaddexp, (own for _, own in parts)))
        terms = (out * (own - lse).exp().unsqueeze(-1) for out, own in parts)
        outs.append(reduce(torch.add, terms).to(q.dtype).transpose(1, 2))
    return torch.cat(outs, 1).transpose(1, 2), torch.cat(lses, 2)


def _backward_in_runs(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    runs: Runs,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
    for rows, spans in _tiles(runs, k.shape[2]):
        own_grad, own_q, own_out, own_lse = (x[:, :, rows] for x in (grad, q, out, lse))
        for at, causal in spans:
            operands = (own_grad, own_q, k[:, :, at], v[:, :, at], own_out, own_lse)
            terms = backward(*operands, None, causal, scale)
            for total, place, term in zip((dq, dk, dv), (rows, at, at), terms):
                total[:, :, place] += term
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)


def _dense_rows(tensor: Tensor) -> Tensor:
    step = backend_of(tensor.device.type).row_alignment
    starts = (tensor.storage_offset(), *tensor.stride()[:-1])
    aligned = tensor.shape[-1] % step or not any(n % step for n in starts)
    if aligned and tensor.stride(-1) == 1 and all(tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _bias(mask: Tensor | None, q: Tensor) -> Tensor | None:
    if mask is None or mask.dtype == q.dtype:
        return mask
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).to(q.dtype)
