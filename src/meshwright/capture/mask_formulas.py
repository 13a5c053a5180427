"""Giving attention its mask as a formula of small tensors, so that the mask itself is never stored.

    Before:  m = and(le(key, query), eq(of_query, of_key));  out = attention(q, k, v, m)
    After:   s = mask_spans(factors, formula)
             out = attention(q, k, v, (formula, band, s, *factors))

The factors are `key`, `query`, `of_query` and `of_key`. No kind of mask is recognised: the formula
is whatever elementwise work made it, and a mask that came whole is its own only factor.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from meshwright.capture.mask_bands import band_of
from meshwright.ir import masks
from meshwright.ir.call import EXPAND, RESHAPE, Call, Operand, TensorType
from meshwright.ir.graph import Graph
from meshwright.ir.node import Node, Value, producers
from meshwright.rules.table import is_elementwise

_MOST_STEPS = 32


class Formula(NamedTuple):
    text: str
    factors: tuple[Value, ...]


def with_mask_formulas(graph: Graph) -> Graph:
    producer = producers(graph.nodes)
    position = {node: number for number, node in enumerate(graph.nodes)}
    spans: dict[Formula, Value] = {}
    following: dict[Node | None, list[Node]] = {}
    rewritten: dict[Node, Node] = {}
    for node in graph.nodes:
        call = node.call
        if call.op not in ("mw.attention", "mw.attention_backward") or call.args[-3] is None:
            continue
        formula = formula_of_mask(node.inputs[-1], producer)
        shape = torch.broadcast_shapes((1, 1, 1, 1), *(x.shape for x in formula.factors))
        if shape[3] <= 1 or 0 in shape:
            continue
        if formula not in spans:
            makers = (producer[x] for x in formula.factors if x in producer)
            last = max(makers, key=position.__getitem__, default=None)
            made = _spans(formula, tuple(shape), last)
            following.setdefault(last, []).append(made)
            spans[formula] = made.outputs[0]
        inputs = (*node.inputs[:-1], spans[formula], *formula.factors)
        band = band_of(node.inputs[-1], producer)
        mask = (formula.text, band, *map(Operand, range(len(node.inputs) - 1, len(inputs))))
        args, types = (*call.args[:-3], mask, *call.args[-2:]), tuple(v.type for v in inputs)
        rewritten[node] = replace(node, call=replace(call, args=args, inputs=types), inputs=inputs)
    if not rewritten:
        return graph
    nodes = following.get(None, [])
    for node in graph.nodes:
        nodes += [rewritten.get(node, node), *following.get(node, ())]
    return graph.rebuilt(nodes)


def _spans(formula: Formula, shape: tuple[int, ...], beside: Node | None) -> Node:
    factors, result = formula.factors, TensorType((*shape[:3], 3), torch.int32)
    args = (tuple(map(Operand, range(len(factors)))), formula.text)
    call = Call(masks.SPANS, args, {}, tuple(x.type for x in factors), (result,))
    return beside.beside(call, factors) if beside else Node(call, factors, (Value(result),))


def _is_square(value: Value) -> bool:
    """Whether it has an element for each query and key."""
    return len(value.shape) > 1 and min(value.shape[-2:]) > 1


def _only_broadcasts(node: Node) -> bool:
    if node.call.op not in (EXPAND, RESHAPE) or not (shape := node.inputs[0].shape):
        return False
    ones = (1,) * (len(node.outputs[0].shape) - len(shape))
    return node.call.op == EXPAND or node.outputs[0].shape == (*ones, *shape)


def _is_step(node: Node) -> bool:
    call = node.call
    has_numbers = all(isinstance(item, Operand | int | float | None) for item in call.args)
    is_plain = has_numbers and call.kwargs.keys() <= {"dtype"} and len(node.outputs) == 1
    return is_plain and is_elementwise(call) and _is_square(node.outputs[0])


def formula_of_mask(mask: Value, producer: Mapping[Value, Node]) -> Formula:
    def source(value: Value) -> Value:
        while value in producer and _only_broadcasts(producer[value]):
            value = producer[value].inputs[0]
        return value

    factors: list[Value] = []
    steps: dict[Value, Node] = {}

    def visit(value: Value, depth: int) -> None:
        if value in steps or value in factors:
            return
        if depth < _MOST_STEPS and value in producer and _is_step(producer[value]):
            for operand in producer[value].inputs:
                visit(source(operand), depth + 1)
            steps[value] = producer[value]
        else:
            factors.append(value)

    visit(mask := source(mask), 0)
    if len(steps) > _MOST_STEPS or any(map(_is_square, factors)):
        return Formula(masks.formula_of([]), (mask,))
    numbers = {value: number for number, value in enumerate((*factors, *steps))}

    def argument(node: Node, item: Any) -> Any:
        return [numbers[source(node.inputs[item.index])]] if isinstance(item, Operand) else item

    listed = [
        (node.call.op, [argument(node, item) for item in node.call.args], dict(node.call.kwargs))
        for node in steps.values()
    ]
    return Formula(masks.formula_of(listed), tuple(factors))
