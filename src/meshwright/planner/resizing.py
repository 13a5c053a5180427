"""The Plan of a graph that differs from a planned one in its sizes alone, with no solver.

Each node keeps its kind of choice, and only the cuts change. The inputs are cut as they were, and
the rules carry those cuts through the graph. A cut that they do not reach is made as the old one
was.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from meshwright.ir.call import Call
from meshwright.ir.graph import Graph
from meshwright.ir.node import Value
from meshwright.layout import cuts
from meshwright.layout.cuts import Cut
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Placement, Shape, Split
from meshwright.planner.axis import pinned_layouts
from meshwright.planner.decisions import OperationPlan
from meshwright.planner.plan import Plan
from meshwright.planner.planning import fits
from meshwright.rules.rule import Attending, Choice, Routed
from meshwright.rules.table import rule_or_whole

_KEPT = 16


class _Dimension(NamedTuple):
    """A dimension that a mesh axis split in the old plan, with its old and its new size."""

    axis: str
    ranks: int
    cut: Cut
    old: int
    new: int


class KnownPlans:
    """The last plans that were solved. Every rank has the same ones, and so derives the same."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, tuple[Plan, list[Shape]]] = {}

    def add(self, graph: Graph, plan: Plan) -> None:
        self._plans[_form(graph)] = plan, [source.value.shape for source in graph.inputs]
        if len(self._plans) > _KEPT:
            del self._plans[next(iter(self._plans))]

    def resized(self, graph: Graph) -> Plan | None:
        """None if no known graph is like this one, or its choices do not fit the new sizes."""
        if (known := self._plans.pop(form := _form(graph), None)) is None:
            return None
        self._plans[form] = known
        is_the_same = known[0].graph == graph.fingerprint
        plan = known[0] if is_the_same else _Resizer(graph, *known).plan()
        return plan if plan is not None and fits(plan, graph) else None


def _form(graph: Graph) -> Hashable:
    inputs = ((i.kind, i.name, i.mesh, len(i.value.shape)) for i in graph.inputs)
    nodes = (
        (n.call.op, n.phase, n.stage, *[len(value.shape) for value in n.inputs + n.outputs])
        for n in graph.nodes
    )
    return hash((*inputs, *nodes))


def _dimensions(layout: Layout, old: Shape, new: Shape) -> Iterator[tuple[int, _Dimension]]:
    for axis, (size, placement) in enumerate(zip(layout.mesh.sizes.items(), layout.placements)):
        if isinstance(placement, Split):
            yield axis, _Dimension(*size, placement.cut, old[placement.dim], new[placement.dim])


def _kind(placement: Placement) -> object:
    return placement.dim if isinstance(placement, Split) else placement


class _Node:
    """Equal nodes that had equal plans. `choices` fills up, with one for each mesh axis."""

    def __init__(self, call: Call, mesh: Mesh, old: OperationPlan) -> None:
        self.call, self.mesh, self.old = call, mesh, old
        self.rule, self.layouts = rule_or_whole(call), (*old.inputs, *old.outputs)
        self.splits: dict[int, dict[int, _Dimension]] = {}
        for tensor, shapes in enumerate(zip(self.layouts, old.shapes, self.rule.shapes)):
            for axis, dimension in _dimensions(*shapes):
                self.splits.setdefault(axis, {})[tensor] = dimension
        self.choices = {
            axis: [layout.placements[axis] for layout in self.layouts]
            for axis in range(len(mesh.shape))
        }

    def follow(self, axis: int, known: dict[_Dimension, Cut]) -> bool:
        """Take the choice of the old kind that has a known cut, if there is one."""
        old, splits = self.choices[axis], self.splits[axis]
        found = [
            choice
            for tensor, dimension in splits.items()
            if dimension in known and isinstance(split := old[tensor], Split)
            if (choice := self.rule.following(tensor, Split(split.dim, known[dimension])))
        ]
        if isinstance(self.rule, Routed):
            found += self.rule.dispatching([*found])
        if isinstance(self.rule, Attending):
            found += self.rule.with_split_keys([*found])
        if pinned := pinned_layouts(self.call, self.mesh):
            found = [Choice(*(tuple(at.placements[axis] for at in side) for side in pinned))]
        for choice in found:
            new = [*choice.inputs, *choice.outputs]
            if list(map(_kind, new)) == list(map(_kind, old)):
                for tensor, split in enumerate(new):
                    if isinstance(split, Split):
                        known.setdefault(splits[tensor], split.cut)
                self.choices[axis] = new
                return True
        return False

    def operation(self, arriving: tuple[Layout, ...]) -> OperationPlan:
        layouts = tuple(
            Layout(self.mesh, tuple(placements[tensor] for placements in self.choices.values()))
            for tensor in range(len(self.layouts))
        )
        count, shapes = len(self.call.inputs), tuple(self.rule.shapes)
        return replace(
            self.old,
            shapes=shapes,
            arriving=arriving,
            inputs=layouts[:count],
            outputs=layouts[count:],
        )


