"""Making distributed tensors, and moving them between layouts.

While a model is captured for static mode, each of these calls only pins a layout.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshwright.capture import marks as captured
from meshwright.comm.redistribute import relayout
from meshwright.comm.transport import Transport
from meshwright.dynamic import lockstep, micro_batches, whole
from meshwright.dynamic.placements import Placements, to_layout
from meshwright.dynamic.shards import Piece
from meshwright.dynamic.tensors import (
    MeshTensor,
    copy_in,
    grid_of,
    layout_of,
    name_of,
    plain_copy,
    shards_of,
    wrap,
)
from meshwright.errors import ShardingError
from meshwright.introspection import callsite
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.unmarked import on_one_device
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout, Shape, Split


def _plain_tensor(
    data: Any, mesh: object, placements: object, dtype: Any, requires_grad: bool | None
) -> Tensor:
    tensor = torch.as_tensor(data, dtype=dtype)
    wanted = tensor.requires_grad if requires_grad is None else requires_grad
    if isinstance(data, nn.Parameter):
        return data.requires_grad_(wanted) if tensor is data else nn.Parameter(tensor, wanted)
    return tensor if wanted == tensor.requires_grad else tensor.detach().requires_grad_(wanted)


@on_one_device(_plain_tensor)
def shard_tensor(
    data: Any,
    mesh: ProcessMesh,
    placements: Placements,
    dtype: torch.dtype | None = None,
    *,
    requires_grad: bool | None = None,
) -> Tensor:
    """A distributed tensor from its whole value. Every rank of the job calls this.

    A parameter gives a parameter, and any other leaf a leaf. Their values are those of the mesh's
    first rank, so replicas agree whatever each rank's seed. Inside a module's `forward`, and for
    the result of a computation, this is `reshard`.

    Args:
        data: A tensor, an array, nested lists or a number.
        mesh: The ranks that hold it.
        placements: One for each mesh axis. Missing ones at the end are `Replicate()`.
        dtype: The default is that of `data`.
        requires_grad: The default is that of `data`.
    """
    tensor = data if isinstance(data, Tensor) else torch.as_tensor(data, dtype=dtype)
    is_parameter = isinstance(tensor, nn.Parameter)
    in_forward = captured.capturing() or callsite.running_modules() or not tensor.is_leaf
    if in_forward or (isinstance(tensor, MeshTensor | DTensor) and not is_parameter):
        moved = reshard(tensor.to(dtype or tensor.dtype), mesh, placements)
        if requires_grad in (None, moved.requires_grad):
            return moved
        return moved.detach().requires_grad_(bool(requires_grad))

    name, grid, transport = name_of(tensor), grid_of(mesh, name_of(tensor)), mesh._transport
    _check_agreement(tensor, placements, transport)
    layout = to_layout(grid, placements, tuple(tensor.shape), name)
    if isinstance(tensor, MeshTensor | DTensor):
        if (layout_of(tensor), tensor.dtype) != (layout, dtype or tensor.dtype):
            raise ShardingError(
                f"{name} is marked twice: as {list(tensor.placements)} on "
                f"{layout_of(tensor).mesh}, and as {list(placements)} on {grid}. "
                "Keep one mark, and reshard it in forward."
            )
        return tensor if requires_grad is None else tensor.requires_grad_(requires_grad)

    local = _scatter(tensor.detach().to(dtype or tensor.dtype), layout, transport)
    marked: Tensor = wrap(local, tuple(tensor.shape), layout, transport)
    shards_of(marked).lineage = lockstep.of(transport).new_lineage(is_parameter)
    shards_of(marked).is_parameter = is_parameter
    trained = tensor.requires_grad if requires_grad is None else requires_grad
    if not is_parameter:
        return marked.requires_grad_(trained)
    marked = nn.Parameter(marked, trained)
    marked.__dict__[_ORIGIN] = tensor.__dict__.setdefault(_ORIGIN, object())
    return marked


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


_ORIGIN = "_meshwright_marked_from"


def origin(parameter: Tensor) -> object | None:
    """A token that a plain parameter shares with those that `shard_tensor` has made from it."""
    return parameter.__dict__.get(_ORIGIN)


def _check_agreement(tensor: Tensor, placements: Placements, transport: Transport) -> None:
    kind = "meta " if tensor.is_meta else ""
    mine = f"a {kind}tensor of shape {list(tensor.shape)} and {tensor.dtype} as {placements!r}"
    if not transport.same_everywhere(zlib.crc32(mine.encode())):
        asked = transport.share(mine)
        other = next(rank for rank, theirs in enumerate(asked) if theirs != asked[0])
        raise ShardingError(
            f"rank 0 shards {asked[0]}, and rank {other} {asked[other]}. Give every rank the whole "
            "tensor and the same placements, or join local pieces with dtensor_from_local."
        )


def _scatter(tensor: Tensor, layout: Layout, transport: Transport) -> Tensor:
    if tensor.is_meta:
        return whole.cut(tensor, layout.reduced(), transport).clone()
    first = layout.mesh.ranks[0]
    source = Layout.replicated(Mesh(("first",), (1,), (first,)))
    mine = (tensor if transport.rank == first else tensor.new_empty(0)).to(transport.device)
    local = relayout(mine, tuple(tensor.shape), source, layout, transport)
    return whole.owned(Piece(local, layout), mine).local.contiguous()


def dtensor_from_fn(
    fn: Callable[..., Tensor], mesh: ProcessMesh, placements: Placements, *args: Any, **kwargs: Any
) -> Tensor:
    """`shard_tensor` of `fn(*args, **kwargs)`, which makes the whole tensor."""
    return shard_tensor(fn(*args, **kwargs), mesh, placements)


@on_one_device()
def reshard(dist_tensor: Tensor, mesh: ProcessMesh, placements: Placements) -> Tensor:
    """The same value in another layout, on any mesh. Every rank of the job calls this.

    The gradient travels back to the first layout. A plain tensor counts as replicated.
    """
    name = name_of(dist_tensor)
    if not isinstance(dist_tensor, Tensor):
        raise ShardingError(f"reshard got {name}. Give it a tensor.")
    layout = to_layout(grid_of(mesh, name), placements, tuple(dist_tensor.shape), name)
    return move(dist_tensor, layout, mesh._transport)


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
