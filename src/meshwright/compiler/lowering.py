"""Lowering a graph in global shapes to one rank's instructions and its local graphs."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from meshwright.comm.redistribute import Move, move
from meshwright.comm.transport import Collective
from meshwright.compiler.block_lowering import BlockLowering
from meshwright.compiler.loop_lowering import LoopLowering
from meshwright.compiler.redistributions import (
    COMBINE,
    EXCHANGE,
    IN_BLOCKS,
    LOOP,
    PACK,
    RELOCATE,
    ROUTE,
    UNPACK,
    Placed,
    RowsSent,
    hop_of,
)
from meshwright.compiler.segments import LazyViews, Round
from meshwright.compiler.weight_gradients import Term, term_of
from meshwright.ir.call import DEVICE, EXPAND, FIRST, PERMUTE, RESHAPE, Call, Operand, TensorType
from meshwright.ir.experts import SORT
from meshwright.ir.kernels import PIN, PIN_GRADIENT, SELECT
from meshwright.ir.local_function import LOCAL_MAP
from meshwright.ir.node import Node, Value, needed_for, producers
from meshwright.layout import cuts
from meshwright.layout.placement import Layout, Pending, Region, Shape, Split, extent
from meshwright.program.program import (
    Accumulate,
    Collect,
    Compute,
    Dispatch,
    Instruction,
    Load,
    LocalGraph,
    Route,
    Select,
    Slots,
    Start,
    Wait,
)
from meshwright.rules.local import local_call

_MERGE_BYTES = 1 << 16
_WRITTEN_OUT: dict[str, type[LoopLowering | BlockLowering]] = {
    LOOP: LoopLowering,
    **dict.fromkeys(IN_BLOCKS.values(), BlockLowering),
}
"""The nodes that become many instructions, with exchanges among them."""


class Uses:
    """What becomes of each value. None among its readers is the graph's caller."""

    def __init__(self, placed: Placed) -> None:
        self.lazy = LazyViews(placed)
        self.parameters = {i.value: i.name for i in placed.inputs if i.kind == "parameter"}
        self.gradients: dict[Value, list[str]] = {}
        self.results = {output.value for output in placed.outputs if output.kind != "gradient"}
        self.readers: dict[Value, set[Node | None]] = {}
        for node in placed.nodes:
            for value in () if node in self.lazy else self.lazy.roots(node):
                self.readers.setdefault(value, set()).add(node)
        for output in placed.outputs:
            self.readers.setdefault(output.value, set()).add(None)
            if output.kind == "gradient":
                self.gradients.setdefault(output.value, []).append(output.name)


class Shared:
    """What a rank's instructions for all micro-batches have in common."""

    def __init__(
        self,
        placed: Placed,
        uses: Uses,
        rank: int,
        numbers: Iterator[int],
        fuses: Callable[[Node], bool],
    ) -> None:
        self.fuses = fuses
        self.placed, self.rank, self.lazy, self.readers = placed, rank, uses.lazy, uses.readers
        self.parameters, self.gradients, self.results = (
            uses.parameters,
            uses.gradients,
            uses.results,
        )
        self.slots: dict[Value, Slots] = {}
        self.graphs: dict[Hashable, LocalGraph] = {}
        self._numbers = numbers

    def fresh(self, how_many: int = 1) -> Slots:
        return tuple(next(self._numbers) for _ in range(how_many))


