"""Between distributed tensors and plain ones, which every rank of the job holds whole."""

import zlib

from torch import Tensor

from meshwright.comm.redistribute import redistribute
from meshwright.comm.transport import Transport
from meshwright.dynamic import lockstep
from meshwright.dynamic.micro_batches import MicroTransport
from meshwright.dynamic.shards import Piece, Shards, shares_memory
from meshwright.errors import MeshError
from meshwright.layout import pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Pending


def job_mesh(transport: Transport) -> Mesh:
    if isinstance(transport, MicroTransport):
        return transport.lift(Layout.replicated(job_mesh(transport.real))).mesh
    return Mesh.of({"job": transport.world_size})


def cut(plain: Tensor, layout: Layout, transport: Transport) -> Tensor:
    """This rank's piece of a plain tensor, with no communication. It may be a view."""
    if transport.rank not in layout.mesh:
        return plain.new_empty(0)
    shape = tuple(plain.shape)
    local = pieces.take(plain, layout.region(shape, transport.rank))
    if layout.axes(Pending):
        local = redistribute(local, shape, layout.reduced(), layout, transport)
    return local


def gather(shards: Shards) -> Tensor:
    """The whole tensor, on every rank of the job. It may share memory with `shards`."""
    mesh, transport = shards.mesh, shards.transport
    if len(mesh.ranks) < transport.world_size:
        # Each rank may hold a mesh of its own, as `get_submesh_with_dim` gives. Then it reads that.
        if lockstep.same_everywhere(zlib.crc32(repr(mesh).encode()), transport):
            mesh = job_mesh(transport)
        elif not all(transport.all_gather_object(transport.rank in mesh)):
            raise MeshError(
                f"the ranks read tensors on different meshes, one of shape {list(shards.shape)} on "
                f"{mesh}. Every rank must read the same tensors in the same order."
            )
    return shards.moved(shards.piece, Layout.replicated(mesh))


def owned(piece: Piece, source: Tensor) -> Piece:
    """The piece in memory of its own, if it is a view of `source`."""
    if shares_memory(piece.local, source):
        return Piece(piece.local.clone(), piece.layout)
    return piece
