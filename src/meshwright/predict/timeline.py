"""Predicts a step's time by following the Programs of a pipeline's ranks, with a clock for each.

A rank computes one instruction after another. On a GPU its exchanges run beside that, one at a time
on each mesh axis, and cost only the time for which they are awaited. On a CPU the rank moves the
data itself. A transfer between stages begins when both ends have reached it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshwright.ir.call import TensorType
from meshwright.predict import durations
from meshwright.predict.hardware import Hardware
from meshwright.predict.kernels import GraphCost, Kernel
from meshwright.predict.memory import Memory, MemoryTracker, Setting, offloaded_state
from meshwright.program import program as code
from meshwright.program.program import Program
from meshwright.runtime.buckets import Bucket

STAGES = "stages"
"""The name that stands in for a mesh axis where data is sent between pipeline stages."""
_HOST = "offloading"
"""The name that stands in for a mesh axis where data is copied to the host and back."""
_NOTHING = Memory()


@dataclass(slots=True)
class Span:
    """A stretch of work on one block.

    Attributes:
        block: Its phase, and the path of its module.
        memory: What is held at its end.
        fullest: What is held at its fullest moment.
    """

    block: str
    micro: int | None
    start: float
    end: float
    memory: Memory = _NOTHING
    fullest: Memory = _NOTHING


@dataclass
class Timeline:
    """One rank's step.

    Attributes:
        busy: Seconds of computing, the update included.
        on_host: The most bytes that a GPU has offloaded.
        sent: Bytes, by mesh axis.
        waiting: Seconds for which exchanges hold up the rank, by mesh axis.
    """

    rank: int
    seconds: float = 0.0
    busy: float = 0.0
    peak: Memory = _NOTHING
    on_host: int = 0
    spans: list[Span] = field(default_factory=list)
    sent: Counter[str] = field(default_factory=Counter)
    waiting: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class RankProgram(NamedTuple):
    """One rank's Program and buckets. It stands for `peers`, the ranks of its pipeline stage."""

    program: Program
    buckets: Sequence[Bucket]
    peers: Sequence[int]


_Lane = tuple[int, int]
"""The ranks that stand for a sender and a receiver."""


class _Ticket(NamedTuple):
    """An exchange under way. A transfer also has its number on each lane, and the end to await."""

    axis: str
    end: float
    seconds: float = 0.0
    meetings: tuple[tuple[_Lane, bool, int], ...] = ()


def update_seconds(hardware: Hardware, buckets: Sequence[Bucket], setting: Setting) -> float:
    """It reads and writes the weights and their state, reads the gradients, and casts."""
    moved, tensors = 0.0, 0
    for bucket in (bucket for bucket in buckets if bucket.types.trained and bucket.size):
        master, compute = bucket.types.master.itemsize, bucket.types.compute.itemsize
        casts = (master + compute) * (bucket.stage < 3 and master != compute)
        casts += (8 + 3 * master) * bucket.exact
        moved += bucket.shard_size * (setting.update_passes * master + casts)
        tensors += len(bucket.members)
    return durations.memory_seconds(hardware, moved, tensors)


def walk(ranks: Sequence[RankProgram], hardware: Hardware, setting: Setting) -> list[Timeline]:
    standing_for = {peer: rank.program.rank for rank in ranks for peer in rank.peers}
    reached: dict[tuple[_Lane, bool], list[float]] = defaultdict(list)
    walkers = [_Walker(rank, hardware, setting, standing_for, reached) for rank in ranks]
    running = {walker: walker.run() for walker in walkers}
    while running:
        before = sum(walker.done for walker in walkers)
        for walker, steps in list(running.items()):
            if next(steps, None) is None:
                del running[walker]
        if running and sum(walker.done for walker in walkers) == before:
            next(iter(running)).is_excused = True  # its peer is a rank that nobody stands for
    return [walker.timeline for walker in walkers]


