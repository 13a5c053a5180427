"""A user's batch, flattened into named tensors in global shapes. A rank may hold only some rows."""

import enum
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright._torch import on_plain_tensors
from meshwright.api.trees import Leaf, Named, map_leaves
from meshwright.backends.async_copies import upload
from meshwright.comm.checksums import checksum
from meshwright.comm.redistribute import redistribute
from meshwright.comm.transport import Transport, digest
from meshwright.dynamic.tensors import MeshTensor, shards_of
from meshwright.errors import BatchError
from meshwright.ir.call import TensorType
from meshwright.layout import pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import (
    REPLICATED,
    Layout,
    Pending,
    Region,
    Shape,
    extent,
    whole,
    within,
)
from meshwright.planner.axis import DATA_AXES
from meshwright.runtime.stored_tensors import StoredTensor

_PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype)


@dataclass(frozen=True, eq=False)
class Part(Leaf):
    """This rank's part of a tensor. With no layout it is the whole, the same on every rank.

    Attributes:
        marked: The layout is the user's own mark, and not just where the rows happen to be.
    """

    local: Tensor
    shape: Shape
    layout: Layout | None = None
    marked: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Part":
        if isinstance(tensor, MeshTensor):
            local, layout = shards_of(tensor).piece
            return cls(local, tuple(tensor.shape), layout, True)
        if isinstance(tensor, StoredTensor):
            tensor = tensor.detach().clone()
        return cls(tensor.detach(), tuple(tensor.shape))

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.local.dtype)

    @property
    def mark(self) -> Layout | None:
        return self.layout if self.marked else None

    def on_host(self, region: Region, rank: int) -> Tensor | None:
        """Those elements, if this rank has them all in the host's memory."""
        held = whole(self.shape) if self.layout is None else self.layout.region(self.shape, rank)
        is_partial = self.layout is not None and self.layout.axes(Pending)
        if is_partial or not self.local.is_cpu or extent(within(region, held)) != extent(region):
            return None
        return pieces.take(self.local, within(region, held))

    def in_layout(self, layout: Layout, transport: Transport) -> Tensor:
        """This rank's piece, on its device. Every rank calls this."""
        if self.layout is not None:
            local = upload(self.local, transport.device)
            return redistribute(local, self.shape, self.layout, layout, transport).contiguous()
        if transport.rank not in layout.mesh:
            return self.local.new_empty(0, device=transport.device)
        piece = pieces.take(self.local, layout.region(self.shape, transport.rank))
        piece = upload(piece, transport.device).contiguous()
        return redistribute(piece, self.shape, layout.reduced(), layout, transport)


@dataclass(frozen=True, eq=False)
class Batch:
    """`tree` is the user's nesting, with a `Named` for each tensor.

    Attributes:
        rows: The most common size of dimension 0. Tensors that have it are split by rows.
        unpadded: Masks that hold nothing but ones. They are captured as constants, which keeps
            attention causal and fused.
    """

    tree: Any
    parts: dict[str, Part]
    rows: int
    unpadded: frozenset[str] = frozenset()

    @classmethod
    def of(cls, batch: Any) -> "Batch":
        parts: dict[str, Part] = {}

        def enter(path: str, leaf: Any) -> Any:
            leaf = torch.as_tensor(leaf.copy()) if _is_numeric_array(leaf) else leaf
            if isinstance(leaf, Tensor | Part):
                name = f"batch.{path}".rstrip(".")
                name += "'" * sum(other.rstrip("'") == name for other in parts)
                parts[name] = leaf if isinstance(leaf, Part) else Part.of(leaf)
                return Named(name)
            if isinstance(leaf, np.generic):
                return leaf.item()
            if not isinstance(leaf, _PLAIN):
                raise BatchError(
                    f"{f'batch.{path}'.rstrip('.')} is a {type(leaf).__name__}. "
                    "Give tensors, numbers and strings, in dicts, lists, tuples or dataclasses."
                )
            return leaf

        tree = map_leaves(batch, enter)
        sizes = Counter(part.shape[0] for part in parts.values() if part.shape)
        # A tensor of one row may be meant to broadcast.
        rows = max(sizes, key=lambda size: (size != 1, sizes[size]), default=1)
        return cls(tree, parts, rows)

    @property
    def elements(self) -> int:
        return sum(part.type.numel for part in self.parts.values())

    def has_rows(self, name: str) -> bool:
        return self.parts[name].shape[:1] == (self.rows,)

    def write(self, values: Mapping[str, Tensor]) -> None:
        """Pass on to the caller's tensors what the step has written to them."""
        for name in self.parts.keys() & values.keys():
            with on_plain_tensors():
                self.parts[name].local.copy_(values[name])

    def outline(self) -> str:
        """What the ranks must agree about, beside the tensors' numbers."""

        def show(_: str, leaf: Any) -> Any:
            part = self.parts[leaf.name] if isinstance(leaf, Named) else None
            return leaf if part is None else (part.type, part.layout) if part.layout else part.type

        return repr(map_leaves(self.tree, lambda path, leaf: _Shown(show(path, leaf))))

    def masks(self) -> list[str]:
        return [
            name for name, part in self.parts.items() if "mask" in name and len(part.shape) == 2
        ]