class Lowering:
    """Writes the instructions of micro-batch `micro`, or with None those of the whole step."""

    def __init__(self, shared: Shared, micro: int | None) -> None:
        self.shared, self.micro, self.rank = shared, micro, shared.rank
        self.slots = shared.slots if micro is None else {}
        self.out: list[Instruction] = []

    def body(self, blocks: Sequence[tuple[str, Sequence[Round]]]) -> list[Instruction]:
        self.out = []
        for name, rounds in blocks:
            for each in rounds:
                self._segment(name, each.before)
                waits = [self.start(group) for group in self._merged(each.exchanges)]
                self.out += [start for start, _ in waits]
                self._segment(name, each.during)
                self.out += [wait for _, wait in waits]
        return self.out

    def _narrowed(self, layout: Layout, value: Value) -> Layout:
        if not isinstance(value.micro, Split) or self.micro is None:
            return layout
        return _part_of(layout, value.micro, value.shape[value.micro.dim], self.micro)

    def region(self, value: Value) -> Region:
        layout = self.shared.placed.layouts[value]
        region = self._narrowed(layout, value).region(value.shape, self.rank)
        if sent := self.shared.placed.routed.get(value):
            return ((0, -(-self.even_load(value) // sent.parts)),), *region[1:]
        return region

    def even_load(self, value: Value) -> int:
        """The first rank's own rows. A rank that has none still gets some of the others'."""
        layout = self._narrowed(self.shared.placed.layouts[value], value)
        return max(layout.local_shape(value.shape, layout.mesh.ranks[0])[0], 1)

    def move(self, node: Node) -> Move:
        hop, (value,) = hop_of(node), node.inputs
        source, target = (self._narrowed(at, value) for at in (hop.source, hop.target))
        return move(replace(hop, source=source, target=target), value.shape, self.rank)

    def read(self, value: Value) -> Slots:
        if value in self.shared.parameters:
            self.out.append(
                Load(parameter=self.shared.parameters[value], writes=self.shared.fresh())
            )
            return self.out[-1].writes
        return self.slots[value] if value in self.slots else self.shared.slots[value]

    def _merged(self, exchanges: Sequence[Node]) -> list[list[Node]]:
        """Small all-reduces of one kind travel together."""
        groups: dict[Hashable, list[Node]] = {}
        for node in exchanges:
            hop, type = hop_of(node) if node.call.op == EXCHANGE else None, node.inputs[0].type
            key: Hashable = node
            is_small = type.bytes <= _MERGE_BYTES
            if hop and hop.kind == "all_reduce" and is_small and hop.axis is not None:
                key = (hop.axis, hop.source.placements[hop.axis], type.dtype)
            groups.setdefault(key, []).append(node)
        return list(groups.values())

    def start(self, nodes: Sequence[Node]) -> tuple[Start, Wait]:
        """The two ends of an exchange that communicates on this rank."""
        if nodes[0].call.op != EXCHANGE:
            return self._start_rows(nodes[0])
        first, moves = nodes[0], [self.move(node) for node in nodes]
        collective, hop = moves[0].collective, hop_of(first)
        assert collective is not None
        merged: tuple[Shape, ...] = ()
        if len(nodes) > 1:
            merged = tuple(extent(each.takes[0]) for each in moves)
            size = sum(map(math.prod, merged))
            collective = Collective.all_reduce(collective.to, (size,), collective.reduction)
        sending = self.rank in hop.source.mesh
        start = Start(
            reads=tuple(slot for node in nodes if sending for slot in self.read(node.inputs[0])),
            writes=self.shared.fresh(),
            collective=collective,
            dtype=first.inputs[0].type.dtype,
            axis="stages" if hop.axis is None else hop.source.mesh.names[hop.axis],
            origin=first.origin,
            phase=first.phase,
            merged=merged,
        )
        for node, each in zip(nodes, moves):
            self.slots[node.outputs[0]] = self.shared.fresh(len(each.places))
        arrived = tuple(slot for node in nodes for slot in self.slots[node.outputs[0]])
        return start, Wait(reads=start.writes, writes=arrived)

    def _start_rows(self, node: Node) -> tuple[Start, Wait]:
        value, (axis, parts, *part) = node.inputs[0], node.call.args[1:]
        mesh = self.shared.placed.layouts[value].mesh
        group = mesh.group(self.rank, axis)
        kind: type[Start]
        own: dict[str, Any] = {}
        if node.call.op == ROUTE:
            kind, shape = Route, (parts, *node.outputs[1].shape)
        else:
            rows = -(-self.even_load(value) // (len(group) * parts))
            kind, shape = Dispatch, (rows, *extent(self.region(value))[1:])
            own = {"back": node.call.op == COMBINE, "part": part[0], "parts": parts}
        shapes = (shape,) * len(group)
        start = kind(
            reads=tuple(slot for operand in node.inputs for slot in self.read(operand)),
            writes=self.shared.fresh(),
            collective=Collective("all_to_all", group, group, shapes, shapes),
            dtype=value.type.dtype,
            axis=mesh.names[axis],
            origin=node.origin,
            phase=node.phase,
            **own,
        )
        arrived = self.shared.fresh(len(node.outputs))
        self.slots.update((value, (slot,)) for value, slot in zip(node.outputs, arrived))
        return start, Wait(reads=start.writes, writes=arrived)

    def pass_on(self, node: Node) -> None:
        """An exchange in which this rank keeps what it has, or has no part."""
        sending = self.rank in hop_of(node).source.mesh
        self.slots[node.outputs[0]] = self.read(node.inputs[0]) if sending else ()

    def _segment(self, name: str, nodes: Sequence[Node]) -> None:
        work = []
        for node in nodes:
            if node.call.op == SELECT:
                self._select(node)
            else:
                work.append(node)
        routed, varying = self.shared.placed.routed.keys(), set[Value]()
        for node in work:  # A transposed gradient of the experts stays with its product.
            is_view = node.call.op in (PERMUTE, PIN_GRADIENT) and node.inputs[0] in varying
            if is_view or not routed.isdisjoint(node.inputs):
                varying.update(node.outputs)
        for (writer, _), run in groupby(
            work, lambda n: (_WRITTEN_OUT.get(n.call.op), n.outputs[0] in varying)
        ):
            if writer:
                for node in run:
                    writer(self, node, name).emit()
            else:
                _Segment(self, list(run)).emit(name)

    def _rows(self, part: Value, whole: Value) -> tuple[Region, ...]:
        """Where each micro-batch's part lies in this rank's piece of the whole."""
        return _positions(
            self.shared.placed.layouts[whole],
            whole.shape,
            part.micro,
            self.rank,
            self.shared.placed.micro_batches,
        )

    def _select(self, node: Node) -> None:
        (whole,), (part,) = node.inputs, node.outputs
        reads, self.slots[part] = self.read(whole), self.shared.fresh()
        self.out.append(Select(reads=reads, writes=self.slots[part], rows=self._rows(part, whole)))

    def collect(self, node: Node) -> Collect:
        (part,), (whole,) = node.inputs, node.outputs
        writes = self.shared.slots.setdefault(whole, self.shared.fresh())
        common: dict[str, Any] = {
            "reads": self.read(part),
            "writes": writes,
            "shape": extent(self.region(whole)),
        }
        if isinstance(part.micro, Split):
            return Collect(
                **common, reduction=None, dim=part.micro.dim, rows=self._rows(part, whole)
            )
        assert isinstance(part.micro, Pending)
        return Collect(**common, reduction=part.micro.reduction)


@lru_cache(maxsize=4096)
def _part_of(layout: Layout, split: Split, size: int, micro: int) -> Layout:
    return replace(layout, part=(split.dim, cuts.held(split.cut, size, micro)))


@lru_cache(maxsize=1024)
def _positions(
    layout: Layout, shape: Shape, split: Split, rank: int, micro_batches: int
) -> tuple[Region, ...]:
    held = layout.region(shape, rank)
    parts = (_part_of(layout, split, shape[split.dim], i) for i in range(micro_batches))
    regions = (part.region(shape, rank) for part in parts)
    return tuple(tuple(map(cuts.positions, region, held)) for region in regions)


class _Segment:
    """Builds one local graph. A global value has several local ones only as a hop's pieces."""

    def __init__(self, owner: Lowering, nodes: Sequence[Node]) -> None:
        self.owner, self.shared, self.members = owner, owner.shared, nodes
        self.sent: dict[Value, RowsSent] = {}
        self.local: dict[Value, list[Value]] = {}
        self.inputs: dict[Value, int] = {}
        self.nodes: list[Node] = []

    def emit(self, name: str) -> None:
        owner, shared = self.owner, self.shared
        for node in self.members:
            self._lower(node)
        inside = set(self.members)
        leaving = [
            value
            for node in self.members
            for value in node.outputs
            if not shared.readers.get(value, set()) <= inside
        ]
        terms = self._terms(leaving)
        wanted = [
            piece
            for value in leaving
            for piece in (terms[value].operands if value in terms else self.local[value])
        ]
        made = dict.fromkeys(piece for piece in wanted if piece not in self.inputs)
        slots = {**self.inputs, **dict(zip(made, shared.fresh(len(made))))}
        # The user's code may communicate, so it runs even where this rank needs nothing of it.
        theirs = [
            value for node in self.nodes if node.call.op == LOCAL_MAP for value in node.outputs
        ]
        if nodes := needed_for([*made, *theirs], self.nodes):
            kinds = [*dict.fromkeys(self.sent.values())]
            rows = tuple(kinds.index(self.sent[v]) if v in self.sent else None for v in self.inputs)
            ends = tuple(self.inputs), tuple(nodes), tuple(made)
            hosted = {self.local[v][0] for v in shared.placed.on_host if v in self.local}
            on_host = tuple(n for n, value in enumerate(self.inputs) if value in hosted)
            graph = LocalGraph(
                *ends, bool(kinds), rows if kinds else (), on_host, shared.fuses(self.members[0])
            )
            graph = shared.graphs.setdefault(graph.key, graph)
            reads, writes = tuple(self.inputs.values()), tuple(slots[value] for value in made)
            owner.out.append(Compute(block=name, graph=graph, reads=reads, writes=writes))
        for value in leaving:
            if value in terms:
                (parameter,), term = shared.gradients[value], terms[value]
                reads = tuple(slots[operand] for operand in term.operands)
                owner.out.append(Accumulate(parameter=parameter, reads=reads, **term.fields))
                continue
            owner.slots[value] = tuple(slots[piece] for piece in self.local[value])
            for parameter in shared.gradients.get(value, ()):
                owner.out.append(Accumulate(parameter=parameter, reads=owner.slots[value]))

    def _terms(self, leaving: Sequence[Value]) -> dict[Value, Term]:
        """Among the values that are one weight's gradient and nothing else."""
        shared, producer = self.shared, producers(self.nodes)
        reads = Counter(value for node in self.nodes for value in node.inputs)
        reads.update(piece for value in leaving for piece in self.local[value])
        read_twice = {value for value, times in reads.items() if times > 1}
        return {
            value: term
            for value in leaving
            if shared.readers[value] == {None}
            and len(shared.gradients.get(value, ())) == 1
            and value not in shared.results
            and (term := term_of(self.local[value][0], producer, read_twice))
        }

    def _get(self, value: Value, shapes: Sequence[Shape] | None = None) -> list[Value]:
        if value not in self.local:
            if value in self.shared.lazy.producer:
                self._lower(self.shared.lazy.producer[value])
            else:
                shapes = [extent(self.owner.region(value))] if shapes is None else shapes
                self.local[value] = [Value(TensorType(s, value.type.dtype)) for s in shapes]
                self.inputs.update(zip(self.local[value], self.owner.read(value), strict=True))
                if value in self.shared.placed.routed:
                    self.sent[self.local[value][0]] = self.shared.placed.routed[value]
        return self.local[value]

    def _add(self, node: Node, call: Call, inputs: Sequence[Value]) -> list[Value]:
        if call.op in (PIN, PIN_GRADIENT) or (call.op == RESHAPE and call.inputs == call.outputs):
            return list(inputs)
        self.nodes.append(Node(call, tuple(inputs), tuple(map(Value, call.outputs)), node.origin))
        return list(self.nodes[-1].outputs)

    def _lower(self, node: Node) -> None:
        if node.call.op in (PACK, UNPACK, RELOCATE):
            self.local[node.outputs[0]] = self._hop(node)
            return
        inputs = [self._get(value)[0] for value in node.inputs]
        regions = (tuple(map(self.owner.region, side)) for side in (node.inputs, node.outputs))
        call = (local_call if node.call.op == LOCAL_MAP else _local_call)(node.call, *regions)
        routed = self.shared.placed.routed
        if call.op == SORT:
            call = replace(call, args=(FIRST, call.args[1].groups(self.owner.rank), call.args[2]))
        elif node.outputs[0] in routed and call.op in (RESHAPE, EXPAND):
            call = replace(call, args=(FIRST, (-1, *call.args[1][1:])))
        elif node.outputs[0] in routed and call.op == "mw.filled":
            like = next(i for i, value in enumerate(node.inputs) if value in routed)
            call = replace(call, op="mw.filled_rows", args=(Operand(like), call.args[0]))
        results = self._add(node, call, [] if call.op == "mw.filled" else inputs)
        self.local.update({value: [result] for value, result in zip(node.outputs, results)})

    def _hop(self, node: Node) -> list[Value]:
        step, (value,) = self.owner.move(node), node.inputs
        dtype = value.type.dtype
        if node.call.op == UNPACK:
            parts = self._get(value, [extent(region) for region in step.places])
        else:
            parts = list(self._take(node, step.takes))
        if node.call.op == PACK:
            return parts
        assert step.shape is not None
        result = TensorType(step.shape, dtype)
        if not step.places or not result.numel:
            return self._add(
                node, Call("mw.filled", (((*result, 0),), DEVICE), {}, (), (result,)), []
            )
        filled = [(p, at) for p, at in zip(parts, step.places) if p.type.numel]
        if len(filled) == 1:
            return [filled[0][0]]
        parts, places = [p for p, _ in filled], tuple(at for _, at in filled)
        args = (tuple(map(Operand, range(len(parts)))), places, step.shape)
        return self._add(
            node, Call("mw.join", args, {}, tuple(p.type for p in parts), (result,)), parts
        )

    def _take(self, node: Node, regions: Sequence[Region]) -> Iterator[Value]:
        for region in regions:
            (source,) = self._get(node.inputs[0])
            piece = TensorType(extent(region), source.type.dtype)
            if piece == source.type:
                yield source
            else:
                call = Call("mw.take", (FIRST, region), {}, (source.type,), (piece,))
                yield from self._add(node, call, [source])


_local_call = lru_cache(maxsize=16384)(local_call)
