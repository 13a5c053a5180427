"""Micro-batches for a loss that couples all rows, such as a contrastive or a balance loss.

Such a loss needs a few small values of the whole batch before any gradient can be computed. So the
step is cut into two graphs, each of which can run in micro-batches:

    the first pass    runs forward alone, keeps no activation, and gives those values
    the second pass   is the whole step, and reads them as inputs where it would compute them

    Before:  a = f(x);  loss = g(a @ a.T);  da = dg(a);  dw = df(x, da)
    After:   first:  a = f(x)        second:  loss = g(A @ A.T);  dw = df(x, dg(A))

The gradients are exactly those of the whole batch. The price is one more forward pass.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshwright.capture.marks import mesh_of_mark
from meshwright.ir.call import PERMUTE, RESHAPE, VIEWS
from meshwright.ir.graph import Graph, Input, Output
from meshwright.ir.node import Node, Value, producers, run_order
from meshwright.layout.placement import Layout
from meshwright.planner.micro_batches import (
    MicroBatches,
    RowsCoupledError,
    coupled_nodes,
    in_micro_batches,
)
from meshwright.rules.table import rule_or_whole

_SMALL_BYTES = 64 << 20


class TwoPasses(NamedTuple):
    """The results of `first` are inputs of `second`, under the same names."""

    first: Graph
    second: Graph


def in_two_passes(graph: Graph, micro: MicroBatches) -> TwoPasses | None:
    """For a staged graph. None where rows meet inside the network, as under batch norm."""
    nodes, values = coupled_nodes(graph, micro)
    producer = producers(graph.nodes)

    def unviewed(value: Value) -> Value:
        """The backward pass may read another view of the same numbers."""
        node = producer[value]
        return unviewed(node.inputs[0]) if node.call.op in (PERMUTE, RESHAPE) else value

    roots = set(map(unviewed, values))
    names = {
        value: f"coupled value {n}" for n, value in enumerate(v for v in producer if v in roots)
    }
    if not names or not _is_small(graph, nodes, names):
        return None
    first = graph.rebuilt(graph.nodes, (Output("result", name, v) for v, name in names.items()))
    try:
        return TwoPasses(*(in_micro_batches(g, micro) for g in (first, _reading(graph, names))))
    except RowsCoupledError:
        return None


def _is_small(graph: Graph, coupled: Sequence[Node], values: Iterable[Value]) -> bool:
    """Whether every rank can afford the coupled part for the whole batch."""
    weights = graph.computed_from("parameter") - graph.computed_from("batch")
    for node in coupled:
        is_layer = rule_or_whole(node.call).heavy and not weights.isdisjoint(node.inputs)
        if is_layer or mesh_of_mark(node.call):
            return False
    ranks = len({rank for node in graph.nodes if node.mesh for rank in node.mesh.ranks})
    forward = (
        node for node in graph.nodes if node.phase == "forward" and node.call.op not in VIEWS
    )
    activations = sum(value.type.bytes for node in forward for value in node.outputs)
    return sum(value.type.bytes for value in values) <= max(_SMALL_BYTES, activations / ranks / 2)


def _reading(graph: Graph, names: Mapping[Value, str]) -> Graph:
    """The graph with inputs for the named values.

    What then depends on no weight is computed on each stage that reads it, as all such work is.
    """
    sources = {i.value: i for i in graph.inputs if i.kind != "parameter" and i.mark is None}
    inputs = {(i.kind, i.name, i.mesh): i for i in graph.inputs}
    sources |= {value: Input("batch", name, value) for value, name in names.items()}
    producer = producers(graph.nodes)
    learned = {i.value for i in graph.inputs if i.kind == "parameter"}
    nodes: list[Node] = []
    copies: dict[tuple[Value, int], Value] = {}

    def on_stage_of(reader: Node, value: Value) -> Value:
        if (source := sources.get(value)) is not None:
            # The first pass leaves its results whole, and no plan may take them for split.
            mark = Layout.replicated(reader.mesh) if value in names and reader.mesh else None
            fresh = replace(source, value=Value(value.type), mesh=reader.mesh, mark=mark)
            return inputs.setdefault((source.kind, source.name, reader.mesh), fresh).value
        node = producer.get(value)
        if node is None or value in learned or mesh_of_mark(node.call):
            return value
        if (value, reader.stage) not in copies:
            add(replace(node, mesh=reader.mesh, stage=reader.stage), is_copy=True)
        return copies[value, reader.stage]

    def add(node: Node, is_copy: bool = False) -> None:
        reads = tuple(on_stage_of(node, value) for value in node.inputs)
        writes = tuple(Value(v.type) for v in node.outputs) if is_copy else node.outputs
        nodes.append(replace(node, inputs=reads, outputs=writes))
        copies.update({(old, node.stage): new for old, new in zip(node.outputs, writes)})

    for node in graph.nodes:
        if not learned.isdisjoint(node.inputs):
            learned.update(value for value in node.outputs if value not in names)
        add(node)
    return graph.rebuilt(sorted(nodes, key=run_order), inputs=inputs.values())
