"""The distributed tensor: a torch `DTensor` whose operations go through our rules."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from meshwright import _torch
from meshwright.comm.transport import Transport
from meshwright.dynamic import lineage, whole
from meshwright.dynamic.placements import Placements, SegmentedShard, to_placements
from meshwright.dynamic.shards import Piece, Shards, shares_memory
from meshwright.errors import ShardingError, UnsupportedError
from meshwright.job.current import current_transport
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.process_transport import ProcessTransport
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Shape, interned
from meshwright.runtime.stored_tensors import StoredTensor

if TYPE_CHECKING:
    _Base = DTensor
else:
    _Base = _torch.dtensor_base()


class Dispatcher(NamedTuple):
    """What computes with distributed tensors. That code is written in terms of `MeshTensor`, so
    this module cannot import it, and the package's `__init__` puts the two together.
    """

    torch_function: Callable[..., Any]
    torch_dispatch: Callable[..., Any]
    to_local: Callable[..., Tensor]
    full_tensor: Callable[..., Tensor]
    reshard: Callable[..., Tensor]


class MeshTensor(_Base):
    """A tensor of global shape, of which this rank holds a piece."""

    dispatcher: ClassVar[Dispatcher]
    _shards: Shards
    __slotnames__: tuple[str, ...] = ()  # DTensor's two slots are properties here

    def __new__(cls, shards: Shards, like: Tensor | None = None) -> "MeshTensor":
        """`like` gives the strides that the tensor would have on one device."""
        local = shards.last_piece.local
        tensor = _torch.make_wrapper(cls, shards.shape, like, local.dtype, local.device)
        tensor._shards = shards
        return tensor

    def __init__(self, shards: Shards, like: Tensor | None = None) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(types) > 1 and any(issubclass(kind, StoredTensor) for kind in types):
            return NotImplemented
        return cls.dispatcher.torch_function(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls.dispatcher.torch_dispatch(func, args, kwargs or {})

    @property
    def process_mesh(self) -> ProcessMesh:
        return mesh_of(self)

    @property
    def placements(self) -> tuple[Placement, ...]:
        return to_placements(self._shards.layout, self._shards.shape)

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh as torch's own type."""
        mesh, transport = self._shards.mesh, self._shards.transport
        groups = []
        if isinstance(transport, ProcessTransport) and transport.rank in mesh:
            axes = range(len(mesh.shape))
            groups = [transport.group(mesh.group(transport.rank, axis)) for axis in axes]
        ranks = torch.tensor(mesh.ranks, device="cpu").view(mesh.shape)
        return _torch.device_mesh(transport.device.type, ranks, mesh.names, transport.rank, groups)

    @property
    def _local_tensor(self) -> Tensor:  # type: ignore[override]
        return self._shards.piece.local

    @property
    def _spec(self) -> Any:  # type: ignore[override]
        placements = self.placements
        if any(isinstance(placement, SegmentedShard) for placement in placements):
            raise UnsupportedError(
                f"torch's own tools cannot read a tensor with the placements {list(placements)}. "
                "Reshard it to plain Shard placements first."
            )
        return _torch.dtensor_spec(self.device_mesh, placements, self)

    def to_local(self, *, grad_placements: Placements | None = None) -> Tensor:
        return self.dispatcher.to_local(self, None, grad_placements)

    def full_tensor(self) -> Tensor:  # type: ignore[override]
        return self.dispatcher.full_tensor(self)

    def redistribute(  # type: ignore[override]
        self,
        device_mesh: ProcessMesh | DeviceMesh | None = None,
        placements: Placements = (),
    ) -> Tensor:
        mesh = device_mesh or self.process_mesh
        if isinstance(mesh, DeviceMesh):
            mesh = ProcessMesh(mesh.mesh.tolist(), mesh.mesh_dim_names)
        return self.dispatcher.reshard(self, mesh, placements)

    def tolist(self) -> Any:
        return whole.gather(self._shards).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def __format__(self, format_spec: str) -> str:
        """A scalar with a format is read, so every rank must do it."""
        return format(self.item() if format_spec and not self.ndim else repr(self), format_spec)

    def __repr__(self) -> str:  # type: ignore[override]
        """Does not communicate, so one rank alone may print."""
        self._shards.arrive()
        local, layout = self._shards.last_piece
        placements = list(to_placements(layout, self._shards.shape))
        return (
            f"DTensor(shape={list(self.shape)}, mesh={layout.mesh}, placements={placements}, "
            f"local={local})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "MeshTensor":
        if not self.is_leaf:
            raise RuntimeError("only a leaf tensor can be copied deeply. Detach it first.")
        local, layout = self._shards.piece
        twin = wrap(local.clone(), self._shards.shape, layout, self._shards.transport)
        twin._shards.lineage, twin._shards.edits = self._shards.lineage, self._shards.root.edits
        twin.__dict__.update({k: v for k, v in self.__dict__.items() if k not in _NOT_COPIED})
        twin.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickles this rank's piece, which only the same rank can load."""
        shards = self._shards
        parameter = isinstance(self, torch.nn.Parameter)
        place = (shards.transport.rank, shards.transport.world_size)
        state = (shards.shape, place, self.requires_grad, parameter)
        return _unpickle, (*shards.piece, *state)

    def __tensor_flatten__(self) -> Any:
        raise UnsupportedError(
            "torch.compile cannot trace a distributed tensor of meshwright. Use to_static."
        )


def new_result(shards: Shards, strides: Shape | None, like: Tensor) -> MeshTensor:
    """A quicker `MeshTensor(shards)` for an operation's result. `like` has its type and device."""
    tensor = _torch.strided_wrapper(
        MeshTensor, shards.shape, strides, None, None, like.dtype, torch.strided, like.device
    )
    tensor._shards = shards
    return tensor


def as_parameter(shards: Shards, requires_grad: bool) -> Tensor:
    """What `nn.Parameter` makes of a subclass, without its copy."""
    tensor = new_result(shards, None, shards.last_piece.local).requires_grad_(requires_grad)
    vars(tensor)["_is_param"] = True
    return tensor


_NOT_COPIED = ("_shards", "_meshwright_marked_from")


def _unpickle(
    local: Tensor,
    layout: Layout,
    shape: Shape,
    place: tuple[int, int],
    requires_grad: bool,
    parameter: bool,
) -> Tensor:
    transport = current_transport()
    if (transport.rank, transport.world_size) != place:
        raise ShardingError(
            f"this file holds the piece of a tensor of shape {list(shape)} that rank {place[0]} of "
            f"{place[1]} had, and rank {transport.rank} of {transport.world_size} reads it. "
            "Save unshard_dtensor(tensor), or a file for each rank."
        )
    tensor = wrap(local, shape, layout, transport).requires_grad_(requires_grad)
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor


def wrap(local: Tensor, shape: Shape, layout: Layout, transport: Transport) -> MeshTensor:
    """The distributed tensor of which `local` is this rank's piece. They share their memory.

    Nothing is communicated, and autograd records nothing.
    """
    piece = Piece(local.detach(), interned(layout))
    return MeshTensor(Shards(piece, tuple(shape), transport, stored=True))


def shards_of(tensor: Tensor) -> Shards:
    if not isinstance(tensor, MeshTensor):
        origin = "torch's own calls" if isinstance(tensor, DTensor) else "no mesh"
        raise ShardingError(
            f"{name_of(tensor)} is not a distributed tensor of meshwright: it comes from {origin}. "
            "Make it with shard_tensor."
        )
    return tensor._shards


def set_shards(tensor: MeshTensor, shards: Shards) -> None:
    """Give the same object another value, of the same shape and type."""
    tensor._shards = shards


def layout_of(tensor: Tensor) -> Layout:
    return shards_of(tensor).layout


def mesh_of(tensor: Tensor) -> ProcessMesh:
    shards = shards_of(tensor)
    return ProcessMesh.of(shards.mesh, shards.transport)


def local_in(tensor: Tensor, layout: Layout, transport: Transport) -> Tensor:
    """This rank's piece of a distributed or plain tensor in some layout. It may be a view."""
    if isinstance(tensor, MeshTensor):
        return tensor._shards.moved(tensor._shards.piece, layout)
    return whole.cut(tensor.detach(), layout, transport)


def copy_in(tensor: Tensor, layout: Layout, transport: Transport) -> MeshTensor:
    """A distributed or plain tensor in some layout, in memory of its own, unseen by autograd."""
    with lineage.making("", [tensor], transport):
        source = tensor._local_tensor if isinstance(tensor, MeshTensor) else tensor
        piece = whole.owned(Piece(local_in(tensor, layout, transport), interned(layout)), source)
        shards = Shards(piece, tuple(tensor.shape), transport)
    shards.recipe = tensor._shards.recipe if isinstance(tensor, MeshTensor) else None
    return MeshTensor(shards)


def plain_copy(tensor: Tensor) -> Tensor:
    """The whole tensor on every rank, unseen by autograd. A plain tensor is passed through."""
    if not isinstance(tensor, MeshTensor):
        return tensor
    found = whole.gather(tensor._shards)
    return found.clone() if shares_memory(found, tensor._local_tensor) else found


def grid_of(mesh: ProcessMesh, name: str) -> Mesh:
    """The plain mesh of a user's argument."""
    if not isinstance(mesh, ProcessMesh):
        raise ShardingError(f"the mesh of {name} is {mesh!r}. Give a ProcessMesh.")
    return mesh.grid


def name_of(tensor: Any) -> str:
    """What an error calls a tensor."""
    if not isinstance(tensor, Tensor):
        return f"the {type(tensor).__name__}"
    kind = "parameter" if isinstance(tensor, torch.nn.Parameter) else "tensor"
    return f"the {kind} of shape {list(tensor.shape)}"
