"""What each of torch's operations does when an operand is distributed.

It is written with canonical operations, by the decompositions that static mode uses, and those
follow the same rule table. Every rank of the job takes the same path, also outside the mesh.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.dynamic import lineage, lockstep, micro_batches
from meshwright.dynamic.ops import (
    fast_path,
    foreach,
    layout_hints,
    operands,
    recipes,
    views,
)
from meshwright.dynamic.ops.eager import Eager, compute
from meshwright.dynamic.ops.fallback import on_whole_tensors
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, new_result, plain_copy
from meshwright.ir.call import TensorType, call_of, tensors_among, tensors_in
from meshwright.ir.schemas import is_only_composite, mutated, op_name, out_of_place, written_by
from meshwright.layout.placement import SUMMED, Layout, Pending
from meshwright.rules.decompositions.table import decomposition_of

aten = torch.ops.aten
Handler = Callable[[Any, Any, dict[str, Any]], Any]

_DETACH = aten.detach.default
_FACTORIES = frozenset(
    {"empty_like", "zeros_like", "ones_like", "full_like"}
    | {"new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided"}
)
_ONLY_ON_CUDA = ("cudnn_batch_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward")
"""Fused forms, which torch can write with operations that have rules."""


class _Operation(NamedTuple):
    """What is known of an operation before its arguments are.

    Attributes:
        handlers: Outside a micro-batch and inside one, each with its form that follows lineages.
    """

    handlers: tuple[tuple[Handler, Callable[..., Any]], ...]
    writes: bool


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.without_torch_function():
        if func is _DETACH:  # Autograd makes many, and they change nothing that is followed.
            return views.alias(func, args, kwargs)
        handlers, writes = _operation(func)
        if writes:
            for tensor in written_by(func, args, kwargs):
                if isinstance(tensor, MeshTensor):
                    tensor._shards.prepare_write()
        handler, following = handlers[micro_batches.running() is not None]
        lead = (
            args[0]._shards if args and type(args[0]) is MeshTensor else lineage.first_shards(args)
        )
        if lead is None or not (watch := lockstep.of(lead.transport)).is_on:
            return handler(func, args, kwargs)
        return following(args, kwargs, watch)


@cache
def _operation(func: Any) -> _Operation:
    own, written = _handler(func), list(mutated(func))
    handler = own if own is views.view else partial(_conjugating, own)
    if own is _operate and fast_path.may_serve(func):
        handler = partial(fast_path.take, handler)
    unusual = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(func.tags)
    repeatable = func.namespace == "aten" and not unusual and written in ([], ["self"])
    operation = partial(handler, func)

    def in_micro_batch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        running = micro_batches.running()
        assert running is not None
        running.note(func, args, bool(written))
        return recipes.following(
            operation, args, kwargs, repeatable=repeatable, writes=bool(written)
        )

    writes = bool(written) and torch.Tag.inplace_view not in func.tags
    handlers = (handler, in_micro_batch)
    return _Operation(tuple((each, lineage.following(each, func)) for each in handlers), writes)


def _conjugating(handler: Handler, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    _torch.allow_lazy_conjugation()
    return handler(func, args, kwargs)


def _handler(func: Any) -> Handler:
    name = op_name(func)
    special: dict[str, Handler] = {
        "to": _cast,
        "alias": views.alias,
        "as_strided": views.as_strided,
        "clone": _copy,
        "_to_copy": _copy,
        "copy_": _assign,
        "_conj": lambda _, args, __: aten._conj_physical(*args),
        "_neg_view": lambda _, args, __: aten.neg(*args),
        "cudnn_batch_norm": _batch_norm,
        "is_same_size": lambda _, args, __: args[0].shape == args[1].shape,
        "is_pinned": lambda *_: False,
        "_has_compatible_shallow_copy_type": lambda *_: True,
        "_amp_foreach_non_finite_check_and_unscale_": foreach.unscale,
    }
    if func.namespace != "aten":
        return _torch.composite_kernel if is_only_composite(func) else _operate
    if name in special:
        return special[name]
    if is_only_composite(func):
        return _torch.composite_kernel
    if views.is_view(func, name):
        return views.view
    if torch.Tag.inplace_view in func.tags:
        return views.view_in_place
    if name in _FACTORIES and not func._schema.is_mutable:
        return _fill
    return foreach.for_each if foreach.is_list_operation(name) else _operate


def _batch_norm(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    """cuDNN's form takes the same arguments, and also gives a workspace for its backward."""
    return *aten.native_batch_norm(*args), args[0].new_empty(0, dtype=torch.uint8)


