"""Views of distributed tensors. Each remembers how it was made, so that writes reach its base."""

from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.dynamic.gathered_weights import GatheredShards
from meshwright.dynamic.ops import layout_hints, operands, propagation
from meshwright.dynamic.shards import Piece, Shards, View
from meshwright.dynamic.tensors import MeshTensor, name_of, new_result
from meshwright.errors import UnsupportedError
from meshwright.introspection import callsite
from meshwright.ir.call import VIEWS, Call, TensorType, call_of, tensors_in
from meshwright.ir.schemas import arguments_of, op_name
from meshwright.layout.placement import Layout
from meshwright.rules.decompositions.views import VIEW_NAMES, canonical_views

_SLICE = torch.ops.aten.slice.Tensor


def is_view(func: Any, name: str) -> bool:
    return name in VIEW_NAMES or bool(func.is_view)


def view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base = args[0]
    rest = operands.placed_signature((*args[1:], kwargs) if kwargs else args[1:], True, [])
    key = id(func), base._shards.shape, base.stride(), base.dtype, rest
    predicted, chains = operands.remembered(key, _chains, func, args, kwargs)
    if func is _SLICE and base.requires_grad and torch.is_grad_enabled():
        layout_hints.note_slice(base._shards)
    if type(predicted) is Tensor:
        return _viewed(base, chains[0], predicted)
    remaining = iter(chains)
    return operands.mapped(lambda like: _viewed(base, next(remaining), like), predicted)


def _viewed(base: MeshTensor, chain: list["_Viewer"], like: Tensor) -> Tensor:
    shards, prices, block = base._shards, operands.prices_of(base), base._shards.block
    for viewer in chain:
        shards = viewer.of(shards)
        if prices or block:
            shards.prices, shards.block = prices, block
    return _beside(base, shards, like)


def alias(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    operands.prices_of(args[0])
    return _beside(args[0], args[0]._shards, args[0])


def as_strided(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    tensor, shape, strides, *offset = args
    like = torch.empty_strided(shape, strides, device="meta")
    dense = like.is_contiguous() and tensor.is_contiguous()
    if dense and like.numel() == tensor.numel() and not any(offset):
        return tensor.view(shape)
    if (like.shape, like.stride()) != (tensor.shape, tensor.stride()) or any(offset):
        raise UnsupportedError(
            f"`as_strided` {callsite.here()} depends on how {name_of(tensor)} lies in memory, "
            "and it is distributed. Use reshape, slices or unfold."
        )
    return alias(func, args, kwargs)


def view_in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """`squeeze_` and its kind change the tensor's shape, and not its memory."""
    name, tensor = op_name(func), args[0]
    if name[:-1] not in VIEW_NAMES:
        raise UnsupportedError(
            f"`{name}` {callsite.here()} changes the memory of {name_of(tensor)}, and works on a "
            "distributed tensor. Compute a new tensor instead, or assign one to `.data`."
        )
    if operands.prices_of(tensor) is not None and "_is_param" in vars(tensor):
        tensor._shards.prepare_write()
    result = getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
    _torch.restride(tensor, result.shape, result.stride())
    tensor._shards = result._shards
    return tensor


def _beside(base: Tensor, shards: Shards, like: Tensor) -> MeshTensor:
    if torch.is_inference_mode_enabled() == (is_inference := base.is_inference()):
        return new_result(shards, like.stride(), shards.last_piece.local)
    with torch.inference_mode(is_inference):  # Autograd wants a view to be of its base's kind.
        return MeshTensor(shards, like)


def _chains(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[list["_Viewer"]]]:
    predicted, name = operands.predict(func, args, kwargs), op_name(func)
    results = list(map(TensorType.of, tensors_in(predicted)))
    if name not in VIEW_NAMES or func is torch.ops.aten.view.dtype:
        return predicted, [[_Viewer(call_of(str(func), args, kwargs, results))]]
    rest = list(arguments_of(func, args, kwargs).values())
    chains = canonical_views(name, TensorType.of(args[0]), rest[1:], results)
    return predicted, [[_Viewer(call) for call in chain if not _is_idle(call)] for chain in chains]


def _is_idle(call: Call) -> bool:
    return call.op in VIEWS and call.name != "permute" and call.outputs == call.inputs


class _Viewer:
    """One canonical view, of a base in any layout."""

    def __init__(self, call: Call) -> None:
        self._call, self._steps = call, dict[Layout, propagation.OpSharding]()
        self._copies = call.op not in VIEWS

    def _step(self, layout: Layout) -> propagation.OpSharding:
        if (step := self._steps.get(layout)) is None:
            step = self._steps[layout] = propagation.choose(self._call, (layout,), (None,))
        return step

    def needs(self, layout: Layout) -> Layout:
        return self._step(layout).inputs[0]

    def apply(self, rank: int, piece: Piece) -> Piece:
        return self._on(self._step(piece.layout), rank, piece.local)

    def _on(self, step: propagation.OpSharding, rank: int, local: Tensor) -> Piece:
        local = local.contiguous() if self._copies else local
        return Piece(step.evaluate([local], rank, local.device)[0], step.outputs[0])

    def of(self, base: Shards) -> Shards:
        step, (shape, dtype) = self._step(base.layout), self._call.outputs[0]
        layout, rank = step.inputs[0], base.transport.rank
        if step.moves:
            step = self._step(layout)
        if isinstance(base, GatheredShards):
            blank = Piece(base.last_piece.local.new_empty(0, dtype=dtype), step.outputs[0])
            fetched = GatheredShards(
                lambda: self._on(step, rank, base.read(layout)).local, blank, shape, base.transport
            )
            fetched.before_write = base.before_write
            return fetched
        piece = self._on(step, rank, base.read(layout))
        return Shards(piece, shape, base.transport, view=View(base, self))
