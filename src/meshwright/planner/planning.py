"""From a staged graph to its Plan: the mesh axes are solved one by one, data axes first."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from meshwright.capture.marks import mesh_of_mark
from meshwright.errors import warn
from meshwright.ir.equivalence import value_hashes
from meshwright.ir.graph import Graph, Input
from meshwright.ir.node import Node, Value
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, SUMMED, Layout, Shape, Split
from meshwright.planner import cache, parameter_meshes
from meshwright.planner.axis import DATA_AXES, AxisPlanner, pinned_layouts, placement_on
from meshwright.planner.decisions import OperationPlan, ParameterPlan
from meshwright.planner.plan import Plan
from meshwright.planner.problem import Problem, Unit
from meshwright.rules.rule import Choice
from meshwright.rules.table import rule_for, rule_or_whole

_MANY_UNITS = 30_000


@dataclass(frozen=True)
class PlanRequest:
    """What a plan is made for, beside the graph.

    Attributes:
        shapes: Every parameter of the model, used by this graph or not.
        marks: Layouts that the user gave.
        fixed: Parameters that are already stored, and must stay as they are.
        loose: Marks whose placements hold, by the axes' names, on whichever mesh reads them.
        data_axis: The axis that ZeRO shards over, which has to carry the batch.
        idle_axis: One that splits nothing, since its ranks each take whole micro-batches.
        following: The same step with no stages, and its plan, whose choices are to be taken over.
    """

    mesh: Mesh
    shapes: Mapping[str, Shape]
    marks: Mapping[str, Layout] = field(default_factory=dict)
    fixed: Mapping[str, ParameterPlan] = field(default_factory=dict)
    sequence_parallel: bool | None = None
    loose: Mapping[str, Layout] = field(default_factory=dict)
    data_axis: str = "dp"
    idle_axis: str = ""
    following: tuple[Graph, Plan] | None = field(default=None, repr=False)


def make_plan(graph: Graph, request: PlanRequest) -> Plan:
    entry = cache.CachedPlan(graph, request)
    plan = entry.recall()
    if plan is None or not fits(plan, graph):
        plan = _Planner(graph, request).plan()
        entry.remember(plan)
    return plan


def warn_of_missing_rules(graph: Graph) -> None:
    """An operation with no rule runs replicated: slower, never wrong."""
    active = graph.computed_from("batch", "parameter")
    missing: dict[str, Node] = {}
    for node in graph.nodes:
        if (
            node.outputs[0] in active
            and rule_for(node.call) is None
            and not mesh_of_mark(node.call)
        ):
            missing.setdefault(node.call.op, node)
    for op, node in missing.items():
        warn(f"{op} (in {node.origin}) has no sharding rule, so every rank computes it whole.")


def fits(plan: Plan, graph: Graph) -> bool:
    """Whether the plan is for this graph, and its rules admit every choice in it."""
    sizes = (len(plan.inputs), len(plan.operations))
    if plan.graph != graph.fingerprint or sizes != (len(graph.inputs), len(graph.nodes)):
        return False
    for source, layout in zip(graph.inputs, plan.inputs):
        if source.kind == "parameter" and source.mesh is not None:
            stored = plan.parameters[source.name].stored
            if layout != parameter_meshes.seen_from(stored, source.mesh, source.name):
                return False
    for call, mesh, operation in {
        (node.call, node.mesh, operation) for node, operation in zip(graph.nodes, plan.operations)
    }:
        layouts = (*operation.inputs, *operation.outputs)
        types = (*call.inputs, *call.outputs)
        if mesh is None or [layout.mesh for layout in layouts] != [mesh] * len(types):
            return False
        for layout, type in zip(layouts, types):
            layout.check(type.shape, f"a value of {call.op}")
        sides, pinned = (operation.inputs, operation.outputs), pinned_layouts(call, mesh)
        for axis in (axis for axis, size in enumerate(mesh.shape) if size > 1):
            choice = Choice(*(tuple(at.placements[axis] for at in side) for side in sides))
            if pinned is None and not rule_or_whole(call).admits(choice):
                return False
            if pinned and choice != tuple(tuple(at.placements[axis] for at in s) for s in pinned):
                return False
    return True


def data_axes(graph: Graph, named: str) -> set[str]:
    """The axes that share out the rows of the batch: `dp`, `named`, and any that marks give it."""
    marks = (i.mark for i in graph.inputs if i.kind == "batch" and i.mark is not None)
    return {*DATA_AXES, named, *row_axes(marks)}


class _Planner:
    def __init__(self, graph: Graph, request: PlanRequest) -> None:
        self.graph, self.request = graph, request
        self.uses: dict[str, list[Input]] = {}
        for source in graph.inputs:
            if source.kind == "parameter":
                self.uses.setdefault(source.name, []).append(source)
        self.meshes = {name: self._meshes_of(name) for name in request.shapes}
        given = {name: self._given(name, uses[0].mesh) for name, uses in self.uses.items()}
        self.problem = Problem(graph, {name: repr(layouts) for name, layouts in given.items()})

    def _meshes_of(self, name: str) -> list[Mesh]:
        return [source.mesh for source in self.uses.get(name, []) if source.mesh is not None]

    def _given(self, name: str, mesh: Mesh | None) -> tuple[Layout | None, Layout | None]:
        """The layouts of a parameter and of its gradient on a stage's mesh, if already decided."""
        assert mesh is not None
        if fixed := self.request.fixed.get(name):
            stored, gradient = fixed.stored, fixed.gradient
        elif self.request.following is not None:
            own = self.request.following[1].parameters[name]
            return Layout(mesh, own.stored.placements), Layout(mesh, own.gradient.placements)
        elif name in self.request.marks:
            return self.request.marks[name], None
        elif len(meshes := self.meshes[name]) > 1 and parameter_meshes.stacked(meshes) is None:
            stored, gradient = (
                parameter_meshes.on_all(meshes, REPLICATED),
                parameter_meshes.on_all(meshes, SUMMED),
            )
        elif mark := self.request.loose.get(name):
            found = (placement_on(mark, *axis) or REPLICATED for axis in mesh.sizes.items())
            return Layout(mesh, tuple(found)), None
        else:
            return None, None
        return parameter_meshes.seen_from(stored, mesh, name), parameter_meshes.seen_from(
            gradient, mesh, name
        )

    def _taken_over(self) -> dict[Unit, OperationPlan]:
        if self.request.following is None:
            return {}

        def keys(graph: Graph) -> list[tuple[object, ...]]:
            hashes = value_hashes(graph)
            return [
                (hashes[n.outputs[0]], n.call, n.origin, n.phase, n.outputs[0].micro)
                for n in graph.nodes
            ]

        graph, plan = self.request.following
        known, pairs = (
            dict(zip(keys(graph), plan.operations)),
            zip(self.graph.nodes, keys(self.graph)),
        )
        return {self.problem.unit_of[node]: known[key] for node, key in pairs if key in known}

    def plan(self) -> Plan:
        graph, problem = self.graph, self.problem
        batch_axes = data_axes(graph, self.request.data_axis) - {self.request.idle_axis}
        if len(problem.units) > _MANY_UNITS and set(self.request.mesh.names) - {
            *DATA_AXES,
            *batch_axes,
        }:
            warn(
                f"the planner has {len(problem.units):,} distinct operations to place, as a long "
                "loop in a module gives. It may take several minutes. The plan is then cached."
            )

        def given(unit: Unit) -> tuple[Layout | None, Layout | None]:
            assert unit.source is not None
            return self._given(unit.source.name, unit.mesh)

        taken = self._taken_over()
        axes = {axis: None for unit in problem.units.values() for axis in unit.mesh.sizes.items()}
        for name, ranks in sorted(axes, key=lambda axis: axis[0] not in batch_axes):
            if ranks > 1 and name != self.request.idle_axis:
                wish = self.request.sequence_parallel
                AxisPlanner(problem, name, ranks, batch_axes, wish, given, taken).plan()

        layouts: dict[Value, Layout] = {
            i.value: _layouts(problem.unit_of[i.value], i.mesh)[1][0] for i in graph.inputs
        }
        inputs = tuple(layouts.values())
        known: dict[tuple[object, ...], OperationPlan] = {}
        operations = []
        for node in graph.nodes:
            unit, arriving = problem.unit_of[node], tuple(layouts[value] for value in node.inputs)
            key = (unit, node.mesh, node.phase, arriving)
            if key not in known:
                shapes = tuple(type.shape for type in (*unit.inputs, *unit.outputs))
                around = _layouts(unit, node.mesh)
                known[key] = OperationPlan(node.call.op, node.phase, shapes, arriving, *around)
            operations.append(known[key])
            layouts.update(zip(node.outputs, known[key].outputs))
        stages: dict[Value, int] = {}
        for node in graph.nodes:
            stages.update((value, node.stage) for value in node.inputs if value not in stages)
        parameters = {name: self._parameter(name, stages) for name in self.request.shapes}
        modules = tuple(node.origin.module for node in graph.nodes)
        return Plan(
            self.request.mesh, parameters, graph.fingerprint, inputs, modules, tuple(operations)
        )

    def _parameter(self, name: str, stages: Mapping[Value, int]) -> ParameterPlan:
        request, shape, meshes = self.request, self.request.shapes[name], self.meshes[name]
        if name in request.fixed:
            return request.fixed[name]
        if not meshes:
            return unplanned(shape, request.mesh, request.marks.get(name))
        first = self.uses[name][0]
        stage = min(stages.get(use.value, 0) for use in self.uses[name])
        (gradient,), (stored,) = _layouts(self.problem.unit_of[first.value], first.mesh)
        if gradient.mesh.sizes.get(request.idle_axis, 1) > 1:
            gradient = gradient.along(gradient.mesh.names.index(request.idle_axis), SUMMED)
        if name in request.marks:
            reason, stored = "it is marked", request.marks[name]
            placements = zip(stored.placements, gradient.placements)
            gradient = Layout(
                stored.mesh, tuple(g if s == REPLICATED else s for s, g in placements)
            )
        elif name in request.loose:
            reason = "it is marked"
        elif stored.axes(Split):
            reason = "this split divides the work that uses it with the least traffic"
        elif name in self.problem.matrices and len(shape) > 1:
            reason = "no axis but a data axis can divide the work that uses it"
        else:
            reason = "splitting it would save no matrix work"
        if len(meshes) > 1 and (storing := parameter_meshes.stacked(meshes)):
            stored = Layout(storing, (REPLICATED, *stored.placements))
            gradient = Layout(storing, (SUMMED, *gradient.placements))
        elif len(meshes) > 1:
            stored, gradient = (
                parameter_meshes.on_all(meshes, REPLICATED),
                parameter_meshes.on_all(meshes, SUMMED),
            )
        if len(meshes) > 1:
            reason += "; each stage that reads it keeps a copy"
        return ParameterPlan(shape, stored, gradient, stage, reason)