class _Resizer:
    def __init__(self, graph: Graph, old: Plan, shapes: list[Shape]) -> None:
        self._graph, self._old, self._shapes = graph, old, shapes
        self._known: dict[_Dimension, Cut] = {}

    def plan(self) -> Plan | None:
        graph, old = self._graph, self._old
        layouts: dict[Value, Layout] = {
            source.value: self._input(layout, shape, source.value.shape)
            for source, layout, shape in zip(graph.inputs, old.inputs, self._shapes)
        }
        inputs, distinct, nodes = tuple(layouts.values()), dict[Hashable, _Node](), []
        for node, operation in zip(graph.nodes, old.operations):
            assert node.mesh is not None
            if (key := (node.call, node.mesh, id(operation))) not in distinct:
                distinct[key] = _Node(node.call, node.mesh, operation)
            nodes.append(distinct[key])
        if not self._settle([(node, axis) for node in distinct.values() for axis in node.splits]):
            return None
        made, operations = dict[Hashable, OperationPlan](), []
        for node, own in zip(graph.nodes, nodes):
            arriving = tuple(layouts[value] for value in node.inputs)
            if (own, arriving) not in made:
                made[own, arriving] = own.operation(arriving)
            operations.append(made[own, arriving])
            layouts.update(zip(node.outputs, operations[-1].outputs))
        modules = tuple(node.origin.module for node in graph.nodes)
        return Plan(old.mesh, old.parameters, graph.fingerprint, inputs, modules, tuple(operations))

    def _input(self, layout: Layout, old: Shape, new: Shape) -> Layout:
        if old != new:
            wanted = tuple(p.dim if isinstance(p, Split) else p for p in layout.placements)
            resized = Layout.chunked(layout.mesh, new, wanted)
        else:
            resized = layout
        for axis, dimension in _dimensions(layout, old, new):
            if isinstance(split := resized.placements[axis], Split):
                self._known.setdefault(dimension, split.cut)
        return resized

    def _settle(self, pending: list[tuple[_Node, int]]) -> bool:
        while pending:
            left = [(node, axis) for node, axis in pending if not node.follow(axis, self._known)]
            if len(left) == len(pending):
                unknown = (d for node, axis in left for d in node.splits[axis].values())
                seeds = [(d, _made_alike(d)) for d in unknown if d not in self._known]
                seeds = [(dimension, cut) for dimension, cut in seeds if cut]
                if not seeds:
                    return False
                dimension, cut = min(seeds, key=lambda seed: seed[0].old)
                self._known[dimension] = cut
            pending = left[::-1]
        return True


def _made_alike(dimension: _Dimension) -> Cut:
    """The cut of the new size, made as the old one was. It is empty if that way is unknown."""
    _, ranks, cut, old, new = dimension
    if old == new:
        return cut
    return next((f(new, ranks) for f in (cuts.chunked, cuts.striped) if f(old, ranks) == cut), ())
