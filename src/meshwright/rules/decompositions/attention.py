"""`F.scaled_dot_product_attention` as our own operation, for capture and dynamic mode alike.

Torch would pick a kernel for the device that it sees, and repeat the keys' heads. We keep the call
whole, as "mw.attention", so that a rule can split it by heads or by sequence. A call that no fused
kernel takes, such as one with dropout, is written with matrix products and a softmax.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.errors import CaptureError, warn
from meshwright.ir.call import TensorType


class Emitter(Protocol):
    """What a mode does with the fused operation."""

    def emit(self, op: str, args: Sequence[Any], results: Sequence[TensorType]) -> list[Tensor]:
        """Record or run it. The output of the forward pass has the strides of the queries."""

    def as_causal_flag(self, mask: Tensor, lengths: tuple[int, ...]) -> bool | None:
        """True for a mask known to be causal, False for one known to hide nothing, else None."""
        return None


def attention(
    emitter: Emitter | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float | Callable[[Tensor], Tensor] = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's function. With no `emitter` it is unfused. `dropout_p` may be the dropout itself."""
    q, k, v, mask, device = query, key, value, attn_mask, query.device.type
    if (casts := torch.is_autocast_enabled(device)) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(device)) for x in (q, k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    if dropout_p:
        warn(
            "attention with dropout runs unfused, because fused kernels draw masks that "
            "depend on the mesh. Set the attention dropout to 0 to save time and memory."
        )
    with torch.autocast(device, enabled=False) if casts else nullcontext():
        is_plain = not dropout_p and not (mask is not None and is_causal)
        if emitter is None or not (is_plain and _is_fusible(q, k, v, mask, enable_gqa)):
            return _unfused(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa)
        return _fused(emitter, q, k, v, mask, bool(is_causal), scale, None)


def with_sinks(
    emitter: Emitter,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    sinks: Tensor,
) -> Tensor | None:
    """Each query has one more score, its sink, which has no value. None if it cannot be fused."""
    if not _is_fusible(q, k, v, mask, False):
        return None
    with torch.autocast(q.device.type, enabled=False):
        return _fused(emitter, q, k, v, mask, False, scale, sinks)


def _is_fusible(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    return (
        not (mask is not None and mask.requires_grad)
        and q.ndim == k.ndim == 4
        and k.shape[:3] == v.shape[:-1]
        and v.shape[3] <= k.shape[3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and q.dtype == k.dtype == v.dtype
        and (q.shape[1] == k.shape[1] or (grouped and q.shape[1] % k.shape[1] == 0))
    )


def _fused(
    emitter: Emitter,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    if mask is not None:
        scores = (*q.shape[:3], k.shape[2])
        mask.expand(scores)  # torch words the error if it does not fit
        mask = mask.view(*[1] * (4 - mask.ndim), *mask.shape)
        if (flag := emitter.as_causal_flag(mask, scores[2:])) is not None:
            mask, causal = None, flag
    width = v.shape[3]
    if width == k.shape[3]:
        return _Attention.apply(emitter, sinks, q, k, v, mask, causal, scale)
    v = F.pad(v, (0, k.shape[3] - width))  # The fastest kernels have one width for both.
    return _Attention.apply(emitter, sinks, q, k, v, mask, causal, scale)[..., :width]


def _unfused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float | Callable[[Tensor], Tensor],
    causal: bool,
    scale: float,
    grouped: bool,
) -> Tensor:
    """Attention from plain operations, for what the fused kernels do not do."""
    if grouped:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3) for x in (k, v))
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * scale
    if causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = torch.where(rows[:, None] >= columns, scores, -math.inf)
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = torch.ops.aten._safe_softmax(scores, -1).to(v.dtype)
    return (dropout(weights) if callable(dropout) else F.dropout(weights, dropout)) @ v


class _Attention(torch.autograd.Function):
    """A sink only adds to the softmax's sum. The backward kernel just gets the new sum."""

    @staticmethod
    def forward(ctx: Any, emitter: Emitter, sinks: Tensor | None, *args: Any) -> Tensor:
        ctx.emitter, (q, k, v, mask, *ctx.options) = emitter, args
        lse_type = TensorType(tuple(q.shape[:3]), torch.promote_types(q.dtype, torch.float32))
        out, lse = emitter.emit("mw.attention", args, [TensorType.of(q), lse_type])
        if sinks is not None:
            of_keys, lse = lse, torch.logaddexp(lse, sinks.to(lse.dtype))
            out = (out * (of_keys - lse).exp().unsqueeze(3)).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse, mask, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (*saved, sinks), of_sinks = gradients, ctx.saved_tensors, None
        found = _Backward.apply(ctx.emitter, grad, *saved, *ctx.options)
        if ctx.needs_input_grad[1]:
            out, lse = saved[3:5]
            of_sinks = (-(grad.to(lse.dtype) * out).sum(3) * (sinks - lse).exp()).to(sinks.dtype)
        return None, of_sinks, *found, None, None, None


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, emitter: Emitter, *args: Any) -> tuple[Tensor, ...]:
        types = list(map(TensorType.of, args[1:4]))
        return tuple(emitter.emit("mw.attention_backward", args, types))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise CaptureError(
            "it takes a second derivative (create_graph=True) of fused attention, which has "
            "none. Write that attention with matrix products and a softmax"
        )