def _cast(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Decompositions often ask for the type that a tensor has already."""
    if len(args) == 2 and args[1] is args[0].dtype and not kwargs:
        return args[0]
    return _torch.composite_kernel(func, args, kwargs)


def _copy(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    source, like = args[0]._shards, operands.predict(func, args, kwargs)
    layout = source.layout
    if like.dtype != args[0].dtype and not (
        like.is_floating_point() and args[0].is_floating_point()
    ):
        layout = layout.reduced()
        if like.is_floating_point() and micro_batches.placement_of(source.layout) == SUMMED:
            layout = micro_batches.placed_like(layout, source.layout)  # a count, as in an accuracy
    options = {name: item for name, item in kwargs.items() if name != "memory_format"}
    local = func(source.read(layout), **options)
    if like.is_contiguous():
        local = local.contiguous()
    shards = Shards(Piece(local, layout), source.shape, source.transport)
    shards.prices = operands.prices_of(args[0])
    if source.prefetched and like.dtype != args[0].dtype and local.device == args[0].device:
        shards.prefetched = source.prefetched.for_cast(source, shards)
    return new_result(shards, like.stride(), local)


def _assign(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """`copy_` is the one operation whose operands may be on different meshes."""
    operands.keep_gradients_plain(args[:2])
    lead = operands.first_distributed(args[:2])
    assert lead is not None
    return Eager(lead.transport, lead).assign(*args[:2])


def _fill(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """A new tensor has the layout of its model if it has that shape, and is replicated if not."""
    model, like, name = args[0]._shards, operands.predict(func, args, kwargs), op_name(func)
    shape, rank = tuple(like.shape), model.transport.rank
    layout = model.layout.reduced() if shape == model.shape else Layout.replicated(model.mesh)
    fill = args[-1] if "full" in name else int("ones" in name)
    size = layout.local_shape(shape, rank) if rank in layout.mesh else (0,)
    local = torch.full(size, fill, dtype=like.dtype, device=kwargs.get("device") or args[0].device)
    return MeshTensor(Shards(Piece(local, layout), shape, model.transport), like)


def _operate(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = tensors_among(args, kwargs)
    operands.keep_gradients_plain(given)
    mixed = len({t._shards.mesh for t in given if isinstance(t, MeshTensor)}) > 1
    tensors = operands.on_one_mesh(op_name(func), given)
    if mixed and not func._schema.is_mutable:  # a write must reach the tensor, not its copy
        moved = iter(tensors)
        args, kwargs = operands.mapped(lambda _: next(moved), (args, kwargs))
    elif not mixed and fast_path.is_pointwise(func):
        result = _pointwise(func, args, kwargs, tensors)
        if result is not None:
            return result
    lead = operands.first_distributed(tensors)
    assert lead is not None
    return operate(Eager(lead.transport, lead), func, args, kwargs)


def operate(context: Eager, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any operation but a view. Random ones may have plain operands alone."""
    if torch.Tag.data_dependent_output in func.tags or kwargs.get("generator") is not None:
        return on_whole_tensors(context, func, args, kwargs)
    if func is aten.index.Tensor:
        args = (args[0], _without_masks(*args))
        if operands.first_distributed(tensors_among(args, {})) is None:
            return on_whole_tensors(context, func, args, kwargs)
    mutates = func._schema.is_mutable
    predicted = None if mutates else operands.try_to_predict(func, args, kwargs)
    if not mutates and predicted is None:
        return on_whole_tensors(context, func, args, kwargs)

    tensors = tensors_among(args, kwargs)
    result = _decomposed(context, func, args, kwargs)
    if result is not NotImplemented:
        return result if mutates else _as_new(result, predicted, tensors)
    if mutates:
        return _mutate(context, func, args, kwargs)
    results = tensors_in(predicted)
    if torch.Tag.nondeterministic_seeded in func.tags or not all(map(torch.is_tensor, results)):
        return on_whole_tensors(context, func, args, kwargs)
    call = operands.remembered(
        ("call", func, operands.signature((args, kwargs))),
        lambda: call_of(str(func), args, kwargs, list(map(TensorType.of, results))),
    )
    computed = iter(compute(call, tensors))
    return operands.mapped(lambda like: MeshTensor(next(computed), like), predicted)


def _decomposed(context: Eager, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (decomposition := decomposition_of(func)) is not None:
        with layout_hints.during(op_name(func), args, context.transport):
            return decomposition(context, *args, **kwargs)
    if op_name(func) in _ONLY_ON_CUDA and (theirs := _torch.get_decompositions([func]).get(func)):
        return theirs(*args, **kwargs)
    return NotImplemented


def _as_new(result: Any, predicted: Any, tensors: Sequence[Tensor]) -> Any:
    """A decomposition may give a view or an operand, where the operation gives a new tensor."""
    if isinstance(result, list | tuple):
        return tuple(_as_new(item, like, tensors) for item, like in zip(result, predicted))
    if result is None:
        return None
    like = predicted if predicted is not None and predicted.shape == result.shape else None
    if not isinstance(result, MeshTensor):
        return (
            result.clone()
            if like is None
            else torch.empty_like(like, device=result.device).copy_(result)
        )
    shards = result._shards
    local, layout = shards.piece
    shared = any(isinstance(t, MeshTensor) and t._shards.root is shards.root for t in tensors)
    if shared or not all(local.stride()):
        local = local.clone(memory_format=torch.contiguous_format)
    new = Shards(Piece(local, layout), shards.shape, shards.transport)
    new.prices, new.recipe = operands.inherited_prices(tensors), shards.recipe
    return MeshTensor(new, like)


def _mutate(context: Eager, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`x.op_(...)` and `op(..., out=x)` become `op(...)` and a write."""
    name = op_name(func)
    pure_name = out_of_place(name)
    pure = getattr(aten, pure_name, None) if func.namespace == "aten" else None
    written = list(mutated(func))
    outs = [argument.name for argument in func._schema.arguments if argument.is_out]
    if pure is None or written != (outs if pure_name == name else ["self"]):
        return on_whole_tensors(context, func, args, kwargs)
    options = dict(kwargs)
    given = [options.pop(out) for out in outs] or [args[0]]
    targets = tensors_among(given, {})
    results = tensors_among([pure(*args, **options)], {})
    if len(results) != len(targets) or any(
        result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype)
        for result, target in zip(results, targets)
    ):
        return on_whole_tensors(context, func, args, kwargs)
    for target, result in zip(targets, results):
        context.assign(target, result)
    return None if not func._schema.returns else given[0] if len(given) == 1 else tuple(given)


def _without_masks(tensor: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A boolean index as the positions of its true elements, which every rank must know."""
    found: list[Tensor | None] = []
    for index in indices:
        dim = len(found)
        is_mask = index is not None and index.dtype == torch.bool and index.ndim
        if index is not None and is_mask and index.shape == tensor.shape[dim : dim + index.ndim]:
            found += plain_copy(index).nonzero().unbind(1)
        else:
            found.append(index)
    return found


def _pointwise(func: Any, args: Any, kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    """The commonest case: operands that lie alike, and scalars. None for any other."""
    shaped = [tensor for tensor in tensors if tensor.ndim] or tensors[:1]
    if not all(isinstance(tensor, MeshTensor) for tensor in shaped):
        return None
    lead: Shards = shaped[0]._shards  # type: ignore[attr-defined]
    layout, in_place = lead.layout, func._schema.is_mutable
    for tensor in tensors:
        if isinstance(tensor, MeshTensor):
            own = tensor._shards
            if own.layout.axes(Pending) or (
                tensor.ndim and (own.shape, own.layout) != (lead.shape, layout)
            ):
                return None
    if in_place and args[0] is not shaped[0]:
        return None
    predicted = operands.try_to_predict(func, args, kwargs)
    if not isinstance(predicted, Tensor):
        return None

    if lead.transport.rank in layout.mesh:
        given, options = operands.mapped(lambda t: getattr(t, "_local_tensor", t), (args, kwargs))
        local = func(*given, **options)
    else:
        local = lead.piece.local.new_empty(0, dtype=predicted.dtype)
    if in_place:
        lead.written()
        return args[0]
    shards = Shards(Piece(local, layout), lead.shape, lead.transport)
    shards.prices = operands.inherited_prices(tensors)
    return MeshTensor(shards, predicted)
