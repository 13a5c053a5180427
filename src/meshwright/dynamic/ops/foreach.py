"""The operations on lists of tensors that optimizers and `GradScaler` use."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.dynamic import lockstep
from meshwright.dynamic.buckets import settle_together
from meshwright.dynamic.ops import operands
from meshwright.dynamic.ops.eager import Eager
from meshwright.dynamic.ops.fallback import on_whole_tensors
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, local_in, plain_copy
from meshwright.ir.call import tensors_among
from meshwright.ir.schemas import foreach_row, is_elementwise_op, op_name, written_by
from meshwright.layout.placement import Pending

_FUSED_STEPS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


def is_list_operation(name: str) -> bool:
    return name.startswith("_foreach_") or name in _FUSED_STEPS


def for_each(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The positions whose tensors lie alike share one call, and the others take one each."""
    if func is torch.ops.aten._foreach_norm.Scalar:
        order, dtype = (*args[1:], 2)[0], (*args[2:], kwargs.get("dtype"))[0]
        return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in args[0]]
    count, results = len(args[0]), dict[int, Tensor]()
    columns = [item for item in args if isinstance(item, list) and len(item) == count]
    others = tensors_among([item for item in args if not isinstance(item, list)], kwargs)
    may_share = _is_elementwise(func) and all(type(t) is Tensor and not t.ndim for t in others)
    written = written_by(func, args, kwargs)
    roots = Counter(tensor._shards.root for tensor in written if isinstance(tensor, MeshTensor))
    rows = enumerate(zip(*columns) if may_share else ())
    alike = [number for number, row in rows if _lie_alike(row, roots)]
    if alike:
        chosen = [[a[n] for n in alike] if isinstance(a, list) and a else a for a in args]
        results.update(zip(alike, _on_pieces(func, chosen, kwargs)))
    for index in sorted({*range(count)}.difference(alike)):
        row = [foreach_row(item, index, count) for item in args]
        results.update(zip([index], _one_position(func, row, kwargs) or []))
    return [results[index] for index in range(count)] if func._schema.returns else None


def _is_elementwise(func: Any) -> bool:
    return op_name(func) in _FUSED_STEPS or is_elementwise_op(op_name(func).rstrip("_"))


def _lie_alike(row: Sequence[Any], writes: Counter[Shards]) -> bool:
    """Whether the call on the pieces will do. Plain items must be numbers, such as a step count.

    Two views of one tensor may each have memory of their own, and so take turns.
    """
    if not isinstance(row[0], MeshTensor) or row[0]._shards.layout.axes(Pending):
        return False
    first = row[0]._shards
    return all(
        (item._shards.shape, item._shards.layout) == (first.shape, first.layout)
        and writes[item._shards.root] < 2
        if isinstance(item, MeshTensor)
        else not getattr(item, "ndim", 0) and bool(first.shape)
        for item in row
    )


def _on_pieces(func: Any, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    # Fused kernels read their operands' memory in order, whatever the strides.
    distributed = (t for t in tensors_among(args, {}) if isinstance(t, MeshTensor))
    locals_ = {id(tensor): tensor._local_tensor.contiguous() for tensor in distributed}
    results = func(*operands.mapped(lambda tensor: locals_.get(id(tensor), tensor), args), **kwargs)
    for tensor in written_by(func, args, kwargs):
        if isinstance(tensor, MeshTensor):
            if locals_[id(tensor)] is not tensor._shards.last_piece.local:
                tensor._shards.last_piece.local.copy_(locals_[id(tensor)])
            tensor._shards.written()
    firsts = [tensor._shards for tensor in args[0]]
    return [
        MeshTensor(Shards(Piece(local, first.layout), first.shape, first.transport))
        for local, first in zip(results or (), firsts)
    ]


def _one_position(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    first, tensors = args[0][0], tensors_among(args, kwargs)
    lead = operands.first_distributed(tensors)
    if lead is None:
        return func(*args, **kwargs)
    context = Eager(lead.transport, lead)
    shapes = {tensor.shape for tensor in tensors if tensor.ndim}
    if not (_is_elementwise(func) and isinstance(first, MeshTensor) and shapes == {first.shape}):
        return on_whole_tensors(context, func, args, kwargs)

    written = list(written_by(func, args, kwargs))
    for tensor in written:
        if isinstance(tensor, MeshTensor):
            tensor._shards.settle()
    layout, transport = lead.layout.reduced(), lead.transport
    # Fused kernels read their operands' memory in order, whatever the strides.
    locals_ = {
        id(t): local_in(t, layout, transport).contiguous() if t.ndim else plain_copy(t)
        for t in tensors
    }
    given, options = operands.mapped(lambda tensor: locals_[id(tensor)], (args, kwargs))
    results = func(*given, **options)

    def distributed(local: Tensor) -> MeshTensor:
        return MeshTensor(Shards(Piece(local, layout), lead.shape, transport))

    for tensor in written:
        local = locals_[id(tensor)]
        if isinstance(tensor, MeshTensor) and not tensor.ndim:
            context.assign(tensor, local)
        elif isinstance(tensor, MeshTensor) and tensor._shards.layout == layout:
            tensor._shards.write(Piece(local, layout))
        elif tensor.ndim:
            context.assign(tensor, distributed(local.clone()))
    return operands.mapped(distributed, results)


def unscale(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Unscale the gradients, and tell every rank of the job if any rank has met an overflow."""
    gradients, found, inverse = args
    distributed = [tensor._shards for tensor in gradients if isinstance(tensor, MeshTensor)]
    settle_together(distributed)  # finite terms may have an infinite sum
    locals_ = [t._local_tensor if isinstance(t, MeshTensor) else t for t in gradients]
    if filled := [local for local in locals_ if local.numel()]:
        func(filled, found, inverse)
    for shards in distributed:
        shards.written()
    if not lockstep.same_everywhere(int(found != 0), distributed[0].transport):
        found.fill_(1)
