"""A distributed tensor as one tensor for each slice of its mesh, and back.

Each slice can then run an expert of its own. The ranks keep the memory that they have, so the one
exchange is the all-to-all that brings the tokens to their experts' slices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.capture.marks import capturing
from meshwright.dynamic import lineage, micro_batches
from meshwright.dynamic.placements import Placements, Shard, padded, split_dim, to_layout
from meshwright.dynamic.reshard import move, reshard
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, grid_of, layout_of, local_in, mesh_of, name_of
from meshwright.errors import ShardingError, UnsupportedError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.unmarked import marks_are_off
from meshwright.layout import cuts
from meshwright.layout.placement import REPLICATED, SUMMED, Layout, Pending, Shape, Split


def moe_sub_mesh_tensors(
    dist_tensor: Tensor,
    global_mesh: ProcessMesh | None = None,
    local_mesh_dim: str | int = -1,
    global_placements: Placements | None = None,
) -> list[Tensor]:
    """A tensor on each sub-mesh `global_mesh.get_mesh_with_dim(local_mesh_dim, i)`.

    Along that axis, `Shard(dim)` gives each its chunk of `dim`, and `Replicate()` gives each the
    whole tensor. Every rank of the job calls this. Differentiable.

    Args:
        dist_tensor: It is first resharded to the mesh and the placements, where those are given.
        global_mesh: The default is the tensor's.
        local_mesh_dim: The axis, by name or by position.
        global_placements: The default is the tensor's.
    """
    _refuse_in_a_run("moe_sub_mesh_tensors")
    mesh = mesh_of(dist_tensor) if global_mesh is None else global_mesh
    if global_placements is not None:
        dist_tensor = reshard(dist_tensor, mesh, global_placements)
    elif mesh_of(dist_tensor) != mesh:
        raise ShardingError(
            f"{name_of(dist_tensor)} is on {mesh_of(dist_tensor)}, and not on {mesh}. "
            "Give global_placements too."
        )
    layout, axis = layout_of(dist_tensor).reduced(), mesh.axis_number(local_mesh_dim)
    slices = _Slices(mesh, axis, layout, tuple(dist_tensor.shape))
    return list(_Divide.apply(slices, dist_tensor))


def moe_global_mesh_tensor(
    local_tensor_list: Sequence[Tensor],
    mesh: ProcessMesh,
    placements: Placements,
    local_mesh_dim: str | int = -1,
) -> Tensor:
    """One tensor on `mesh`, from one on each of its sub-meshes along `local_mesh_dim`.

    Along that axis, `Shard(dim)` joins them along `dim`, and `Partial()` adds them up. Every rank
    of the job calls this. Differentiable.
    """
    _refuse_in_a_run("moe_global_mesh_tensor")
    name = "the result of moe_global_mesh_tensor"
    grid, axis = grid_of(mesh, name), mesh.axis_number(local_mesh_dim)
    parts, along = list(local_tensor_list), padded(grid, placements, name)[axis]
    if len({(part.ndim, part.dtype) for part in parts}) != 1:
        raise ShardingError(
            f"the parts of {name} differ in their type, or there are none. Give a tensor for "
            "each sub-mesh, all of one dtype and number of dimensions."
        )
    size = list(parts[0].shape)
    if isinstance(along, Shard):
        dim = split_dim(along, len(size), name)
        size[dim] = sum(part.shape[dim] for part in parts)
    layout = to_layout(grid, placements, tuple(size), name)
    if not isinstance(along, Shard) and layout.placements[axis] != SUMMED:
        raise ShardingError(
            f'{name} cannot be {along!r} along "{grid.names[axis]}", where each sub-mesh has a '
            "tensor of its own. Give Shard(dim) to join them, or Partial() to add them up."
        )
    others = layout.reduced().along(axis, layout.placements[axis])
    slices = _Slices(mesh, axis, others, tuple(size))
    if (shapes := [tuple(part.shape) for part in parts]) != slices.shapes():
        raise ShardingError(
            f"the parts of {name} have the shapes {shapes}, and its sub-meshes hold "
            f"{slices.shapes()}. Give one of that shape for each."
        )
    placed = [move(part, own, mesh.transport) for part, own in zip(parts, slices.layouts())]
    return move(_Join.apply(slices, *placed), layout, mesh.transport)


def _refuse_in_a_run(call: str) -> None:
    micro_batches.refuse(call)
    if capturing() or marks_are_off():
        raise UnsupportedError(
            f"{call} is for your own training loop. For a run, stack the experts' weights in one "
            "tensor, mark that with Shard(0), and multiply with torch.bmm."
        )


@dataclass(frozen=True)
class _Slices:
    """A tensor of `shape` in `layout`, as the sub-meshes along `axis` hold it."""

    mesh: ProcessMesh
    axis: int
    layout: Layout
    shape: Shape

    def __post_init__(self) -> None:
        dims = [p.dim if isinstance(p, Split) else None for p in self.layout.placements]
        if dims[self.axis] is not None and dims.count(dims[self.axis]) > 1:
            raise ShardingError(
                f"dimension {dims[self.axis]} is cut among the sub-meshes, and within each too. "
                "Give the other axes of the mesh another dimension."
            )

    def layouts(self) -> list[Layout]:
        name, count = self.mesh.dim_names[self.axis], self.mesh.shape[self.axis]
        others = tuple(p for axis, p in enumerate(self.layout.placements) if axis != self.axis)
        meshes = (self.mesh.get_mesh_with_dim(name, index).grid for index in range(count))
        return [Layout(mesh, others or (REPLICATED,)) for mesh in meshes]

    def shapes(self) -> list[Shape]:
        split, count = self.layout.placements[self.axis], self.mesh.shape[self.axis]
        if not isinstance(split, Split):
            return [self.shape] * count
        dim = split.dim
        sizes = (cuts.count(cuts.held(split.cut, self.shape[dim], i)) for i in range(count))
        return [(*self.shape[:dim], size, *self.shape[dim + 1 :]) for size in sizes]

    def of_gradient(self) -> "_Slices":
        """The gradients of copies are terms of a sum, and each term of a sum has its gradient."""
        own = self.layout.placements[self.axis]
        dual = own if isinstance(own, Split) else REPLICATED if isinstance(own, Pending) else SUMMED
        return _Slices(self.mesh, self.axis, self.layout.along(self.axis, dual), self.shape)

    def divide(self, tensor: Tensor) -> tuple[Tensor, ...]:
        transport = self.mesh.transport
        with lineage.making("divide", [tensor], transport):
            local, parts = local_in(tensor, self.layout, transport), []
            for layout, shape in zip(self.layouts(), self.shapes()):
                own = local.clone() if transport.rank in layout.mesh else local.new_empty(0)
                parts.append(MeshTensor(Shards(Piece(own, layout), shape, transport)))
        lineage.tell_apart(parts)
        return tuple(parts)

    def join(self, parts: Sequence[Tensor | None]) -> Tensor:
        """None stands for zeros."""
        transport, rank = self.mesh.transport, self.mesh.rank
        given = [part for part in parts if part is not None]
        size = self.layout.local_shape(self.shape, rank) if rank in self.mesh else (0,)
        local = torch.zeros(size, dtype=given[0].dtype, device=transport.device)
        with lineage.making("join", given, transport):
            for part, layout in zip(parts, self.layouts()):
                own = None if part is None else local_in(part, layout, transport)
                if own is not None and rank in layout.mesh:
                    local.copy_(own)
            return MeshTensor(Shards(Piece(local, self.layout), self.shape, transport))


class _Divide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slices: _Slices, tensor: Tensor) -> tuple[Tensor, ...]:
        ctx.slices = slices
        ctx.set_materialize_grads(False)
        return slices.divide(tensor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(gradient is None for gradient in gradients):
            return None, None
        return None, ctx.slices.of_gradient().join(gradients)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slices: _Slices, *parts: Tensor) -> Tensor:
        ctx.slices = slices
        return slices.join(parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.slices.of_gradient().divide(gradient)
