"""Letting the product that makes a weight's gradient write straight into its bucket.

Before:  graph: g = ...; dw = permute(mm(permute(g), x))    accumulate w: dw
After:   graph: g = ...                                     accumulate w: mm(permute(x), g)
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from meshwright.ir import call as calls
from meshwright.ir.call import PERMUTE, VIEWS, Call, TensorType
from meshwright.ir.experts import GROUPED_OUTER
from meshwright.ir.node import Node, Value


class _Factor(NamedTuple):
    """A matrix, as a value and the views to take of it."""

    root: Value
    views: tuple[Call, ...]


class Term(NamedTuple):
    """The values that an `Accumulate` reads, and its fields that say what it makes of them."""

    operands: tuple[Value, ...]
    fields: dict[str, Any]


def term_of(
    gradient: Value, producer: Mapping[Value, Node], shared: Collection[Value]
) -> Term | None:
    """For a product, or the rows of an embedding. `shared` values have other readers."""
    node = producer.get(gradient)
    if node is not None and gradient not in shared and node.call.name == "lookup_backward":
        return Term(node.inputs, {"lookup": node.call})
    value, dims = gradient, tuple(range(len(gradient.shape)))
    while (node := producer.get(value)) and value not in shared and node.call.op == PERMUTE:
        value, dims = node.inputs[0], tuple(node.call.args[1][dim] for dim in dims)
    transposed = dims != tuple(sorted(dims))
    if node is not None and value not in shared and node.call.op == GROUPED_OUTER and not dims[0]:
        lefts, rights = (node.inputs[side::3] for side in (transposed, not transposed))
        operands = tuple(v for each in zip(lefts, rights, node.inputs[2::3]) for v in each)
        shape = (gradient.shape[1], sum(each.shape[0] for each in lefts))
        return Term(operands, {"grouped": True, "left": TensorType(shape, gradient.type.dtype)})
    if node is None or value in shared or node.call.name != "mm":
        return None
    left, right = (_factor(operand, producer, transposed) for operand in node.inputs)
    left, right = (right, left) if transposed else (left, right)
    matrix = left.views[-1].outputs[0] if left.views else left.root.type
    return Term((left.root, right.root), {"views": (left.views, right.views), "left": matrix})


def _factor(matrix: Value, producer: Mapping[Value, Node], transposed: bool) -> _Factor:
    """A reshape of something computed stays in the graph, which can lay it out to need no copy."""
    chain, root = [], matrix
    while (node := producer.get(root)) and node.call.op in VIEWS:
        chain.append(node)
        root = node.inputs[0]
    if root in producer:
        kept = next((i for i, node in enumerate(chain) if node.call.op != PERMUTE), len(chain))
        root, chain = chain[kept].outputs[0] if kept < len(chain) else root, chain[:kept]
    views = [node.call for node in reversed(chain)]
    return _Factor(root, (*views, *[calls.permute(matrix.type, (1, 0))] * transposed))
