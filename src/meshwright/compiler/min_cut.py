"""The fewest bytes that the backward pass can start from, if it repeats what fuses for free.

It is a minimum cut. Each value is an edge whose capacity is its size. The source feeds the results
of operations that are not repeated, and what the backward pass reads drains into the sink. Among
equal cuts, the one nearest the sink repeats least.
"""

import math
from collections.abc import Collection

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from meshwright.compiler.redistributions import Placed
from meshwright.ir.call import CAST, FULL, VIEWS
from meshwright.ir.node import Node, Value, producers
from meshwright.layout.placement import Split

_SOURCE, _SINK = 0, 1
_UNCUTTABLE = 1 << 30


def is_free(node: Node) -> bool:
    """Whether a compiler can fold the operation into the one that reads it."""
    call = node.call
    if call.op in (*VIEWS, CAST, FULL) or call.name == "arange":
        return True
    return call.op.startswith("aten.") and torch.Tag.pointwise in getattr(call.target, "tags", ())


def compared_exactly(placed: Placed) -> set[Value]:
    """The backward of a maximum looks for its very bits, which computing again may not give."""
    producer, found = producers(placed.nodes), set()
    for node in placed.nodes:
        for value in (
            node.inputs if node.phase == "backward" and node.call.name in ("eq", "ne") else ()
        ):
            while value in producer and producer[value].call.op in (*VIEWS, CAST):
                value = producer[value].inputs[0]
            if value.type.dtype.is_floating_point:
                found.add(value)
    return found


def cheapest_to_keep(
    placed: Placed, repeatable: Collection[Node], forced: Collection[Value]
) -> set[Value]:
    """`forced` are values that may be kept, and may not be computed again."""
    forward = [node for node in placed.nodes if node.phase == "forward"]
    values = [value for node in forward for value in node.outputs]
    enters = {value: 2 + 2 * number for number, value in enumerate(values)}
    sizes = [_bytes_on_a_rank(placed, value) for value in values]
    unit = max(sum(sizes) / (_UNCUTTABLE / 4), 1)
    edges = {(at, at + 1): math.ceil(size / unit) for at, size in zip(enters.values(), sizes)}
    for node in forward:
        for value in node.outputs:
            if node not in repeatable or value in forced:
                edges[_SOURCE, enters[value]] = _UNCUTTABLE
                continue
            if node.call.op in VIEWS:  # keeping a view keeps all that it is a view of
                edges[enters[value], enters[value] + 1] = _UNCUTTABLE
            for operand in filter(enters.__contains__, node.inputs):
                edges[enters[operand] + 1, enters[value]] = _UNCUTTABLE
    for node in (node for node in placed.nodes if node.phase == "backward"):
        for operand in filter(enters.__contains__, node.inputs):
            edges[enters[operand] + 1, _SINK] = _UNCUTTABLE
    if not edges:
        return set()

    count, ends = 2 + 2 * len(values), np.array(list(edges), np.int32).T
    capacity = csr_array((np.array(list(edges.values()), np.int32), tuple(ends)), (count, count))
    room = (capacity - maximum_flow(capacity, _SOURCE, _SINK).flow) > 0
    drains = set(breadth_first_order(room.T, _SINK, return_predecessors=False).tolist())
    return {value for value, at in enters.items() if at not in drains}


def _bytes_on_a_rank(placed: Placed, value: Value) -> float:
    """As if every split were even, so that all ranks decide alike."""
    layout = placed.layouts[value]
    ranks = math.prod(layout.mesh.shape[axis] for axis in layout.axes(Split))
    return (
        value.type.bytes / ranks / (placed.micro_batches if isinstance(value.micro, Split) else 1)
    )
