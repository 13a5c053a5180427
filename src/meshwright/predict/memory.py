"""Counts the bytes that one rank holds through its Program, as `runtime` would allocate them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshwright.backends.registry import backend_of
from meshwright.predict.hardware import Hardware
from meshwright.predict.kernels import GraphCost, Strides, graph_cost, in_tiles
from meshwright.predict.sparsity import Sparsity
from meshwright.program import program as code
from meshwright.program.program import Program, Step
from meshwright.runtime.buckets import Bucket
from meshwright.runtime.inductor import is_worth_compiling
from meshwright.runtime.offloaded_state import PIECES_ON_DEVICE

_COMFORTABLE = 0.75


class Memory(NamedTuple):
    """Bytes by kind. Activations include the batch, temporary results and what is in transit."""

    weights: int = 0
    optimizer: int = 0
    gradients: int = 0
    activations: int = 0

    @property
    def total(self) -> int:
        return sum(self)


@dataclass(frozen=True)
class Setting:
    """What decides a run's memory and time, beside its Program and the hardware.

    Attributes:
        states: How many tensors the optimizer keeps for each weight: 2 for Adam.
        offloaded: How many of those it keeps in the host's memory.
        sparsity: What the batch lets a step skip, if that is known.
        widens: Whether 16-bit products are made from fp32 copies, as on some CPUs.
    """

    compiled: bool
    clips: bool
    states: float
    device: str
    widens: bool = False
    offloaded: float = 0
    sparsity: Sparsity | None = None

    @property
    def update_passes(self) -> float:
        """How often the optimizer's update reads or writes a tensor of a shard's size."""
        return 3 + 2 * self.states + 3 * self.clips

    @property
    def states_on_device(self) -> float:
        return self.states - self.offloaded * (self.device != "cpu")


def offloaded_state(buckets: Sequence[Bucket], setting: Setting) -> int:
    """Its bytes, which travel to the device and back in each update."""
    trained = (bucket for bucket in buckets if bucket.types.trained)
    return round(sum(b.shard_size * b.types.master.itemsize for b in trained) * setting.offloaded)


def resident(buckets: Sequence[Bucket], setting: Setting) -> Memory:
    """The weights and optimizer state that a rank keeps between steps."""
    weights = optimizer = 0
    for bucket in buckets:
        master, compute, trained = bucket.types
        weights += bucket.size * compute.itemsize * (bucket.stage < 3)
        weights += bucket.shard_size * master.itemsize * bucket.has_own_master(setting.device)
        optimizer += round(bucket.shard_size * master.itemsize * setting.states_on_device) * trained
    return Memory(weights, optimizer)


def has_room(
    program: Program, buckets: Sequence[Bucket], setting: Setting, hardware: Hardware
) -> bool:
    """Whether a Program fits with so much to spare that it is safe to prefer it to a leaner one."""
    tracker = MemoryTracker(program, buckets, setting)
    for step in program.steps:
        tracker.follow(step)
    return is_comfortable(tracker.take_fullest().total, hardware)


def is_comfortable(peak: int, hardware: Hardware) -> bool:
    return peak <= _COMFORTABLE * hardware.usable_bytes


class _Buffer:
    """It is freed when the last slot or ticket lets go of it, as a tensor is."""

    __slots__ = ("_count", "size")

    def __init__(self, count: list[int], size: int) -> None:
        self._count, self.size = count, size
        count[0] += size

    def __del__(self) -> None:
        self._count[0] -= self.size


_Tensor = tuple[_Buffer | None, Strides]


class MemoryTracker:
    """Give each step of a Program to `follow`, in order, and ask for the bytes at any point.

    Attributes:
        most_on_host: The most bytes of activations that have been offloaded at once.
    """

    def __init__(self, program: Program, buckets: Sequence[Bucket], setting: Setting) -> None:
        self._buckets, self._setting, self._rank = buckets, setting, program.rank
        self.bucket_of = {name: n for n, bucket in enumerate(buckets) for name in bucket.members}
        self._kept = resident(buckets, setting)
        self._weights, self._gradients, self._activations = [self._kept.weights], [0], [0]
        self._frames: dict[int | None, dict[int, Any]] = defaultdict(dict)
        self._costs: dict[Any, GraphCost] = {}
        self._gathered: dict[int, _Buffer] = {}
        self._sums: dict[int, tuple[_Buffer, int]] = {}
        self._shards: dict[int, _Buffer] = {}
        self._written: dict[int, set[str]] = defaultdict(set)
        self._scattering: dict[int, list[_Buffer]] = {}
        self._fullest, self._highest = self._kept, 0
        self._on_host = self._activations if setting.device == "cpu" else [0]
        self.most_on_host = 0
        for port in program.inputs:
            if port.slot is not None:
                elements = math.prod(port.layout.local_shape(port.type.shape, program.rank))
                self._frames[None][port.slot] = self._new(elements * port.type.dtype.itemsize)
        self._inputs = list(self._frames[None].values())  # the caller holds them to the end

    def now(self, extra: int = 0) -> Memory:
        activations = self._activations[0] + extra
        return Memory(self._weights[0], self._kept.optimizer, self._gradients[0], activations)

    def take_fullest(self) -> Memory:
        """The fullest moment since this was last asked."""
        self._note()
        self._highest = 0
        return self._fullest

    def _note(self, extra: int = 0) -> None:
        total = self._weights[0] + self._gradients[0] + self._activations[0] + extra
        if total >= self._highest:
            self._highest, self._fullest = total, self.now(extra)

    def _new(self, size: int) -> _Tensor:
        return _Buffer(self._activations, size), None

    def follow(self, step: Step) -> Any:
        """Gives a `Compute`'s GraphCost, whether an `Accumulate` adds to an earlier term, and the
        bytes that an `Offload` or a `Prefetch` copies."""
        micro, instruction, frees = step
        frame, whole = self._frames[micro], self._frames[None]
        read = [frame[slot] if slot in frame else whole[slot] for slot in instruction.reads]
        found: Any = None
        made: Sequence[Any] = ()
        if isinstance(instruction, code.Compute):
            found, made = self._compute(instruction, read)
        elif isinstance(instruction, code.Load):
            made = [(self._gathered.get(self.bucket_of[instruction.parameter]), None)]
        elif isinstance(instruction, code.Accumulate):
            found = self._accumulate(instruction)
        elif isinstance(instruction, code.Start):
            made = [(read, self._arrivals(instruction, read))]
        elif isinstance(instruction, code.Offload):
            found, copies = self._copies(read, self._on_host)
            made = [(read, [copies])]
            self.most_on_host = max(self.most_on_host, self._on_host[0])
        elif isinstance(instruction, code.Prefetch):
            found, copies = self._copies(read[0], self._activations)
            made = [(read, copies)]
        elif isinstance(instruction, code.Wait):
            made = read[0][1] * (len(instruction.writes) if len(read[0][1]) == 1 else 1)
        elif isinstance(instruction, code.Select | code.Collect):
            made = [self._new(0)]  # the rows of the batch, and the loss
        else:
            self._of_bucket(instruction)
        (whole if isinstance(instruction, code.Collect) else frame).update(
            zip(instruction.writes, made)
        )
        for slot in frees:
            del (frame if slot in frame else whole)[slot]
        return found

    def _compute(self, compute: code.Compute, read: list[_Tensor]) -> tuple[Any, list[_Tensor]]:
        graph = compute.graph
        key = (
            compute if isinstance(compute, code.ComputeInTiles) else graph,
            *[strides for _, strides in read],
        )
        if (cost := self._costs.get(key)) is None:
            compiled = self._setting.compiled and is_worth_compiling(graph)
            strides = [strides for _, strides in read]
            cost = graph_cost(graph, strides, compiled, self._setting.widens)
            if isinstance(compute, code.ComputeInTiles):
                cost = in_tiles(cost, compute)
            self._costs[key] = cost
        self._note(cost.peak)
        new = {n: _Buffer(self._activations, size) for n, size in cost.sizes.items()}
        return cost, [(new[n] if n in new else read[n][0], s) for n, s in cost.outputs]

    def _copies(self, tensors: list[_Tensor], count: list[int]) -> tuple[int, list[_Tensor]]:
        new = {old: _Buffer(count, old.size) for old in {old for old, _ in tensors} if old}
        self._note()
        copies = [(old and new[old], strides) for old, strides in tensors]
        return sum(buffer.size for buffer in new), copies

    def _update_in_pieces(self) -> None:
        """The fullest moment is among the largest pieces that follow each other."""
        size, pieces = backend_of(self._setting.device).fill_elements, list[int]()
        for bucket in (bucket for bucket in self._buckets if bucket.types.trained):
            for start, stop in map(bucket.owned_range, bucket.members):
                counts = (min(size, stop - first) for first in range(start, stop, size))
                pieces += (count * bucket.types.master.itemsize for count in counts)
        held = (sum(pieces[at : at + PIECES_ON_DEVICE]) for at in range(len(pieces)))
        self._note(round(max(held, default=0) * self._setting.offloaded))

    def _arrivals(self, start: code.Start, read: list[_Tensor]) -> list[_Tensor]:
        collective, width = start.collective, start.dtype.itemsize
        arrivals = [self._new(math.prod(shape) * width) for shape in collective.received]
        if isinstance(start, code.Dispatch) and start.back and start.part:
            arrivals = [read[2]]
        elif isinstance(start, code.Dispatch | code.Route):
            parts = start.parts if isinstance(start, code.Dispatch) and start.back else 1
            arrivals = [self._new(sum(map(math.prod, collective.received)) * width * parts)]
        elif collective.kind == "all_gather" and self._setting.device == "cpu":
            arrivals[collective.sources.index(self._rank)] = read[0]
        self._note()
        return arrivals

    def _accumulate(self, instruction: code.Accumulate) -> bool:
        name = instruction.parameter
        number = self.bucket_of[name]
        bucket, adds = self._buckets[number], name in self._written[number]
        self._written[number].add(name)
        master, compute = bucket.sum_type.itemsize, bucket.types.compute.itemsize
        width = self._sums[number][1] if number in self._sums else 0
        wanted = master if adds else width or (compute if self.is_narrow(bucket) else master)
        if wanted != width:
            grown = _Buffer(self._gradients, bucket.size * wanted)
            self._note()
            self._sums[number] = grown, wanted
        elements = math.prod(bucket.members[name].shape)
        if instruction.lookup is not None:
            terms = instruction.lookup.inputs[0].numel * master
            self._note(terms + (wanted != master) * elements * (master + compute))
        elif bucket.exact:  # The term by itself, and on a GPU also scaled and as integers.
            self._note(
                elements * (4 * bool(instruction.left) + 12 * (self._setting.device != "cpu"))
            )
        elif instruction.grouped:
            self._note((self._setting.device != "cpu") * elements * compute)
        elif instruction.left and self._setting.widens and compute == 2:
            rows, depth = instruction.left.shape
            factors = depth * (rows + elements // rows)
            self._note(4 * factors + 4 * elements * (wanted == compute))
        else:
            is_rounded_first = wanted != compute and self._setting.device == "cpu"
            self._note((bool(instruction.views) and is_rounded_first) * elements * compute)
        return adds

    def is_narrow(self, bucket: Bucket) -> bool:
        """Whether single terms stay in 16 bits, as they do between two ranks on a CPU."""
        ranks = bucket.sharers if bucket.stage else bucket.copies
        is_pair = self._setting.device == "cpu" and len(ranks) == 2
        return is_pair and not bucket.exact and bool(bucket.first_sum())

    def _of_bucket(self, instruction: code.Instruction) -> None:
        if isinstance(instruction, code.Update):
            self._scattering = {}
            exact = (b.shard_size * b.types.master.itemsize for b in self._buckets if b.exact)
            self._note(max(exact, default=0))  # Each bucket's floats take the place of its sums.
            if self._setting.offloaded:
                self._update_in_pieces()
        if not isinstance(instruction, code.Gather | code.Release | code.Scatter | code.Reduce):
            return
        number = instruction.bucket
        bucket = self._buckets[number]
        master, compute = bucket.sum_type.itemsize, bucket.types.compute.itemsize
        if isinstance(instruction, code.Gather):
            self._gathered[number] = _Buffer(self._weights, bucket.size * compute)
        elif isinstance(instruction, code.Release):
            self._gathered.pop(number, None)
        elif isinstance(instruction, code.Scatter):
            self._scatter(number, bucket.shard_size * master)
        elif not bucket.stage and self._sums.get(number, (None, 0))[1] != master:
            wide = _Buffer(self._gradients, bucket.size * master)
            self._note()
            self._sums[number] = wide, master
        self._note()

    def _scatter(self, number: int, shard: int) -> None:
        """One block's reduce-scatter runs at a time, and holds its buffers until the next one."""
        bucket = self._buckets[number]
        for other in list(self._scattering):
            if other == number or self._buckets[other].label != bucket.label:
                del self._scattering[other]
        master = bucket.sum_type.itemsize
        terms, width = self._sums.get(number) or (
            _Buffer(self._gradients, bucket.size * master),
            master,
        )
        pieces = len(bucket.sharers) - 1 if self._setting.device == "cpu" else 1
        total = _Buffer(self._gradients, shard)
        self._scattering[number] = [terms, total, _Buffer(self._gradients, shard * (pieces - 1))]
        if bucket.stage == 1 and width == master:
            self._sums[number] = terms, width
        else:
            self._sums.pop(number, None)
            self._written[number].clear()
            self._shards.setdefault(number, total)
