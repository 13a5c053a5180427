"""From a graph and its Plan to the Program of one rank."""

from collections.abc import Hashable, Iterator, Sequence

from meshwright.graph.graph import Graph, blocks_of
from meshwright.ir.kernels import COLLECT
from meshwright.ir.node import Node, Phase, Value
from meshwright.layout import cuts
from meshwright.layout.placement import Split
from meshwright.planner.plan import Plan
from meshwright.program import schedules
from meshwright.program.program import Collect, Instruction, Port, Program, Step
from meshwright.program.schedules import Task
from meshwright.state.buckets import Bucket
from meshwright.static import passes
from meshwright.static.hops import Placed, is_transfer, place
from meshwright.static.localise import Localiser, Shared
from meshwright.static.segments import rounds
from meshwright.static.weights import with_weight_traffic
from meshwright.strategy import Strategy

Place = tuple[Phase, int]
"""A phase and a stage."""
_ONCE = ("before", "after")


def partition(
    graph: Graph, plan: Plan, stages: int, buckets: Sequence[Bucket], strategy: Strategy, rank: int
) -> Program:
    """The order of the passes is this function."""
    placed = passes.recompute(place(graph, plan), strategy.recompute)
    if strategy.compile and strategy.recompute == "none":
        placed = passes.keep_less(placed)
    if stages > 1 and schedules.splits_backward(strategy):
        placed = passes.defer_weight_gradients(placed)
    builder = _Builder(placed, rank)
    inputs = builder.input_ports()
    tasks = builder.tasks(schedules.lanes(strategy, stages))
    trained = frozenset(output.name for output in placed.outputs if output.kind == "gradient")
    meshes = {node.mesh for node in graph.nodes}
    steps = with_weight_traffic(tasks, buckets, trained, meshes)
    outputs = builder.output_ports()
    kept = {port.slot for port in outputs}
    return Program(rank, inputs, _with_frees(steps, kept), outputs)


def _place(node: Node) -> Place:
    return node.phase, node.stage


