"""The few torch functions that are caught whole, before torch picks a kernel for the device."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright import _torch
from meshwright.capture.recording.strideless import STRIDELESS
from meshwright.dynamic import lineage, micro_batches, reshard
from meshwright.dynamic.ops import linear, operands, set_data
from meshwright.dynamic.ops.eager import Eager
from meshwright.dynamic.scope import scope_of
from meshwright.dynamic.tensors import MeshTensor, new_result, shards_of
from meshwright.errors import UnsupportedError
from meshwright.introspection import callsite
from meshwright.ir.call import TensorType, tensors_among
from meshwright.layout.placement import Shape
from meshwright.rules.decompositions.attention import Emitter, attention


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


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if query.is_meta:
        return query.new_empty((*query.shape[:-1], value.shape[-1]))
    operands.keep_gradients_plain((query, key, value))
    return attention(_EagerAttention(), query, key, value, *args, **kwargs)


class _EagerAttention(Emitter):
    def emit(self, op: str, args: Sequence[Any], results: Sequence[TensorType]) -> list[Tensor]:
        with _torch.without_torch_function():
            lead = operands.first_distributed(tensors_among(args, {}))
            assert lead is not None
            with lineage.making(op, args, lead.transport):
                emitted = Eager(lead.transport, lead).emit(op, args, results)
            lineage.tell_apart(emitted)
            if op == "mw.attention":
                strides = _dense_strides(args[0].shape, args[0].stride())
                emitted[0] = new_result(shards_of(emitted[0]), strides, emitted[0])
            return emitted


@lru_cache(maxsize=1024)
def _dense_strides(shape: Shape, strides: Shape) -> Shape:
    with _torch.outside_dispatch_modes():
        return torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()


def _require_gradient(tensor: MeshTensor, requires_grad: bool = True) -> Tensor:
    """Every distributed leaf comes here. A run takes a gradient of either kind."""
    tensor.requires_grad_(requires_grad)
    if scope_of(tensor._shards.transport) is None:
        reshard.keep_gradient_distributed(tensor)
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
