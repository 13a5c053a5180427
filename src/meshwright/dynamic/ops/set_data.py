"""`tensor.data = value`, where either is distributed. Torch alone would move no number."""

import weakref
from functools import partial

from torch import Tensor

from meshwright import _torch
from meshwright.dynamic import lineage
from meshwright.dynamic.ops import operands
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, copy_in, name_of, plain_copy
from meshwright.errors import UnsupportedError
from meshwright.introspection import callsite
from meshwright.layout.placement import Layout

_ASSIGN_A_CLONE = "Assign a clone: `x.data = y.detach().clone()`."


def set_data(tensor: Tensor, value: Tensor) -> None:
    """Two distributed tensors then share their memory, as on one device."""
    if not (isinstance(tensor, MeshTensor) and isinstance(value, Tensor)):
        return Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
    old, before = tensor._shards, tensor._shards.last_piece.layout
    operands.prices_of(tensor)
    if getattr(value, "_shards", None) is not old:
        old.prepare_write()
    if not isinstance(value, MeshTensor):
        layout = before.reduced() if value.shape == tensor.shape else Layout.replicated(old.mesh)
        copy = copy_in(value.to(tensor.device), layout, old.transport)
        value = MeshTensor(_CopyOf(value, copy._shards))
    elif old.is_parameter and value._shards is not old:
        value = _fit_for(old, value)
    new = value._shards
    Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
    tensor._shards = new
    if old.is_parameter and not new.root.is_parameter and new.root is new:
        # The ranks order the parameters by their lineage, so that must not change.
        new.lineage, new.edits = old.lineage, lineage.total(new.label, -old.lineage)
    if (new.shape, new.layout) == (old.shape, before):
        new.stored, new.prices, new.updated_in = old.stored, old.prices, old.updated_in
        if old.is_parameter:
            new.gradient_buckets, new.prefetched = old.gradient_buckets, old.prefetched
    new.is_parameter |= old.is_parameter


class _CopyOf(Shards):
    """On one device it would share its memory with `plain`, and so follow a write to that."""

    def __init__(self, plain: Tensor, copy: Shards) -> None:
        super().__init__(copy.piece, copy.shape, copy.transport)
        self.lineage, self._place, self._plain = copy.lineage, callsite.here(), weakref.ref(plain)
        self._count = None if plain.is_inference() else _torch.write_count(plain)

    @property
    def piece(self) -> Piece:
        plain = None if self._count is None else self._plain()
        if plain is not None and _torch.write_count(plain) != self._count:
            raise UnsupportedError(
                f"a distributed tensor took a plain one as its data {self._place}, and has not "
                f"followed a later write to that. {_ASSIGN_A_CLONE}"
            )
        return self._piece


def _fit_for(parameter: Shards, value: MeshTensor) -> MeshTensor:
    """An optimizer cannot update the terms of a sum, and ZeRO has its own layouts."""
    shards, layout = value._shards, parameter.last_piece.layout
    operands.prices_of(value)
    shards.settle()
    is_unfit = shards.mesh != parameter.mesh or (
        parameter.updated_in is not None and (shards.layout != layout or shards.root is not shards)
    )
    if not is_unfit or shards.shape != parameter.shape:
        return value
    copy = copy_in(value, layout, parameter.transport)
    _forbid_sharing(value, copy)
    return copy


def hand_over(plain: Tensor, value: Tensor) -> None:
    """Called before torch makes `plain` point at the memory of `value`, which may have none."""
    if isinstance(plain, MeshTensor) or not isinstance(value, MeshTensor):
        return
    operands.prices_of(value)
    if value._shards.root.is_parameter:
        _forbid_sharing(value, plain)
    _torch.give_memory(value, plain_copy(value))
    _forbid_sharing(value, plain)


def _forbid_sharing(value: MeshTensor, taker: Tensor) -> None:
    """`taker` gets a copy, where one device would give it the memory of `value`."""
    root = value._shards.root
    if root.is_parameter:
        raise UnsupportedError(
            f"the code {callsite.here()} makes {name_of(taker)} share the memory of a distributed "
            f"parameter, which lies in another way on the mesh. {_ASSIGN_A_CLONE}"
        )
    if root.before_write is None and not isinstance(taker, MeshTensor):
        memory = value.untyped_storage().data_ptr()
        root.before_write = partial(_refuse_if_held, weakref.ref(taker), memory, callsite.here())


def _refuse_if_held(taker: "weakref.ref[Tensor]", memory: int, place: str, _: Shards) -> None:
    if (plain := taker()) is not None and plain.untyped_storage().data_ptr() == memory:
        raise UnsupportedError(
            f"the code {callsite.here()} writes to a distributed tensor that a plain one took as "
            f"its data {place}, and that one would not follow. {_ASSIGN_A_CLONE}"
        )
