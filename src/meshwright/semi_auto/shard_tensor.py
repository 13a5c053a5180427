"""`shard_tensor`: a distributed tensor or parameter, from its whole value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshwright.capture import marks as captured
from meshwright.comm.redistribute import redistribute
from meshwright.comm.transport import Transport
from meshwright.dynamic import lockstep, whole
from meshwright.dynamic.placements import Placements, to_layout
from meshwright.dynamic.reshard import reshard
from meshwright.dynamic.shards import Piece
from meshwright.dynamic.tensors import MeshTensor, grid_of, layout_of, name_of, shards_of, wrap
from meshwright.errors import ShardingError
from meshwright.introspection import callsite
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.unmarked import on_one_device
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout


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

    name, grid, transport = name_of(tensor), grid_of(mesh, name_of(tensor)), mesh.transport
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


_ORIGIN = "_meshwright_marked_from"


def marked_from(parameter: Tensor) -> object | None:
    """A token that a plain parameter shares with those that `shard_tensor` has made from it."""
    return parameter.__dict__.get(_ORIGIN)


def _check_agreement(tensor: Tensor, placements: Placements, transport: Transport) -> None:
    kind = "meta " if tensor.is_meta else ""
    mine = f"a {kind}tensor of shape {list(tensor.shape)} and {tensor.dtype} as {placements!r}"
    if found := transport.disagreement(mine):
        raise ShardingError(
            f"rank 0 shards {found[0]}, and rank {found[1]} {found[2]}. Give every rank the whole "
            "tensor and the same placements, or join local pieces with dtensor_from_local."
        )


def _scatter(tensor: Tensor, layout: Layout, transport: Transport) -> Tensor:
    if tensor.is_meta:
        return whole.cut(tensor, layout.reduced(), transport).clone()
    first = layout.mesh.ranks[0]
    source = Layout.replicated(Mesh(("first",), (1,), (first,)))
    mine = (tensor if transport.rank == first else tensor.new_empty(0)).to(transport.device)
    local = redistribute(mine, tuple(tensor.shape), source, layout, transport)
    return whole.owned(Piece(local, layout), mine).local.contiguous()


def dtensor_from_fn(
    fn: Callable[..., Tensor], mesh: ProcessMesh, placements: Placements, *args: Any, **kwargs: Any
) -> Tensor:
    """`shard_tensor` of `fn(*args, **kwargs)`, which makes the whole tensor."""
    return shard_tensor(fn(*args, **kwargs), mesh, placements)
