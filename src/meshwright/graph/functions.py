"""What a capture must catch above autograd, because the dispatcher shows it too late or never."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright._torch import is_all_true, without_override_check
from meshwright.graph.attention import KeptAttention
from meshwright.graph.recorder import Recorder

_OPENED: dict[Any, Callable[..., Any]] = {
    func: without_override_check(func)
    for func in (
        Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
        F.multi_head_attention_forward,
    )
}
"""Functions inside which attention may be called: by themselves, or by a checkpointed module."""


class Functions(TorchFunctionMode):
    """`stand_ins` are for the model's real tensors, by id: a list or a closure may hold one."""

    def __init__(self, recorder: Recorder, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins
        self._replaced: dict[Any, Callable[..., Any]] = {
            F.scaled_dot_product_attention: KeptAttention(recorder),
            Tensor.data.__set__: recorder.set_data,  # type: ignore[attr-defined]
            Tensor.fill_diagonal_: _fill_diagonal,
            torch.lstm: _lstm,
            is_all_true: partial(_validate, recorder),
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args = self._swapped(args)
        kwargs = {name: self._swapped(item) for name, item in (kwargs or {}).items()}
        if func in _OPENED:
            with self:
                return _OPENED[func](*args, **kwargs)
        return self._replaced.get(func, func)(*args, **kwargs)

    def _swapped(self, item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(self._swapped, item))
        return self._stand_ins.get(id(item), item)


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    """Torch writes it with `as_strided`."""
    if x.ndim != 2 or wrap:
        return x.fill_diagonal_(fill_value, wrap)
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return x.masked_fill_(rows[:, None] == columns, fill_value)


def _validate(recorder: Recorder, valid: Tensor) -> Tensor:
    """The capture takes the arguments as valid, and each step checks that they are."""
    recorder.require_none(
        ~valid, "a value is outside what a distribution or a check allows. Look for NaN in it."
    )
    return torch.ones((), dtype=torch.bool, device=valid.device)


def _lstm(*args: Any, **kwargs: Any) -> Any:
    """Step by step, from matrix products. The fused layer runs on a CPU only, and undivided."""
    backend: Any = torch.backends.mkldnn
    enabled, backend.enabled = backend.enabled, False
    try:
        return torch.lstm(*args, **kwargs)
    finally:
        backend.enabled = enabled