class _Walker:
    def __init__(
        self,
        rank: RankProgram,
        hardware: Hardware,
        setting: Setting,
        standing_for: Mapping[int, int],
        reached: dict[tuple[_Lane, bool], list[float]],
    ) -> None:
        self._program, self._buckets, _ = rank
        self._hardware, self._setting = hardware, setting
        self._standing_for, self._reached = standing_for, reached
        self._tracker = MemoryTracker(self._program, self._buckets, setting)
        self._now, self._free = 0.0, defaultdict[str, float](float)
        self._known: dict[Any, Any] = {}
        self._span: Span | None = None
        self.timeline, self.done, self.is_excused = Timeline(self._program.rank), 0, False

    def run(self) -> Iterator[bool]:
        """Yields where it needs another rank to go on."""
        tickets: dict[tuple[int | None, int], _Ticket] = {}
        gathers: dict[int, _Ticket] = {}
        sums: dict[int, _Ticket] = {}
        scattering: list[int] = []
        overlaps = self._hardware.device != "cpu"
        for _, instruction, _ in self._program.steps if overlaps else ():
            if isinstance(instruction, code.Refresh):  # the last step's, which is still under way
                gathers[instruction.bucket] = self._start(instruction)
        for step in self._program.steps:
            micro, instruction, _ = step
            if isinstance(instruction, code.Compute):
                self._enter(instruction.block, micro)
            elif isinstance(instruction, code.Update):
                self._leave()
                for ticket in sums.values():
                    self._await(ticket)
                self._enter("update", None)
            found = self._tracker.follow(step)
            if isinstance(instruction, code.Compute):
                self._work(self._graph_seconds(found) * self._filled(instruction))
            elif isinstance(instruction, code.Load):
                self._await(gathers.pop(self._tracker.bucket_of[instruction.parameter], None))
            elif isinstance(instruction, code.Accumulate):
                self._work(self._term_seconds(instruction, found) * self._filled(instruction))
            elif isinstance(instruction, code.Start):
                tickets[micro, instruction.writes[0]] = self._start(instruction)
            elif isinstance(instruction, code.Offload | code.Prefetch):
                tickets[micro, instruction.writes[0]] = self._copy(
                    type(instruction).__name__, found
                )
            elif isinstance(instruction, code.Wait):
                ticket = tickets.pop((micro, instruction.reads[0]))
                if ticket.meetings:
                    self._leave()
                    ticket = yield from self._meet(ticket)
                self._await(ticket)
            elif isinstance(instruction, code.Gather):
                self._pass_over_shard(instruction, 1)
                gathers[instruction.bucket] = self._start(instruction)
            elif isinstance(instruction, code.Scatter):
                label = self._buckets[instruction.bucket].label
                while scattering and self._buckets[scattering[-1]].label != label:
                    self._await(sums[scattering.pop()])
                self._await(sums.get(instruction.bucket))
                scattering.append(instruction.bucket)
                self._pass_over_shard(instruction, 2 * (instruction.bucket in sums))
                sums[instruction.bucket] = self._start(instruction)
            elif isinstance(instruction, code.Reduce):
                self._await(sums.get(instruction.bucket))
                sums[instruction.bucket] = self._start(instruction)
            elif isinstance(instruction, code.Update):
                self._update()
            elif isinstance(instruction, code.Refresh) and not overlaps:
                self._await(self._start(instruction))
            self.done += 1
        self._leave()
        self.timeline.seconds = self._now
        self.timeline.peak = max((span.fullest for span in self.timeline.spans), key=sum)
        if overlaps:
            state = offloaded_state(self._buckets, self._setting)
            self.timeline.on_host = state + self._tracker.most_on_host

    def _update(self) -> None:
        seconds = update_seconds(self._hardware, self._buckets, self._setting)
        state = offloaded_state(self._buckets, self._setting)
        end = self._now + float(durations.with_offloaded_state(self._hardware, seconds, state))
        self._work(seconds)
        self._await(_Ticket(_HOST, end))

    def _copy(self, direction: str, size: int) -> _Ticket:
        start = max(self._free[direction], self._now)
        self._free[direction] = start + durations.offload_seconds(self._hardware, size)
        ticket = _Ticket(_HOST, self._free[direction])
        if self._hardware.device == "cpu":
            self._await(ticket)
        return ticket

    def _enter(self, block: str, micro: int | None) -> None:
        if self._span is None or (self._span.block, self._span.micro) != (block, micro):
            self._leave()
            self._span = Span(block, micro, self._now, self._now)

    def _leave(self) -> None:
        if (span := self._span) is not None:
            span.end, span.memory = self._now, self._tracker.now()
            span.fullest, self._span = self._tracker.take_fullest(), None
            self.timeline.spans.append(span)

    def _work(self, seconds: float) -> None:
        self._now += seconds
        self.timeline.busy += seconds

    def _await(self, ticket: _Ticket | None) -> None:
        if ticket is not None and ticket.end > self._now:
            self.timeline.waiting[ticket.axis] += ticket.end - self._now
            self._now = ticket.end

    def _filled(self, instruction: code.Instruction) -> float:
        """The share of its rows that count."""
        if instruction.chunk is None or self._setting.sparsity is None:
            return 1
        start, stop = instruction.chunk
        return min(max((self._setting.sparsity.counted - start) / (stop - start), 0), 1)

    def _graph_seconds(self, cost: GraphCost) -> float:
        if (seconds := self._known.get(id(cost))) is None:  # the tracker keeps it alive
            hardware, sparsity = self._hardware, self._setting.sparsity
            kernels = (
                durations.without_hidden_keys(k, sparsity, hardware.device) for k in cost.kernels
            )
            seconds = sum(durations.kernel_seconds(hardware, kernel) for kernel in kernels)
            self._known[id(cost)] = seconds
        return seconds

    def _term_seconds(self, instruction: code.Accumulate, adds: bool) -> float:
        if (seconds := self._known.get((instruction, adds))) is not None:
            return seconds
        bucket = self._buckets[self._tracker.bucket_of[instruction.parameter]]
        shape = bucket.members[instruction.parameter].shape
        master, compute = (math.prod(shape) * dtype.itemsize for dtype in bucket.types[:2])
        kept = compute if self._tracker.is_narrow(bucket) and not adds else master
        seconds, on_cpu = 0.0, self._hardware.device == "cpu"
        is_direct = instruction.views or (instruction.grouped and on_cpu)
        if instruction.left:
            seconds = durations.kernel_seconds(self._hardware, _product(instruction.left, shape))
        if instruction.lookup is not None:
            whole = (not adds) * (master + (kept != master) * (master + 3 * compute))
            seconds = durations.memory_seconds(
                self._hardware, whole + 5 * instruction.lookup.inputs[0].bytes
            )
        elif not is_direct or (kept != compute and on_cpu):
            seconds += durations.memory_seconds(self._hardware, compute + kept * (1 + adds))
        if bucket.exact:
            seconds += durations.fixed_point_seconds(self._hardware, math.prod(shape), adds)
        self._known[instruction, adds] = seconds
        return seconds

    def _pass_over_shard(self, instruction: code.Gather | code.Scatter, reads: int) -> None:
        bucket = self._buckets[instruction.bucket]
        width = reads * bucket.sum_type.itemsize + instruction.dtype.itemsize
        self._work(reads and durations.memory_seconds(self._hardware, bucket.shard_size * width))

    def _start(self, instruction: code.Communicate) -> _Ticket:
        if (found := self._known.get(instruction)) is None:
            found = self._known[instruction] = self._price(instruction)
        (sent, seconds, ends), axis = found, instruction.axis
        self.timeline.sent[axis] += sent
        if self._hardware.device == "cpu":
            self._await(_Ticket(axis, self._now + seconds))
            seconds = 0.0
        if not ends:
            self._free[axis] = max(self._free[axis], self._now) + seconds
            return _Ticket(axis, self._free[axis])
        for end in ends:
            self._reached[end].append(self._now)
        # On a CPU, what is sent waits in shared memory.
        awaited = (end for end in ends if not (end[1] and self._hardware.device == "cpu"))
        meetings = tuple(
            (lane, not sends, len(self._reached[lane, sends])) for lane, sends in awaited
        )
        return _Ticket(axis, self._now + seconds, seconds, meetings)

    def _price(self, instruction: code.Communicate) -> tuple[int, float, list[tuple[_Lane, bool]]]:
        collective, width = instruction.collective, instruction.dtype.itemsize
        rank = self.timeline.rank
        sent = moved = collective.elements_sent(rank) * width
        group, ends = {rank, *collective.to, *collective.sources}, []
        if collective.kind == "transfer":
            moved = max(sent, sum(map(math.prod, collective.received)) * width)
            for peers, sends in (collective.to, True), (collective.sources, False):
                others = {self._standing_for.get(peer, rank) for peer in peers} - {rank}
                ends += [((rank, other) if sends else (other, rank), sends) for other in others]
        hosts = durations.count_hosts(self._hardware, group)
        seconds = durations.exchange_seconds(
            self._hardware, collective.kind, moved, len(group), hosts
        )
        return sent, seconds, ends

    def _meet(self, ticket: _Ticket) -> Generator[bool, None, _Ticket]:
        end = ticket.end
        for lane, sends, number in ticket.meetings:
            times = self._reached[lane, sends]
            while len(times) < number and not self.is_excused:
                yield True
            if len(times) >= number:
                end = max(end, times[number - 1] + ticket.seconds)
        self.is_excused = False
        return ticket._replace(end=end)


def _product(left: TensorType, shape: tuple[int, ...]) -> Kernel:
    depth, width = left.shape[1], left.dtype.itemsize
    moved = (depth * sum(shape[-2:]) + math.prod(shape)) * width
    return Kernel("matrix", moved, 2 * depth * math.prod(shape[-2:]), width == 2)