class _Builder:
    def __init__(self, placed: Placed, rank: int) -> None:
        self.placed, self.rank, self.shared = placed, rank, Shared(placed, rank)
        lazy = self.shared.lazy
        self.where: dict[Value, Place] = {v: _place(n) for n in placed.nodes for v in n.outputs}
        self.work: dict[Place, list[Node]] = {}
        self.collects: dict[Place, list[Node]] = {}
        self.transfers: dict[Place, list[Node]] = {}
        self.arrivals: dict[Value, Place] = {}
        self.needs: dict[Place, set[Place]] = {}
        for node in placed.nodes:
            if node in lazy:
                continue
            here = _place(node)
            if node.call.op == COLLECT:
                here = self.where[node.outputs[0]] = self.where[node.inputs[0]]
            table = self.collects if node.call.op == COLLECT else self.work
            (self.transfers if is_transfer(node) else table).setdefault(here, []).append(node)
            sources = {self.where[value] for value in lazy.roots(node) if value in self.where}
            self.needs.setdefault(here, set()).update(sources - {here})
            self.arrivals.update(dict.fromkeys(node.inputs, here))
        self.once = Localiser(self.shared, None)
        self.localisers = self._localisers()
        self.bodies: dict[tuple[Localiser, Place], list[Instruction]] = {}
        self.links: dict[tuple[Localiser, Node], tuple[Instruction, ...]] = {}

    def _localisers(self) -> list[Localiser]:
        """One for each micro-batch. Those whose rows fall alike on the ranks share one."""
        if self.placed.micro_batches == 1:
            return [self.once]
        patterns = {
            (value.shape[value.micro.dim], value.micro.cut, other.cut, ranks)
            for value, layout in self.placed.layouts.items()
            if isinstance(value.micro, Split)
            for other, ranks in ((value.micro, 0), *zip(layout.placements, layout.mesh.shape))
            if isinstance(other, Split) and other.dim == value.micro.dim
        }

        def likeness(micro: int) -> Iterator[Hashable]:
            for size, cut, other, ranks in patterns:
                mine = cuts.held(cut, size, micro)
                yield tuple(cuts.count(cuts.held((segment,), segment[0], micro)) for segment in cut)
                for index in range(ranks):
                    yield cuts.positions(cuts.common(cuts.held(other, size, index), mine), mine)

        found: dict[Hashable, Localiser] = {}
        return [
            found.setdefault(tuple(likeness(micro)), Localiser(self.shared, micro))
            for micro in range(self.placed.micro_batches)
        ]

    def input_ports(self) -> tuple[Port, ...]:
        ports = []
        for source in self.placed.inputs:
            if source.kind != "parameter":
                layout, slot = self.placed.layouts[source.value], None
                if self.rank in layout.mesh:
                    (slot,) = self.shared.slots[source.value] = self.shared.fresh()
                ports.append(Port(source.kind, source.name, source.value.type, layout, slot))
        return tuple(ports)

    def output_ports(self) -> tuple[Port, ...]:
        return tuple(
            Port(
                o.kind,
                o.name,
                o.value.type,
                self.placed.layouts[o.value],
                *self.shared.slots[o.value],
            )
            for o in self.placed.outputs
            if o.kind != "gradient"
        )

    def tasks(self, lanes: list[list[Task]]) -> list[list[Step]]:
        """This rank's tasks and transfers, in the order of the timeline that all ranks share."""
        count = self.placed.micro_batches
        lanes = [
            [t for t in lane if t[:2] in self.needs and t.micro is not None and t.micro < count]
            for lane in lanes
        ]
        first, last = ([Task(*p, None) for p in self.needs if p[0] == phase] for phase in _ONCE)

        def needs(task: Task) -> list[Task]:
            return [Task(*p, task.micro) for p in self.needs[task[:2]] if p[0] not in _ONCE]

        middle = schedules.timeline(lanes, needs)
        end = max(middle.values(), default=0) + 1
        begins = {task: i - len(first) for i, task in enumerate(first)} | middle
        begins |= {task: end + i for i, task in enumerate(sorted(last))}

        # Within a tick: begin transfers, await what is needed, work, and see off what was sent.
        events: list[tuple[int, int, Task, Node | None]] = []
        for task, tick in begins.items():
            events.append((tick, 2, task, None))
            for node in self.transfers.get(task[:2], ()):
                target = self.arrivals[node.outputs[0]]
                micro = None if target[0] in _ONCE else task.micro or 0
                due = begins[Task(*target, micro)]
                receiving = self.rank in self.placed.layouts[node.outputs[0]].mesh
                events += [(tick + 1, 0, task, node), (due, 1 if receiving else 3, task, node)]
        found = []
        for _, kind, task, link in sorted(events, key=lambda event: event[:2]):
            localiser = self.once if task.micro is None else self.localisers[task.micro]
            if link is None:
                instructions = self._body(localiser, task[:2])
            else:
                instructions = list(self._link(localiser, link)[slice(kind > 0, 1 + (kind > 0))])
            micro = task.micro if count > 1 else None
            found.append([Step(micro, instruction) for instruction in instructions])
        return found

    def _body(self, localiser: Localiser, here: Place) -> list[Instruction]:
        if (localiser, here) not in self.bodies:
            work = self._mine(self.work.get(here, []))
            blocks = [(b.name, rounds(b.nodes, self.shared.lazy)) for b in blocks_of(work)]
            body = localiser.body(blocks)
            body += [localiser.collect(node) for node in self._mine(self.collects.get(here, []))]
            self.bodies[localiser, here] = body
        return self.bodies[localiser, here]

    def _mine(self, nodes: list[Node]) -> list[Node]:
        return [node for node in nodes if node.mesh is not None and self.rank in node.mesh]

    def _link(self, localiser: Localiser, node: Node) -> tuple[Instruction, ...]:
        if (localiser, node) not in self.links:
            if localiser.move(node).collective is None:
                localiser.pass_on(node)
                self.links[localiser, node] = ()
            else:
                self.links[localiser, node] = localiser.start([node])
        return self.links[localiser, node]


def _with_frees(steps: Sequence[Step], kept: set[int | None]) -> tuple[Step, ...]:
    """Free each slot after the last instruction that touches it."""
    of_micro = {
        slot
        for micro, instruction, _ in steps
        if micro is not None and not isinstance(instruction, Collect)
        for slot in instruction.writes
    }
    seen: set[tuple[int | None, int | None]] = {(None, slot) for slot in kept}
    found = []
    for micro, instruction, _ in reversed(steps):
        touched = {
            (micro if s in of_micro else None, s) for s in instruction.reads + instruction.writes
        }
        found.append(Step(micro, instruction, tuple(slot for _, slot in touched - seen)))
        seen |= touched
    return tuple(reversed(found))
