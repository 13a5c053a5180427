"""From a Graph and its Plan to the Program of each rank. This module lists the passes, in order.

The passes work on the global graph, so all ranks decide alike. Then each stage's work is laid on
the pipeline's timeline, and each rank takes its part of that.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from meshwright.backends.registry import backend_of
from meshwright.compiler import passes
from meshwright.compiler.context import key_axes, over_heads, with_key_blocks
from meshwright.compiler.expert_dispatch import with_dispatch
from meshwright.compiler.fp8_products import fp8_weights, with_fp8_products
from meshwright.compiler.host_masks import HostMask, host_input, with_host_masks
from meshwright.compiler.lowering import Lowering, Shared, Uses
from meshwright.compiler.offloading import check_has_blocks, with_offloading
from meshwright.compiler.redistributions import (
    EXCHANGE,
    IN_BLOCKS,
    ROUTE,
    Placed,
    hop_of,
    is_transfer,
    with_layouts,
)
from meshwright.compiler.row_loops import with_row_loops
from meshwright.compiler.segments import rounds
from meshwright.compiler.weight_traffic import with_weight_traffic
from meshwright.compiler.whole_micro_batches import AXIS, Portion, with_portion
from meshwright.ir.graph import Graph, blocks_of
from meshwright.ir.kernels import COLLECT
from meshwright.ir.node import Node, Phase, Value
from meshwright.layout import cuts
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Split
from meshwright.planner.boundaries import has_blocks
from meshwright.planner.plan import Plan
from meshwright.program import schedules
from meshwright.program.program import Collect, Instruction, Port, Program, Step, Wait
from meshwright.program.schedules import Action
from meshwright.runtime.buckets import Bucket
from meshwright.strategy import Strategy

Place = tuple[Phase, int]
"""A phase and a stage."""
_ONCE = ("before", "after")


def partition(
    graph: Graph,
    plan: Plan,
    stages: int,
    buckets: Sequence[Bucket],
    strategy: Strategy,
    device: str,
    rank: int,
) -> Program:
    return Partitioner(graph, plan, stages, strategy, device, graph).program(buckets, rank)


def _after_passes(
    placed: Placed, captured: Graph, stages: int, strategy: Strategy, device: str
) -> Placed:
    """The order of the passes is this function."""
    placed = with_row_loops(placed, backend_of(device))
    placed = passes.recompute(placed, strategy.recompute)
    if strategy.compile:
        placed = passes.keep_less(placed)
    if strategy.precision == "fp8":
        placed = with_fp8_products(placed, fp8_weights(captured))
    if strategy.bitwise and strategy.compile:
        placed = passes.weight_gradients_last(placed)
    if stages > 1 and schedules.splits_backward(strategy):
        placed = passes.defer_weight_gradients(placed, strategy.bitwise and strategy.compile)
    return with_dispatch(with_key_blocks(placed), backend_of(device).dispatch_parts)


def _fusion_rule(captured: Graph, strategy: Strategy) -> Callable[[Node], bool]:
    """Which nodes may be compiled. In a bitwise run, those that no pipeline would cut apart."""
    if not strategy.bitwise:
        return lambda node: True
    keeps_blocks_whole = has_blocks(captured)
    return lambda node: keeps_blocks_whole and bool(node.origin.block)


def _place(node: Node) -> Place:
    return node.phase, node.stage


_Event = tuple[Action, Node | None, bool]
"""An action's work, or else one of its transfers, with whether that is awaited or begun."""


