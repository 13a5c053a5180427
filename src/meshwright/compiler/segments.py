"""Cutting each block at its exchanges, into the segments that are compiled.

Exchanges that do not depend on each other form a round. A round begins as early as it can, and
matrix work that it does not need runs before it is awaited:

    dx = mm(dy, w); start all_reduce(dx); dw = mm(dy, x); wait
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from meshwright.compiler.redistributions import COMBINE, EXCHANGES, IN_BLOCKS, LOOP, Placed
from meshwright.ir.call import FULL, VIEWS
from meshwright.ir.experts import GROUPED_MM, GROUPED_OUTER
from meshwright.ir.fp8 import SCALED_MM
from meshwright.ir.kernels import COLLECT, SELECT
from meshwright.ir.node import Node, Value, consumers
from meshwright.rules.table import rule_or_whole

_INSTRUCTIONS = (*EXCHANGES, SELECT, COLLECT, LOOP, *IN_BLOCKS.values())
"""Nodes that become instructions of their own, outside any local graph."""


@dataclass(frozen=True)
class Round:
    """`before` feeds the exchanges, and `during` runs while they are under way."""

    before: tuple[Node, ...]
    exchanges: tuple[Node, ...]
    during: tuple[Node, ...]


class LazyViews:
    """Views and constants, which each segment that reads them makes for itself.

    So a transposed weight is never kept from the forward pass to the backward.
    """

    def __init__(self, placed: Placed) -> None:
        readers, leaving = consumers(placed.nodes), {output.value for output in placed.outputs}
        self.producer: dict[Value, Node] = {}
        self._roots: dict[Value, Value | None] = {}
        for node in placed.nodes:
            if node.call.op not in VIEWS and node.call.op != FULL and node.call.name != "arange":
                continue
            (value,) = node.outputs
            if value in leaving or any(r.call.op in _INSTRUCTIONS for r in readers.get(value, ())):
                continue
            self.producer[value] = node
            self._roots[value] = next(self.roots(node), None)

    def __contains__(self, node: Node) -> bool:
        return node.outputs[0] in self.producer

    def roots(self, node: Node) -> Iterator[Value]:
        """The stored values that a node reads, directly or through lazy ones."""
        found = (self._roots.get(value, value) for value in node.inputs)
        return (value for value in found if value is not None)


def rounds(nodes: Sequence[Node], lazy: LazyViews) -> list[Round]:
    """The rounds of a block. The last has no exchanges."""
    ready: dict[Value, int] = {}
    when: dict[Node, int] = {}
    for node in nodes:
        when[node] = max((ready.get(value, 0) for value in lazy.roots(node)), default=0)
        when[node] += _follows_the_parts(node)
        ready.update(dict.fromkeys(node.outputs, when[node] + (node.call.op in EXCHANGES)))
    # Other work runs as late as it can, which keeps it in one graph with what reads it.
    needed: dict[Value, int] = {}
    urgent: set[tuple[Value, int]] = set()
    feeding: set[Node] = set()
    brief = _brief_rounds(when)
    for node in reversed(nodes):
        is_one_part = node.call.op == GROUPED_MM and node.call.args[4] > 1
        if node.call.op not in EXCHANGES and not is_one_part:
            unread = when[node] + (when[node] in brief)
            when[node] = min((needed[v] for v in node.outputs if v in needed), default=unread)
        if node.call.op in EXCHANGES or any((v, when[node]) in urgent for v in node.outputs):
            feeding.add(node)
        for value in lazy.roots(node):
            needed[value] = min(needed.get(value, when[node]), when[node])
            if node in feeding:
                urgent.add((value, when[node]))

    found = []
    for number in range(max(ready.values(), default=0) + 1):
        members = [node for node in nodes if when[node] == number]
        exchanges = tuple(node for node in members if node.call.op in EXCHANGES)
        work = [node for node in members if node.call.op not in EXCHANGES]
        during = tuple(node for node in work if node not in feeding)
        if not exchanges or not any(map(_is_matrix_work, during)):
            during = ()
        before = tuple(node for node in work if node in feeding or not during)
        found.append(Round(before, exchanges, during))
    return found


def _brief_rounds(when: Mapping[Node, int]) -> set[int]:
    """Those that exchange one number a row, as fp8's scales do, just before one that sends more.

    Work that nothing waits for, such as a weight's gradient, should run beside the latter.
    """
    exchanges = [node for node in when if node.call.op in EXCHANGES]
    long = {when[node] for node in exchanges if node.inputs[0].shape[-1:] != (1,)}
    return {when[node] for node in exchanges if when[node] + 1 in long} - long


def _follows_the_parts(node: Node) -> bool:
    """A part of the experts works while the next one's rows come, and is sent back after that."""
    if node.call.op == COMBINE:
        return node.call.args[2] > 1 and node.call.args[3] == 0
    return node.call.op == GROUPED_OUTER and len(node.inputs) > 3


def _is_matrix_work(node: Node) -> bool:
    return node.call.op in (SCALED_MM, GROUPED_MM, GROUPED_OUTER) or rule_or_whole(node.call).heavy
