"""The transport of a real job, on torch.distributed."""

import atexit
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.errors import MeshError
from meshwright.layout.neighbours import Neighbours, find_links
from meshwright.layout.transport import Collective, Transport, Wait

T = TypeVar("T")
_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_TRANSPORT: dict[object, "ProcessTransport"] = {}
"""That of the present default group, so that meshes share their process groups."""


class ProcessTransport(Transport):
    """Collectives on the default process group, or on none where this is the only process.

    Attributes:
        native: Use the back end's own all-gather and reduce-scatter. On gloo, whose
            reduce-scatter is a whole all-reduce, sends and receives do better.
        neighbours: The ranks that this one reaches through shared memory, in place of gloo.
    """

    def __init__(self, device: torch.device, timeout: timedelta | None = None) -> None:
        self._timeout = timeout
        joined = dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.world_size = dist.get_world_size() if joined else 1
        self.device = device
        self.native = device.type == "cuda"
        self._groups: dict[tuple[int, ...], Any] = {}
        self._host: Any = None
        if joined:
            self._groups[tuple(range(self.world_size))] = dist.group.WORLD
        if self.world_size > 1:
            # Agreements go over the host's network, so that they never wait for a GPU.
            self._host = dist.new_group(backend="gloo", timeout=timeout)
            # NCCL builds its communicator in the first call, in which all ranks must take part.
            dist.all_reduce(torch.zeros(1, device=device))
        links = find_links(self) if self.world_size > 1 and device.type == "cpu" else {}
        seconds = (timeout or dist.default_pg_timeout).total_seconds()
        self.neighbours = Neighbours(self.rank, links, seconds)

    def open_groups(self, groups: Iterable[tuple[int, ...]]) -> None:
        for ranks in sorted({tuple(sorted(group)) for group in groups} - self._groups.keys()):
            if dist.is_initialized():
                self._groups[ranks] = dist.new_group(list(ranks), self._timeout)

    def group(self, ranks: tuple[int, ...]) -> Any:
        """The process group of ranks that `open_groups` has been given."""
        if not dist.is_initialized():
            dist.init_process_group(
                _backend(self.device), store=dist.HashStore(), rank=0, world_size=1
            )
        return self._groups.get(tuple(sorted(ranks))) or dist.group.WORLD

    def start(
        self,
        collective: Collective,
        tensors: Sequence[Tensor],
        dtype: torch.dtype,
        *,
        into: Sequence[Tensor] | None = None,
    ) -> Wait:
        kind, op = collective.kind, _OPS[collective.reduction]
        has_partner = self.neighbours.partner(collective) is not None
        if kind == "all_reduce" or has_partner:
            total = into[0] if into else self._empty(collective.received[0], dtype)
            if has_partner:
                return self.neighbours.reduce(collective, [t.contiguous() for t in tensors], total)
            group = self._groups[tuple(sorted(collective.to))]
            work = dist.all_reduce(total.copy_(tensors[0]), op, group, async_op=True)
            return _waiting([work], [total])

        tensors = [tensor.contiguous() for tensor in tensors]
        if self.native and kind in ("all_gather", "reduce_scatter") and _is_plain(collective):
            group = self._groups[collective.to]
            count, shape = len(collective.received), collective.received[0]
            results = list(into or self._empty((count, *shape), dtype).unbind())
            # Given lists, NCCL copies them to a buffer of its own.
            sent, received = _as_one(tensors), _as_one(results)
            if kind == "all_gather" and received is not None:
                work = dist.all_gather_into_tensor(received, sent, group, async_op=True)
            elif kind == "all_gather":
                work = dist.all_gather(results, tensors[0], group, async_op=True)
            elif sent is not None:
                work = dist.reduce_scatter_tensor(received, sent, op, group, async_op=True)
            else:
                work = dist.reduce_scatter(results[0], tensors, op, group, async_op=True)
            return _waiting([work], results)

        outgoing = collective.outgoing(tensors)
        given = dict(zip(collective.sources, into)) if into and not collective.reduces else {}
        if self.rank in outgoing:
            own = outgoing[self.rank]
            given[self.rank] = given[self.rank].copy_(own) if self.rank in given else own
        arriving = {
            peer: given[peer] if peer in given else self._empty(shape, dtype)
            for peer, shape in collective.incoming().items()
        }
        operations = [
            dist.P2POp(operation, tensor, peer)
            for operation, side in ((dist.irecv, arriving), (dist.isend, outgoing))
            for peer, tensor in side.items()
            if peer != self.rank and peer not in self.neighbours and tensor.numel()
        ]
        works = dist.batch_isend_irecv(operations) if operations else []
        near = self.neighbours.exchange(outgoing, arriving)
        far = _waiting(works, list(arriving.values()), keep=outgoing)

        def wait() -> list[Tensor]:
            near()
            return collective.combine(far(), into)

        return wait

    def widens(self, collective: Collective) -> bool:
        return self.neighbours.partner(collective) is not None

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def broadcast(self, tensor: Tensor) -> None:
        if self.world_size > 1 and tensor.numel():
            group = self._host if tensor.device.type == "cpu" else None
            dist.broadcast(tensor.detach().reshape(-1).view(torch.uint8), 0, group)

    def share(self, item: T) -> list[T]:
        items = [item] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(items, item, self._host)
        return items

    def collect(self, item: T) -> list[T]:
        items = [] if self.rank else [item] * self.world_size
        if self.world_size > 1:
            dist.gather_object(item, items or None, 0, self._host)
        return items

    def announce(self, item: T, source: int = 0) -> T:
        items = [item]
        if self.world_size > 1:
            dist.broadcast_object_list(items, source, self._host)
        return items[0]

    def start_largest(self, *numbers: int) -> Callable[[], list[int]]:
        if self.world_size == 1:
            return lambda: list(map(int, numbers))
        found = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        work = dist.all_reduce(found, dist.ReduceOp.MAX, self._host, async_op=True)
        wait = _waiting([work], [found])
        return lambda: wait()[0].tolist()


