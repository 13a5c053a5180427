"""A Program is a list of instructions over numbered slots.

Running, simulating and predicting read the same Program, so they cannot drift apart. Each
micro-batch has a set of slots of its own, and can read the slots of the step as a whole.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from meshwright.comm.transport import Collective
from meshwright.ir.call import Call, TensorType
from meshwright.ir.node import Node, Origin, Value, structure
from meshwright.ir.text import format_bytes, format_nodes
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Reduction, Region, Shape

Slots = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class LocalGraph:
    """Computation between two exchanges, in local shapes. Equal blocks share one object.

    In one that `varies`, the number of rows depends on the batch. They are those sent to this
    rank's experts, and its types have their mean; or those counted in a chunk, and it has the most.
    In the former, `rows` has for each input None, or a number that those with equal rows share.
    `on_host` numbers the inputs that are in the host's memory, whatever the device.
    One that is not `fusible` is never compiled, since another layout would cut it elsewhere.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    varies: bool = False
    rows: tuple[int | None, ...] = ()
    on_host: tuple[int, ...] = ()
    fusible: bool = True

    def devices(self, device: torch.device) -> list[torch.device]:
        """Where each input is, on a rank that computes on `device`."""
        host = torch.device("cpu")
        return [host if n in self.on_host else device for n in range(len(self.inputs))]

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for graphs that compute the same function."""
        order = {v: i for i, v in enumerate(v for node in self.nodes for v in node.outputs)}
        types = tuple(value.type for value in self.inputs)
        results = tuple(map(order.get, self.outputs))
        wiring = structure(self.nodes, self.inputs)
        return types, wiring, results, (self.rows or self.varies, self.fusible), self.on_host


@dataclass(frozen=True, eq=False, kw_only=True)
class Instruction:
    """In a loop that skips ignored rows, `chunk` has the shares of the rows at which its chunk
    begins and ends. The counted rows come first, so the work ends where they do."""

    reads: Slots = ()
    writes: Slots = ()
    chunk: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Compute(Instruction):
    """Run a local graph: part of the forward, the backward or the weight gradient of `block`."""

    block: str
    graph: LocalGraph


@dataclass(frozen=True, eq=False, kw_only=True)
class ComputeInTiles(Compute):
    """Run a graph that treats its rows apart, on as many as the `tiled` inputs have.

    That is at most `rows`. A result in `in_place_of` is written over the input of that number.
    """

    tiled: tuple[bool, ...]
    rows: int
    in_place_of: Mapping[int, int]

    @property
    def tile(self) -> int:
        """The rows that the graph takes at a time."""
        return self.graph.outputs[0].shape[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Communicate(Instruction):
    """Begin an exchange. `axis` and `origin` say, for people, where it runs and what caused it."""

    collective: Collective
    dtype: torch.dtype
    axis: str
    origin: Origin
    phase: str

    def bytes_sent(self, rank: int) -> int:
        return self.collective.elements_sent(rank) * self.dtype.itemsize


@dataclass(frozen=True, eq=False, kw_only=True)
class Start(Communicate):
    """Begin a collective, or sends and receives, and write a ticket for `Wait`.

    With `merged`, several small tensors of these shapes travel as one.
    """

    merged: tuple[Shape, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Route(Start):
    """Begin to tell each rank how many rows it will get for each of its experts."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Dispatch(Start):
    """Begin to send rows along a route, or `back`. The collective has the sizes of an even load.

    They are the rows for one of the `parts` of each rank's experts. Those that come back join the
    earlier parts, which are read third.
    """

    back: bool
    part: int
    parts: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Offload(Instruction):
    """Begin to copy activations to the host. Its `Wait` writes one slot for them all."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Prefetch(Instruction):
    """Begin to bring offloaded activations back. Its `Wait` writes them to their former slots."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Wait(Instruction):
    """Read a ticket, and write what arrived."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Select(Instruction):
    """Take this micro-batch's rows out of a tensor of the whole step."""

    rows: tuple[Region, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Collect(Instruction):
    """Fold this micro-batch's part into a tensor of the whole step: by reduction, or as rows."""

    shape: Shape
    reduction: Reduction | None
    dim: int = 0
    rows: tuple[Region, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class CollectApart(Collect):
    """Write the part to its own place among zeros, if it `counts`. Terms get a row each."""

    counts: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Share(Start):
    """Begin to give every rank of `dp` the parts that the others have collected."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Load(Instruction):
    """Write this rank's part of a parameter, waiting for its `Gather` if there is one."""

    parameter: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Accumulate(Instruction):
    """Add a term to a parameter's gradient, in its bucket.

    With `views`, the term is the product of two matrices: those views of the two tensors read.
    `left` is the type of the first. With `lookup`, it is that call's result for the two: the
    gradient of an embedding, of which only the rows that were looked up are added. If it is
    `grouped`, the term is `ir.experts.grouped_outer` of the tensors read.
    """

    parameter: str
    views: tuple[tuple[Call, ...], ...] = ()
    left: TensorType | None = None
    lookup: Call | None = None
    grouped: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class BucketExchange(Communicate):
    """An exchange of a bucket of weights or gradients, which `runtime.zero` has scheduled."""

    bucket: int


class Gather(BucketExchange):
    """Begin to all-gather a bucket's weights from the ranks that share them (ZeRO-3)."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Release(Instruction):
    """Free the weights that `Gather` fetched."""

    bucket: int


class Scatter(BucketExchange):
    """Begin to reduce-scatter a bucket's gradients onto the ranks that own their shards (ZeRO)."""


class Reduce(BucketExchange):
    """Begin to all-reduce a bucket's gradients over the ranks that hold copies of them."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Update(Instruction):
    """Clip the gradients of these parameters, and step the optimizer."""

    parameters: frozenset[str]


class Refresh(BucketExchange):
    """All-gather a bucket's updated weights (ZeRO-1 and 2). `Store.refresh` begins these."""


class Step(NamedTuple):
    """An instruction, its micro-batch (None for the step as a whole), and the slots to free."""

    micro: int | None
    instruction: Instruction
    frees: Slots = ()


class HostInput(NamedTuple):
    """How the host computes an input, from a region of each of some others, by kind and name."""

    graph: LocalGraph
    sources: tuple[tuple[str, str, Region], ...]


class Port(NamedTuple):
    """An input or output of the graph. `slot` is None on a rank that has no part in it."""

    kind: str
    name: str
    type: TensorType
    layout: Layout
    slot: int | None
    on_host: HostInput | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """`axes` are the mesh axes along which any rank's Program has collectives of activations."""

    rank: int
    inputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Port, ...]
    axes: frozenset[tuple[Mesh, int]]

    def exchanges(self) -> Iterator[Communicate]:
        return (s.instruction for s in self.steps if isinstance(s.instruction, Communicate))

    def computes(self) -> list[Compute]:
        found = (s.instruction for s in self.steps if isinstance(s.instruction, Compute))
        return list(dict.fromkeys(found))

    def graphs(self) -> list[LocalGraph]:
        """The distinct local graphs, in the order of their first use."""
        return list(dict.fromkeys(compute.graph for compute in self.computes()))

    def __str__(self) -> str:
        numbers = {graph: number for number, graph in enumerate(self.graphs())}
        lines = [f"Program of rank {self.rank}"]
        lines += [f"  %{p.slot} = {p.kind} {p.name}" for p in self.inputs if p.slot is not None]
        lines += [_format_step(step, numbers, self.rank) for step in self.steps]
        lines += [f"  {p.kind} {p.name} = %{p.slot}" for p in self.outputs]
        for graph, number in numbers.items():
            names = {value: f"v{position}" for position, value in enumerate(graph.inputs)}
            lines.append(
                f"graph {number}({', '.join(f'{n}: {v.type}' for v, n in names.items())}):"
            )
            lines += format_nodes(graph.nodes, names)
            lines.append(f"  return {', '.join(names[value] for value in graph.outputs)}")
        return "\n".join(lines)


def _format_step(step: Step, numbers: dict[LocalGraph, int], rank: int) -> str:
    instruction = step.instruction
    words = [type(instruction).__name__.lower()]
    if isinstance(instruction, Compute):
        words = [f"{instruction.block}: graph {numbers[instruction.graph]}"]
    words += [
        str(getattr(instruction, f)) for f in ("parameter", "bucket") if hasattr(instruction, f)
    ]
    if isinstance(instruction, Communicate):
        kind, size = instruction.collective.label(rank), instruction.bytes_sent(rank)
        peers = sorted({*instruction.collective.to, *instruction.collective.sources})
        words += [kind, f"with ranks {peers}, {format_bytes(size)}"]
    written = f"{_slots(instruction.writes)} = " if instruction.writes else ""
    read = f" ({_slots(instruction.reads)})" if instruction.reads else ""
    micro = "" if step.micro is None else f"[{step.micro}] "
    return f"  {micro}{written}{' '.join(words)}{read}"


def _slots(slots: Iterable[int]) -> str:
    return ", ".join(f"%{slot}" for slot in slots)
