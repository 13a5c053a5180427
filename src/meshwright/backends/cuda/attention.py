"""Attention on a GPU: cuDNN or flash attention, else the memory-efficient kernel, else unfused."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.backends.cuda import fused_attention

aten = torch.ops.aten


def forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    if bias is None and _may_be_fastest(q):
        return _unbiased(q, k, v, causal, scale)
    return _general(q, k, v, bias, causal, scale)


def backward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, bias, causal, scale = args
    if bias is None and _may_be_fastest(tensors[1]):
        return _unbiased_backward(*tensors, causal, scale)
    return _general_backward(*args)


def _may_be_fastest(q: Tensor) -> bool:
    return q.dtype in (torch.bfloat16, torch.float16) and q.shape[3] % 8 == 0


# To the compiler these two are opaque, so the kernel is chosen when there are real tensors.
@torch.library.custom_op("meshwright::cuda_attention", mutates_args=())
def _unbiased(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = fused_attention.forward(q, k, v, causal, scale) or _general(
        q, k, v, None, causal, scale
    )
    return _heads_inside_rows(out), lse.contiguous()


@torch.library.custom_op("meshwright::cuda_attention_backward", mutates_args=())
def _unbiased_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = grad, q, k, v, out, lse
    found = fused_attention.backward(*tensors, causal, scale)
    dq, dk, dv = map(_heads_inside_rows, found or _general_backward(*tensors, None, causal, scale))
    return dq, dk, dv


def _heads_inside_rows(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _blank(like: Tensor) -> Tensor:
    return _heads_inside_rows(torch.empty_like(like))


_unbiased.register_fake(lambda q, *_: (_blank(q), q.new_empty(q.shape[:3], dtype=torch.float32)))
_unbiased_backward.register_fake(lambda grad, *rest: tuple(map(_blank, rest[:3])))


def _general(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    if not _efficient_fits(q):
        return unfused_forward(q, k, v, bias, causal, scale)
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(
        q, _repeat(k, q), _repeat(v, q), _aligned_bias(bias, q, k), True, 0.0, causal, scale=scale
    )
    return out, lse[..., : q.shape[2]]


def _general_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if not _efficient_fits(q):
        return unfused_backward(grad, q, k, v, out, lse, bias, causal, scale)
    unused = q.new_empty((), dtype=torch.int64)  # the random state, which only dropout reads
    lse = F.pad(lse, (0, -q.shape[2] % 32), value=torch.inf).contiguous()
    # The kernel takes for granted that `out` lies as its forward left it: heads inside rows.
    grad, out = map(_heads_inside_rows, (grad, out))
    operands = (grad, q, _repeat(k, q), _repeat(v, q), _aligned_bias(bias, q, k), out, lse)
    dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
        *operands, unused, unused, 0.0, [True, True, True, False], causal, scale=scale
    )
    return dq, _fold(dk, k), _fold(dv, v)


def unfused_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """For the types and widths that no CUDA kernel takes."""
    scores = _scores(q, k, bias, causal, scale)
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
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    weights = _weights(_scores(q, k, bias, causal, scale), lse)
    spread = grad @ _repeat(v, q).mT - (grad * out).sum(-1, keepdim=True, dtype=lse.dtype)
    dscores = (weights * spread * scale).to(q.dtype)
    dv = weights.to(v.dtype).mT @ grad
    return dscores @ _repeat(k, q), _fold(dscores.mT @ q, k), _fold(dv, v)


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    """`exp(scores - lse)`, also where a mask makes `lse` so large that rounding drops the sum."""
    own = scores.logsumexp(-1, keepdim=True)
    return torch.where(own == -torch.inf, 0, scores.softmax(-1) * (own - lse.unsqueeze(-1)).exp())


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = (q @ _repeat(k, q).mT).to(torch.promote_types(q.dtype, torch.float32)) * scale
    if causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        scores = torch.where(visible, scores, -torch.inf)
    return scores if bias is None else scores + bias


def _efficient_fits(q: Tensor) -> bool:
    has_kernel = q.dtype in (torch.float32, torch.float16) or (
        q.dtype == torch.bfloat16 and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )
    return has_kernel and q.shape[3] % 8 == 0


def _aligned_bias(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The memory-efficient kernel wants each row of the bias to start at a multiple of 16."""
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
