"""The few torch functions that are caught whole, before torch picks a kernel for the device."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright import _torch
from meshwright.capture.recording.attention import unfused_attention
from meshwright.capture.recording.strideless import STRIDELESS
from meshwright.dynamic import lineage, marks, micro_batches
from meshwright.dynamic.ops import linear, operands, set_data
from meshwright.dynamic.ops.eager import Eager
from meshwright.dynamic.scope import scope_of
from meshwright.dynamic.tensors import MeshTensor
from meshwright.errors import MeshwrightWarning, UnsupportedError
from meshwright.introspection import callsite
from meshwright.ir.call import TensorType


def call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _OPENED:
        if func is Tensor.backward:
            _finish_loss(args[0])
        # Autograd has one thread for a GPU, and the ranks that share it would wait for each other.
        with torch.autograd.set_multithreading_enabled(False):
            return _OPENED[func](*args, **kwargs)
    with _torch.without_torch_function():
        return _REPLACED.get(func, func)(*args, **kwargs)


def _finish_loss(loss: Tensor) -> None:
    """Its sum may have been put off. Every rank comes here, and one alone may read it later."""
    if isinstance(loss, MeshTensor) and not loss._shards.shape and micro_batches.running() is None:
        with _torch.without_torch_function(), torch.no_grad():
            loss._shards.settle()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    q, k, v, mask, device = query, key, value, attn_mask, query.device.type
    if device == "meta":
        return query.new_empty((*query.shape[:-1], value.shape[-1]))
    if torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(device)) for x in (q, k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    if dropout_p:
        warnings.warn(
            "attention with dropout runs unfused, because fused kernels draw masks that "
            "depend on the mesh. Set the attention dropout to 0 to save time and memory.",
            MeshwrightWarning,
            stacklevel=1,
        )
    fused = (
        not dropout_p
        and not (mask is not None and (mask.requires_grad or is_causal))
        and q.ndim == k.ndim == 4
        and k.shape == v.shape
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and q.dtype == k.dtype == v.dtype
        and (q.shape[1] == k.shape[1] or (enable_gqa and q.shape[1] % k.shape[1] == 0))
    )
    with torch.autocast(device, enabled=False):
        if not fused:
            return unfused_attention(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa)
        if mask is not None:
            mask.expand(*q.shape[:3], k.shape[2])  # torch words the error if it does not fit
            mask = mask.view(*[1] * (4 - mask.ndim), *mask.shape)
        operands.keep_gradients_plain((q, k, v))
        return _Attention.apply(q, k, v, mask, bool(is_causal), scale)


def _emit(op: str, args: tuple[Any, ...], results: list[TensorType]) -> list[Tensor]:
    with _torch.without_torch_function():
        lead = operands.first_distributed(operands.tensors_among(args, {}))
        assert lead is not None
        with lineage.making(op, args, lead.transport):
            emitted = Eager(lead.transport, lead).emit(op, args, results)
        lineage.tell_apart(emitted)
        return emitted


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        q, k, v, mask, *ctx.options = args
        lse_type = TensorType(tuple(q.shape[:3]), torch.promote_types(q.dtype, torch.float32))
        out, lse = _emit("mw.attention", args, [TensorType.of(q), lse_type])
        like = torch.empty_strided(q.shape, q.stride(), device="meta")
        out = MeshTensor(out._shards, torch.empty_like(like))  # type: ignore[attr-defined]
        ctx.save_for_backward(q, k, v, out, lse, mask)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        types = [TensorType.of(tensor) for tensor in saved[:3]]
        gradients = _emit("mw.attention_backward", (gradient, *saved, *ctx.options), types)
        return *gradients, None, None, None


def _require_gradient(tensor: MeshTensor, requires_grad: bool = True) -> Tensor:
    """Every distributed leaf comes here. A run takes a gradient of either kind."""
    tensor.requires_grad_(requires_grad)
    if scope_of(tensor._shards.transport) is None:
        marks.keep_gradient_distributed(tensor)
    return tensor


def _as_number(convert: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    with _torch.with_python_dispatch():
        return convert(tensor)


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        f"`{name}` {callsite.here()} needs a plain tensor, and gets a distributed one. Give it "
        "`unshard_dtensor(tensor)`."
    )


_CONVERSIONS = ("__bool__", "__int__", "__index__", "__float__", "__complex__")
_ONLY_FOR_PLAIN = (
    *("apply_", "map_", "map2_", "share_memory_", "__dlpack__"),
    *(name for name in dir(Tensor) if name.startswith("to_sparse")),
)
_REPLACED: dict[Any, Callable[..., Any]] = {
    **{getattr(Tensor, name): partial(_as_number, getattr(Tensor, name)) for name in _CONVERSIONS},
    **{getattr(Tensor, name): partial(_refuse, name) for name in _ONLY_FOR_PLAIN},
    F.linear: linear.linear,
    F.scaled_dot_product_attention: _attention,
    Tensor.data.__set__: set_data.set_data,  # type: ignore[attr-defined]
    Tensor.requires_grad_: _require_gradient,
    Tensor.requires_grad.__set__: _require_gradient,  # type: ignore[attr-defined]
    **STRIDELESS,
}
_OPENED = {
    func: _torch.without_override_check(func)
    for func in (
        Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
        F.multi_head_attention_forward,
    )
}
"""Functions inside which attention may be called: by themselves, or by a checkpointed module."""
