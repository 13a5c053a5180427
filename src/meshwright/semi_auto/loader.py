"""A data loader whose batches are distributed tensors, of which each rank loads its own rows."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from meshwright import _torch
from meshwright.comm.transport import Transport
from meshwright.errors import BatchError, InputError, MeshError, MeshwrightWarning
from meshwright.job.process_mesh import ProcessMesh
from meshwright.semi_auto.batches import Destination, Destinations, Seen, as_tree, outline
from meshwright.semi_auto.loader_state import Position

_LOADER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


def shard_dataloader(
    dataloader: Iterable[Any],
    meshes: ProcessMesh | Sequence[ProcessMesh | Sequence[ProcessMesh]],
    input_keys: Sequence[Any] | None = None,
    shard_dims: str | int | Sequence[Any] | None = None,
    is_dataset_splitted: bool = False,
    dense_tensor_idx: Sequence[Any] | None = None,
) -> "ShardedLoader":
    """Batches of distributed tensors. Every rank iterates over the result.

    Args:
        dataloader: A `DataLoader`, or any iterable, of global batches.
        meshes: One mesh for the whole batch, or one for each of its items. An item that is a list
            may have a list, with a mesh for each of its tensors.
        input_keys: For batches that are dicts, the key that goes to each of the meshes.
        shard_dims: The mesh axis that shares out the rows, or one for each mesh. With None the
            batch is replicated.
        is_dataset_splitted: `dataloader` already gives only this rank's rows.
        dense_tensor_idx: The positions or keys of items that stay plain tensors.
    """
    listed: list[Any] = list(meshes) if isinstance(meshes, list | tuple) else [meshes]
    nested = list(map(_as_list, listed))
    if not listed or not all(
        own and all(isinstance(m, ProcessMesh) for m in own) for own in nested
    ):
        raise MeshError(f"meshes is {meshes!r}. Give a ProcessMesh, or a list of them.")
    dims: list[Any] = (
        list(shard_dims) if isinstance(shard_dims, list | tuple) else [shard_dims] * len(listed)
    )
    for name, given in (("shard_dims", dims), ("input_keys", input_keys)):
        if given is not None and len(given) != len(listed) and (given is dims or len(listed) > 1):
            raise InputError(f"{name} is {given!r}, for {len(listed)} meshes. Give one for each.")
    if is_dataset_splitted and any(None in _as_list(dim) for dim in dims):
        raise InputError(
            "is_dataset_splitted needs shard_dims. Name the axis that splits the data."
        )
    sampler = getattr(getattr(dataloader, "batch_sampler", None), "sampler", None)
    if (
        isinstance(sampler, DistributedSampler)
        and sampler.num_replicas > 1
        and not is_dataset_splitted
    ):
        raise BatchError(
            "the loader has a DistributedSampler, so its batches are not the global ones. "
            "Remove the sampler, or pass is_dataset_splitted=True."
        )
    targets = list(map(_target, nested, dims))
    destinations = Destinations(targets, input_keys, dense_tensor_idx or ())
    return ShardedLoader(dataloader, destinations, is_dataset_splitted)


def _as_list(item: Any) -> list[Any]:
    return list(item) if isinstance(item, list | tuple) else [item]


def _target(meshes: list[ProcessMesh], dims: Any) -> list[Destination]:
    """Of one item of the batch."""
    axes = _as_list(dims) if isinstance(dims, list | tuple) else [dims] * len(meshes)
    if len(axes) != len(meshes):
        raise InputError(f"shard_dims has {dims!r} for {len(meshes)} meshes. Give one for each.")
    return [
        Destination(mesh, None if axis is None else mesh.axis_number(axis))
        for mesh, axis in zip(meshes, axes)
    ]


def first_batch(loader: Iterable[Any]) -> Any:
    """The batch that would come next. The loader and its generators are left as they were."""
    position = loader.position if isinstance(loader, ShardedLoader) else Position(loader)
    with position.unchanged():
        batch = next(iter(loader), None)
    if batch is None:
        raise BatchError("the loader gives no batch. Give one that has at least one row.")
    return batch


class ShardedLoader:
    """What `shard_dataloader` gives. The order of the samples is that of rank 0's loader."""

    def __init__(self, source: Any, destinations: Destinations, already_split: bool) -> None:
        self._source, self._destinations, self._already_split = source, destinations, already_split
        self._transport = destinations.targets[0][0].mesh.transport
        self.position = Position(source)
        self._rows: _OwnRows | None = None
        if (
            isinstance(source, DataLoader)
            and not isinstance(source.dataset, IterableDataset)
            and source.batch_sampler is not None
            and not already_split
        ):
            self._rows = _OwnRows(source, destinations, self.position, self._transport)
            self._loader = DataLoader(
                source.dataset,
                batch_sampler=self._rows,
                collate_fn=_Collate(source.collate_fn),
                **{option: getattr(source, option) for option in _LOADER_OPTIONS},
            )

    def __call__(self) -> Iterator[Any]:
        """Paddle's loops write `for batch in loader():`."""
        return iter(self)

    def __len__(self) -> int:
        return len(self._source)

    def state_dict(self) -> dict[str, Any]:
        """The position in the epoch, and the state of the torch generators that shuffle."""
        return self.position.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration goes on from a saved position, on any mesh."""
        self.position.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:
        self.position.begin()
        for batch in self._as_given() if self._rows is None else self._by_index(self._rows):
            self.position.advance()
            yield batch
        self.position.finish()

    def _load(self, batches: Iterator[Any]) -> tuple[Any, list[Any]]:
        with self._transport.failing_together():
            batch = as_tree(next(batches, None))
        return batch, self._transport.all_gather_object(outline(batch))

    def _as_given(self) -> Iterator[Any]:
        batches = self.position.remaining(self._source)
        convert = self._destinations.join if self._already_split else self._destinations.cut
        while True:
            batch, seen = self._load(batches)
            if all(theirs is None for theirs in seen):
                return
            yield convert(batch, seen)

    def _by_index(self, order: "_OwnRows") -> Iterator[Any]:
        order.pending.clear()
        batches = iter(self._loader)
        while True:
            batch, seen = self._load(batches)
            if not order.pending:
                return
            rows, in_parts = order.pending.popleft()
            if in_parts and _fit_together(seen, order.counts(rows)):
                yield self._destinations.join(batch, seen)
                continue
            if in_parts:
                order.load_whole_batches()
                batch, seen = self._load(map(self._fetch, [rows]))
            yield self._destinations.cut(batch, seen)

    def _fetch(self, rows: list[Any]) -> Any:
        dataset = self._source.dataset
        many = getattr(dataset, "__getitems__", None)
        return self._source.collate_fn(many(rows) if many else [dataset[row] for row in rows])


class _OwnRows:
    """A batch sampler that gives this rank's part of each of rank 0's batches.

    Attributes:
        pending: For each batch being loaded, all its rows, and whether it is loaded in parts.
    """

    def __init__(
        self, source: Any, destinations: Destinations, position: Position, transport: Transport
    ) -> None:
        self._sampler, self.position, self._transport = source.batch_sampler, position, transport
        targets = [target for of_item in destinations.targets for target in of_item]
        self._shares = [
            {target.share(rank) for target in targets if rank in target.mesh}
            for rank in range(transport.world_size)
        ]
        sizes = {parts for shares in self._shares for _, parts in shares}
        alike = all(len(shares) <= 1 for shares in self._shares) and len(sizes) == 1
        self._in_parts = alike and sizes != {1} and not destinations.dense
        self.pending: deque[tuple[list[Any], bool]] = deque()

    def __iter__(self) -> Iterator[list[Any]]:
        order = map(list, self.position.remaining(self._sampler))
        while (rows := self._transport.broadcast_object(next(order, None))) is not None:
            self.pending.append((rows, self._in_parts))
            yield self._part(rows, self._transport.rank) if self._in_parts else rows

    def _part(self, rows: list[Any], rank: int) -> list[Any]:
        for index, parts in self._shares[rank]:
            size = -(-len(rows) // parts)
            return rows[index * size : (index + 1) * size]
        return []

    def counts(self, rows: list[Any]) -> list[int]:
        return [len(self._part(rows, rank)) for rank in range(len(self._shares))]

    def load_whole_batches(self) -> None:
        if self._in_parts:
            self._in_parts = False
            warnings.warn(
                "the ranks' parts of a batch do not fit together, as when each is padded to its "
                "own longest row, so every rank loads whole batches from here on. To load less, "
                "give only tensors, with a row for each sample and a fixed length.",
                MeshwrightWarning,
                stacklevel=4,
            )


def _fit_together(seen: Sequence[Any], counts: Sequence[int]) -> bool:
    """Whether the parts, laid end to end, are what collating all the rows at once gives."""
    forms = set()
    for theirs, count in zip(seen, counts):
        if count:
            leaves, structure = _torch.tree_flatten(theirs)
            if not all(isinstance(x, Seen) and x.sketch.shape[:1] == (count,) for x in leaves):
                return False
            forms.add((repr(structure), *((x.sketch.shape[1:], x.sketch.dtype) for x in leaves)))
    return len(forms) == 1


@dataclass(frozen=True)
class _Collate:
    """A loader's `collate_fn`, which is not asked to join no rows."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        return self.collate(samples) if len(samples) else None
