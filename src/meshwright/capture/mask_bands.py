"""What shapes alone say about a mask: how far from its query a visible key can be.

A mask that is `(key <= query) & (key > query - 256) & anything`, where `key` and `query` count
from zero, has the band (255, 0).
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from meshwright.ir.call import EXPAND, RESHAPE, Operand
from meshwright.ir.masks import Band
from meshwright.ir.node import Node, Value

_AT_MOST = {"le": (1, 0), "lt": (1, 1), "ge": (-1, 0), "gt": (-1, 1)}
"""`a op b` holds where `sign * (a - b) + margin <= 0`."""


class _Sum(NamedTuple):
    """So many times the query's position, and the key's, and a constant."""

    query: int
    key: int
    constant: int

    def plus(self, other: "_Sum", sign: int) -> "_Sum":
        return _Sum(*(a + sign * b for a, b in zip(self, other)))


def band_of(mask: Value, producer: Mapping[Value, Node]) -> Band | None:
    """Of a boolean mask with as many queries as keys. None if any key may be visible."""
    if mask.type.dtype != torch.bool or mask.shape[-2] != mask.shape[-1]:
        return None
    before: int | None = None
    after: int | None = None
    for node in _terms(mask, producer):
        if node.call.name not in _AT_MOST or not (found := _difference(node, -1, producer)):
            continue
        sign, margin = _AT_MOST[node.call.name]
        reach = -sign * found.constant - margin
        if (sign * found.query, sign * found.key) == (1, -1) and reach >= 0:
            before = reach if before is None else min(before, reach)
        elif (sign * found.query, sign * found.key) == (-1, 1) and reach >= 0:
            after = reach if after is None else min(after, reach)
    return None if before is None and after is None else (before, after)


def _terms(mask: Value, producer: Mapping[Value, Node]) -> Iterator[Node]:
    """Nodes whose results are true wherever the mask is."""
    pending, seen = [mask], {mask}
    while pending:
        node = producer.get(value := pending.pop())
        if node is None or value.shape[-2:] != mask.shape[-2:] or value.type.dtype != torch.bool:
            continue
        yield node
        if node.call.name in ("bitwise_and", "logical_and", "reshape", "expand"):
            pending += [operand for operand in node.inputs if operand not in seen]
            seen.update(node.inputs)


def _difference(node: Node, sign: int, producer: Mapping[Value, Node]) -> _Sum | None:
    """The node's first argument, plus `sign` times its second."""
    if len(node.call.args) != 2 or node.call.kwargs:
        return None
    first, second = (
        _sum(node.inputs[item.index], producer)
        if isinstance(item, Operand)
        else (_Sum(0, 0, item) if type(item) is int else None)
        for item in node.call.args
    )
    return first.plus(second, sign) if first and second else None


def _sum(value: Value, producer: Mapping[Value, Node]) -> _Sum | None:
    node = producer.get(value)
    if node is None or value.type.dtype != torch.int64 or not value.shape:
        return None
    if node.call.op == "aten.arange.default":
        return _Sum(0, 1, 0) if value.shape[0] > 1 else None
    if node.call.name in ("add", "sub"):
        return _difference(node, 1 if node.call.name == "add" else -1, producer)
    if node.call.op not in (RESHAPE, EXPAND) or not (found := _sum(node.inputs[0], producer)):
        return None
    old, new = ((1, *each.shape)[-2:] for each in (node.inputs[0], value))
    if node.call.op == EXPAND or old == new:
        return found
    if old[0] == 1 and new == old[::-1]:
        return _Sum(found.key, 0, found.constant)
    return None
