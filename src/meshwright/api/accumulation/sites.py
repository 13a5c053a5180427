"""Names for the nodes of a step that stay the same when its batch has another shape.

The graphs of two shapes are not alike node for node, since a dimension of size 1 needs no views
and no sums. So a node is named by where in the user's code it comes from.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.capture.captured import Captured
from meshwright.errors import UnsupportedError
from meshwright.ir.call import CAST, FULL, RESHAPE, VIEWS, Operand
from meshwright.ir.graph import Output
from meshwright.ir.node import Node, Origin, Value, needed_for, producers

DRAWS = frozenset({"mw.uniform", "mw.normal", "mw.bits"})
_CPU = torch.device("cpu")


def refusal(cause: str, remedy: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"`accumulate` cannot weight these batches as one: {cause}. {remedy}"
        f"{', or give' if remedy else 'Give'} `weights`, with which each batch is computed by "
        "itself."
    )


class Site(NamedTuple):
    """The `number`th of the nodes, `among` in all, that a line makes with one operation.

    For an output, the `phase` is its kind and the `operation` its name.
    """

    phase: str
    module: str
    source: str
    operation: str
    number: int = 0
    among: int = 1

    def __str__(self) -> str:
        if not self.source and self.phase in ("result", "gradient"):
            return f'the {self.phase} "{self.operation}"'
        return f"`{self.operation}` in {Origin(self.module, self.source)}"


Argument = tuple[Site, int]
"""A node, and a position among its arguments."""


class Sites:
    """The part of a captured step that its results and gradients need.

    Attributes:
        nodes: They leave out the indices of random numbers, which do not bear on the weighting.
    """

    def __init__(self, captured: Captured) -> None:
        self.captured, graph = captured, captured.graph
        outputs = [o for o in graph.outputs if o.kind in ("result", "gradient")]
        wanted, nodes = {o.value for o in outputs}, []
        for node in reversed(graph.nodes):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(node.inputs[:1] if node.call.op in DRAWS else node.inputs)
                nodes.append(node)
        nodes.reverse()
        keys = [(n.phase, n.origin.module, n.origin.source, n.call.name) for n in nodes]
        self.nodes: dict[Site, Node] = dict(zip(_numbered(keys), nodes))
        named = _numbered([(o.kind, "", "", o.name) for o in outputs])
        self.outputs: dict[Site, Output] = dict(zip(named, outputs))
        self.inputs = [each for each in graph.inputs if each.value in wanted]
        self._numbers = {
            i.value: i.name for i in self.inputs if i.name in captured.numbers and not i.value.shape
        }
        self.from_numbers = self._made_of_numbers()

    def _made_of_numbers(self) -> set[Value]:
        """The values that hold one Python number, or one that is computed from such."""
        found = set(self._numbers)
        for node in self.nodes.values():
            is_single = all(not value.shape for value in node.outputs)
            if (is_single or node.call.op in VIEWS) and found.issuperset(node.inputs):
                found.update(node.outputs)
        return found

    @cached_property
    def arithmetic(self) -> frozenset[Site]:
        """Steps that take different paths through their Python differ in these."""
        return frozenset(self.outputs).union(
            site
            for site, node in self.nodes.items()
            if _is_pointwise(node)
            and node.call.op != CAST
            and node.outputs[0] not in self.from_numbers
        )

    @cached_property
    def _arguments(self) -> tuple[dict[Argument, float], dict[Argument, Value], list[Node]]:
        """The numbers in the calls, those that come as tensors, and the nodes that make those."""
        written: dict[Argument, float] = {}
        computed = {
            (s, 0): o.value for s, o in self.outputs.items() if o.value in self.from_numbers
        }
        for site, node in self.nodes.items():
            if node.outputs[0] in self.from_numbers:
                continue
            # The other operations' integers are sizes and dimensions.
            kind = Real if _is_pointwise(node) or node.call.op == FULL else float
            for position, item in enumerate((*node.call.args, *node.call.kwargs.values())):
                if isinstance(item, Operand) and node.inputs[item.index] in self.from_numbers:
                    computed[site, position] = node.inputs[item.index]
                elif isinstance(item, kind):
                    written[site, position] = float(item)
        return written, computed, needed_for(computed.values(), list(self.nodes.values()))

    def numbers(self, inputs: Mapping[str, Tensor]) -> dict[Argument, float]:
        """The Python numbers that the step computes with, such as the divisor of a mean."""
        written, computed, nodes = self._arguments
        known = {value: inputs[name] for value, name in self._numbers.items()}
        evaluate(nodes, known, _CPU)
        firsts = {at: known[value].flatten()[:1].real for at, value in computed.items()}
        return written | {at: float(first.sum()) for at, first in firsts.items()}

    def elements_before(self, site: Site) -> int:
        """How many elements the node's first operand has, or the sum that that is has added up."""
        producer = producers(self.nodes.values())
        value = next(iter(self.nodes[site].inputs or self.nodes[site].outputs))
        while (node := producer.get(value)) and node.call.op in (RESHAPE, CAST):
            value = node.inputs[0]
        return max((node.inputs[0] if node and node.call.name == "sum" else value).type.numel, 1)

    def constants(self, inputs: Mapping[str, Tensor]) -> dict[Value, Tensor]:
        """The tensors that the step brings along, beside the batch, the model and its numbers."""
        return {
            i.value: inputs[i.name]
            for i in self.inputs
            if i.kind == "constant" or (i.name in self.captured.numbers and i.value.shape)
        }


def evaluate(nodes: Sequence[Node], known: dict[Value, Tensor], device: torch.device) -> None:
    """Add the nodes' results to `known`, on one device."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for node in (node for node in nodes if node.outputs[0] not in known):
            operands = [known[value].to(device, value.type.dtype) for value in node.inputs]
            known.update(zip(node.outputs, node.call.evaluate(operands, device)))


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.call.target, "tags", ())


def _numbered(keys: Sequence[tuple[str, str, str, str]]) -> list[Site]:
    counts, seen, sites = Counter(keys), Counter[object](), []
    for key in keys:
        sites.append(Site(*key, seen[key], counts[key]))
        seen[key] += 1
    return sites
