"""Every rank of a job in one process, with real numbers.

Each rank is a thread that runs the same code as a real rank would, down to the transport. Only
one thread runs at a time, and it keeps running until it has to wait, so a simulation repeats
exactly. A wait that no rank can end raises instead of hanging. So does, once all ranks are done,
an order of calls in which NCCL would hang.
"""

import copy
import random
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from meshwright import threads
from meshwright.backends.registry import backend_of
from meshwright.comm.nccl_order import Launch, NcclOrder
from meshwright.comm.transport import Collective, Pieces, Transport, Wait
from meshwright.errors import DeadlockError
from meshwright.introspection.python_state import Branch, PythonState
from meshwright.job.process_mesh import ProcessMesh
from meshwright.layout.mesh import Mesh, resolve_sizes

T = TypeVar("T")


def simulate(
    sizes: Mapping[str, int],
    script: Callable[[ProcessMesh], T],
    compiles: bool = True,
    device: torch.device | str = "cpu",
    unshared: PythonState | None = None,
) -> list[T]:
    """Run `script(mesh)` as every rank of a mesh, and give each rank's result.

    If ranks raise, the error of the first one to do so is raised here. Without `compiles`, a
    compiled run has its Program, and Inductor is left out. All ranks share the one `device`.
    Each has its own history of the Python state `unshared`, as a process would.
    """
    grid = Mesh.of(resolve_sizes(sizes, None))
    network = _Network(len(grid.ranks), torch.empty(0, device=device).device)  # with its index
    if unshared is not None:
        network.branches = {rank: Branch(unshared) for rank in grid.ranks}
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def run(rank: int) -> None:
        try:
            network.wait_for_turn(rank)
            transport = _SimulatedTransport(rank, network)
            transport.compiles = compiles
            # Autograd's one thread for a GPU could not wait for each rank's peers.
            with torch.autograd.set_multithreading_enabled(False):
                results[rank] = script(ProcessMesh.of(grid, transport))
        except BaseException as error:
            errors.append(error)
        finally:
            network.finish(rank)

    for wait in [threads.start(partial(run, rank)) for rank in grid.ranks]:
        wait()
    if errors:
        raise errors[0]
    network.order.check()
    return [results[rank] for rank in grid.ranks]


class _Network:
    """The messages under way, and whose turn it is to run."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device, self.order = size, device, NcclOrder(size)
        self._generators = backend_of(device.type).generators(device)
        self.messages: dict[Hashable, Any] = {}
        self.branches: dict[int, Branch] = {}
        self._awaited: dict[int, Hashable] = dict.fromkeys(range(size))
        self._turns = [threading.Semaphore(int(rank == 0)) for rank in range(size)]

    def wait_for_turn(self, rank: int) -> None:
        self._turns[rank].acquire()
        if self.branches:
            self.branches[rank].enter()

    def receive(self, rank: int, key: Hashable) -> Any:
        if key not in self.messages:
            self._awaited[rank] = key
            # Each real rank has generators of its own.
            states = [generator.get_state() for generator in self._generators]
            python_state, numpy_state = random.getstate(), np.random.get_state()
            self._pass_turn(rank)
            self.wait_for_turn(rank)
            for generator, state in zip(self._generators, states):
                generator.set_state(state)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
        if key not in self.messages:
            raise DeadlockError(f"rank {rank} waits for {key}, which no rank will send.")
        return self.messages.pop(key)

    def finish(self, rank: int) -> None:
        del self._awaited[rank]
        self._pass_turn(rank)

    def _pass_turn(self, rank: int) -> None:
        if self.branches:
            self.branches[rank].leave()
        if not self._awaited:
            return
        ready = (r for r, key in self._awaited.items() if key is None or key in self.messages)
        self._turns[next(ready, min(self._awaited))].release()


class _SimulatedTransport(Transport):
    def __init__(self, rank: int, network: _Network) -> None:
        self.rank, self.world_size, self.device = rank, network.size, network.device
        self._network = network
        self._counts: dict[str, Counter[Hashable]] = defaultdict(Counter)
        self._groups: set[frozenset[int]] = set()

    def _key(self, side: str, channel: str, sender: int, receiver: int) -> Hashable:
        """Messages between two ranks on one channel are matched in order."""
        line = f"{channel} from rank {sender} to rank {receiver}"
        self._counts[side][line] += 1
        return f"message {self._counts[side][line]} of {line}"

    def _exchange(
        self,
        channel: str,
        outgoing: Mapping[int, Any],
        sources: Iterable[int],
        launches: Sequence[Launch],
    ) -> Callable[[], list[Any]]:
        for peer, item in outgoing.items():
            self._network.messages[self._key("sent", channel, self.rank, peer)] = item
        keys = [self._key("received", channel, peer, self.rank) for peer in sources]

        def arrive() -> list[Any]:
            self._network.order.wait(launches)
            return [self._network.receive(self.rank, key) for key in keys]

        return arrive

    def open_groups(self, groups: Iterable[tuple[int, ...]]) -> None:
        self._groups.update(map(frozenset, groups))

    def _start(
        self, collective: Collective, tensors: Pieces, dtype: torch.dtype, into: Pieces | None
    ) -> Wait:
        if collective.kind != "transfer" and frozenset(collective.to) not in self._groups:
            raise DeadlockError(f"the group {collective.to} was never opened.")
        copies = {
            peer: tensor.detach().clone(memory_format=torch.contiguous_format)
            for peer, tensor in collective.outgoing(tensors).items()
        }
        launches = self._network.order.start(self.rank, collective, dtype)
        arrive = self._exchange(collective.kind, copies, collective.sources, launches)

        def wait() -> list[Tensor]:
            arrived = arrive()
            found = [(tuple(tensor.shape), tensor.dtype) for tensor in arrived]
            if found != [(shape, dtype) for shape in collective.incoming().values()]:
                raise DeadlockError(f"rank {self.rank} got {found} in {collective} of {dtype}.")
            return collective.combine(arrived, into)

        return wait

    def broadcast(self, tensor: Tensor) -> None:
        outgoing = {}
        if self.rank == 0:
            outgoing = dict.fromkeys(range(self.world_size), tensor.detach().clone())
        launches = self._network.order.start_broadcast(self.rank)
        tensor.detach().copy_(self._exchange("broadcast", outgoing, [0], launches)()[0])

    def _share(self, call: str, item: T) -> Callable[[], list[T]]:
        """As between real hosts, a call meets only the same call on the other ranks."""
        everyone = range(self.world_size)
        launches = self._network.order.start_on_host(self.rank, call)
        return self._exchange(call, dict.fromkeys(everyone, item), everyone, launches)

    def all_gather_object(self, item: T) -> list[T]:
        return self._share("share", copy.deepcopy(item))()

    def gather_object(self, item: T) -> list[T]:
        items = self._share("collect", copy.deepcopy(item))()
        return [] if self.rank else items

    def broadcast_object(self, item: T, source: int = 0) -> T:
        own = copy.deepcopy(item) if self.rank == source else item
        return self._share(f"broadcast_object({source})", own)()[source]

    def start_largest(self, *numbers: int) -> Callable[[], list[int]]:
        arrive = self._share("start_largest", numbers)
        return lambda: _largest(arrive())

    def largest(self, *numbers: int) -> list[int]:
        return _largest(self._share("largest", numbers)())


def _largest(rows: Sequence[Sequence[int]]) -> list[int]:
    return [int(max(column)) for column in zip(*rows, strict=True)]
