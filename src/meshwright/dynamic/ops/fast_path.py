"""A cache for the usual operation, which is the same call on each rank's pieces and moves nothing.

A choice that moves nothing wins at any price, so only shapes and layouts decide it.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.dynamic.ops import layout_hints, operands, propagation
from meshwright.dynamic.scope import scope_of
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor
from meshwright.ir.call import Call, TensorType, call_of
from meshwright.layout.placement import Layout, Pending, Shape, Split
from meshwright.rules.decompositions.table import decomposition_of
from meshwright.rules.table import rule_for

aten = torch.ops.aten
_MM = aten.mm.default
_ALONG = {
    aten.sum.dim_IntList: 1,
    aten.mean.dim: 1,
    aten._log_softmax.default: 1,
    aten._log_softmax_backward_data.default: 2,
}
"""Torch's kernel will do for these where the dimensions in that argument are not split."""


class _Shortcut(NamedTuple):
    call: Call
    layout: Layout
    shape: Shape
    like: Tensor


@cache
def is_pointwise(func: Any) -> bool:
    unusual = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
    has_out = any(argument.is_out for argument in func._schema.arguments)
    return torch.Tag.pointwise in func.tags and not has_out and not unusual & set(func.tags)


def may_serve(func: Any) -> bool:
    is_plain = func.namespace == "aten" and not func._schema.is_mutable
    return (
        func is _MM
        or func in _ALONG
        or (is_plain and is_pointwise(func) and decomposition_of(func) is None)
    )


def take(func: Any, args: Sequence[Any]) -> Tensor | None:
    """The result of an operation that this path `may_serve`, or None where there is none."""
    tensors = [item for item in args if isinstance(item, Tensor)]
    lead = operands.first_distributed(tensors)
    assert lead is not None
    transport, scope = lead.transport, scope_of(lead.transport) if func is _MM else None
    if layout_hints.is_any() or (scope and scope.matmuls):
        return None
    layouts = tuple([t._shards.layout if isinstance(t, MeshTensor) else None for t in tensors])
    key = func, torch.get_default_dtype(), layouts, operands.signature(args, False)
    found = operands.remembered(key, lambda: _find(func, args, layouts, lead) or False)
    if not found:
        return None
    operands.keep_gradients_plain(tensors)
    if transport.rank in found.layout.mesh:
        target = found.call.target_with(scope.kernel) if scope else func
        local = target(*[a._shards.piece.local if isinstance(a, MeshTensor) else a for a in args])
    else:
        local = lead.last_piece.local.new_empty(0, dtype=found.like.dtype)
    shards = Shards(Piece(local, found.layout), found.shape, transport)
    shards.prices = operands.inherited_prices(tensors)
    return MeshTensor(shards, found.like)


def _find(
    func: Any, args: Sequence[Any], given: Sequence[Layout | None], lead: Shards
) -> _Shortcut | None:
    """It holds for any value of a float among the arguments."""
    layouts = tuple(layout or Layout.replicated(lead.mesh) for layout in given)
    like = operands.try_to_predict(func, args, {})
    if (
        not isinstance(like, Tensor)
        or like.numel() <= 1
        or any(layout.mesh != lead.mesh for layout in layouts)
        or (
            any(layout.axes(Pending) for layout in layouts)
            and any(isinstance(item, float | complex) for item in args)
        )
    ):
        return None
    call = call_of(str(func), args, {}, [TensorType.of(like)])
    if func in _ALONG:
        is_local = _keeps_rows_apart(args[_ALONG[func]], args[0].ndim, like.ndim, layouts)
        is_local = is_local and None not in given and like.is_floating_point()
        return _Shortcut(call, layouts[0], call.outputs[0].shape, like) if is_local else None
    if rule_for(call) is None:
        return None
    step = propagation.choose(call, layouts, (None,) * len(layouts))
    if step.inputs != layouts:
        return None
    return _Shortcut(call, step.outputs[0], call.outputs[0].shape, like)


def _keeps_rows_apart(dims: Any, ndim: int, result_ndim: int, layouts: Sequence[Layout]) -> bool:
    along = {dim % ndim for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))}
    return (
        ndim == result_ndim
        and len(set(layouts)) == 1
        and not any(isinstance(p, Pending) for p in layouts[0].placements)
        and not any(isinstance(p, Split) and p.dim in along for p in layouts[0].placements)
    )
