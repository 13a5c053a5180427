"""The transport of a real job, on torch.distributed."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.backends.cpu.shared_memory import SharedMemory, find_links
from meshwright.backends.cuda import flat_collectives
from meshwright.backends.registry import backend_of
from meshwright.comm.transport import Collective, Communicator, Pieces, Transport, Wait
from meshwright.job.launcher import RankInfo
from meshwright.job.process_groups import Ranks, local_device, new_groups, start_default_group

T = TypeVar("T")
_DIRECTIONS: tuple[Communicator, ...] = ("up", "down")
_CARRIED_AS = {
    **dict.fromkeys((torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.uint32, torch.uint64), torch.int64),
}
"""Torch gives NCCL no tensor of these types, in which token ids are often stored."""
_TRANSPORT: dict[object, "ProcessTransport"] = {}
"""That of the present default group, so that meshes share their process groups."""


class ProcessTransport(Transport):
    """Collectives on the default process group, or on none where this is the only process.

    Attributes:
        native: Make each exchange within a group one call of the back end, as suits NCCL. On
            gloo, whose reduce-scatter is a whole all-reduce, sends and receives do better.
        shared_memory: The ranks that this one reaches through shared memory, in place of gloo.
    """

    def __init__(self, device: torch.device, timeout: timedelta | None = None) -> None:
        self._timeout = timeout
        joined = dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.world_size = dist.get_world_size() if joined else 1
        self.device = device
        self.native = self.runs_in_background = backend_of(device.type).is_asynchronous
        self.is_recordable = self.native
        everyone = tuple(range(self.world_size))
        self._opened: set[Ranks] = {everyone}
        self._groups: dict[Communicator, Any] = {everyone: dist.group.WORLD} if joined else {}
        self._host: Any = None
        if self.world_size > 1:
            # Agreements go over the host's network, so that they never wait for a GPU.
            self._host = dist.new_group(backend="gloo", timeout=timeout)
        if self.world_size > 1 and self.native:
            for direction in _DIRECTIONS:
                self._groups[direction] = new_groups([everyone], timeout)[everyone]
            # NCCL may build a communicator in its first call, in which all must then take part.
            for group in self._groups.values():
                dist.all_reduce(torch.zeros(1, device=device), group=group)
        links = find_links(self) if self.world_size > 1 and device.type == "cpu" else {}
        seconds = (timeout or dist.default_pg_timeout).total_seconds()
        self.shared_memory = SharedMemory(self.rank, links, seconds)

    def open_groups(self, groups: Iterable[Ranks]) -> None:
        if unknown := [group for group in groups if group not in self._opened]:
            new = {tuple(sorted(group)) for group in unknown} - self._opened
            self._groups.update(new_groups(new, self._timeout).items())
            self._opened.update(new, unknown)

    def group(self, ranks: Ranks) -> Any:
        """The process group of ranks that `open_groups` has been given."""
        if not dist.is_initialized():
            dist.init_process_group(
                backend_of(self.device.type).process_group,
                store=dist.HashStore(),
                rank=0,
                world_size=1,
            )
        return self._groups.get(tuple(sorted(ranks))) or dist.group.WORLD

    def _start(
        self, collective: Collective, tensors: Pieces, dtype: torch.dtype, into: Pieces | None
    ) -> Wait:
        if self.device.type == "cuda" and len(tensors) and tensors[0].is_cpu:
            # A distributed tensor that was moved to the host. NCCL carries only the GPU's memory.
            wait = self._start(collective, [t.to(self.device) for t in tensors], dtype, into)
            return lambda: [result.cpu() for result in wait()]
        if self.native and dtype in _CARRIED_AS:
            wide = _CARRIED_AS[dtype]
            wait = self._start(collective, [t.to(wide) for t in tensors], wide, None)
            return lambda: collective.combine([result.to(dtype) for result in wait()], into)
        has_partner = self.shared_memory.partner(collective) is not None
        if collective.kind == "all_reduce" or has_partner:
            total = self._empty(collective.received[0], dtype) if into is None else into[0]
            if has_partner:
                return self.shared_memory.reduce(
                    collective, [t.contiguous() for t in tensors], total
                )
            op, group = flat_collectives.OPS[collective.reduction], self._group_of(collective)
            work = dist.all_reduce(total.copy_(tensors[0]), op, group, async_op=True)
            return _waiting([work], lambda: [total])
        if self.native and collective.kind != "transfer":
            work, results = flat_collectives.start(
                collective, tensors, into, self._group_of(collective)
            )
            return _waiting([work], results)
        return self._send_and_receive(collective, [t.contiguous() for t in tensors], dtype, into)

    def _group_of(self, collective: Collective) -> Any:
        return self._groups[collective.communicator(self.rank, self.rank)]

    def _send_and_receive(
        self,
        collective: Collective,
        tensors: Sequence[Tensor],
        dtype: torch.dtype,
        into: Pieces | None,
    ) -> Wait:
        rank, outgoing = self.rank, collective.outgoing(tensors)
        given = {} if into is None or collective.reduces else dict(zip(collective.sources, into))
        if rank in outgoing:
            own = outgoing[rank]
            given[rank] = given[rank].copy_(own) if rank in given else own
        arriving = {
            peer: given[peer] if peer in given else self._empty(shape, dtype)
            for peer, shape in collective.incoming().items()
        }
        batches: dict[Communicator, list[dist.P2POp]] = {d: [] for d in _DIRECTIONS}
        for operation, side in (dist.irecv, arriving), (dist.isend, outgoing):
            for peer, tensor in side.items():
                if peer != rank and peer not in self.shared_memory and tensor.numel():
                    leg = (rank, peer) if side is outgoing else (peer, rank)
                    way = collective.communicator(*leg) if self.native else _DIRECTIONS[0]
                    batches[way].append(dist.P2POp(operation, tensor, peer, self._groups.get(way)))
        works = [w for batch in batches.values() if batch for w in dist.batch_isend_irecv(batch)]
        near = self.shared_memory.exchange(outgoing, arriving)

        def results() -> list[Tensor]:
            return collective.combine(list(arriving.values()), into)

        far = _waiting(works, results, keep=outgoing)

        def wait() -> list[Tensor]:
            near()
            return far()

        return wait

    def widens(self, collective: Collective) -> bool:
        return self.shared_memory.partner(collective) is not None

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def broadcast(self, tensor: Tensor) -> None:
        if self.world_size > 1 and tensor.numel():
            group = self._host if tensor.device.type == "cpu" else None
            dist.broadcast(tensor.detach().reshape(-1).view(torch.uint8), 0, group)

    def all_gather_object(self, item: T) -> list[T]:
        items = [item] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(items, item, self._host)
        return items

    def gather_object(self, item: T) -> list[T]:
        items = [] if self.rank else [item] * self.world_size
        if self.world_size > 1:
            dist.gather_object(item, items or None, 0, self._host)
        return items

    def broadcast_object(self, item: T, source: int = 0) -> T:
        items = [item]
        if self.world_size > 1:
            dist.broadcast_object_list(items, source, self._host)
        return items[0]

    def start_largest(self, *numbers: int) -> Callable[[], list[int]]:
        if self.world_size == 1:
            return lambda: list(map(int, numbers))
        found = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        work = dist.all_reduce(found, dist.ReduceOp.MAX, self._host, async_op=True)
        return _waiting([work], found.tolist)

    def largest(self, *numbers: int) -> list[int]:
        """In log2(n) rounds, each with a rank twice as far. gloo's all-reduce takes 2n in a row."""
        found, size = torch.tensor(numbers, dtype=torch.int64, device="cpu"), self.world_size
        for distance in (1 << turn for turn in range((size - 1).bit_length())):
            theirs = torch.empty_like(found)
            works = [
                dist.irecv(theirs, (self.rank - distance) % size, self._host),
                dist.isend(found, (self.rank + distance) % size, self._host),
            ]
            _waiting(works, list)()
            found = torch.maximum(found, theirs)
        return found.tolist()


