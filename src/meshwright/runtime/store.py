"""All the parameters of a run as one rank stores them: a `Storage` for each bucket."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from meshwright.backends.registry import backend_of
from meshwright.comm.redistribute import redistribute
from meshwright.comm.transport import Collective, Transport, digest
from meshwright.layout import pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Region, Split, extent
from meshwright.planner.decisions import ParameterPlan
from meshwright.runtime.buckets import Bucket, Sharding, make_bucket, peer_axes
from meshwright.runtime.exact_storage import ExactStorage
from meshwright.runtime.exact_sums import FixedPoint, checksum
from meshwright.runtime.offloaded_activations import ActivationOffloader
from meshwright.runtime.storage import Storage
from meshwright.runtime.zero import to_refresh

Source = Callable[[Region], Tensor]
"""Gives any part of a parameter, by its global indices."""


class Store:
    """A rank's *share* of a parameter is the part that it owns between steps: its shard on the
    mesh, of which ZeRO leaves it a flat stretch. Optimizer state and gradients follow the share.

    Attributes:
        scale: That of the gradients' sums, where the sharding is `exact`.
        offloader: Keeps the pinned memory for activations, which all of a run's Programs share.
        shown_gradients: The parameters that have a `grad`, each with it once it has been asked for.
        is_adding_up: The user's code runs between a backward pass and the sums over the ranks.
        reuses_gradients: The next step may write its gradients over this one's.
    """

    def __init__(
        self,
        plans: Mapping[str, ParameterPlan],
        buckets: Sequence[Bucket],
        sharding: Sharding,
        transport: Transport,
        compiles: bool = False,
    ) -> None:
        self.plans, self.sharding, self.transport = plans, sharding, transport
        self.buckets, self.scale = (
            buckets,
            FixedPoint(transport.device, compiles and sharding.exact),
        )
        self.storages = [
            ExactStorage(bucket, transport, self.scale)
            if bucket.exact
            else Storage(bucket, transport)
            for bucket in buckets
        ]
        self.storage_of = {name: s for s in self.storages for name in s.bucket.members}
        self._everywhere = Layout.replicated(Mesh.of({"all": transport.world_size}))
        self._scattering: list[Storage] = []
        self.offloader = ActivationOffloader(transport.device)
        self._is_last_batch, self.is_adding_up = True, False
        self.reuses_gradients = False
        self._postponed: dict[str, set[int]] = {"scatter": set(), "reduce": set()}
        self._summed_terms: list[tuple[str, Tensor]] = []
        self.shown_gradients: dict[str, Tensor | None] = {}
        self._replicas_may_differ = not backend_of(transport.device.type).is_deterministic
        groups = {self._everywhere.mesh.ranks}
        for gradient in {bucket.gradient for bucket in buckets}:
            mesh, axes = peer_axes(gradient, sharding)
            for along in axes if self._replicas_may_differ else axes[:2]:
                groups.update(group for group in mesh.groups(*along) if len(group) > 1)
        transport.open_groups(groups)

    def share(self, name: str) -> Tensor:
        """This rank's share of the master weights."""
        storage = self.storage_of[name]
        return storage.owned(storage.master, name)

    def gradient(self, name: str) -> Tensor:
        storage = self.storage_of[name]
        return storage.owned(storage.gradients(), name)

    def checksum(self, shares: Mapping[str, Tensor]) -> str:
        """Of tensors that are shared out as these parameters are. Every rank calls this."""
        counted = (name for name in shares if self.storage_of[name].bucket.counts)
        return checksum(((digest(name), shares[name]) for name in counted), self.transport)

    def is_divided(self, name: str) -> bool:
        """Whether a rank that holds some of the parameter may hold less than all of it."""
        return bool(self.plans[name].stored.axes(Split))

    def is_local(self, name: str) -> bool:
        """Whether every rank's share is the whole parameter."""
        is_everywhere = len(self.plans[name].stored.mesh.ranks) == self.transport.world_size
        return is_everywhere and not (self.is_divided(name) or self.storage_of[name].bucket.stage)

    def speaks_for(self, name: str) -> bool:
        """True on one rank: the first of those that own the parameter's first element."""
        plan, storage = self.plans[name], self.storage_of[name]
        start, stop = storage.bucket.owned_range(name)
        if not (storage.bucket.counts and start == 0 < stop):
            return False
        return not any(runs[0][0] for runs in plan.stored.region(plan.shape, self.transport.rank))

    def bucket_on(self, name: str, rank: int) -> Bucket:
        """A parameter's bucket as another rank has it."""
        own = self.storage_of[name].bucket
        plans = {member: self.plans[member] for member in own.members}
        return make_bucket(own.label, plans, own.types, self.sharding, rank)

    def fill(self, name: str, share: Tensor, source: Source) -> None:
        """Write this rank's share of a tensor shaped like a parameter, a few rows at a time."""
        plan, storage = self.plans[name], self.storage_of[name]
        start, stop = storage.bucket.owned_range(name)
        if start == stop:
            return
        region = plan.stored.region(plan.shape, self.transport.rank)
        flat = share.view(-1)
        for part in _parts_of(region, start, stop, backend_of(flat.device.type).fill_elements):
            values = source(part).reshape(-1)
            flat[: len(values)] = values
            flat = flat[len(values) :]

    def fill_from_whole(self, name: str, share: Tensor, whole: Tensor) -> None:
        self.fill(name, share, lambda region: pieces.take(whole.detach(), region))

    def own_stretch(self, name: str, local: Tensor) -> Tensor:
        """What ZeRO leaves this rank of its shard on the mesh, flat."""
        return local.reshape(-1)[slice(*self.storage_of[name].bucket.owned_range(name))]

    def local(self, name: str, share: Tensor) -> Tensor:
        """This rank's shard on the mesh, from ZeRO's shares of it. Every rank calls this."""
        storage = self.storage_of[name]
        bucket, local = storage.bucket, share.detach().to(self.transport.device)
        if bucket.stage:
            shape = bucket.members[name].shape
            ranges = (
                storage.bucket.owned_range(name, shard) for shard in range(len(bucket.sharers))
            )
            sizes = tuple((stop - start,) for start, stop in ranges)
            gather = Collective(
                "all_gather", bucket.sharers, bucket.sharers, ((len(local),),), sizes
            )
            local = torch.cat(self.transport.start(gather, [local], local.dtype)()).view(shape)
        return local

    def whole(self, name: str, share: Tensor) -> Tensor:
        """The whole tensor, on every rank, from the shares. Every rank calls this."""
        plan, local = self.plans[name], self.local(name, share)
        result = redistribute(local, plan.shape, plan.stored, self._everywhere, self.transport)
        aliased = result.untyped_storage().data_ptr() == share.untyped_storage().data_ptr()
        return result.clone() if aliased else result.contiguous()

    def storages_of(self, names: Iterable[str]) -> list[Storage]:
        """The buckets on this rank that hold any of these parameters, in the common order."""
        wanted = {id(self.storage_of[name]) for name in names}
        return [
            s for s in self.storages if id(s) in wanted and self.transport.rank in s.bucket.mesh
        ]

    def refresh(self, names: Iterable[str]) -> None:
        """Bring the weights in use up to date, after these master weights have changed.

        Where it can, the next forward pass begins at once, and each block awaits its own gather.
        """
        kept = [self.storages[number] for number in to_refresh(self.buckets, names)]
        for storage in kept:
            storage.gather()
        transport = self.transport
        for storage in kept:
            if not (
                transport.runs_in_background
                and storage.bucket.has_own_master(transport.device.type)
            ):
                storage.finish_gather()

    def finish_sums(self) -> None:
        for storage in self.storages:
            storage.finish_sums()

    def gradients_for_update(self, names: Iterable[str]) -> list[Tensor]:
        """Those of `storages_of(names)`, with the same bits on all replicas.

        A GPU kernel that adds atomically rounds differently each time, so replicas would drift
        apart for good. They take each element's maximum, which leaves equal numbers as they are.
        """
        storages, waits = self.storages_of(names), []
        gradients = [storage.gradients() for storage in storages]
        for storage, own in zip(storages, gradients) if self._replicas_may_differ else ():
            if len(storage.bucket.replicas) > 1 and len(own):
                largest = Collective.all_reduce(storage.bucket.replicas, (len(own),), "max")
                waits.append(self.transport.start(largest, [own], own.dtype, into=[own]))
        for wait in waits:
            wait()
        return gradients

    def begin_step(self) -> None:
        self.shown_gradients, self._summed_terms, self.is_adding_up = {}, [], False
        self._postponed = {action: set() for action in self._postponed}
        if self.sharding.exact:
            self.scale.begin_step()
        for storage in self.storages:
            storage.begin_step()

    def begin_batch(self, is_first: bool, is_last: bool) -> None:
        """A step may add up the gradients of several batches. They travel with the last one.

        From ZeRO stage 2 on they are still scattered after each, since only shards are kept.
        """
        if is_first:
            self.begin_step()
        self._is_last_batch = is_last

    def add_summed(self, name: str, term: Tensor) -> None:
        """Add to this rank's share of a gradient a term that has been summed over the ranks."""
        self._summed_terms.append((name, term))

    def end_batches(self) -> None:
        """Begin the exchanges of the buckets that only earlier batches have added to."""
        self._is_last_batch, self.is_adding_up = True, False
        for action, numbers in self._postponed.items():
            for number in sorted(numbers):
                self.act(action, number)
        while self._summed_terms:
            name, term = self._summed_terms.pop(0)
            self.gradient(name).view(-1).add_(term)

    def act(self, action: str, number: int) -> None:
        """Carry out a `BucketAction`.

        Only one block is scattered at a time, so the others hold no full-size gradients.
        """
        storage = self.storages[number]
        if action in self._postponed:
            stage = storage.bucket.stage
            if not self._is_last_batch and (action == "reduce" or stage < 2):
                self._postponed[action].add(number)
                if stage < 2:
                    storage.widen()
                return
            self._postponed[action].discard(number)
        if action == "scatter":
            while self._scattering and self._scattering[-1].bucket.label != storage.bucket.label:
                self._scattering.pop().finish_sums()
            if storage not in self._scattering:
                self._scattering.append(storage)
        getattr(storage, action)()


def _parts_of(region: Region, start: int, stop: int, limit: int) -> Iterator[Region]:
    """Regions of up to `limit` elements, which in turn make up a flat stretch of `region`."""
    if not region:
        yield ()
        return
    width = math.prod(extent(region[1:]))
    for first, last in region[0]:
        low, high = max(start, 0), min(stop, (last - first) * width)
        while low < high:
            row, column = first + low // width, low % width
            rows = 0 if column else min(high - low, limit) // width
            count = rows * width or min(high - low, width - column)
            inner = [region[1:]] if rows else _parts_of(region[1:], column, column + count, limit)
            yield from ((((row, row + max(rows, 1)),), *rest) for rest in inner)
            low += count
        start, stop = (edge - (last - first) * width for edge in (start, stop))
