"""`F.linear` as one operation, where torch would make a dozen of its forward and backward pass.

It serves where a product moves nothing. Anything else takes torch's own way, view by view.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright import _torch
from meshwright.backends import matmul
from meshwright.dynamic import lineage, micro_batches
from meshwright.dynamic.ops import operands, propagation
from meshwright.dynamic.scope import scope_of
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor
from meshwright.ir import call as calls
from meshwright.ir.call import Call, Operand, TensorType
from meshwright.layout.placement import Layout, Shape


class _Form(NamedTuple):
    """A product of two tensors, each read as a matrix with its last dimension as the columns."""

    transposes: tuple[bool, bool]
    shape: Shape


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **out: Any) -> Tensor:
    x = input
    if out:
        return F.linear(x, weight, bias, **out)
    if not (
        isinstance(x, MeshTensor)
        and isinstance(weight, MeshTensor)
        and x.ndim > 1
        and weight.ndim == 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype))
        and x.is_floating_point()
    ):
        return F.linear(x, weight, bias)
    device, given = x.device.type, x
    # A checkpoint's second run may find the input in another layout, and must save the same.
    if scope_of(x._shards.transport) is None or _torch.saved_tensors_hooks(True):
        return F.linear(x, weight, bias)
    if torch.is_autocast_enabled(device):
        if weight.dtype != torch.get_autocast_dtype(device) or x.dtype == torch.float64:
            return F.linear(x, weight, bias)
        x = x.to(weight.dtype)
    form = _Form((False, True), (*x.shape[:-1], weight.shape[0]))
    if operands.prices_of(given) is not None or _layout(form, x, weight) is None:
        return F.linear(x, weight, bias)
    result = _Linear.apply(x, weight, form)
    return result if bias is None else result + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, form: _Form) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.shards = weight._shards if "_is_param" in vars(weight) else None  # type: ignore[attr-defined]
        return _product(form, x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if ctx.shards not in (None, weight._shards):  # torch saves a view, which `.data =` leaves
            weight = MeshTensor(ctx.shards)
        of_x = of_weight = None
        with _torch.without_torch_function():
            if ctx.needs_input_grad[1]:
                of_weight = _product(_Form((True, False), tuple(weight.shape)), gradient, x)
            if ctx.needs_input_grad[0]:
                of_x = _product(_Form((False, False), tuple(x.shape)), gradient, weight)
        return of_x, of_weight, None


def _product(form: _Form, a: Any, b: Any) -> Tensor:
    with lineage.making("linear", (a, b, form.transposes), b._shards.transport):
        return _multiplied(form, a, b)


def _multiplied(form: _Form, a: Any, b: Any) -> Tensor:
    layout = None if torch.is_grad_enabled() else _layout(form, a, b)
    if layout is None:
        return torch.mm(*_matrices(form, a, b)).view(form.shape)
    transport = a._shards.transport
    if (running := micro_batches.running()) is not None:
        running.note(torch.ops.aten.mm.default, ())
    if transport.rank in layout.mesh:
        scope, pieces = scope_of(transport), (a._shards.piece.local, b._shards.piece.local)
        with _torch.without_sole_dispatch_mode(), _torch.without_autocast():
            local = matmul.product(scope.kernel if scope else "aten", *_matrices(form, *pieces))
            local = local.view(layout.local_shape(form.shape, transport.rank))
    else:
        local = a._shards.last_piece.local.new_empty(0)
    return MeshTensor(Shards(Piece(local, layout), form.shape, transport))


def _matrices(form: _Form, *tensors: Tensor) -> list[Tensor]:
    flat = (tensor.flatten(0, -2) for tensor in tensors)
    return [matrix.t() if turned else matrix for matrix, turned in zip(flat, form.transposes)]


def _layout(form: _Form, a: Tensor, b: Tensor) -> Layout | None:
    if not (isinstance(a, MeshTensor) and isinstance(b, MeshTensor) and a.dtype == b.dtype):
        return None
    left, right = a._shards, b._shards
    if left.transport is not right.transport:
        return None
    return _unmoved(form, a.dtype, (left.shape, left.layout), (right.shape, right.layout))


@lru_cache(maxsize=4096)
def _unmoved(form: _Form, dtype: torch.dtype, *factors: tuple[Shape, Layout]) -> Layout | None:
    """The layout of the result, if the rules reach it with every operand where it is."""

    def through(call: Call, *layouts: Layout | None) -> Layout | None:
        known = tuple(layout for layout in layouts if layout is not None)
        if len(known) < len(layouts):
            return None
        step = propagation.choose(call, known, (None,) * len(known))
        return step.outputs[0] if step.inputs == known else None

    if factors[0][1].mesh != factors[1][1].mesh or math.prod(form.shape) <= 1:
        return None
    types, layouts = [], []
    for (shape, given), turned in zip(factors, form.transposes):
        call = calls.reshape(TensorType(shape, dtype), (math.prod(shape[:-1]), shape[-1]))
        layout = through(call, given)
        if turned:
            call = calls.permute(call.outputs[0], (1, 0))
            layout = through(call, layout)
        types.append(call.outputs[0])
        layouts.append(layout)
    result = TensorType((types[0].shape[0], types[1].shape[1]), dtype)
    mm = Call("aten.mm.default", (Operand(0), Operand(1)), {}, tuple(types), (result,))
    return through(calls.reshape(result, form.shape), through(mm, *layouts))
