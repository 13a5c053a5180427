"""`dtensor_from_local` and `dtensor_to_local`: from a rank's piece to the tensor, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.capture import marks as captured
from meshwright.comm.transport import Transport
from meshwright.dynamic import lineage, lockstep, micro_batches
from meshwright.dynamic.assembly import Assembly, PieceType
from meshwright.dynamic.placements import Placements, to_layout
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, grid_of, name_of, shards_of
from meshwright.errors import CaptureError, ShardingError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.unmarked import on_one_device
from meshwright.layout.placement import REPLICATED, Layout, Pending, Split


@on_one_device()
def dtensor_from_local(
    local_tensor: Tensor | None, mesh: ProcessMesh, placements: Placements
) -> Tensor:
    """The distributed tensor whose pieces the ranks give. Every rank of the job calls this.

    Along a sharded dimension the pieces lie end to end, and may have any sizes. Outside the mesh
    `local_tensor` is ignored, and may be None. Differentiable.
    """
    _refuse_capture("dtensor_from_local")
    name = "the tensor given to dtensor_from_local"
    grid, transport = grid_of(mesh, name), mesh.transport
    given = isinstance(local_tensor, Tensor) and not isinstance(local_tensor, MeshTensor)
    local = local_tensor if given and transport.rank in grid else None
    lockstep.of(transport).meet(lineage.named("from local"))
    sketches = transport.all_gather_object(None if local is None else PieceType.of(local))
    assembly = Assembly.of(sketches, grid, placements, name)
    # Every rank takes part in the backward, also one whose own piece needs no gradient.
    anchor = torch.empty(0, device=transport.device, requires_grad=assembly.requires_grad)
    return _FromLocal.apply(local, anchor, assembly, transport)


@on_one_device()
def dtensor_to_local(
    dist_tensor: Tensor, mesh: ProcessMesh | None = None, placements: Placements | None = None
) -> Tensor:
    """This rank's piece, which is empty outside the mesh. It shares the tensor's memory.

    Args:
        dist_tensor: A distributed tensor.
        mesh: Its mesh, if given.
        placements: How the pieces' gradients make up the whole one. The default is the tensor's
            own placements. Where ranks use a replicated tensor differently, give `Partial()`.
    """
    _refuse_capture("dtensor_to_local")
    shards, name = shards_of(dist_tensor), name_of(dist_tensor)
    layout = gradient = shards.layout
    if placements is not None:
        gradient = to_layout(layout.mesh, placements, shards.shape, name)
    pairs = list(zip(layout.placements, gradient.placements))
    if (mesh is not None and grid_of(mesh, name) != layout.mesh) or any(
        own != given and Split in (type(own), type(given)) for own, given in pairs
    ):
        raise ShardingError(
            f"{name} is {list(dist_tensor.placements)} on {layout.mesh}, "  # type: ignore[attr-defined]
            "and dtensor_to_local does not move it. Reshard it first."
        )
    # Every term of a sum has the gradient of the sum.
    found = tuple(REPLICATED if isinstance(own, Pending) else given for own, given in pairs)
    return _ToLocal.apply(dist_tensor, Layout(layout.mesh, found))


def _refuse_capture(call: str) -> None:
    micro_batches.refuse(call)
    if captured.capturing():
        raise CaptureError(
            f"{call} cannot be part of a static program, which is recorded in global shapes. "
            "Put the code for local pieces into local_map, or use your own training loop."
        )


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, local: Tensor | None, anchor: Tensor, assembly: Assembly, transport: Transport
    ) -> Tensor:
        joined = assembly.join(local, transport)
        watch = lockstep.of(transport)
        joined._shards.lineage = watch.new_lineage()
        watch.compare_replicas(local, assembly.layout, "the tensor given to dtensor_from_local")
        ctx.assembly, ctx.transport, ctx.term = assembly, transport, joined._local_tensor
        ctx.device = None if local is None else local.device
        return joined

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        local = ctx.assembly.divide(gradient, ctx.term, ctx.transport)
        return local.to(ctx.device) if ctx.needs_input_grad[0] else None, None, None, None


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: MeshTensor, gradient_layout: Layout) -> Tensor:
        ctx.layout, ctx.shape = gradient_layout, tensor._shards.shape
        ctx.transport = tensor._shards.transport
        return tensor._shards.lend()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        piece = Piece(gradient.clone(memory_format=torch.contiguous_format), ctx.layout)
        return MeshTensor(Shards(piece, ctx.shape, ctx.transport)), None
