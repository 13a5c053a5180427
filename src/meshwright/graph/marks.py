"""What the semi-automatic calls do while a model is captured: they become nodes."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from meshwright.graph.recorder import Recorder, active_recorder
from meshwright.ir.call import TensorType
from meshwright.ir.kernels import PIN, PIN_GRADIENT
from meshwright.layout.placement import Layout


def capturing() -> bool:
    return active_recorder() is not None


def _recorder() -> Recorder:
    recorder = active_recorder()
    assert recorder is not None, "marks become nodes only during a capture"
    return recorder


def drawing_as(path: str) -> AbstractContextManager[None]:
    """Key the random operations inside by this module's path, though its `forward` is not running."""
    return _recorder().tape.origins.inside(path)


def pin(tensor: Tensor, layout: Layout | None) -> Tensor:
    """The same tensor, held to a layout. None is "replicated, on whatever mesh it is on"."""
    return _Pin.apply(tensor, layout)


class _Pin(torch.autograd.Function):
    """The planner is free to place the gradient. It goes back to the mesh of the input."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: Layout | None) -> Tensor:
        ctx.recorder, ctx.source = _recorder(), _recorder().value_of(tensor)
        return ctx.recorder.emit(PIN, (tensor, layout), [TensorType.of(tensor)])[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        args = (gradients[0], ctx.recorder.tensor_of(ctx.source))
        return ctx.recorder.emit(PIN_GRADIENT, args, [TensorType.of(gradients[0])])[0], None