def _is_plain(collective: Collective) -> bool:
    """Whether the pieces are equal and not empty, and the ranks in their process group's order."""
    shapes = {*collective.sent, *collective.received}
    in_order = collective.to == tuple(sorted(collective.to))
    return in_order and len(shapes) == 1 and all(shapes.pop())


def _as_one(tensors: Sequence[Tensor]) -> Tensor | None:
    """A flat view of contiguous tensors of one size, if they lie end to end in one storage."""
    first, size = tensors[0], tensors[0].numel()
    for position, tensor in enumerate(tensors):
        is_next = tensor.storage_offset() == first.storage_offset() + position * size
        if not is_next or tensor.untyped_storage() is not first.untyped_storage():
            return None
    return first.as_strided((len(tensors) * size,), (1,))


def _waiting(works: Sequence[Any], results: list[Tensor], keep: object = None) -> Wait:
    """`keep` holds outgoing tensors alive until they have left."""

    def wait(_alive: object = keep) -> list[Tensor]:
        for work in works:
            work.wait()
        return results

    return wait


def job_size() -> int:
    """The number of ranks, known before any of them is contacted."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def join_job(timeout: timedelta | None = None) -> ProcessTransport:
    """This process's transport. The first call under a launcher starts the process group.

    That call's `timeout` is how long a rank waits for another. The default is torch's.
    """
    if not dist.is_initialized() and job_size() > 1:
        device = local_device()
        dist.init_process_group(
            _backend(device), timeout=timeout, device_id=device if device.type == "cuda" else None
        )
        atexit.register(_leave_job)
    world = dist.group.WORLD if job_size() > 1 else None
    if world not in _TRANSPORT:
        on_cpu = dist.is_initialized() and "nccl" not in dist.get_backend_config()
        transport = ProcessTransport(torch.device("cpu") if on_cpu else local_device(), timeout)
        while _TRANSPORT:
            _TRANSPORT.popitem()[1].neighbours.close()
        _TRANSPORT[world] = transport
    return _TRANSPORT[world]


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    visible = torch.cuda.device_count()
    wanted = max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if wanted > visible:
        raise MeshError(
            f"{wanted} processes were started on a host with {visible} GPUs. Start one for each "
            'GPU, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def _leave_job() -> None:
    # After an uncaught exception the others may be inside a collective, and closing would block.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
