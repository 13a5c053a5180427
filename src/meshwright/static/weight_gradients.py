"""Letting the product that makes a weight's gradient write straight into its bucket.

Before:  graph: g = ...; dw = permute(mm(permute(g), x))    accumulate w: dw
After:   graph: g = ...                                     accumulate w: mm(permute(x), g)
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from meshwright.ir import call as calls
from meshwright.ir.call import PERMUTE, VIEWS, Call
from meshwright.ir.node import Node, Value


class Factor(NamedTuple):
    """A matrix, as a value and the views to take of it."""

    root: Value
    views: tuple[Call, ...]


def factors_of(
    gradient: Value, producer: Mapping[Value, Node], shared: Collection[Value]
) -> tuple[Factor, Factor] | None:
    """The two matrices whose product it is. `shared` are the values that have other readers."""
    value, transposed = gradient, False
    while (node := producer.get(value)) and value not in shared and node.call.op == PERMUTE:
        value, transposed = node.inputs[0], transposed ^ (tuple(node.call.args[1]) == (1, 0))
    if node is None or value in shared or node.call.name != "mm":
        return None
    left, right = (_factor(operand, producer, transposed) for operand in node.inputs)
    return (right, left) if transposed else (left, right)


def _factor(matrix: Value, producer: Mapping[Value, Node], transposed: bool) -> Factor:
    """A reshape of something computed stays in the graph, which can lay it out to need no copy."""
    chain, root = [], matrix
    while (node := producer.get(root)) and node.call.op in VIEWS:
        chain.append(node)
        root = node.inputs[0]
    if root in producer:
        kept = next((i for i, node in enumerate(chain) if node.call.op != PERMUTE), len(chain))
        root, chain = chain[kept].outputs[0] if kept < len(chain) else root, chain[:kept]
    views = [node.call for node in reversed(chain)]
    return Factor(root, (*views, *[calls.permute(matrix.type, (1, 0))] * transposed))
