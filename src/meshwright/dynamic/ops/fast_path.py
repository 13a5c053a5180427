"""A cache for the usual operation, which is the same call on each rank's pieces and moves nothing.

A choice that moves nothing wins at any price, so only shapes and layouts decide it. An operation
that has a decomposition may come here too, where torch's own kernel will do for the pieces.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.backends import matmul
from meshwright.dynamic.ops import layout_hints, operands, propagation
from meshwright.dynamic.scope import scope_of
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, new_result
from meshwright.ir.call import Call, TensorType, call_of
from meshwright.ir.schemas import mutated, op_name, out_of_place
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import SUMMED, Layout, Pending, Placement, Shape, Split, interned
from meshwright.rules.decompositions.table import decomposition_of
from meshwright.rules.table import rule_for

aten = torch.ops.aten
_MM, _SUM, _CAT = aten.mm.default, aten.sum.dim_IntList, aten.cat.default
_SLICE_BACKWARD = aten.slice_backward.default
_ALONG = {
    **dict.fromkeys((_SUM, _CAT, aten.mean.dim, aten._log_softmax.default), 1),
    **dict.fromkeys((_SLICE_BACKWARD, aten._log_softmax_backward_data.default), 2),
}
"""These work along the dimensions in that argument, and treat the others apart."""


class _Shortcut(NamedTuple):
    """The result. If the operation `writes`, that is its first operand."""

    layout: Layout
    ranks: Container[int]
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    writes: bool = False
    has_plain_operands: bool = False


@cache
def is_pointwise(func: Any) -> bool:
    unusual = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
    has_out = any(argument.is_out for argument in func._schema.arguments)
    return torch.Tag.pointwise in func.tags and not has_out and not unusual & set(func.tags)


@cache
def _pure_form(func: Any) -> Any:
    """`add` for `add_`. None for an operation that writes to more than its first operand."""
    if not (written := list(mutated(func))):
        return func
    packet = getattr(aten, out_of_place(op_name(func)), None) if written == ["self"] else None
    return getattr(packet, str(func).split(".")[2], None)


def may_serve(func: Any) -> bool:
    if func is _MM or func in _ALONG:
        return True
    forms = func, _pure_form(func) if func.namespace == "aten" else None
    return all(form and is_pointwise(form) and decomposition_of(form) is None for form in forms)


def take(otherwise: Callable[..., Any], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an operation that this path `may_serve`. Most of a step's come here."""
    tensors: list[Any] = []
    signature = operands.placed_signature(args, False, tensors)
    lead = tensors[0]._shards if type(tensors[0]) is MeshTensor else None
    if (lead := lead or operands.first_distributed(tensors)) is None or layout_hints.current():
        return otherwise(func, args, kwargs)
    transport = lead.transport
    hint = layout_hints.of_slice(transport) if func is _SLICE_BACKWARD else None
    options = operands.signature(kwargs, False) if kwargs else None
    key = id(func), torch.get_default_dtype(), signature, options, hint
    found = operands.remembered(key, _find, func, args, kwargs, tensors, hint)
    scope = scope_of(transport) if func is _MM else None
    if not found or (scope and scope.matmuls):
        return otherwise(func, args, kwargs)
    layout, ranks, shape, strides, dtype, writes, has_plain_operands = found
    if has_plain_operands:
        operands.keep_gradients_plain(tensors)
    if transport.rank in ranks:
        locals_ = [t._shards.piece.local if isinstance(t, MeshTensor) else t for t in args]
        if func is _CAT:
            locals_[0] = [t._shards.piece.local for t in args[0]]
        elif func is _SLICE_BACKWARD:
            locals_[1] = layout.local_shape(shape, transport.rank)
        local = matmul.product(scope.kernel, *locals_) if scope else func(*locals_, **kwargs)
    else:
        local = lead.last_piece.local.new_empty(0, dtype=dtype)
    if writes:
        lead.written()
        return args[0]
    shards = Shards(Piece(local, layout), shape, transport)
    if (prices := operands.inherited_prices(tensors)) is not None:
        shards.prices = prices
    return new_result(shards, strides, local)


def _find(
    func: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Sequence[Tensor],
    hint: layout_hints.Hint | None,
) -> _Shortcut | tuple[()]:
    """It holds for any value of a float among the arguments."""
    given = [t._shards.layout if isinstance(t, MeshTensor) else None for t in tensors]
    mesh, pure = next(filter(None, given)).mesh, _pure_form(func)
    layouts = tuple(layout or Layout.replicated(mesh) for layout in given)
    others = (*args, *kwargs.values())
    if any(isinstance(item, Tensor) for item in kwargs.values()):
        return ()
    like = operands.try_to_predict(pure, args, kwargs)
    if (
        not isinstance(like, Tensor)
        or like.numel() <= 1
        or any(tensor.is_complex() for tensor in (like, *tensors))
        or any(layout.mesh != mesh for layout in layouts)
        or (
            any(layout.axes(Pending) for layout in layouts)
            and any(isinstance(item, float | complex) for item in others)
        )
    ):
        return ()
    if func in _ALONG:
        is_usual = not kwargs and None not in given and like.is_floating_point()
        layout = _along(func, args, tensors, layouts, like) if is_usual else None
    else:
        layout = _unmoved(call_of(str(pure), args, kwargs, [TensorType.of(like)]), layouts)
    if layout is None or (hint and not {*hint[1].axes(Split)} <= {*layout.axes(Split)}):
        return ()
    first = given[0] if tensors[0] is args[0] else None
    if pure is not func and (first, TensorType.of(args[0])) != (layout, TensorType.of(like)):
        return ()
    shape, strides = tuple(like.shape), like.stride()
    return _Shortcut(
        layout, _ranks_of(mesh), shape, strides, like.dtype, pure is not func, None in given
    )


@lru_cache(maxsize=256)
def _ranks_of(mesh: Mesh) -> frozenset[int]:
    return frozenset(mesh.ranks)


def _unmoved(call: Call, layouts: tuple[Layout, ...]) -> Layout | None:
    if rule_for(call) is None:
        return None
    step = propagation.choose(call, layouts, (None,) * len(layouts))
    return None if step.moves else step.outputs[0]


def _along(
    func: Any,
    args: Sequence[Any],
    tensors: Sequence[Tensor],
    layouts: Sequence[Layout],
    like: Tensor,
) -> Layout | None:
    """The layout of the result. Only a sum may go along a split dimension."""
    dims, ndim = (*args, 0)[_ALONG[func]], tensors[0].ndim
    along = {dim % ndim for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))}
    if len(set(layouts)) > 1 or not all(t.ndim == ndim and t.numel() for t in tensors):
        return None
    placements: list[Placement] = []
    for own in layouts[0].placements:
        is_cut = isinstance(own, Split) and own.dim in along
        if isinstance(own, Pending) or (is_cut and func is not _SUM):
            return None
        if isinstance(own, Split) and like.ndim < ndim:
            own = replace(own, dim=own.dim - sum(dim < own.dim for dim in along))
        placements.append(SUMMED if is_cut else own)
    return interned(replace(layouts[0], placements=tuple(placements)))
