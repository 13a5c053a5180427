"""A graph as the solver sees it: equal blocks share their units, so each is planned once."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from meshwright.ir.call import TensorType
from meshwright.ir.experts import ROUTED_MM
from meshwright.ir.graph import Graph, Input
from meshwright.ir.node import Node, Value, structure
from meshwright.layout.mesh import Mesh
from meshwright.rules.rule import Choice, Rule
from meshwright.rules.table import rule_or_whole


@dataclass(eq=False)
class Unit:
    """Nodes or inputs that get one choice. `count` is how many there are.

    A parameter's unit has one output, the parameter, and one input, its gradient. The unit with
    neither rule nor source reads the graph's other outputs, which end up whole.

    Attributes:
        learned: It depends on a parameter.
        chosen: Its choice on each mesh axis that has been planned.
    """

    mesh: Mesh
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    rule: Rule | None = None
    source: Input | None = None
    learned: bool = False
    count: int = 0
    chosen: dict[str, Choice] = field(default_factory=dict)


Port = tuple[Unit, int]


@dataclass(frozen=True)
class Edge:
    """A value and everything that reads it.

    Attributes:
        readers: The inputs that it goes to, each with whether it is on another mesh.
        weight: The value is a parameter, or computed from parameters alone.
    """

    writer: Port
    readers: tuple[tuple[Port, bool], ...]
    weight: bool

    @property
    def type(self) -> TensorType:
        return self.writer[0].outputs[self.writer[1]]


class Problem:
    """`marks` names the parameters whose layouts are given; those that differ share no unit."""

    def __init__(self, graph: Graph, marks: dict[str, Hashable]) -> None:
        self.graph = graph
        self.units: dict[Hashable, Unit] = {}
        self.unit_of: dict[Node | Value, Unit] = {}
        self.matrices: set[str] = set()
        self.experts: dict[str, int] = {}
        self._readers: dict[Value, list[tuple[Port, Mesh | None]]] = {}
        self._writers: dict[Value, tuple[Port, Mesh | None]] = {}
        self._weights: dict[Value, frozenset[str]] = {}
        self._find_weights()
        self._add_nodes()
        self._add_inputs_and_outputs(marks)
        self.edges = Counter(
            Edge(
                writer,
                tuple(dict.fromkeys((port, at != mesh) for port, at in self._readers[value])),
                value in self._weights,
            )
            for value, (writer, mesh) in self._writers.items()
            if value in self._readers
        )

    def _find_weights(self) -> None:
        """Which values are weights, and which parameters are matrices, or experts."""
        graph = self.graph
        active = graph.computed_from("batch")
        self._weights = {
            i.value: frozenset([i.name]) for i in graph.inputs if i.kind == "parameter"
        }
        for node in graph.nodes:
            names = frozenset().union(*(self._weights.get(v, ()) for v in node.inputs))
            if node.call.op == ROUTED_MM:
                self.experts |= dict.fromkeys(
                    self._weights.get(node.inputs[1], ()), node.inputs[1].shape[0]
                )
            if rule_or_whole(node.call).heavy:
                self.matrices |= names
                active.update(node.outputs)
            elif not active.isdisjoint(node.inputs):
                active.update(node.outputs)
            elif names:
                self._weights.update(dict.fromkeys(node.outputs, names))

    def _unit(self, key: Hashable, unit: Unit) -> Unit:
        unit = self.units.setdefault(key, unit)
        unit.count += 1
        return unit

    def _add_nodes(self) -> None:
        learned = self.graph.computed_from("parameter")
        kinds: dict[Hashable, int] = {}
        for block in self.graph.blocks:
            mesh = block.nodes[0].mesh
            assert mesh is not None
            flags = tuple(node.outputs[0] in learned for node in block.nodes)
            key = (structure(block.nodes), flags, mesh.names, mesh.shape)
            kind = kinds.setdefault(key, len(kinds))
            for position, (node, flag) in enumerate(zip(block.nodes, flags)):
                call = node.call
                fresh = Unit(mesh, call.inputs, call.outputs, rule_or_whole(call), learned=flag)
                unit = self.unit_of[node] = self._unit((kind, position), fresh)
                for index, value in enumerate(node.inputs):
                    self._readers.setdefault(value, []).append(((unit, index), mesh))
                for index, value in enumerate(node.outputs):
                    self._writers[value] = ((unit, index), mesh)

    def _add_inputs_and_outputs(self, marks: dict[str, Hashable]) -> None:
        parameters: dict[str, Unit] = {}
        for source in self.graph.inputs:
            mesh, types = source.mesh, (source.value.type,)
            assert mesh is not None
            if source.kind != "parameter":
                key: Hashable = (source.kind, types, source.rows, source.mark, mesh)
                unit = self._unit(key, Unit(mesh, (), types, source=source))
            elif source.name in parameters and parameters[source.name].mesh.sizes == mesh.sizes:
                unit = parameters[source.name]
            else:
                readers = self._readers.get(source.value)
                key = (readers[0][0] if readers else source.name, marks.get(source.name))
                unit = self._unit(key, Unit(mesh, types, types, source=source, learned=True))
                parameters.setdefault(source.name, unit)
            self.unit_of[source.value] = unit
            self._writers[source.value] = ((unit, 0), mesh)
        for output in self.graph.outputs:
            mesh = self._writers[output.value][1]
            assert mesh is not None
            if output.kind == "gradient" and output.name in parameters:
                unit = parameters[output.name]
            else:
                types = (output.value.type,)
                unit = self._unit(("output", types, mesh), Unit(mesh, types, ()))
            self._readers.setdefault(output.value, []).append(((unit, 0), mesh))
