"""Attention on a GPU: by flash attention, else by the memory-efficient kernel, else unfused."""

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    if _flash_fits(q, k, bias, causal):
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
    if not _efficient_fits(q):
        return unfused_forward(q, k, v, bias, causal, scale)
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(
        q, _repeat(k, q), _repeat(v, q), _aligned_bias(bias, q, k), True, 0.0, causal, scale=scale
    )
    return out, lse[..., : q.shape[2]]


def backward(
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
    # Without dropout, the kernels never read their random state.
    if _flash_fits(q, k, bias, causal):
        seed, offset = (q.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
        lengths = (None, None, q.shape[2], k.shape[2])
        return aten._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, out, lse.contiguous(), *lengths, 0.0, causal, seed, offset, scale=scale
        )
    if not _efficient_fits(q):
        return unfused_backward(grad, q, k, v, out, lse, bias, causal, scale)
    unused = q.new_empty((), dtype=torch.int64)
    lse = F.pad(lse, (0, -q.shape[2] % 32), value=torch.inf).contiguous()
    # The kernel takes for granted that `out` lies as its forward left it: heads inside rows.
    grad, out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (grad, out))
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


def _flash_fits(q: Tensor, k: Tensor, bias: Tensor | None, causal: bool) -> bool:
    # Flash attention aligns a causal mask to the lower right, and torch to the upper left.
    return (
        bias is None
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
