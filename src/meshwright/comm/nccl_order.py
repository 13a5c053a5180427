"""Replaying the ranks' calls under NCCL's rules of order, to find what would hang on GPUs.

The simulator buffers what is sent. NCCL does not: each communicator is one queue on each rank,
and a collective or a send ends only when it is at the head of that queue on all of its ranks.

The calls are replayed in two forms. In one, a rank goes on until it waits for a result. In the
other it also stops at each launch, as it does when anything waits for the whole device, such as
the loading of a kernel or a new allocation.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from meshwright.comm.transport import Collective
from meshwright.errors import DeadlockError

_Meeting = tuple[Hashable, int]
"""What all of its parties call it, and how many they are."""


@dataclass(frozen=True, eq=False)
class Launch:
    """One entry in a rank's queue. It ends when each of its meetings has all of its parties."""

    rank: int
    queue: Hashable
    meetings: tuple[_Meeting, ...]
    label: str
    on_host: bool = False


class NcclOrder:
    """Each rank reports its calls in its own order. `check` comes after the last of them."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._counts: Counter[Hashable] = Counter()
        self._replays = [_Replay(size, blocking) for blocking in (False, True)]

    def start(self, rank: int, collective: Collective, dtype: torch.dtype) -> list[Launch]:
        """A transfer is two launches: its legs towards higher ranks, and then the others."""
        if collective.kind != "transfer":
            group, label = collective.communicator(rank, rank), f"{collective.kind} of {dtype}"
            label += f" by {collective.reduction}" * collective.reduces
            return self._start_together(rank, group, len(collective.to), label)
        legs = [(rank, *piece) for piece in collective.outgoing(collective.sent).items()]
        legs += [(peer, rank, shape) for peer, shape in collective.incoming().items()]
        pairs = [leg[:2] for leg in legs if leg[0] != leg[1] and all(leg[2])]
        launches = []
        for way in "up", "down":
            if own := [pair for pair in pairs if collective.communicator(*pair) == way]:
                meetings = tuple(((pair, self._count(rank, pair)), 2) for pair in own)
                label = "transfer " + " and ".join(f"from rank {a} to rank {b}" for a, b in own)
                launches.append(Launch(rank, way, meetings, label))
        return self._tell(launches, awaited=False)

    def start_broadcast(self, rank: int) -> list[Launch]:
        return self._start_together(rank, tuple(range(self._size)), self._size, "broadcast")

    def start_on_host(self, rank: int, name: str) -> list[Launch]:
        """An agreement between all hosts, which needs no device. Each kind has its own queue."""
        return self._start_together(rank, name, self._size, name, on_host=True)

    def wait(self, launches: Sequence[Launch]) -> None:
        self._tell(launches, awaited=True)

    def check(self) -> None:
        for replay in self._replays:
            if stuck := replay.stuck():
                when = ", once a launch waits for the device" * replay.blocking
                lines = [f"rank {launch.rank} is in the {launch.label}" for launch in stuck]
                raise DeadlockError("\n  ".join([f"under NCCL this job hangs{when}:", *lines[:8]]))

    def _start_together(
        self, rank: int, queue: Hashable, parties: int, label: str, on_host: bool = False
    ) -> list[Launch]:
        meeting = (queue, self._count(rank, "launches", queue), label), parties
        return self._tell([Launch(rank, queue, (meeting,), label, on_host)], awaited=False)

    def _count(self, *key: Hashable) -> int:
        self._counts[key] += 1
        return self._counts[key]

    def _tell(self, launches: Sequence[Launch], awaited: bool) -> list[Launch]:
        for replay in self._replays:
            for launch in launches:
                replay.add(launch, awaited)
        return list(launches)


class _Replay:
    """It goes as far as it can with each new call, so it keeps only what is unfinished."""

    def __init__(self, size: int, blocking: bool) -> None:
        self.blocking = blocking
        self._calls: list[deque[tuple[Launch, bool]]] = [deque() for _ in range(size)]
        self._queues: dict[tuple[int, Hashable], deque[Launch]] = defaultdict(deque)
        self._present: dict[_Meeting, list[Launch]] = defaultdict(list)
        self._meetings_left: dict[Launch, int] = {}

    def add(self, launch: Launch, awaited: bool) -> None:
        self._calls[launch.rank].append((launch, awaited))
        if self.blocking and not awaited and not launch.on_host:
            self._calls[launch.rank].append((launch, True))
        heads, ranks = list[Launch](), [launch.rank]
        while heads or ranks:
            if not heads:
                heads += self._go_on(ranks.pop())
                continue
            for ended in self._arrive(heads.pop()):
                queue = self._queues[ended.rank, ended.queue]
                del self._meetings_left[queue.popleft()]
                heads += [queue[0]] if queue else []
                ranks.append(ended.rank)

    def _go_on(self, rank: int) -> list[Launch]:
        """Make a rank's calls until it has to wait. Gives the launches that lead their queues."""
        calls, heads = self._calls[rank], []
        while calls and not (calls[0][1] and calls[0][0] in self._meetings_left):
            launch, awaited = calls.popleft()
            if not awaited:
                self._meetings_left[launch] = len(launch.meetings)
                queue = self._queues[rank, launch.queue]
                heads += [] if queue else [launch]
                queue.append(launch)
        return heads

    def _arrive(self, launch: Launch) -> list[Launch]:
        """Gives the launches that end now that this one leads its queue."""
        ended = []
        for meeting in launch.meetings:
            self._present[meeting].append(launch)
            if len(self._present[meeting]) == meeting[1]:
                for party in self._present.pop(meeting):
                    self._meetings_left[party] -= 1
                    ended += [] if self._meetings_left[party] else [party]
        return ended

    def stuck(self) -> list[Launch]:
        heads = (queue[0] for queue in self._queues.values() if queue)
        return sorted(heads, key=lambda launch: launch.rank)