@dataclass(frozen=True)
class _Shown(Leaf):
    item: Any

    def __repr__(self) -> str:
        return repr(self.item)


def _is_numeric_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


def _rows_of_each(
    batch: Batch, form: tuple[Any, list[str]], mesh: Mesh, axes: list[int], transport: Transport
) -> list[int]:
    """How many rows each place on the data axes has. One all-reduce also checks that they fit.

    `form` is the type of a row of each tensor, and the tensors that have rows.
    """
    own = mesh.group(transport.rank, *axes)
    is_shared = len(own) < len(mesh.ranks)
    sums = [checksum(batch.parts[name].local) for name in form[1] if is_shared]
    content = digest((batch.rows, sums))
    table = np.full((len(own) + 1, 3), -(1 << 62))
    table[own.index(transport.rank)] = content, -content, batch.rows
    table[-1] = digest(form), -digest(form), 0
    high, low, counts = np.reshape(transport.largest(*table.ravel().tolist()), (-1, 3)).T
    if (high == -low).all():
        return counts[:-1].tolist()
    if found := transport.disagreement(form):
        raise BatchError(
            f"a row of the batch is {found[0][0]} on rank 0 and {found[2][0]} on rank {found[1]}. "
            "Pad the rows of all ranks to one length."
        )
    place, contents = int((high != -low).argmax()), transport.all_gather_object(content)
    first, *others = (group[place] for group in mesh.groups(*axes))
    rank = next(rank for rank in others if contents[rank] != contents[first])
    raise BatchError(
        f"ranks {first} and {rank} have the same place on the data-parallel axis, but pass "
        'different rows. Choose them by mesh.get_rank_by_dim_and_process_id("dp", rank), '
        'and by "ep" too if the mesh has it.'
    )


def from_local_rows(local: Any, mesh: Mesh, transport: Transport) -> Any:
    """The global batch whose rows are those of the data-parallel ranks, one after another."""
    with transport.failing_together():
        batch = Batch.of(local)
    by_rows = [name for name in batch.parts if batch.has_rows(name)]
    outline = {
        name: TensorType(part.shape[name in by_rows :], part.type.dtype)
        for name, part in batch.parts.items()
    }
    axes = [axis for axis, name in enumerate(mesh.names) if name in DATA_AXES]
    owners = mesh.group(mesh.ranks[0], *axes)
    counts = _rows_of_each(batch, (outline, by_rows), mesh, axes, transport)

    def part_of(name: str) -> Part:
        part = batch.parts[name]
        if name not in by_rows:
            return part
        shape = (sum(counts), *part.shape[1:])
        wanted = tuple(0 if axis in axes else REPLICATED for axis in range(len(mesh.shape)))
        layout = Layout.chunked(mesh, shape, wanted)
        if counts == [layout.local_shape(shape, rank)[0] for rank in owners]:
            return Part(part.local, shape, layout)
        # Rows that do not lie as a shard would, at the end of an epoch, are passed round.
        shared = transport.all_gather_object(
            part.local.cpu().clone() if transport.rank in owners else None
        )
        return Part(torch.cat([t for rank in owners if (t := shared[rank]) is not None]), shape)

    return map_leaves(
        batch.tree, lambda _, leaf: part_of(leaf.name) if isinstance(leaf, Named) else leaf
    )
