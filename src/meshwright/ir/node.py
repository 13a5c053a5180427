"""Values, and the nodes that compute them."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from meshwright.ir.call import Call, TensorType
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Placement, Shape

Phase = Literal["before", "forward", "backward", "weight gradient", "after"]
""""before" and "after" run once a step, and the others once for each micro-batch."""

_PHASES = get_args(Phase)


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor that is computed once and never changed.

    `micro` is its placement over the micro-batches, which are a mesh axis in time.
    """

    type: TensorType
    micro: Placement = REPLICATED

    @property
    def shape(self) -> Shape:
        return self.type.shape


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the model a node comes from. A backward node has the origin of its forward node.

    Attributes:
        module: The path of the innermost module; "" for the model itself and for the loss.
        source: The file and the line.
        block: The path of the repeated module around it; "" between blocks.
        position: How many times the forward pass had entered or left a module with weights.
        is_for_weights: In a bitwise run, whether it serves only the gradients of weights.
    """

    module: str = ""
    source: str = ""
    block: str = ""
    position: int = 0
    is_for_weights: bool = False

    def __str__(self) -> str:
        return " at ".join(filter(None, (self.module or "the model", self.source)))


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """`mesh` and `stage` say where it runs. The planner fills them in."""

    call: Call
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin = Origin()
    phase: Phase = "forward"
    mesh: Mesh | None = None
    stage: int = 0

    def beside(self, call: Call, inputs: Sequence[Value]) -> "Node":
        """Another node with this one's origin and place."""
        outputs = tuple(map(Value, call.outputs))
        return replace(self, call=call, inputs=tuple(inputs), outputs=outputs)


def producers(nodes: Iterable[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in node.outputs}


def consumers(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    found: dict[Value, list[Node]] = {}
    for node in nodes:
        for value in node.inputs:
            found.setdefault(value, []).append(node)
    return found


def needed_for(values: Iterable[Value], nodes: Sequence[Node]) -> list[Node]:
    """The nodes that the values depend on, in their order."""
    wanted, kept = set(values), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def depending_on(values: Iterable[Value], nodes: Iterable[Node]) -> set[Value]:
    """The values, and all that are computed from them."""
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def structure(nodes: Iterable[Node], inputs: Iterable[Value] = ()) -> tuple[Hashable, ...]:
    """The calls and their wiring: equal for two lists of nodes that compute the same function."""
    numbers = {value: number for number, value in enumerate(inputs)}
    found = []
    for node in nodes:
        wiring = tuple(numbers.setdefault(value, len(numbers)) for value in node.inputs)
        found.append((node.call.key, wiring))
        for value in node.outputs:
            numbers[value] = len(numbers)
    return tuple(found)


def run_order(node: Node) -> tuple[int, int]:
    """Phases in turn; stages upwards, and downwards in the backward pass."""
    phase = _PHASES.index(node.phase)
    return phase, -node.stage if phase in (2, 3) else node.stage
