"""Which nodes run on rows that are sorted by expert.

They are the products by expert, and what lies between two of them and treats each row by itself.
"""

from collections.abc import Hashable
from typing import NamedTuple

from meshwright.compiler.redistributions import Placed
from meshwright.ir.call import VIEWS, Call
from meshwright.ir.experts import ROUTED_MM, ROUTED_OUTER
from meshwright.ir.node import Node, Value, producers
from meshwright.layout.placement import REPLICATED, Layout, Split
from meshwright.rules.table import rule_for


class Member(NamedTuple):
    """`routing` is the first product with the same ids and the same split of the experts.

    `with_rows` says which of the node's inputs have a row for each id.
    """

    routing: Node
    with_rows: tuple[bool, ...]


def experts_of(product: Node) -> Value:
    """The operand or the result that has a matrix for each expert."""
    return product.inputs[1] if product.call.op == ROUTED_MM else product.outputs[0]


def splits_at_0(layout: Layout) -> dict[int, Split]:
    found = enumerate(layout.placements)
    return {axis: p for axis, p in found if isinstance(p, Split) and p.dim == 0}


def members(placed: Placed) -> dict[Node, Member]:
    products = {node for node in placed.nodes if node.call.op in (ROUTED_MM, ROUTED_OUTER)}
    if not products:
        return {}
    producer, reached = producers(placed.nodes), dict[Value, Node]()
    possible: dict[Node, Member] = {}
    first: dict[Hashable, Node] = {}
    for node in placed.nodes:
        if node in products:
            root, views = node.inputs[2], list[Call]()
            while root in producer and producer[root].call.op in VIEWS:
                root, views = producer[root].inputs[0], [*views, producer[root].call]
            experts = experts_of(node)
            held = (experts.shape[0], *splits_at_0(placed.layouts[experts]).items())
            key = (root, *views, placed.layouts[node.inputs[2]], node.stage, held)
            with_rows = (True, node.call.op == ROUTED_OUTER, False)
            possible[node] = Member(first.setdefault(key, node), with_rows)
        elif len(found := {reached[v] for v in node.inputs if v in reached}) == 1:
            routing = found.pop()
            if operands := _operands_with_rows(placed, node, routing):
                possible[node] = Member(routing, operands)
        if node in possible and node.call.op != ROUTED_OUTER:
            reached.update(dict.fromkeys(node.outputs, possible[node].routing))
    kept, wanted = {}, set[tuple[Value, Node]]()
    for node, member in reversed(possible.items()):
        if node in products or any((value, member.routing) in wanted for value in node.outputs):
            kept[node] = member
            wanted.update((v, member.routing) for v, on in zip(node.inputs, member.with_rows) if on)
    return kept


def _operands_with_rows(placed: Placed, node: Node, product: Node) -> tuple[bool, ...]:
    """Nothing, unless the node's rule lets its rows be split anywhere."""
    ids, rule = product.inputs[2], rule_for(node.call)

    def has_rows(value: Value) -> bool:
        splits = (splits_at_0(placed.layouts[each]) for each in (value, ids))
        return (value.shape[:1], value.micro) == (ids.shape, ids.micro) and next(splits) == next(
            splits
        )

    if (
        rule is None
        or not node.call.op.startswith(("aten.", "mw.pad"))
        or node.call.name == "unfold_backward"  # its arguments count the rows
        or (node.mesh, node.stage) != (product.mesh, product.stage)
        or ids.shape[0] < 2
        or not all(map(has_rows, node.outputs))
    ):
        return ()
    split = Split(0, ((1, 0), (ids.shape[0] - 1, 1)))
    choice = rule.following(len(node.inputs), split)
    if choice is None or set(choice.outputs) != {split}:
        return ()
    pairs = list(zip(node.inputs, choice.inputs))
    if not all(p == REPLICATED or (p == split and has_rows(value)) for value, p in pairs):
        return ()
    return tuple(p == split for _, p in pairs)
