"""`F.linear` as one operation, where torch would make a dozen of its forward and backward pass.

A product that moves nothing is one local call. Any other takes torch's own way, view by view.
"""

import math
import weakref
from functools import lru_cache, partial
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
from meshwright.dynamic.tensors import MeshTensor, new_result
from meshwright.ir import call as calls
from meshwright.ir.call import Call, Operand, TensorType
from meshwright.layout.placement import REPLICATED, Layout, Shape


class _Form(NamedTuple):
    """A product of two tensors, each read as a matrix with its last dimension as the columns."""

    transposes: tuple[bool, bool]
    shape: Shape


class _Way(NamedTuple):
    """The layouts of a product's factors, and that of its result if neither has to move."""

    factors: tuple[Layout, ...]
    result: Layout | None


class UnreadProduct(Shards):
    """A weight's gradient, computed at its first read. A run writes it into a bucket instead."""

    def __init__(self, layout: Layout, shape: Shape, kernel: str, *operands: Shards) -> None:
        transport, locals_ = operands[0].transport, [each.piece.local for each in operands]
        super().__init__(Piece(locals_[0].new_empty(0), layout), shape, transport)
        if transport.rank in layout.mesh:
            matrices = _matrices(_Form((True, False), shape), *locals_)
            self.expect(layout, partial(_local_product, kernel, *matrices))
            for each in operands:
                each.root.readers += (weakref.ref(self),)

    @property
    def product(self) -> tuple[Any, ...]:
        """The kernel and this rank's two matrices. Empty once it has been read or overwritten."""
        return getattr(self._arrival, "args", ())


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **out: Any) -> Tensor:
    """No layout decides between the two ways: a checkpoint's second run may find others."""
    x = input
    if out or not (isinstance(x, MeshTensor) and isinstance(weight, MeshTensor)):
        return F.linear(x, weight, bias, **out)
    rows, matrix = x._shards.shape, weight._shards.shape
    if not (
        len(rows) > 1
        and matrix[1:] == rows[-1:]
        and (bias is None or (bias.shape, bias.dtype) == (matrix[:1], weight.dtype))
        and x.is_floating_point()
        and operands.prices_of(x) is None
        and not (_torch.transforms_are_active() or _torch.in_forward_mode())
    ):
        return F.linear(x, weight, bias)
    if _torch.is_any_autocast_on() and torch.is_autocast_enabled(device := x.device.type):
        low = torch.get_autocast_dtype(device)
        is_cached = (
            weight.dtype != low and weight.requires_grad and torch.is_autocast_cache_enabled()
        )
        if is_cached or torch.float64 in (x.dtype, weight.dtype):
            return F.linear(x, weight, bias)
        x, weight, bias = x.to(low), weight.to(low), None if bias is None else bias.to(low)
    if x.dtype != weight.dtype:
        return F.linear(x, weight, bias)  # torch words the error
    form = _Form((False, True), (*rows[:-1], matrix[0]))
    if (way := _way(form, x, weight)) is not None and way.result is None:
        for tensor, layout in zip((x, weight), way.factors):
            if tensor.requires_grad and isinstance(tensor, MeshTensor):
                operands.scatter_gradient(tensor, layout)
    result = _apply_linear(x, weight, (form, way))
    return result if bias is None else result + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, how: tuple[_Form, _Way | None]) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.shapes = x._shards.shape, weight._shards.shape
        ctx.shards = weight._shards if "_is_param" in vars(weight) else None
        return _product(*how, x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        of_x = of_weight = None
        if gradient is None:
            return None, None, None
        x, weight = ctx.saved_tensors
        with _torch.without_torch_function():
            if x is not None:
                form, is_leaf = _Form((True, False), ctx.shapes[1]), ctx.shards is not None
                way = _way_back(form, gradient, x)
                of_weight = _product(form, way, gradient, x, may_wait=is_leaf)
            if weight is not None:
                # Torch saves a view of a parameter, which `.data =` leaves as it was.
                if "_is_param" in vars(weight) and weight._shards is not ctx.shards:
                    weight = weight if torch.is_grad_enabled() else MeshTensor(ctx.shards)
                form = _Form((False, False), ctx.shapes[0])
                of_x = _product(form, _way_back(form, gradient, weight), gradient, weight)
        return of_x, of_weight, None


_apply_linear = _torch.direct_apply(_Linear)


def _product(form: _Form, way: _Way | None, a: Any, b: Any, may_wait: bool = False) -> Tensor:
    transport = b._shards.transport
    scope = scope_of(transport)
    in_run = scope is not None and scope.is_of_a_run
    # A run has one dispatch mode. Any other, as selective checkpointing has, must see the product.
    is_watched = _torch.dispatch_mode_count() > in_run or (scope and scope.matmuls)
    with lineage.making("linear", (a, b, form.transposes), transport):
        if way is None or (layout := way.result) is None or is_watched:
            product = torch.mm(*_matrices(form, a, b))
            # Autograd refuses a later write to a view that a function's `forward` has made.
            return torch.ops.aten._unsafe_view(product, form.shape)
        if (running := micro_batches.running()) is not None:
            running.note(torch.mm)
        left, right, kernel = a._shards, b._shards, scope.kernel if scope else "aten"
        first, second = left.piece.local, right.read(way.factors[1])
        with _torch.without_dispatch(), _torch.without_autocast():
            # Others may write to a stored tensor unseen.
            if may_wait and in_run and not (left.root.stored or right.root.stored):
                shards = UnreadProduct(layout, form.shape, kernel, left, right)
                return new_result(shards, None, first)
            if transport.rank not in layout.mesh:
                local = first.new_empty(0)
            else:
                local = matmul.product(kernel, *_matrices(form, first, second))
                if len(form.shape) > 2:
                    local = local.view(*layout.local_shape(form.shape, transport.rank))
        return new_result(Shards(Piece(local, layout), form.shape, transport), None, local)


def _local_product(kernel: str, a: Tensor, b: Tensor) -> Tensor:
    with _torch.without_autocast():
        return matmul.product(kernel, a, b)


def _matrices(form: _Form, a: Tensor, b: Tensor) -> list[Tensor]:
    a, b = a if a.ndim == 2 else a.flatten(0, -2), b if b.ndim == 2 else b.flatten(0, -2)
    return [a.t() if form.transposes[0] else a, b.t() if form.transposes[1] else b]


def _way_back(form: _Form, gradient: Tensor, b: Tensor) -> _Way | None:
    """For a second derivative, autograd has to see the product."""
    return None if torch.is_grad_enabled() else _way(form, gradient, b)


def _way(form: _Form, a: Tensor, b: Tensor) -> _Way | None:
    """A weight that ZeRO has all-gathered ahead counts as being whole, if it has to be."""
    if not (isinstance(a, MeshTensor) and isinstance(b, MeshTensor) and a.dtype == b.dtype):
        return None
    left, right = a._shards, b._shards
    if left.transport is not right.transport:
        return None
    first, prices = (left.shape, left.layout), operands.prices_of(b)
    way = _through_the_rules(form, a.dtype, prices, first, (right.shape, right.layout))
    if way is None:
        return None
    if way.result is None and right.prefetched is not None:
        whole = right.layout.along(right.prefetched.axis, REPLICATED)
        gathered = _through_the_rules(form, a.dtype, prices, first, (right.shape, whole))
        return gathered if gathered and gathered.result else way
    return way


@lru_cache(maxsize=4096)
def _through_the_rules(
    form: _Form, dtype: torch.dtype, prices: propagation.Prices, *factors: tuple[Shape, Layout]
) -> _Way | None:
    """Of factors that move, the layouts are those of their matrices."""
    if factors[0][1].mesh != factors[1][1].mesh or math.prod(form.shape) <= 1:
        return None
    steps: list[propagation.OpSharding] = []

    def through(call: Call, *layouts: Layout) -> Layout:
        steps.append(propagation.choose(call, layouts, (None, prices)[: len(layouts)]))
        return steps[-1].outputs[0]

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
    layout = through(calls.reshape(result, form.shape), through(mm, *layouts))
    if any(step.moves for step in steps):
        return _Way(steps[-2].inputs, None)
    return _Way(tuple(given for _, given in factors), layout)
