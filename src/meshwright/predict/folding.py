"""Shortens a Graph, so that it is quick to plan: of equal blocks in a row, it keeps the ends.

Before:  embed  0  1  2  3  4  head  ...  4' 3' 2' 1' 0'    (n' is the backward pass of n)
After:   embed  0           4  head  ...  4'          0'
"""

from dataclasses import replace
from itertools import groupby

from meshwright.ir.graph import Graph
from meshwright.ir.node import Node, Value, structure


def folded(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """The graph, and for each block that it lacks, the one that is like it.

    Blocks stay where anything but their neighbours reads them, as a U-Net's skips do.
    """
    blocks: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if node.origin.block:
            blocks.setdefault(node.origin.block, []).append(node)
    stand_ins: dict[str, str] = {}
    renamed: dict[Value, Value] = {}
    for _, group in groupby(blocks, lambda name: structure(blocks[name])):
        names = list(group)
        if len(names) < 3:
            continue
        inner = {value for name in names[1:-1] for node in blocks[name] for value in node.outputs}
        # Each end reads, in place of its dropped neighbour, what the far dropped block read.
        bridges = {
            value: twin
            for end, far in ((names[-1], names[1]), (names[0], names[-2]))
            for node, other in zip(blocks[end], blocks[far])
            for value, twin in zip(node.inputs, other.inputs)
            if value in inner
        }
        others = (node for node in graph.nodes if node.origin.block not in names)
        if inner.isdisjoint(bridges.values()) and all(inner.isdisjoint(n.inputs) for n in others):
            renamed |= bridges
            stand_ins |= dict.fromkeys(names[1:-1], names[-1])
    dropped = {value for name in stand_ins for node in blocks[name] for value in node.outputs}
    nodes = [
        replace(node, inputs=tuple(renamed.get(value, value) for value in node.inputs))
        for node in graph.nodes
        if node.origin.block not in stand_ins
    ]
    return graph.rebuilt(nodes, (o for o in graph.outputs if o.value not in dropped)), stand_ins
