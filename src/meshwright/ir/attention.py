"""Attention as one operation, whose fused kernel is chosen once the device is known.

Tensors are `(batch, heads, length, width)`. Keys and values may have fewer heads than queries.
The forward also gives the log-sum-exp of each row of scores, which the backward needs.

Where the queries are some of a causal sequence's rows, `causal` has their positions.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.backends.cpu.matmul import in_fp32
from meshwright.layout.cuts import Runs

aten = torch.ops.aten
_SHORT = 192


def is_better_in_fp32(q: Tensor) -> bool:
    """Of the backward on a CPU. For short sequences its tiles are too small for 16-bit products."""
    return q.dtype.itemsize == 2 and q.shape[2] < _SHORT


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool | Runs, scale: float
) -> tuple[Tensor, Tensor]:
    if not isinstance(causal, bool):
        return _forward_in_runs(q, k, v, causal, scale)
    q, k, v = map(_dense_rows, (q, k, v))
    if q.device.type != "cuda":
        return aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, causal, attn_mask=_bias(mask, q), scale=scale
        )
    if _flash_fits(q, k, mask, causal):
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
    if not _efficient_fits(q):
        return unfused_forward(q, k, v, mask, causal, scale)
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(
        q, _repeat(k, q), _repeat(v, q), _aligned_bias(mask, q, k), True, 0.0, causal, scale=scale
    )
    return out, lse[..., : q.shape[2]]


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
    grad, q, k, v, out = map(_dense_rows, (grad, q, k, v, out))
    if q.device.type != "cuda":
        kernel: Any = aten._scaled_dot_product_flash_attention_for_cpu_backward
        kernel = partial(in_fp32, kernel) if is_better_in_fp32(q) else kernel
        return kernel(grad, q, k, v, out, lse, 0.0, causal, attn_mask=_bias(mask, q), scale=scale)
    # Without dropout, the kernels never read their random state.
    if _flash_fits(q, k, mask, causal):
        seed, offset = (q.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
        lengths = (None, None, q.shape[2], k.shape[2])
        return aten._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, out, lse.contiguous(), *lengths, 0.0, causal, seed, offset, scale=scale
        )
    if not _efficient_fits(q):
        return unfused_backward(grad, q, k, v, out, lse, mask, causal, scale)
    unused = q.new_empty((), dtype=torch.int64)
    lse = F.pad(lse, (0, -q.shape[2] % 32), value=torch.inf).contiguous()
    # The kernel takes for granted that `out` lies as its forward left it: heads inside rows.
    grad, out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (grad, out))
    operands = (grad, q, _repeat(k, q), _repeat(v, q), _aligned_bias(mask, q, k), out, lse)
    dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
        *operands, unused, unused, 0.0, [True, True, True, False], causal, scale=scale
    )
    return dq, _fold(dk, k), _fold(dv, v)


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


def unfused_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """For the types and widths that no CUDA kernel takes."""
    scores = _scores(q, k, mask, causal, scale)
    lse = scores.logsumexp(-1)
    lse = torch.where(lse == -torch.inf, 0, lse)  # a row with no key gives zeros
    return _weights(scores, lse).to(v.dtype) @ _repeat(v, q), lse


def unfused_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    weights = _weights(_scores(q, k, mask, causal, scale), lse)
    spread = grad @ _repeat(v, q).mT - (grad * out).sum(-1, keepdim=True, dtype=lse.dtype)
    dscores = (weights * spread * scale).to(q.dtype)
    dv = weights.to(v.dtype).mT @ grad
    return dscores @ _repeat(k, q), _fold(dscores.mT @ q, k), _fold(dv, v)


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    """`exp(scores - lse)`, also where a mask makes `lse` so large that rounding drops the sum."""
    own = scores.logsumexp(-1, keepdim=True)
    return torch.where(own == -torch.inf, 0, scores.softmax(-1) * (own - lse.unsqueeze(-1)).exp())


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = (q @ _repeat(k, q).mT).to(torch.promote_types(q.dtype, torch.float32)) * scale
    if causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        scores = torch.where(visible, scores, -torch.inf)
    bias = _bias(mask, q)
    return scores if bias is None else scores + bias


def _flash_fits(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> bool:
    # Flash attention aligns a causal mask to the lower right, and torch to the upper left.
    return (
        mask is None
        and q.dtype in (torch.bfloat16, torch.float16)
        and q.shape[3] % 8 == 0
        and _is_ampere_or_later(q)
        and q.shape[3] <= (256 if _capability(q) in ((8, 0), (9, 0)) else 192)
        and (not causal or q.shape[2] == k.shape[2])
    )


def _efficient_fits(q: Tensor) -> bool:
    has_kernel = q.dtype in (torch.float32, torch.float16) or (
        q.dtype == torch.bfloat16 and _is_ampere_or_later(q)
    )
    return has_kernel and q.shape[3] % 8 == 0


def _is_ampere_or_later(q: Tensor) -> bool:
    return _capability(q) >= (8, 0)


def _capability(q: Tensor) -> tuple[int, int]:
    return torch.cuda.get_device_capability(q.device)


def _dense_rows(tensor: Tensor) -> Tensor:
    """A GPU's kernels also want each row to start at a multiple of 8 elements."""
    starts = (tensor.storage_offset(), *tensor.stride()[:-1])
    aligned = not tensor.is_cuda or tensor.shape[-1] % 8 or not any(n % 8 for n in starts)
    if aligned and tensor.stride(-1) == 1 and all(tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _bias(mask: Tensor | None, q: Tensor) -> Tensor | None:
    if mask is None or mask.dtype == q.dtype:
        return mask
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).to(q.dtype)


def _aligned_bias(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The memory-efficient kernel wants each row of the bias to start at a multiple of 16."""
    bias = _bias(mask, q)
    if bias is None:
        return None
    length = k.shape[2]
    bias = F.pad(bias.expand(*bias.shape[:3], length), (0, -length % 16)).contiguous()
    return bias[..., :length].expand(*q.shape[:3], length)


def _repeat(kv: Tensor, q: Tensor) -> Tensor:
    groups = q.shape[1] // kv.shape[1]
    return kv if groups == 1 else kv.repeat_interleave(groups, dim=1)


def _fold(gradient: Tensor, kv: Tensor) -> Tensor:
    heads = kv.shape[1]
    return gradient if gradient.shape[1] == heads else gradient.unflatten(1, (heads, -1)).sum(2)
