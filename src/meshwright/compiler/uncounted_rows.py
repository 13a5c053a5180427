"""Proving that a row with an ignored label, or with no gradient, gives a loop only zeros.

An ignored label is negative by the time that it is compared with the classes, so it picks none.
Zeros then pass through whatever the rules call linear. As everywhere in a sparse product, zero
times a number that is not finite counts as zero.
"""

from collections.abc import Collection, Mapping, Sequence

from meshwright.compiler.redistributions import RELOCATE
from meshwright.compiler.row_steps import RowStep, Sizes
from meshwright.ir.call import FULL, VIEWS
from meshwright.ir.node import Node, Value
from meshwright.layout.placement import Layout, Pending
from meshwright.rules.table import rule_or_whole


def guards_of(
    steps: Sequence[RowStep],
    outputs: Collection[Value],
    sizes: Sizes,
    producer: Mapping[Value, Node],
    layouts: Mapping[Value, Layout],
) -> tuple[Value, ...]:
    """See `Loop.guards`. There are none if some row may matter whatever its inputs are."""
    made = {step.result for step in steps}
    narrow = [
        (step.node, value)
        for step in steps
        for value, role in zip(step.node.inputs, step.roles)
        # Ranks that hold the same rows must skip the same, and their terms of a sum differ.
        if role == "rows" and value not in made and not layouts[value].axes(Pending)
        if sizes.is_narrow(value)
    ]
    picks = {n: v for n, v in narrow if v.type.dtype.is_signed and picks_a_class(n, v, producer)}
    slopes = [
        value
        for _, value in narrow
        if value.type.dtype.is_floating_point
        if value in producer and producer[value].phase == "backward"
    ]
    constant = {v for step in steps for v in step.node.inputs if _is_zero(v, producer)}
    # Gradients go first, since a loss that masks afterwards gives its ignored rows a valid label.
    for labels, zeros in (({}, slopes), (picks, []), (picks, slopes)):
        found = {*constant, *zeros, *(node.outputs[0] for node in labels)}
        for step in steps:
            if _gives_zeros(step, [value in found for value in step.node.inputs]):
                found.add(step.result)
        if found.issuperset(outputs):
            return tuple(dict.fromkeys((*labels.values(), *zeros)))
    return ()


def _gives_zeros(step: RowStep, zeros: Sequence[bool]) -> bool:
    call = step.node.call
    if step.kind in ("same", "exchange", "after") or call.name == "_softmax_backward_data":
        return zeros[0]
    if call.op == "aten.where.self" and zeros[0]:
        return zeros[2]
    if call.op == FULL:
        return call.args[1] == 0
    return rule_or_whole(call).keeps_zeros(zeros)


def _origin(value: Value, producer: Mapping[Value, Node]) -> Node | None:
    """The node that made the numbers, behind any views and shards of them."""
    while (node := producer.get(value)) and node.call.op in (*VIEWS, RELOCATE):
        value = node.inputs[0]
    return node


def _is_zero(value: Value, producer: Mapping[Value, Node]) -> bool:
    node = _origin(value, producer)
    return node is not None and node.call.op == FULL and node.call.args[1] == 0


def picks_a_class(node: Node, label: Value, producer: Mapping[Value, Node]) -> bool:
    """Whether the node compares an integer with indices from zero up, of which fp32 holds each."""
    if node.call.op != "aten.eq.Tensor" or any(v.type.dtype.is_floating_point for v in node.inputs):
        return False
    indices = (_origin(other, producer) for other in node.inputs if other is not label)
    return any(
        n is not None and n.call.op == "aten.arange.default" and n.outputs[0].shape[0] <= 1 << 24
        for n in indices
    )
