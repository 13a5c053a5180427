"""`reshard`, the differentiable move of a tensor to another layout. In a capture it is a mark."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshwright.capture import marks as captured
from meshwright.comm.transport import Transport
from meshwright.dynamic import micro_batches
from meshwright.dynamic.placements import Placements, to_layout
from meshwright.dynamic.tensors import (
    MeshTensor,
    copy_in,
    grid_of,
    layout_of,
    name_of,
    plain_copy,
    shards_of,
)
from meshwright.errors import ShardingError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.unmarked import on_one_device
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout, Shape, Split


def keep_gradient_distributed(tensor: Tensor) -> None:
    """Autograd passes a plain gradient on as it is, through views and sums."""
    hooks = (tensor._backward_hooks or {}).values()
    has_one = any(isinstance(hook, _Distribute) for hook in hooks)
    if tensor.requires_grad and not (has_one or tensor.is_inference()):
        shards = shards_of(tensor)
        Tensor.register_hook(tensor, _Distribute(Layout.replicated(shards.mesh), shards.transport))


class _Distribute:
    __torch_unserializable__ = True

    def __init__(self, layout: Layout, transport: Transport) -> None:
        self._layout, self._transport = layout, transport

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or isinstance(gradient, MeshTensor) or gradient.is_sparse:
            return None
        return move(gradient, self._layout, self._transport)


@on_one_device()
def reshard(dist_tensor: Tensor, mesh: ProcessMesh, placements: Placements) -> Tensor:
    """The same value in another layout, on any mesh. Every rank of the job calls this.

    The gradient travels back to the first layout. A plain tensor counts as replicated.
    """
    name = name_of(dist_tensor)
    if not isinstance(dist_tensor, Tensor):
        raise ShardingError(f"reshard got {name}. Give it a tensor.")
    layout = to_layout(grid_of(mesh, name), placements, tuple(dist_tensor.shape), name)
    return move(dist_tensor, layout, mesh.transport)


def move(tensor: Tensor, layout: Layout, transport: Transport) -> Tensor:
    """`reshard`, to a layout."""
    if captured.capturing():
        return captured.pin(tensor, layout)
    if (running := micro_batches.running()) is not None:
        shared = (
            micro_batches.placement_of(layout_of(tensor))
            if isinstance(tensor, MeshTensor)
            else None
        )
        layout, transport = running.lift(layout, shared or REPLICATED), running
    if isinstance(tensor, MeshTensor | DTensor):
        if layout_of(tensor) == layout:
            return tensor
    elif not tensor.is_meta:
        tensor = tensor.to(transport.device)
    return _Move.apply(tensor, layout, transport)


def carried_over(layout: Layout, mesh: Mesh, shape: Shape) -> Layout:
    """A layout on another mesh that splits the same dimensions along the axes of the same names."""
    own = dict(zip(layout.mesh.sizes.items(), layout.reduced().placements))
    dims = {name: p.dim for (name, _), p in own.items() if isinstance(p, Split)}
    wanted = (own.get(axis, dims.get(axis[0], REPLICATED)) for axis in mesh.sizes.items())
    return micro_batches.placed_like(Layout.chunked(mesh, shape, tuple(wanted)), layout)


@on_one_device()
def unshard_dtensor(dist_tensor: Tensor) -> Tensor:
    """The whole plain tensor, on every rank of the job. Every rank calls this. Differentiable."""
    if captured.capturing():
        return captured.pin(dist_tensor, None)
    return gathered(dist_tensor)


def gathered(tensor: Tensor) -> Tensor:
    return _Move.apply(tensor, None, shards_of(tensor).transport)


class _Move(torch.autograd.Function):
    """To a layout, or with None to a plain tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: Layout | None, transport: Transport) -> Tensor:
        ctx.transport = transport
        ctx.source = layout_of(tensor).reduced() if isinstance(tensor, MeshTensor) else None
        return plain_copy(tensor) if layout is None else copy_in(tensor, layout, transport)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        current = layout_of(gradient) if isinstance(gradient, MeshTensor) else None
        source = ctx.source
        if source and current and micro_batches.placement_of(source) == REPLICATED:
            source = micro_batches.placed_like(source, current)
        if current != source:
            gradient = _Move.apply(gradient, source, ctx.transport)
        return gradient, None, None
