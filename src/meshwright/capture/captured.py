"""What a capture is told of each tensor, and its result: a Graph linked to the step's Python."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from meshwright.capture.joined_slices import without_joined_slices
from meshwright.capture.mask_formulas import with_mask_formulas
from meshwright.capture.masking import without_selections
from meshwright.capture.recording.attention import unrepeat_heads
from meshwright.capture.sliced_logits import with_early_slices
from meshwright.capture.trace import Aside, Ref
from meshwright.comm.checksums import checksum
from meshwright.ir.call import ADD, TensorType
from meshwright.ir.equivalence import names_by_use, order_free_digest
from meshwright.ir.graph import Graph, InputKind
from meshwright.ir.node import Value, consumers, producers
from meshwright.layout.placement import Layout

LOSS_SCALE = "loss scale"
"""The scalar that the backward pass starts from."""


class TensorSpec(NamedTuple):
    """What a capture needs to know of a tensor.

    Attributes:
        trained: For a parameter, whether its gradient is wanted.
        rows: For part of a batch, whether dimension 0 counts the rows.
        ones: For part of a batch, that it holds nothing but ones.
        is_callers: For part of a batch, that a write to it must reach the caller's tensor.
    """

    kind: InputKind
    type: TensorType
    trained: bool = False
    rows: bool = False
    ones: bool = False
    mark: Layout | None = None
    is_callers: bool = False


@dataclass(frozen=True, eq=False)
class Captured:
    """A graph, and how it connects to the Python of a step. All names are the graph's.

    Attributes:
        outsiders: The inputs that are tensors from outside the model.
        numbers: The inputs that are Python numbers, by their order in the trace.
        written: The buffers and outsiders that are changed in place. Each has an output.
        kept: The output for each tensor that the Python still holds after the step.
        with_history: Those of them that were not detached.
        lost: Why some others have no output.
    """

    graph: Graph
    outsiders: Mapping[str, Aside]
    numbers: Mapping[str, int]
    written: frozenset[str]
    kept: Mapping[Ref, str]
    with_history: frozenset[Ref]
    lost: Mapping[Ref, str]

    @cached_property
    def _literals(self) -> tuple[tuple[str, int], ...]:
        return tuple(sorted((name, checksum(t)) for name, t in self.graph.constants.items()))

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """Equal for captures that one Program can run."""
        return self.graph.fingerprint, self._literals

    @cached_property
    def likeness(self) -> tuple[object, ...]:
        """Equal also for captures that differ in the order of their work."""
        return order_free_digest(self.graph), self._literals


def finished(
    graph: Graph,
    outsiders: Mapping[str, Aside],
    written: Iterable[str],
    kept: Mapping[Ref, str],
    with_history: frozenset[Ref],
    lost: Mapping[Ref, str],
) -> Captured:
    """The recorded graph, tidied, and with names that do not depend on the order of its work."""
    graph = with_early_slices(without_selections(without_joined_slices(graph)))
    graph = _separate_gradient_terms(with_mask_formulas(unrepeat_heads(graph)))
    names = names_by_use(graph)
    numbers = {i.name for i in graph.inputs if i.name in names and i.kind == "scalar"}
    inputs = [replace(i, name=names.get(i.name, i.name)) for i in graph.inputs]
    outputs = [
        replace(o, name=names.get(o.name, o.name)) if o.kind == "update" else o
        for o in graph.outputs
    ]
    constants = {names[name]: t for name, t in graph.constants.items() if name in names}
    return Captured(
        replace(graph, inputs=tuple(inputs), outputs=tuple(outputs), constants=constants),
        {names[name]: aside for name, aside in outsiders.items() if name in names},
        {names[name]: int(name.split()[1]) for name in numbers},
        frozenset(names.get(name, name) for name in written),
        {reference: names.get(name, name) for reference, name in kept.items()},
        with_history,
        lost,
    )


def _separate_gradient_terms(graph: Graph) -> Graph:
    """Let each use of a tied weight deliver its own term, where and when it is computed.

    Before:  g = add(from_head, from_embedding);  gradient w = g
    After:   gradient w = from_head;  gradient w = from_embedding
    """
    producer, readers = producers(graph.nodes), consumers(graph.nodes)

    def terms(value: Value) -> Iterator[Value]:
        pending = [value]
        while pending:
            node = producer.get(term := pending.pop())
            if (
                node is not None
                and node.call.op == ADD
                and node.call.inputs == (term.type, term.type)
                and not node.call.kwargs
                and len(readers.get(term, [])) == (term is not value)
            ):
                pending += node.inputs
            else:
                yield term

    outputs = [
        replace(output, value=term)
        for output in graph.outputs
        for term in (terms(output.value) if output.kind == "gradient" else [output.value])
    ]
    return graph.rebuilt(graph.nodes, outputs)
