"""Sending each row to the rank that holds its expert, and its result back.

Before:  h = routed_mm(x, up, ids);  y = routed_mm(silu(h), down, ids)
After:   r = route(ids);  x2 = dispatch(x, r);  ids2 = dispatch(ids, r)
         h = routed_mm(x2, up, ids2);  y2 = routed_mm(silu(h), down, ids2);  y = combine(y2, r)

What lies between two such products, and treats each row by itself, stays with the experts. Those
values are *routed*: a rank has as many rows of them as were sent to it in this step.
"""

from collections.abc import Hashable
from dataclasses import replace

from meshwright.compiler.redistributions import COMBINE, DISPATCH, ROUTE, Placed
from meshwright.ir.call import FIRST, VIEWS, Call, Operand, TensorType
from meshwright.ir.experts import ROUTED_MM, ROUTED_OUTER
from meshwright.ir.node import Node, Value, producers
from meshwright.layout.placement import Layout, Split
from meshwright.rules.table import rule_for

Routing = Hashable
"""Equal for products with the same ids."""


def with_dispatch(placed: Placed) -> Placed:
    router = _Router(placed)
    return router.rewritten() if router.products else placed


class _Router:
    def __init__(self, placed: Placed) -> None:
        self.placed, self.layouts = placed, dict(placed.layouts)
        self.products = {
            node: axis
            for node in placed.nodes
            if node.call.op in (ROUTED_MM, ROUTED_OUTER)
            for axis in self._split_at_0(node.inputs[2]).keys() & self._split_at_0(_experts(node))
        }
        self.nodes: list[Node] = []
        self.routed: set[Value] = set()
        self._routes: dict[Routing, Value] = {}
        self._sent: dict[tuple[Value, Routing], Value] = {}

    def _split_at_0(self, value: Value) -> dict[int, object]:
        layout = self.layouts[value]
        splits = ((axis, layout.placements[axis]) for axis in layout.axes(Split))
        return {axis: p for axis, p in splits if isinstance(p, Split) and p.dim == 0}

    def _has_rows(self, value: Value, product: Node) -> bool:
        """Whether its dimension 0 is that of the product's ids, on every rank."""
        ids = product.inputs[2]
        same_rows = (value.shape[:1], value.micro) == (ids.shape, ids.micro)
        return same_rows and self._split_at_0(value) == self._split_at_0(ids)

    def _treats_rows_apart(self, node: Node, product: Node) -> bool:
        axis = self.products[product]
        others = (value for value in node.inputs if not self._has_rows(value, product))
        return (
            node.call.op.startswith(("aten.", "mw.pad"))
            and node.call.name != "unfold_backward"  # its arguments count the rows
            and rule_for(node.call) is not None
            and (node.mesh, node.stage) == (product.mesh, product.stage)
            and all(self._has_rows(value, product) for value in node.outputs)
            and not any(isinstance(self.layouts[v].placements[axis], Split) for v in others)
        )

    def _members(self) -> dict[Node, tuple[Routing, Node]]:
        """The nodes that run with the experts, each with its routing and a product that has it."""
        producer, reached = producers(self.placed.nodes), dict[Value, Routing]()
        possible: dict[Node, Routing] = {}
        first: dict[Routing, Node] = {}
        for node in self.placed.nodes:
            if node in self.products:
                root, views = node.inputs[2], list[Call]()
                while root in producer and producer[root].call.op in VIEWS:
                    root, views = producer[root].inputs[0], [*views, producer[root].call]
                possible[node] = (root, *views, self.layouts[node.inputs[2]], node.stage)
                first.setdefault(possible[node], node)
            elif len(found := {reached[v] for v in node.inputs if v in reached}) == 1:
                routing = found.pop()
                if self._treats_rows_apart(node, first[routing]):
                    possible[node] = routing
            if node in possible and node.call.op != ROUTED_OUTER:
                reached.update(dict.fromkeys(node.outputs, possible[node]))
        members, wanted = {}, set[tuple[Value, Routing]]()
        for node, routing in reversed(possible.items()):
            if node in self.products or any((value, routing) in wanted for value in node.outputs):
                members[node] = routing, first[routing]
                wanted.update((value, routing) for value in node.inputs)
        return members

    def rewritten(self) -> Placed:
        members = self._members()
        read_at_home = {output.value for output in self.placed.outputs}
        routing_of = {value: members[node][0] for node in members for value in node.outputs}
        for node in self.placed.nodes:
            own = members[node][0] if node in members else None
            read_at_home.update(value for value in node.inputs if routing_of.get(value) != own)
        for node in self.placed.nodes:
            if node not in members:
                self.nodes.append(node)
                continue
            routing, product = members[node]
            inputs = list(node.inputs)
            for index, value in enumerate(node.inputs):
                if node in self.products and index == 2:
                    inputs[index] = self._dispatched(product.inputs[2], node, routing, product)
                elif self._has_rows(value, product) and (node.call.op, index) != (ROUTED_MM, 1):
                    inputs[index] = self._dispatched(value, node, routing, product)
            if node.call.op == ROUTED_OUTER:
                self.nodes.append(replace(node, inputs=tuple(inputs)))
                continue
            outputs = tuple(self._routed_like(value, routing) for value in node.outputs)
            self.nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs))
            for value, away in zip(node.outputs, outputs):
                if value in read_at_home:
                    self._exchange(COMBINE, away, value, node, routing, product)
        routed = frozenset(self.routed)
        return replace(self.placed, nodes=tuple(self.nodes), layouts=self.layouts, routed=routed)

    def _routed_like(self, value: Value, routing: Routing) -> Value:
        away = self._sent[value, routing] = Value(value.type, value.micro)
        self.layouts[away] = self.layouts[value]
        self.routed.add(away)
        return away

    def _dispatched(self, value: Value, reader: Node, routing: Routing, product: Node) -> Value:
        if routing not in self._routes:
            ids, axis, experts = product.inputs[2], self.products[product], _experts(product)
            route = self._routes[routing] = Value(TensorType((), ids.type.dtype))
            self.layouts[route] = Layout.replicated(self.layouts[ids].mesh)
            args = (FIRST, axis, self.layouts[experts].placements[axis], experts.shape[0])
            call = Call(ROUTE, args, {}, (ids.type,), (route.type,))
            self.nodes.append(replace(reader, call=call, inputs=(ids,), outputs=(route,)))
        if (value, routing) not in self._sent:
            away = self._routed_like(value, routing)
            self._exchange(DISPATCH, value, away, reader, routing, product)
        return self._sent[value, routing]

    def _exchange(
        self, op: str, source: Value, result: Value, beside: Node, routing: Routing, product: Node
    ) -> None:
        route, args = self._routes[routing], (FIRST, self.products[product], Operand(1))
        call = Call(op, args, {}, (source.type, route.type), (result.type,))
        self.nodes.append(replace(beside, call=call, inputs=(source, route), outputs=(result,)))


def _experts(product: Node) -> Value:
    return product.inputs[1] if product.call.op == ROUTED_MM else product.outputs[0]