def unplanned(shape: Shape, mesh: Mesh, mark: Layout | None = None) -> ParameterPlan:
    """For a parameter that the example batch does not use, and a later one may."""
    stored = mark or Layout.replicated(mesh)
    placements = tuple(SUMMED if p == REPLICATED else p for p in stored.placements)
    reason = "it is marked" if mark else "the example batch does not use it"
    return ParameterPlan(shape, stored, Layout(stored.mesh, placements), 0, reason)


def _layouts(unit: Unit, mesh: Mesh | None) -> tuple[tuple[Layout, ...], tuple[Layout, ...]]:
    """The layouts of a unit's inputs and outputs. An axis of one rank is replicated."""
    assert mesh is not None
    whole = Choice((REPLICATED,) * len(unit.inputs), (REPLICATED,) * len(unit.outputs))
    choices = [unit.chosen.get(name, whole) for name in mesh.names]
    return (
        tuple(Layout(mesh, tuple(c.inputs[i] for c in choices)) for i in range(len(unit.inputs))),
        tuple(Layout(mesh, tuple(c.outputs[i] for c in choices)) for i in range(len(unit.outputs))),
    )


def row_axes(marks: Iterable[Layout]) -> list[str]:
    """The axes along which marks split dimension 0."""
    axes = (pair for mark in marks for pair in zip(mark.mesh.names, mark.placements))
    return [name for name, placement in axes if isinstance(placement, Split) and placement.dim == 0]
