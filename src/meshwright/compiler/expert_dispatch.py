"""Sorting rows by expert once for each routing, and sending them to the ranks of their experts.

Before:  h = routed_mm(x, up, ids);  y = routed_mm(silu(h), down, ids)
After:   order, inverse, ends = sort_by_expert(ids);  x2 = x[order]
         h = grouped_mm(x2, up, ends);  y2 = grouped_mm(silu(h), down, ends);  y = y2[inverse]

Where one mesh axis splits both the rows and the experts, a `route` tells the ranks their loads, a
`dispatch` follows `x[order]`, and a `combine` comes before `y2[inverse]`. The values in between are
*routed*: a rank has as many rows of them as were sent to it in this step. Each rank's experts may
be taken in several parts, so that one part's rows travel while another's are multiplied.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from meshwright.compiler.expert_regions import Member, experts_of, members, splits_at_0
from meshwright.compiler.redistributions import COMBINE, DISPATCH, ROUTE, Placed, RowsSent
from meshwright.ir.call import FIRST, Call, Operand, TensorType
from meshwright.ir.experts import GROUPED_MM, GROUPED_OUTER, ROUTED_MM, ROUTED_OUTER, SORT
from meshwright.ir.node import Node, Value
from meshwright.layout import cuts
from meshwright.layout.placement import Layout

_TAKE = "aten.index_select.default"


class Grouping(NamedTuple):
    """The groups that rows are sorted into: by part, then by rank of `axis`, then by expert.

    Each part of a rank has `size` experts, and then a group for the rows with no expert.
    """

    layout: Layout
    shape: tuple[int, ...]
    axis: int | None
    parts: int
    size: int

    @property
    def total(self) -> int:
        ranks = 1 if self.axis is None else self.layout.mesh.shape[self.axis]
        return self.parts * ranks * (self.size + 1)

    def groups(self, rank: int) -> tuple[int, ...]:
        """For `sort_by_expert`. Rows with no expert on these ranks stay where they are."""
        ranks = (rank,) if self.axis is None else self.layout.mesh.group(rank, self.axis)
        found = [ranks.index(rank) * (self.size + 1) + self.size] * (self.shape[0] + 1)
        for place, owner in enumerate(ranks):
            held = (e for run in self.layout.region(self.shape, owner)[0] for e in range(*run))
            for number, expert in enumerate(held):
                part, position = divmod(number, self.size)
                found[expert] = (part * len(ranks) + place) * (self.size + 1) + position
        return tuple(found)


class _Routing(NamedTuple):
    """`ends` has a value for each part. `route` is None where no row leaves its rank."""

    grouping: Grouping
    order: Value
    inverse: Value
    ends: tuple[Value, ...]
    route: Value | None


def with_dispatch(placed: Placed, parts: int) -> Placed:
    found = members(placed)
    return _Router(placed, parts).rewritten(found) if found else placed


class _Router:
    def __init__(self, placed: Placed, parts: int) -> None:
        self._placed, self._layouts, self._parts = placed, dict(placed.layouts), parts
        self._nodes: list[Node] = []
        self._routed: dict[Value, RowsSent] = {}
        self._routings: dict[Node, _Routing] = {}
        self._sorted: dict[tuple[Value, Node], list[Value]] = {}
        self._arrived: dict[tuple[Node, str], Value] = {}

    def rewritten(self, found: dict[Node, Member]) -> Placed:
        placed = self._placed
        routing_of = {value: found[node].routing for node in found for value in node.outputs}
        read_unsorted = {output.value for output in placed.outputs}
        for node in placed.nodes:
            routing, with_rows = found.get(node) or (None, (False,) * len(node.inputs))
            pairs = zip(node.inputs, with_rows)
            read_unsorted.update(v for v, on in pairs if not on or routing_of.get(v) is not routing)
        for node in placed.nodes:
            if node not in found:
                self._nodes.append(node)
                continue
            self._rewrite(node, found[node])
            for value in node.outputs if node.call.op != ROUTED_OUTER else ():
                if value in read_unsorted:
                    self._unsort(value, node, found[node].routing)
        return replace(placed, nodes=tuple(self._nodes), layouts=self._layouts, routed=self._routed)

    def _rewrite(self, node: Node, member: Member) -> None:
        product = member.routing
        if product not in self._routings:
            self._routings[product] = self._sort(product)
        ends = self._routings[product].ends
        columns = [
            self._in_order(value, node, product) if on else [value] * len(ends)
            for value, on in zip(node.inputs, member.with_rows)
        ]
        if node.call.op == ROUTED_OUTER:
            inputs = [value for each in zip(*columns[:2], ends) for value in each]
            args = (tuple(map(Operand, range(len(inputs)))), node.outputs[0].shape[0])
            self._add(node, GROUPED_OUTER, args, inputs, node.outputs)
            return
        for part, operands in enumerate(zip(*columns)):
            outputs = tuple(self._on_experts(value, product, part) for value in node.outputs)
            for value, result in zip(node.outputs, outputs):
                self._sorted.setdefault((value, product), []).append(result)
            if node.call.op == ROUTED_MM:
                three = (FIRST, Operand(1), Operand(2), part, len(ends))
                self._add(node, GROUPED_MM, three, (*operands[:2], ends[part]), outputs)
            else:
                self._nodes.append(replace(node, inputs=operands, outputs=outputs))

    def _sort(self, product: Node) -> _Routing:
        ids, experts = product.inputs[2], experts_of(product)
        layout, count = self._layouts[experts], experts.shape[0]
        splits = splits_at_0(layout)
        axis = max(splits.keys() & splits_at_0(self._layouts[ids]), default=None)
        most = count
        for each, split in splits.items():
            held = (cuts.held(split.cut, count, place) for place in range(layout.mesh.shape[each]))
            most = min(most, max(map(cuts.count, held)))
        parts = 1 if axis is None else min(self._parts, most)
        grouping = Grouping(layout, experts.shape, axis, parts, -(-most // parts))

        def small(*shape: int) -> Value:
            value = Value(TensorType(shape, torch.int32))
            self._layouts[value] = Layout.replicated(layout.mesh)
            return value

        order, inverse = (self._like(ids, torch.int64) for _ in range(2))
        ends = small(grouping.total)
        self._add(product, SORT, (FIRST, grouping, grouping.total), [ids], (order, inverse, ends))
        if axis is None:
            return _Routing(grouping, order, inverse, (ends,), None)
        route, *own = small(), *(small(grouping.size + 1) for _ in range(parts))
        self._add(product, ROUTE, (FIRST, axis, parts), [ends], (route, *own))
        return _Routing(grouping, order, inverse, tuple(own), route)

    def _in_order(self, value: Value, reader: Node, product: Node) -> list[Value]:
        """Its sorted rows, for each part."""
        if (value, product) in self._sorted:
            return self._sorted[value, product]
        routing, rows = self._routings[product], self._like(value)
        self._add(reader, _TAKE, (FIRST, 0, Operand(1)), (value, routing.order), [rows])
        found = self._sorted[value, product] = [rows]
        if routing.route is None:
            return found
        # What only a weight's gradient reads travels while the other products run.
        waits = routing.grouping.parts > 1 and reader.call.op == ROUTED_OUTER
        earlier = self._arrived.get((product, reader.phase)) if waits else None
        found.clear()
        for part in range(routing.grouping.parts):
            found.append(self._on_experts(value, product, part))
            self._exchange(DISPATCH, reader, routing, part, rows, earlier, found[-1])
            earlier = found[-1]
        self._arrived[product, reader.phase] = found[0]
        return found

    def _unsort(self, value: Value, maker: Node, product: Node) -> None:
        routing, parts = self._routings[product], self._sorted[value, product]
        rows = None if routing.route else parts[0]
        for part, away in enumerate(parts if routing.route else ()):
            so_far, rows = rows, self._like(value)
            self._exchange(COMBINE, maker, routing, part, away, so_far, rows)
        assert rows is not None
        self._add(maker, _TAKE, (FIRST, 0, Operand(1)), (rows, routing.inverse), [value])

    def _exchange(
        self,
        op: str,
        beside: Node,
        routing: _Routing,
        part: int,
        source: Value,
        earlier: Value | None,
        result: Value,
    ) -> None:
        """It begins once `earlier` has arrived."""
        inputs = [value for value in (source, routing.route, earlier) if value is not None]
        args = (FIRST, routing.grouping.axis, routing.grouping.parts, part)
        self._add(beside, op, args, inputs, [result])

    def _like(self, value: Value, dtype: torch.dtype | None = None) -> Value:
        new = Value(TensorType(value.shape, dtype or value.type.dtype), value.micro)
        self._layouts[new] = self._layouts[value]
        return new

    def _on_experts(self, value: Value, product: Node, part: int) -> Value:
        new, routing = self._like(value), self._routings[product]
        if routing.route is not None:
            self._routed[new] = RowsSent(routing.ends[part], routing.grouping.parts)
        return new

    def _add(
        self,
        beside: Node,
        op: str,
        args: tuple[Any, ...],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        call = Call(op, args, {}, *(tuple(v.type for v in side) for side in (inputs, outputs)))
        self._nodes.append(replace(beside, call=call, inputs=tuple(inputs), outputs=tuple(outputs)))
