"""`local_map` in a capture: one opaque node, whose layouts the user has given."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import TorchDispatchMode, outside_dispatch_modes, without_function_modes
from meshwright.capture.marks import current_recorder, pin
from meshwright.capture.proxy import Proxy
from meshwright.capture.recording.blanks import fake_mode
from meshwright.errors import CaptureError
from meshwright.ir.call import TensorType, tensors_among
from meshwright.ir.local_function import LOCAL_MAP, LocalFunction, gradient_layout, pullback
from meshwright.ir.schemas import draws_numbers
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import SUMMED, Layout, Pending

OnPieces = Callable[..., Sequence[Tensor]]


def local_results(
    name: str, function: OnPieces, tensors: Sequence[Tensor], layouts: Sequence[Layout], mesh: Mesh
) -> dict[int, list[TensorType]]:
    """What the function gives on each rank, found by running it on fake pieces."""
    found: dict[tuple[TensorType, ...], list[TensorType]] = {}
    by_rank = {}
    for rank in mesh.ranks:
        types = tuple(
            TensorType(layout.local_shape(tuple(tensor.shape), rank), tensor.dtype)
            for tensor, layout in zip(tensors, layouts)
        )
        if types not in found:
            with without_function_modes(), outside_dispatch_modes(), fake_mode(), torch.no_grad():
                pieces = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in types]
                with _Pure(name):
                    found[types] = list(map(TensorType.of, function(*pieces)))
        by_rank[rank] = found[types]
    return by_rank


class _Pure(TorchDispatchMode):
    """The function runs again in the backward pass, and must then give the same numbers."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        recorder = current_recorder()
        if draws_numbers(func, args, kwargs or {}):
            raise CaptureError(f"{self._name} draws random numbers inside local_map. Pass them in")
        if any(
            isinstance(item, Proxy) or id(item) in recorder.state_ids or recorder.tape.knows(item)
            for item in tensors_among(args, {})
        ):
            raise CaptureError(
                f"{self._name} uses a tensor of the model that is not among the arguments of its "
                "local_map. Pass it as one"
            )
        return func(*args, **(kwargs or {}))


def map_locally(
    name: str,
    function: OnPieces,
    tensors: Sequence[Tensor],
    layouts: Sequence[Layout],
    results: Sequence[tuple[TensorType, Layout]],
) -> tuple[Tensor, ...]:
    """`function` on the pieces of `tensors` in `layouts`. It gives the pieces of `results`."""
    name = f"{name}#{len(current_recorder().tape.nodes)}"  # two closures may print alike
    local = LocalFunction(name, tuple(layouts), tuple(at for _, at in results), function)
    pinned = (pin(tensor, layout) for tensor, layout in zip(tensors, layouts))
    return _Mapped.apply(local, [type for type, _ in results], *pinned)


class _Mapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: LocalFunction, types: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.local, ctx.recorder = local, current_recorder()
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(ctx.recorder.emit(LOCAL_MAP, (local, *tensors), types))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        local: LocalFunction = ctx.local
        tensors, trained = ctx.saved_tensors, ctx.needs_input_grad[2:]
        seeded = [index for index, gradient in enumerate(gradients) if gradient is not None]

        def of_gradient(layout: Layout) -> Layout:
            for each in (p for p in layout.placements if isinstance(p, Pending) and p != SUMMED):
                raise CaptureError(
                    f'it differentiates a partial {each.reduction} of local_map. Use mode="dynamic"'
                )
            return gradient_layout(layout, local.outputs)

        backward = LocalFunction(
            f"{local.name} backward",
            (*local.inputs, *(of_gradient(local.outputs[index]) for index in seeded)),
            tuple(of_gradient(layout) for layout, flag in zip(local.inputs, trained) if flag),
            pullback(local.function, trained, seeded),
        )
        args = (backward, *tensors, *(gradients[index] for index in seeded))
        types = [TensorType.of(tensor) for tensor, flag in zip(tensors, trained) if flag]
        found = iter(ctx.recorder.emit(LOCAL_MAP, args, types))
        return None, None, *(next(found) if flag else None for flag in trained)
