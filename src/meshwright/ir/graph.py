"""The Graph: one forward and backward pass of the model, as a list of nodes in global shapes."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Literal

from torch import Tensor

from meshwright.ir.call import CAST, VIEWS
from meshwright.ir.node import Node, Value, depending_on, needed_for, structure
from meshwright.ir.text import format_nodes
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout

InputKind = Literal["parameter", "buffer", "batch", "scalar", "constant", "random", "host"]
OutputKind = Literal["result", "gradient", "update", "check"]


@dataclass(frozen=True)
class Input:
    """A value that comes from outside. One that several meshes read has an `Input` for each.

    Attributes:
        rows: Whether dimension 0 counts the rows of the batch.
        mark: The layout that the user gave it.
    """

    kind: InputKind
    name: str
    value: Value
    rows: bool = False
    mark: Layout | None = None
    mesh: Mesh | None = None

    @property
    def has_items(self) -> bool:
        """Whether dimension 0 counts something other than rows, such as the images of them all."""
        is_data = self.kind == "batch" and self.value.type.dtype.is_floating_point
        return is_data and not self.rows and len(self.value.shape) > 1


@dataclass(frozen=True)
class Output:
    """A value that leaves the graph.

    A result goes to the caller. A gradient is one term of the gradient of parameter `name`. An
    update is the new value of buffer `name`. A check must be zero, or `name` is the error.
    """

    kind: OutputKind
    name: str
    value: Value


@dataclass(frozen=True)
class Block:
    """A run of nodes from one repeated module, or from between two, in one phase and stage."""

    name: str
    nodes: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    micro_batches: int = 1

    def rebuilt(
        self,
        nodes: Sequence[Node],
        outputs: Iterable[Output] | None = None,
        inputs: Iterable[Input] | None = None,
    ) -> "Graph":
        """The graph with other nodes, less whatever no output needs."""
        outputs = self.outputs if outputs is None else tuple(outputs)
        live = needed_for((output.value for output in outputs), nodes)
        read = {value for node in live for value in node.inputs} | {o.value for o in outputs}
        trained = {("parameter", o.name) for o in outputs if o.kind == "gradient"}
        listed = self.inputs if inputs is None else inputs
        kept = (i for i in listed if i.value in read or (i.kind, i.name) in trained)
        return replace(self, inputs=tuple(kept), nodes=tuple(live), outputs=outputs)

    def computed_from(self, *kinds: InputKind) -> set[Value]:
        return depending_on((i.value for i in self.inputs if i.kind in kinds), self.nodes)

    def parameter_names(self) -> dict[Value, str]:
        """The name of each parameter, by its value and by those of its views and casts."""
        names = {i.value: i.name for i in self.inputs if i.kind == "parameter"}
        for node in self.nodes:
            if (node.call.op in VIEWS or node.call.op == CAST) and node.inputs[0] in names:
                names[node.outputs[0]] = names[node.inputs[0]]
        return names

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return blocks_of(self.nodes)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for graphs that compute the same function of their inputs, in the same places."""
        values = [i.value for i in self.inputs]
        numbers = {v: n for n, v in enumerate(values + [v for n in self.nodes for v in n.outputs])}
        described = (
            [(i.kind, i.name, i.value.type, i.rows, i.mark, i.mesh) for i in self.inputs],
            structure(self.nodes, values),
            [(b.name, len(b.nodes), b.nodes[0].mesh, b.nodes[0].stage) for b in self.blocks],
            self.micro_batches,
            [(o.kind, o.name if o.kind != "check" else "", numbers[o.value]) for o in self.outputs],
        )
        return hashlib.sha256(repr(described).encode()).hexdigest()[:32]

    def __str__(self) -> str:
        names = {i.value: f"{i.kind}:{i.name}" for i in self.inputs}
        lines = []
        for block in self.blocks:
            lines += [f"{block.name}:", *format_nodes(block.nodes, names)]
        lines += [f"{o.kind} {o.name} = {names[o.value]}" for o in self.outputs]
        return "\n".join(lines)


def blocks_of(nodes: Iterable[Node]) -> tuple[Block, ...]:
    runs = groupby(
        nodes,
        lambda node: (
            node.phase,
            node.origin.block,
            node.stage,
            node.mesh,
            node.origin.is_for_weights,
        ),
    )
    return tuple(Block(f"{phase} {name}".strip(), tuple(run)) for (phase, name, *_), run in runs)
