"""Dropping a `cat` that puts a tensor's slices back together, which would hide its split."""

from dataclasses import replace

from meshwright.ir import call as calls
from meshwright.ir.call import RESHAPE, SLICE
from meshwright.ir.graph import Graph
from meshwright.ir.node import Node, Value, producers


def without_joined_slices(graph: Graph) -> Graph:
    """Vision-language models hand on their images' features as a list, and then join them.

    Before:  y = cat([reshape(slice(x, 0, 1)), reshape(slice(x, 1, 2))])
    After:   y = reshape(x)
    """
    producer, changed = producers(graph.nodes), {}
    for node in graph.nodes:
        if node.call.name == "cat" and (whole := _whole(node, producer)):
            call = calls.reshape(whole.type, node.outputs[0].shape)
            changed[node] = producer[node.outputs[0]] = replace(node, call=call, inputs=(whole,))
    return graph.rebuilt([changed.get(node, node) for node in graph.nodes]) if changed else graph


def _whole(cat: Node, producer: dict[Value, Node]) -> Value | None:
    """Along dimension 0 the elements keep their order, so the parts may have been reshaped."""
    dim, sources, reached = cat.call.args[1], set(), 0
    for part in cat.inputs:
        node = producer.get(part)
        while dim == 0 and node is not None and node.call.op == RESHAPE:
            node = producer.get(node.inputs[0])
        if node is None or node.call.op != SLICE:
            return None
        _, along, start, stop, step = node.call.args
        if (along, start, step) != (dim, reached, 1):
            return None
        reached = stop
        sources.add(node.inputs[0])
    whole = sources.pop()
    return whole if not sources and whole.shape[dim] == reached else None