class Partitioner:
    """All that the ranks' Programs have in common.

    Args:
        device: The type of the ranks' devices.
        captured: The whole step, as it was before it got stages and micro-batches.
        after: A pass that runs first, and whose results are inputs of this graph.
    """

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        stages: int,
        strategy: Strategy,
        device: str,
        captured: Graph,
        after: "Partitioner | None" = None,
    ) -> None:
        self._after = after
        if strategy.context_exchange == "all_to_all":
            plan = over_heads(graph, plan)
        self._offloads = strategy.offload_activations and any(
            output.kind == "gradient" for output in graph.outputs
        )
        if self._offloads:
            check_has_blocks(captured)
        self._mesh, self._is_bitwise = plan.mesh, strategy.bitwise
        self.fuses = _fusion_rule(captured, strategy)
        placed = with_layouts(graph, plan, AXIS if strategy.bitwise else "")
        placed = _after_passes(placed, captured, stages, strategy, device)
        self.host_masks: dict[str, HostMask] = {}
        # A CUDA graph would replay the kernels that the host chose for an earlier batch.
        if backend_of(device).is_asynchronous and not strategy.cuda_graphs:
            placed, self.host_masks = with_host_masks(placed)
        self.placed = placed
        self.uses, self._meshes = Uses(placed), {node.mesh for node in graph.nodes}
        where: dict[Value, Place] = {v: _place(n) for n in placed.nodes for v in n.outputs}
        self.work: dict[Place, list[Node]] = {}
        self.collects: dict[Place, list[Node]] = {}
        self._transfers: dict[Place, list[Node]] = {}
        self._arrivals: dict[Value, Place] = {}
        self._needs: dict[Place, set[Place]] = {}
        for node in (node for node in placed.nodes if node not in self.uses.lazy):
            here = _place(node)
            if node.call.op == COLLECT:
                here = where[node.outputs[0]] = where[node.inputs[0]]
                self.collects.setdefault(here, []).append(node)
            elif is_transfer(node):
                self._transfers.setdefault(here, []).append(node)
            else:
                self.work.setdefault(here, []).append(node)
            sources = {where[value] for value in self.uses.lazy.roots(node) if value in where}
            self._needs.setdefault(here, set()).update(sources - {here})
            self._arrivals.update(dict.fromkeys(node.inputs, here))
        both = (*self.work.items(), *self.collects.items())
        self._places = {(here, node.mesh) for here, nodes in both for node in nodes}
        self._axes = frozenset(_axes_in_use(placed))
        if strategy.bitwise and AXIS in plan.mesh.names:
            self._axes |= {(plan.mesh, plan.mesh.names.index(AXIS))}
        self.models = _like_micro_batches(placed)
        self._begins = self._timeline(schedules.lanes(strategy, stages))

    def program(self, buckets: Sequence[Bucket], rank: int, unsharded: bool = False) -> Program:
        """With `unsharded`, what ZeRO shards stays whole from one micro-batch to the next."""
        program = self._unfreed(buckets, rank, unsharded, slots := itertools.count())
        kept = {port.slot for port in program.outputs}
        steps = with_offloading(program.steps, kept, slots) if self._offloads else program.steps
        return replace(program, steps=_with_frees(steps, kept))

    def portion(self, rank: int) -> Portion:
        """The micro-batches that a rank runs. Only in a bitwise run are they not all."""
        count = self.placed.micro_batches
        return (
            Portion.of(count, self._mesh, rank) if self._is_bitwise else Portion(count, 0, (rank,))
        )

    def _unfreed(
        self, buckets: Sequence[Bucket], rank: int, unsharded: bool, slots: Iterator[int]
    ) -> Program:
        first = Program(rank, (), (), (), frozenset())
        if self._after is not None:
            first = self._after._unfreed(buckets, rank, unsharded, slots)  # noqa: SLF001
        builder = _Builder(self, rank, slots)
        inputs = builder.input_ports({port.name: port.slot for port in first.outputs})
        actions = [builder.steps(*event) for event in self._events(rank)]
        trained = frozenset(o.name for o in self.placed.outputs if o.kind == "gradient")
        steps = with_weight_traffic(actions, buckets, trained, self._meshes, unsharded)
        if self._is_bitwise:
            steps = with_portion(steps, builder.collects, builder.portion, slots)
        outputs, axes = builder.output_ports(), first.axes | self._axes
        return Program(rank, first.inputs + inputs, (*first.steps, *steps), outputs, axes)

    def _timeline(self, lanes: list[list[Action]]) -> dict[Action, int]:
        count, known = self.portion(self._mesh.ranks[0]).size, self._needs
        lanes = [
            [t for t in lane if t[:2] in known and t.micro is not None and t.micro < count]
            for lane in lanes
        ]
        first, last = ([Action(*p, None) for p in known if p[0] == phase] for phase in _ONCE)

        def needs(action: Action) -> list[Action]:
            return [Action(*p, action.micro) for p in known[action[:2]] if p[0] not in _ONCE]

        middle = schedules.timeline(lanes, needs)
        end = max(middle.values(), default=0) + 1
        begins = {action: i - len(first) for i, action in enumerate(first)} | middle
        return begins | {action: end + i for i, action in enumerate(sorted(last))}

    def _events(self, rank: int) -> list[_Event]:
        """Those that concern this rank, in the order of the timeline that all ranks share."""
        working = {here for here, mesh in self._places if mesh and rank in mesh}
        links = {
            here: [
                n for n in nodes if rank in hop_of(n).source.mesh or rank in hop_of(n).target.mesh
            ]
            for here, nodes in self._transfers.items()
        }
        # Within a tick: begin transfers, await what is needed, work, and see off what was sent.
        events: list[tuple[int, int, Action, Node | None]] = []
        for action, tick in self._begins.items():
            if action[:2] in working:
                events.append((tick, 2, action, None))
            for node in links.get(action[:2], ()):
                target = self._arrivals[node.outputs[0]]
                micro = None if target[0] in _ONCE else action.micro or 0
                due = self._begins[Action(*target, micro)]
                receiving = rank in hop_of(node).target.mesh
                events += [(tick + 1, 0, action, node), (due, 1 if receiving else 3, action, node)]
        events.sort(key=lambda event: event[:2])
        return [(action, link, kind > 0) for _, kind, action, link in events]