def _waiting(
    works: Sequence[Any], results: Callable[[], T], keep: object = None
) -> Callable[[], T]:
    """`keep` holds outgoing tensors alive until they have left."""

    def wait(_alive: object = keep) -> T:
        for work in works:
            work.wait()
        return results()

    return wait


def job_size() -> int:
    """The number of ranks, known before any of them is contacted."""
    if dist.is_initialized():
        return dist.get_world_size()
    place = RankInfo.from_environment()
    return 1 if place is None else place.world_size


def join_job(timeout: timedelta | None = None) -> ProcessTransport:
    """This process's transport. The first call under a launcher starts the process group.

    That call's `timeout` is how long a rank waits for another. The default is torch's.
    """
    if (
        not dist.is_initialized()
        and (place := RankInfo.from_environment())
        and place.world_size > 1
    ):
        start_default_group(place, timeout)
    world = dist.group.WORLD if job_size() > 1 else None
    if world not in _TRANSPORT:
        on_cpu = dist.is_initialized() and "nccl" not in dist.get_backend_config()
        transport = ProcessTransport(torch.device("cpu") if on_cpu else local_device(), timeout)
        while _TRANSPORT:
            _TRANSPORT.popitem()[1].shared_memory.close()
        _TRANSPORT[world] = transport
    return _TRANSPORT[world]
