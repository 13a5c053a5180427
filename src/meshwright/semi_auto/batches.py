"""Turning what each rank's data loader has read into one batch of distributed tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.comm.checksums import checksum
from meshwright.dynamic import lockstep
from meshwright.dynamic.assembly import Assembly, PieceType
from meshwright.dynamic.placements import Replicate, Shard, to_layout
from meshwright.dynamic.tensors import copy_in, shards_of
from meshwright.errors import BatchError
from meshwright.job.process_mesh import ProcessMesh


@dataclass(frozen=True)
class Destination:
    """The mesh that an item of the batch goes to, and the axis that shares out its rows."""

    mesh: ProcessMesh
    axis: int | None

    def placements(self, ndim: int) -> list[Any]:
        split = self.axis if ndim else None
        return [Shard(0) if axis == split else Replicate() for axis in range(self.mesh.ndim)]

    def share(self, rank: int) -> tuple[int, int]:
        """Which part of the rows a rank of the mesh holds, and of how many."""
        grid, axis = self.mesh.grid, self.axis
        return (0, 1) if axis is None else (grid.coordinate(rank)[axis], grid.shape[axis])


@dataclass(frozen=True)
class Seen:
    """Stands for a tensor, in what a rank tells the others about its batch."""

    sketch: PieceType
    checksum: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Seen":
        return cls(PieceType(tuple(tensor.shape), tensor.dtype, False), checksum(tensor))


def outline(batch: Any) -> Any:
    return _torch.tree_map_only(Tensor, Seen.of, batch)


def as_tree(batch: Any) -> Any:
    """Mappings of any class, such as a tokenizer's output, as dicts."""
    if isinstance(batch, Mapping):
        return {key: as_tree(item) for key, item in batch.items()}
    return type(batch)(map(as_tree, batch)) if type(batch) in (list, tuple) else batch


@dataclass(frozen=True)
class Destinations:
    """Where the items of a batch go. `seen` has each rank's `outline`, or None for no batch.

    Each of the `targets` is one destination for a whole item, or one for each of its tensors.
    """

    targets: Sequence[Sequence[Destination]]
    keys: Sequence[Any] | None
    dense: Sequence[Any]

    def cut(self, batch: Any, seen: Sequence[Any]) -> Any:
        """From the whole batch, which every rank has."""
        tensors = [[leaf for leaf in _torch.tree_leaves(s) if isinstance(leaf, Seen)] for s in seen]
        for rank, theirs in enumerate(tensors):
            if theirs != tensors[0]:
                raise BatchError(
                    f"rank 0 and rank {rank} have loaded different batches. Give every rank the "
                    "same data and seed, or pass is_dataset_splitted=True."
                )

        def convert(name: str, target: Destination, tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            mesh, shape = target.mesh, tuple(tensor.shape)
            layout = to_layout(mesh.grid, target.placements(tensor.ndim), shape, name)
            return copy_in(tensor, layout, mesh.transport).to(mesh.device)

        return self._map(convert, batch)

    def join(self, batch: Any, seen: Sequence[Any]) -> Any:
        """From each rank's rows. A rank with no batch has none."""
        model = next(theirs for theirs in seen if theirs is not None)
        if len({repr(_torch.tree_map(type, theirs)) for theirs in seen if theirs is not None}) > 1:
            raise BatchError("the ranks' batches have different items. Give each the same ones.")
        nothing = _torch.tree_map_only(Seen, _without_rows, model)
        seen = [nothing if theirs is None else theirs for theirs in seen]
        if batch is None:
            batch = _torch.tree_map_only(Seen, _blank, nothing)

        def convert(name: str, target: Destination, tensor: Any, *ranks: Seen) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            holders: dict[object, int] = {}
            for rank in target.mesh.process_ids:
                other = holders.setdefault(target.share(rank) if tensor.ndim else None, rank)
                if ranks[other] != ranks[rank]:
                    raise BatchError(
                        f"rank {other} and rank {rank} must hold the same part of {name}, but have "
                        "loaded different ones. Give them the same data and seed."
                    )
            sketches, mesh = [theirs.sketch for theirs in ranks], target.mesh
            assembly = Assembly.of(sketches, mesh.grid, target.placements(tensor.ndim), name)
            joined = assembly.join(tensor, mesh.transport)
            shards_of(joined).lineage = lockstep.of(mesh.transport).new_lineage()
            return joined

        return self._map(convert, batch, *seen)

    def _map(self, convert: Callable[..., Any], batch: Any, *others: Any) -> Any:
        """`convert(name, target, leaf, *the others' leaves)` on each item that is distributed."""
        if not isinstance(batch, dict | list | tuple):
            return self._map(convert, [batch], *([other] for other in others))[0]
        keys = list(batch) if isinstance(batch, dict) else list(range(len(batch)))
        targets = self._targets_of(keys)
        items = dict.fromkeys(keys)
        for key in keys:
            items[key] = batch[key]
            if key in targets:
                leaves, structure = _torch.tree_flatten(batch[key])
                theirs = [_torch.tree_leaves(other[key]) for other in others]
                name = f"item {key!r} of the batch"
                own = list(targets[key]) * (len(leaves) if len(targets[key]) == 1 else 1)
                if len(own) != len(leaves):
                    raise BatchError(
                        f"{name} has {len(leaves)} parts, and there are {len(own)} meshes for it. "
                        "Give one mesh for each, or one for the whole item."
                    )
                found = [convert(name, *row) for row in zip(own, leaves, *theirs)]
                items[key] = structure.unflatten(found)
        if isinstance(batch, dict):
            return items
        return getattr(batch, "_make", type(batch))(items.values())

    def _targets_of(self, keys: list[Any]) -> dict[Any, Sequence[Destination]]:
        by_position = dict(enumerate(self.keys or keys))
        dense = [key if key in keys else by_position.get(key, key) for key in self.dense]
        for key in (*(self.keys or ()), *dense):
            if key not in keys:
                raise BatchError(f"the batch has no item {key!r}. Name one of {keys}.")
        if len(self.targets) == 1:
            return {key: self.targets[0] for key in keys if key not in dense}
        targets = dict(zip(self.keys or keys, self.targets))
        if len(targets) < len(self.targets) or any(
            k not in targets and k not in dense for k in keys
        ):
            raise BatchError(
                f"the batch has the items {keys}, and there are {len(self.targets)} meshes. "
                "Give one mesh for each item, or one for the whole batch."
            )
        return {key: target for key, target in targets.items() if key not in dense}


def _without_rows(seen: Seen) -> Seen:
    shape = seen.sketch.shape
    return Seen(replace(seen.sketch, shape=(0, *shape[1:]) if shape else ()), 0)


def _blank(seen: Seen) -> Tensor:
    return torch.zeros(seen.sketch.shape, dtype=seen.sketch.dtype)
