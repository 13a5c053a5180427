"""Attention in 16 bits with no bias, by cuDNN or by flash attention, where torch says they serve.

Torch's answer depends on the GPU, on cuDNN's version and on the user's `sdpa_kernel`. It needs
real tensors, so it is asked in each call.
"""

from functools import cache

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from meshwright._torch import preferred_attention_kernel
from meshwright.backends.interface import Sequences

aten = torch.ops.aten
_CUDNN, _FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION


def _trained(*tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Some kernels take wider heads in the forward pass than in the backward."""
    q, k, v = (tensor.detach().requires_grad_() for tensor in tensors)
    return q, k, v


def _kernel(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> SDPBackend:
    with torch.enable_grad():
        return SDPBackend(
            preferred_attention_kernel(*_trained(q, k, v), is_causal=causal, enable_gqa=True)
        )


def forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor] | None:
    """None if torch would take neither kernel."""
    if (kernel := _kernel(q, k, v, causal)) == _FLASH:
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
    if kernel != _CUDNN:
        return None
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, 0.0, causal, scale=scale
    )
    return out, lse.reshape(q.shape[:3])


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor] | None:
    rest = None, None, q.shape[2], k.shape[2], 0.0, causal
    if (kernel := _kernel(q, k, v, causal)) == _FLASH:
        return aten._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, out, lse.contiguous(), *rest, *_unread_state(q), scale=scale
        )
    if kernel != _CUDNN:
        return None
    # cuDNN keeps one plan for the strides of q, k and v, and reads the others as that has them.
    grad, out = (_laid_out_like(q, tensor) for tensor in (grad, out))
    lse = lse.contiguous().view(*q.shape[:3], *_tail_of_cudnns_lse())
    unread = q.new_empty((), dtype=torch.int64)
    return aten._scaled_dot_product_cudnn_attention_backward(
        grad, q, k, v, out, lse, unread, unread, None, *rest, scale=scale
    )


def _laid_out_like(model: Tensor, tensor: Tensor) -> Tensor:
    strides = torch.empty_like(model, device="meta").stride()
    return tensor if tensor.stride() == strides else torch.empty_like(model).copy_(tensor)


@cache
def _tail_of_cudnns_lse() -> tuple[int, ...]:
    """Some versions of torch give it a fourth dimension, and want that back."""
    blank = torch.empty(1, 1, 8, 8, dtype=torch.float16, device="meta")
    return aten._scaled_dot_product_cudnn_attention(blank, blank, blank, None, True)[1].shape[3:]


def _unread_state(q: Tensor) -> tuple[Tensor, Tensor]:
    """Without dropout, flash attention never reads its random state."""
    return q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)


def takes_varlen(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Torch pads a head to a multiple of 8 before it calls the kernel, and we do not."""
    with torch.enable_grad():
        call = cuda.SDPAParams(*_trained(q, k, v), None, 0.0, False, True)
        return q.shape[3] % 8 == 0 and cuda.can_use_flash_attention(call)


def _lengths(call: Sequences) -> tuple[Tensor, Tensor, int, int, float, bool]:
    # Told that no sequence has two queries, the kernel lays out its log-sum-exp in another way.
    longest = max(call.most_queries, 2), call.most_keys
    return call.query_edges, call.key_edges, *longest, 0.0, call.is_causal


def _window(call: Sequences) -> dict[str, int]:
    if call.window is None:
        return {}
    return {"window_size_left": call.window - 1, "window_size_right": 0}


def varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, call: Sequences, scale: float
) -> tuple[Tensor, Tensor]:
    out, lse, *_ = aten._flash_attention_forward(
        q, k, v, *_lengths(call), False, scale=scale, **_window(call)
    )
    return out, lse.mT


def varlen_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    call: Sequences,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = grad, q, k, v, out, lse.mT.contiguous(), *_lengths(call), *_unread_state(q)
    return aten._flash_attention_backward(*operands, scale=scale, **_window(call))
