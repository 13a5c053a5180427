"""The torch functions that a capture replaces above autograd, such as attention and `lstm`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright._torch import is_all_true, patched, without_override_check
from meshwright.capture.recording.attention import RecordedAttention
from meshwright.capture.recording.recorder import Recorder
from meshwright.capture.recording.sinks import Sinks
from meshwright.capture.recording.strideless import STRIDELESS
from meshwright.ir.ctc import ctc_loss
from meshwright.rules.decompositions.attention import attention

_OPENED = {F.multi_head_attention_forward: without_override_check(F.multi_head_attention_forward)}
"""Functions that call attention themselves."""


class Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        emitter = RecordedAttention(recorder)
        self.sinks = Sinks(recorder, emitter)
        self._replaced: dict[Any, Callable[..., Any]] = {
            F.scaled_dot_product_attention: partial(attention, emitter),
            Tensor.data.__set__: recorder.set_data,  # type: ignore[attr-defined]
            **STRIDELESS,
            torch.lstm: _lstm,
            F.ctc_loss: ctc_loss,
            is_all_true: partial(_validate, recorder),
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OPENED:
            with self:
                return _OPENED[func](*args, **kwargs)
        return self.sinks.call(self._replaced.get(func, func), args, kwargs)


def _validate(recorder: Recorder, valid: Tensor) -> Tensor:
    """The capture takes the arguments as valid, and each step checks that they are."""
    recorder.require_none(
        ~valid, "a value is outside what a distribution or a check allows. Look for NaN in it."
    )
    return torch.ones((), dtype=torch.bool, device=valid.device)


def _lstm(*args: Any, **kwargs: Any) -> Any:
    """Step by step, from matrix products. The fused layer runs on a CPU only, and undivided."""
    with patched(torch.backends.mkldnn, "enabled", False):
        return torch.lstm(*args, **kwargs)
