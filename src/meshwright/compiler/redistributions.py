"""Writing a Plan's conversions into the graph, so that every value has exactly one layout.

A hop that communicates becomes three nodes: `pack` cuts out the pieces, `exchange` moves them and
`unpack` joins them. Pack and unpack are compiled together with the computation beside them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from meshwright.ir import call as calls
from meshwright.ir.graph import Graph, Input, Output
from meshwright.ir.kernels import SELECT
from meshwright.ir.node import Node, Origin, Value, run_order
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout
from meshwright.layout.routes import Hop, route
from meshwright.planner import parameter_meshes
from meshwright.planner.axis import CONTEXT_AXIS
from meshwright.planner.plan import Plan

PACK, EXCHANGE, UNPACK, RELOCATE = "hop.pack", "hop.exchange", "hop.unpack", "hop.relocate"
ROUTE, DISPATCH, COMBINE = "rows.route", "rows.dispatch", "rows.combine"
EXCHANGES = (EXCHANGE, ROUTE, DISPATCH, COMBINE)
LOOP = "rows.loop"
IN_BLOCKS = {"mw.attention": "keys.attention", "mw.attention_backward": "keys.attention_backward"}
"""What attention becomes where a rank holds only some of its keys."""


class RowsSent(NamedTuple):
    """The rows that come to a rank for one of the `parts` of its experts, which `ends` counts."""

    ends: Value
    parts: int


@dataclass(frozen=True, eq=False)
class Placed:
    """A graph whose values have layouts. It is still the same for all ranks.

    A rank's rows of the `routed` values are those that were sent to its experts. The values
    `on_host` are in the host's memory, whatever the device.
    """

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    layouts: dict[Value, Layout]
    micro_batches: int
    routed: Mapping[Value, RowsSent] = field(default_factory=dict)
    on_host: frozenset[Value] = frozenset()


def hop_of(node: Node) -> Hop:
    return node.call.args[1]


def is_transfer(node: Node) -> bool:
    """Whether this exchange goes between two meshes, and so belongs to neither's stage."""
    return node.call.op == EXCHANGE and hop_of(node).axis is None


def with_layouts(graph: Graph, plan: Plan, idle_axis: str = "") -> Placed:
    """Along `idle_axis`, each rank's whole gradients are its terms of the sums."""
    return _Placer(graph, plan, idle_axis).placed()


class _Placer:
    def __init__(self, graph: Graph, plan: Plan, idle_axis: str) -> None:
        self.graph, self.plan, self.idle_axis = graph, plan, idle_axis
        self.layouts = {source.value: layout for source, layout in zip(graph.inputs, plan.inputs)}
        self.nodes: list[Node] = []
        self.producer: dict[Value, Node] = {}
        self.converted: dict[tuple[Value, Layout, str], Value] = {}
        self.stage_on: dict[Mesh | None, int] = {}
        for node in graph.nodes:
            self.stage_on.setdefault(node.mesh, node.stage)
        self.end = max((node.stage for node in graph.nodes), default=0) + 1

    def placed(self) -> Placed:
        gradients: dict[Value, list[Output]] = {}
        for output in self.graph.outputs:
            if output.kind == "gradient":
                gradients.setdefault(output.value, []).append(output)
        for node, operation in zip(self.graph.nodes, self.plan.operations):
            inputs = tuple(self._as(v, at, node) for v, at in zip(node.inputs, operation.inputs))
            self._add(node if inputs == node.inputs else replace(node, inputs=inputs))
            self.layouts.update(zip(node.outputs, operation.outputs))
            for output in (o for value in node.outputs for o in gradients.get(value, ())):
                self._delivered(output)  # converted here, and not after the whole backward pass
        outputs = tuple(replace(o, value=self._delivered(o)) for o in self.graph.outputs)
        nodes = tuple(sorted(self.nodes, key=run_order))
        return Placed(self.graph.inputs, nodes, outputs, self.layouts, self.graph.micro_batches)

    def _add(self, node: Node) -> Value:
        self.nodes.append(node)
        self.producer.update(dict.fromkeys(node.outputs, node))
        return node.outputs[0]

    def _delivered(self, output: Output) -> Value:
        """A gradient in the layout of its bucket; anything else whole, on every rank."""
        value = output.value
        maker = self._maker(value)
        mesh = self.layouts[value].mesh
        if output.kind == "gradient":
            wanted = parameter_meshes.seen_from(
                self.plan.parameters[output.name].gradient, mesh, output.name
            )
            if self.idle_axis in mesh.names:
                wanted = wanted.along(mesh.names.index(self.idle_axis), REPLICATED)
            return self._as(value, wanted, maker)
        last = replace(maker, phase="after", origin=replace(maker.origin, block=""))
        value = self._as(value, self.layouts[value].reduced(), last)
        everywhere = Layout.replicated(self.plan.mesh)
        if mesh == self.plan.mesh:
            return self._as(value, everywhere, last)
        (hop,) = route(self.layouts[value], everywhere)
        return self._hop(value, hop, last, replace(last, mesh=self.plan.mesh, stage=self.end))

    def _maker(self, value: Value) -> Node:
        """A node at the place where the value is made. Inputs are there before the step."""
        if value in self.producer:
            return self.producer[value]
        mesh, nothing = self.layouts[value].mesh, calls.full(value.type, 0)
        return Node(
            nothing, (), (), Origin(), "before", mesh, self.stage_on.get(mesh, self.end + 1)
        )

    def _scope(self, node: Node) -> str:
        once = node.phase in ("before", "after") and self.graph.micro_batches > 1
        return node.phase if once else "each"

    def _as(self, value: Value, target: Layout, reader: Node) -> Value:
        """Each conversion is made once, beside its first reader if that is on the right mesh."""
        if self.layouts[value] == target:
            return value
        if reader.call.op == SELECT:
            reader, maker = replace(reader, phase="before"), self._maker(value)
            if value in self.producer and maker.stage > reader.stage:  # a gradient that goes back
                reader = replace(reader, stage=self.end + reader.stage)
        elif value in self.producer and self._scope(self.producer[value]) != self._scope(reader):
            maker = self.producer[value]
            reader = maker if maker.mesh == reader.mesh or maker.phase != "before" else reader
        original, scope = value, self._scope(reader)
        for hop in route(self.layouts[value], target):
            if hop.kind == "all_gather" and hop.source.mesh.names[hop.axis or 0] == CONTEXT_AXIS:
                scope = reader.phase  # whole sequences are gathered again, and not kept
            key = (original, hop.target, scope)
            if key not in self.converted:
                source = reader if hop.source.mesh == reader.mesh else self._maker(value)
                self.converted[key] = self._hop(value, hop, source, reader)
            value = self.converted[key]
        return value

    def _hop(self, value: Value, hop: Hop, source: Node, reader: Node) -> Value:
        steps = [(PACK, source), (EXCHANGE, source), (UNPACK, source)]
        if hop.kind in ("slice", "keep_one"):
            steps = [(RELOCATE, source)]
        elif hop.axis is None:
            steps[2] = (UNPACK, reader)
        # The line that made a partial or split value says more than the one that reads it.
        cause = self._maker(value).origin if value in self.producer else reader.origin
        for op, beside in steps:
            result = Value(value.type, value.micro)
            self.layouts[result] = hop.source if op == PACK else hop.target
            origin = replace(cause, block=beside.origin.block, position=beside.origin.position)
            call = calls.identity(op, value.type, hop)
            value = self._add(
                replace(beside, call=call, inputs=(value,), outputs=(result,), origin=origin)
            )
        return value
