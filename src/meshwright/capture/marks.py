"""While a model is captured, `reshard` and the other marks become nodes of the Graph."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from meshwright.capture.recording.recorder import Recorder, active_recorder
from meshwright.capture.tracer import active_tracer
from meshwright.ir.call import Call, TensorType
from meshwright.ir.kernels import PIN, PIN_GRADIENT
from meshwright.ir.local_function import LOCAL_MAP
from meshwright.ir.node import Value
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout


def capturing() -> bool:
    """Whether this thread runs a model on stand-ins, or records what one did."""
    return active_tracer() is not None or active_recorder() is not None


def recorded(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` where the recorder is at hand. A trace has it as one call."""
    tracer = active_tracer()
    return function(*args) if tracer is None else tracer.call(function, args)


def current_recorder() -> Recorder:
    recorder = active_recorder()
    assert recorder is not None, "marks become nodes only during a capture"
    return recorder


def drawing_as(path: str) -> AbstractContextManager[None]:
    """Key the random operations inside by a module whose `forward` is not running."""
    tracer = active_tracer()
    assert tracer is not None
    return tracer.inside(path)


def pin(tensor: Tensor, mark: Layout | Mesh | None) -> Tensor:
    """The same tensor, held to a layout, or to a mesh alone. None is whole, and on no mesh."""
    return recorded(_Pin.apply, tensor, mark)


class _Pin(torch.autograd.Function):
    """The planner is free to place the gradient. It goes back to the mesh of the input."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mark: Layout | Mesh | None) -> Tensor:
        ctx.recorder = current_recorder()
        ctx.source = ctx.recorder.value_of(tensor)
        (pinned,) = ctx.recorder.emit(PIN, (tensor, mark), [TensorType.of(tensor)])
        return ctx.recorder.tensor_of(ctx.recorder.value_of(pinned), like=tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # create_graph=True: the gradient must keep its own history
            return gradients[0], None
        args = (gradients[0], ctx.recorder.tensor_of(ctx.source))
        return ctx.recorder.emit(PIN_GRADIENT, args, [TensorType.of(gradients[0])])[0], None


def mesh_of_mark(call: Call) -> Mesh | None:
    """The mesh that a call names, if it is a mark."""
    if call.op == LOCAL_MAP:
        return call.args[0].outputs[0].mesh
    mark = call.args[1] if call.op == PIN else None
    return mark.mesh if isinstance(mark, Layout) else mark


def marked_layout(tensor: Tensor) -> Layout | None:
    """The layout of a tensor that comes straight from a mark."""
    tape = current_recorder().tape
    value = current_recorder().value_of(tensor)
    node = tape.producer.get(value)
    if node is None:
        return next(source.mark for source in tape.inputs if source.value is value)
    if node.call.op == LOCAL_MAP:
        return node.call.args[0].outputs[node.outputs.index(value)]
    is_pinned = node.call.op == PIN and isinstance(node.call.args[1], Layout)
    return node.call.args[1] if is_pinned else None


def nearest_mesh(tensor: Tensor) -> Mesh | None:
    """The mesh that a tensor is on, by the marks that it was computed from."""
    tape = current_recorder().tape
    meshes = {source.value: source.mark.mesh for source in tape.inputs if source.mark}
    pending = [current_recorder().value_of(tensor)]
    seen: set[Value] = set()
    while pending:
        value = pending.pop()
        node = tape.producer.get(value)
        if mesh := meshes.get(value) or (node and mesh_of_mark(node.call)):
            return mesh
        if node is not None and node.call.op != PIN and value not in seen:
            seen.add(value)
            pending += node.inputs
    return None
