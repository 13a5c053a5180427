"""Making a Graph compute the same bits wherever a pipeline cuts it.

A tensor that is sent to another stage arrives contiguous, and kernels round by how their operands
lie. So all that could be sent is made contiguous, sent or not. What depends on no weight is
computed again on each stage that reads it, so it is taken out of the block that computed it first.

Before:  block 0: m = mask(ids); y = permute(f(x, m))     block 1: g(y, m)
After:   m = mask(ids)     block 0: y = clone(permute(f(x, m)))     block 1: g(y, m)
"""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch

from meshwright.capture.captured import LOSS_SCALE
from meshwright.ir.call import FIRST, Call
from meshwright.ir.graph import Graph
from meshwright.ir.node import Node, Value, consumers, depending_on, needed_for


def has_blocks(graph: Graph) -> bool:
    """Without several, a stage may begin at any module with weights."""
    return len({node.origin.block for node in graph.nodes} - {""}) > 1


def with_fixed_boundaries(graph: Graph) -> Graph:
    part: Callable[[Node], Hashable] = (
        (lambda node: node.origin.block)
        if has_blocks(graph)
        else (lambda node: node.origin.position)
    )
    readers, learned = consumers(graph.nodes), graph.computed_from("parameter")
    carrying = depending_on((i.value for i in graph.inputs if i.name == LOSS_SCALE), graph.nodes)
    flowing = (learned & graph.computed_from("batch")) | carrying

    def leaves(node: Node, value: Value) -> bool:
        return any(part(reader) != part(node) for reader in readers.get(value, ()))

    weightless = [
        n for n in graph.nodes if n.outputs[0] not in learned and n.outputs[0] not in carrying
    ]
    shared = (v for n in weightless if n.origin.block for v in n.outputs if leaves(n, v))
    early = dict.fromkeys(n for n in needed_for(shared, weightless) if n.phase == "forward")
    nodes = [replace(node, origin=replace(node.origin, block="")) for node in early]
    dense: dict[Value, Value] = {}
    for node in (node for node in graph.nodes if node not in early):
        nodes.append(node := replace(node, inputs=tuple(dense.get(v, v) for v in node.inputs)))
        for value in node.outputs:
            if value in flowing and value.shape and leaves(node, value):
                options = {"memory_format": torch.contiguous_format}
                call = Call("aten.clone.default", (FIRST,), options, (value.type,), (value.type,))
                nodes.append(node.beside(call, [value]))
                dense[value] = nodes[-1].outputs[0]
    return graph.rebuilt(nodes, graph.outputs)