def _axes_in_use(placed: Placed) -> Iterator[tuple[Mesh, int]]:
    for node in placed.nodes:
        if node.call.op == ROUTE:
            yield placed.layouts[node.inputs[0]].mesh, node.call.args[1]
        elif node.call.op == EXCHANGE and (axis := hop_of(node).axis) is not None:
            yield hop_of(node).source.mesh, axis
        elif node.call.op in IN_BLOCKS.values():
            layouts = [placed.layouts[value] for value in node.inputs]
            yield from ((layouts[0].mesh, axis) for axis in key_axes(node.call, layouts))


def _like_micro_batches(placed: Placed) -> list[int]:
    """For each micro-batch, the first whose rows fall on the ranks as its own do."""
    patterns = {
        (value.micro.cut, other.cut, ranks)
        for value, layout in placed.layouts.items()
        if isinstance(value.micro, Split)
        for other, ranks in ((value.micro, 0), *zip(layout.placements, layout.mesh.shape))
        if isinstance(other, Split) and other.dim == value.micro.dim
    }

    def likeness(micro: int) -> Iterator[Hashable]:
        for cut, other, ranks in patterns:
            size = math.lcm(cuts.period(cut), cuts.period(other))
            below = cuts.counter(cuts.held(cut, size, micro))
            yield tuple(cuts.count(cuts.held((segment,), segment[0], micro)) for segment in cut)
            for index in range(ranks):
                yield cuts.merged((below(a), below(b)) for a, b in cuts.held(other, size, index))

    first: dict[Hashable, int] = {}
    return [first.setdefault(tuple(likeness(i)), i) for i in range(placed.micro_batches)]


class _Builder:
    """One rank's instructions. Micro-batches that are alike share theirs."""

    def __init__(self, common: Partitioner, rank: int, slots: Iterator[int]) -> None:
        self.common, self.placed, self.rank = common, common.placed, rank
        self.shared = Shared(common.placed, common.uses, rank, slots, common.fuses)
        self.portion, self.collects = common.portion(rank), dict[Collect, Node]()
        self.lowerings = {m: Lowering(self.shared, m) for m in (None, *set(common.models))}
        self.bodies: dict[tuple[Lowering, Place], list[Instruction]] = {}
        self.links: dict[tuple[Lowering, Node], tuple[Instruction, ...]] = {}

    def input_ports(self, computed: Mapping[str, Any]) -> tuple[Port, ...]:
        """`computed` has the slots of an earlier pass's results, which are whole on every rank."""
        ports = []
        for source in self.placed.inputs:
            if source.kind == "batch" and source.name in computed:
                assert not self.placed.layouts[source.value].axes(Split)
                self.shared.slots[source.value] = (computed[source.name],)
            elif source.kind != "parameter":
                layout, slot, recipe = self.placed.layouts[source.value], None, None
                if self.rank in layout.mesh:
                    (slot,) = self.shared.slots[source.value] = self.shared.fresh()
                if self.rank in layout.mesh and source.kind == "host":
                    recipe = host_input(self.common.host_masks[source.name], self.placed, self.rank)
                port = Port(source.kind, source.name, source.value.type, layout, slot, recipe)
                ports.append(port)
        return tuple(ports)

    def output_ports(self) -> tuple[Port, ...]:
        return tuple(
            Port(
                o.kind,
                o.name,
                o.value.type,
                self.placed.layouts[o.value],
                self.shared.slots[o.value][0],
            )
            for o in self.placed.outputs
            if o.kind != "gradient"
        )

    def steps(self, action: Action, link: Node | None, awaits: bool) -> list[Step]:
        is_whole = action.micro is None or self.placed.micro_batches == 1
        micro = None if is_whole else self.portion.micro_batch(action.micro or 0)
        lowering = self.lowerings[None if micro is None else self.common.models[micro]]
        if link is None:
            return [Step(micro, each) for each in self._body(lowering, action[:2])]
        return [Step(micro, each) for each in self._link(lowering, link)[awaits : 1 + awaits]]

    def _body(self, lowering: Lowering, here: Place) -> list[Instruction]:
        if (lowering, here) not in self.bodies:
            work = self._mine(self.common.work.get(here, []))
            blocks = [(b.name, rounds(b.nodes, self.shared.lazy)) for b in blocks_of(work)]
            body = lowering.body(blocks)
            for node in self._mine(self.common.collects.get(here, [])):
                body.append(collect := lowering.collect(node))
                self.collects[collect] = node
            self.bodies[lowering, here] = body
        return self.bodies[lowering, here]

    def _mine(self, nodes: list[Node]) -> list[Node]:
        return [node for node in nodes if node.mesh is not None and self.rank in node.mesh]

    def _link(self, lowering: Lowering, node: Node) -> tuple[Instruction, ...]:
        if (lowering, node) not in self.links:
            if lowering.move(node).collective is None:
                lowering.pass_on(node)
                self.links[lowering, node] = ()
            else:
                self.links[lowering, node] = lowering.start([node])
        return self.links[lowering, node]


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
        if isinstance(instruction, Wait):  # What was offloaded comes back to the slot that it left.
            seen.difference_update((micro, slot) for slot in instruction.writes)
    return tuple(reversed(found))
