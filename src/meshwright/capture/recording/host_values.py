"""Computing for real, on the host, the values that depend on no weight.

The model's Python may ask for their numbers, by an `if`, `.item()` or `.tolist()`, or through an
operation whose shape depends on them. The part of the Graph that leads to them is a *query*. The
trace keeps it, and each step computes it from its own batch.
"""

from collections.abc import Callable, Container, Mapping, Sequence

import torch
from torch import Tensor

from meshwright.capture.recording.tape import Tape
from meshwright.ir.graph import Graph, Input, Output
from meshwright.ir.local_function import LOCAL_MAP
from meshwright.ir.node import Value

_CPU = torch.device("cpu")


def query_of(values: Sequence[Value], tape: Tape, constants: Mapping[str, Tensor]) -> Graph:
    outputs = tuple(Output("result", "", value) for value in values)
    query = Graph(tuple(tape.inputs), (), outputs).rebuilt(tape.nodes)
    own = {i.name: constants[i.name] for i in query.inputs if i.name in constants}
    return Graph(query.inputs, query.nodes, outputs, own)


def reads_only(query: Graph, inputs: Container[Value]) -> bool:
    """A `local_map` may communicate, so it never runs on the host."""
    return all(source.value in inputs for source in query.inputs) and all(
        node.call.op != LOCAL_MAP for node in query.nodes
    )


def computed(
    query: Graph, numbers_of: Callable[[Input], Tensor], known: dict[Value, Tensor]
) -> list[Tensor]:
    """The query's results. `known` has what earlier queries of the step have computed."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for source in (source for source in query.inputs if source.value not in known):
            is_literal = source.kind == "constant" and source.name in query.constants
            real = query.constants[source.name] if is_literal else numbers_of(source)
            known[source.value] = real.detach().to(_CPU, source.value.type.dtype)
        for node in (node for node in query.nodes if node.outputs[0] not in known):
            results = node.call.evaluate([known[value] for value in node.inputs], _CPU)
            known.update(zip(node.outputs, results))
    return [known[output.value] for output in query.outputs]
