"""`shard_layer`, which marks the parameters of a module and keeps tied weights tied."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.marks import capturing
from meshwright.comm.transport import Transport
from meshwright.dynamic import lockstep, reshard
from meshwright.dynamic.shards import weight_prices
from meshwright.dynamic.tensors import MeshTensor, grid_of, layout_of, mesh_of, shards_of
from meshwright.errors import ShardingError
from meshwright.introspection.tensor_swap import Slot, tensor_slots
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.unmarked import marks_are_off
from meshwright.layout.placement import Layout
from meshwright.semi_auto.shard_tensor import shard_tensor

M = TypeVar("M", bound=nn.Module)


def shard_layer(
    layer: M,
    process_mesh: ProcessMesh,
    shard_fn: Callable[[str, nn.Module, ProcessMesh], Any] | None = None,
    input_fn: Callable[[Any, ProcessMesh], Any] | None = None,
    output_fn: Callable[[Any, ProcessMesh], Any] | None = None,
) -> M:
    """Mark a module in place, and replicate on the mesh whatever is left plain.

    Tied parameters stay one parameter. If their marks name different meshes, it lives on the
    first, and moves to the others whenever their modules are called.

    Args:
        layer: The module.
        process_mesh: The mesh of the parameters and buffers that `shard_fn` leaves plain.
        shard_fn: Called as `shard_fn(name, module, mesh)` on the layer and each module in it.
        input_fn: `input_fn(inputs, mesh)` replaces the layer's positional inputs on each call.
        output_fn: `output_fn(outputs, mesh)` replaces its outputs.
    """
    if not isinstance(layer, nn.Module):
        raise ShardingError(f"shard_layer got a {type(layer).__name__}. Give it an nn.Module.")
    grid_of(process_mesh, f"the layer {type(layer).__name__}")
    tied = ties(layer)
    for name, module in _in_rank_0s_order(layer, process_mesh.transport) if shard_fn else ():
        try:
            shard_fn(name, module, process_mesh)  # type: ignore[misc]
        except ShardingError as error:
            raise ShardingError(f"in {name or type(layer).__name__}: {error}") from error
    for tie in tied:
        retie(tie)
    for tie in ties(layer, ("_parameters", "_buffers")):
        if not isinstance(tie[0].tensor, MeshTensor):
            replicated = shard_tensor(tie[0].tensor, process_mesh, [])
            for slot in tie:
                slot.put(replicated)

    if input_fn is not None:
        layer.register_forward_pre_hook(
            lambda _, inputs: _as_inputs(input_fn(inputs, process_mesh))
        )
    if output_fn is not None:
        layer.register_forward_hook(lambda _, inputs, outputs: output_fn(outputs, process_mesh))
    if not marks_are_off():
        FirstValidation(process_mesh).add_to(layer)
    return layer


def ties(model: nn.Module, tables: Sequence[str] = ("_parameters",)) -> list[list[Slot]]:
    """The slots of each tensor. All ranks get one order, however they registered the modules."""
    return sorted(tensor_slots(model, tables).values(), key=lambda tie: min(s.path for s in tie))


class FirstValidation:
    """A forward pre-hook. Validation has a loader of its own, which the first steps never see.

    One rank alone may call a replicated model on inputs that stay whole, so that is not checked.
    """

    def __init__(self, mesh: ProcessMesh, shares_rows: bool = False) -> None:
        self._whole = Layout.replicated(mesh.grid)
        self._ranks_for_rows = mesh.grid.sizes.get("dp", 1) if shares_rows else 1
        self._is_done = len(mesh.process_ids) < mesh.transport.world_size

    def add_to(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self, with_kwargs=True, prepend=True)

    def __call__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_done or torch.is_grad_enabled() or capturing():
            return
        inputs = list(filter(torch.is_tensor, _torch.tree_leaves((args, kwargs))))
        marked = [shards_of(t) for t in (*inputs, *model.parameters()) if type(t) is MeshTensor]
        rows = len(inputs[0]) if inputs and inputs[0].ndim > 1 else 0
        is_split = any(shards.last_piece.layout != self._whole for shards in marked)
        if marked and (is_split or 1 < self._ranks_for_rows <= rows):
            self._is_done = True
            lockstep.of(marked[0].transport).check_again()


def _in_rank_0s_order(layer: nn.Module, transport: Transport) -> list[tuple[str, nn.Module]]:
    """Modules that were registered in a loop over a set have another order on each rank."""
    modules = dict(layer.named_modules())
    first = (
        {} if marks_are_off() else transport.broadcast_object({n: i for i, n in enumerate(modules)})
    )
    return sorted(modules.items(), key=lambda named: first.get(named[0], 0))


def _as_inputs(found: Any) -> Any:
    return tuple(found) if isinstance(found, list) else found


def retie(tie: list[Slot]) -> None:
    """Make slots that held one parameter before they were marked hold one again."""
    tie = [slot for slot in tie if slot.tensor is not None]
    marked = [slot for slot in tie if isinstance(slot.tensor, MeshTensor)]
    if not marked:
        return
    first_on: dict[Any, Slot] = {}
    for slot in marked:
        layout = layout_of(slot.tensor)
        other = first_on.setdefault(layout.mesh, slot)
        if layout != layout_of(other.tensor):
            raise ShardingError(
                f"{other.path} and {slot.path} are one parameter, but their marks contradict each "
                f"other: {list(other.tensor.placements)} and "
                f"{list(slot.tensor.placements)}. "
                "Give both the same placements, or mark only one."
            )
    kept = marked[0].tensor
    for slot in marked:
        if layout_of(slot.tensor) != layout_of(kept):
            _Borrowed(slot, layout_of(slot.tensor))
    for slot in tie:
        slot.put(kept)


class _Borrowed:
    """While its module runs, a slot holds the parameter in the layout that the module wants."""

    def __init__(self, slot: Slot, layout: Layout) -> None:
        self._key, self._layout = slot.key, layout
        self._mesh = mesh_of(slot.tensor)
        self._lent: list[Tensor] = []
        slot.module.register_forward_pre_hook(self._take)
        slot.module.register_forward_hook(self._give_back, always_call=True)

    def _take(self, module: Any, inputs: Any) -> None:
        self._lent.append(module._parameters[self._key])
        moved = reshard.move(self._lent[-1], self._layout, self._mesh.transport)
        if isinstance(moved, MeshTensor):
            shards_of(moved).prices = weight_prices(self._layout.mesh)
        module._parameters[self._key] = moved

    def _give_back(self, module: Any, inputs: Any, outputs: Any) -> None:
        if self._lent:
            module._parameters[self._key] = self._lent.pop()
