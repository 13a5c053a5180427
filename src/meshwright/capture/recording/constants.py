"""Constant folding: the numbers of values that depend on shapes alone, such as a causal mask."""

import torch
from torch import Tensor

from meshwright._torch import outside_dispatch_modes
from meshwright.capture.recording.tape import Tape
from meshwright.ir.node import Node, Value

_CPU = torch.device("cpu")
_COMPARISONS = {"lt", "le", "gt", "ge"}
_SMALL = 1 << 24


class ConstantFolder:
    """Computes such values for real, on demand.

    A dimension along which a result does not vary is kept with stride 0. So the mask of a large
    batch costs no more than the mask of one row.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._results: dict[Value, Tensor | None] = {}
        self._unknown: set[Value] = set()
        self._seen = (0, 0)

    def add(self, value: Value, literal: Tensor) -> None:
        self._results[value] = literal

    def __call__(self, value: Value) -> Tensor | None:
        """The numbers, or None if they depend on an input."""
        with outside_dispatch_modes(), torch.autocast("cpu", enabled=False):
            self._catch_up()
            return self._compute(value)

    def has(self, value: Value) -> bool:
        with outside_dispatch_modes():
            self._catch_up()
        return value not in self._unknown

    def _catch_up(self) -> None:
        inputs, nodes = self._tape.inputs[self._seen[0] :], self._tape.nodes[self._seen[1] :]
        self._seen = (len(self._tape.inputs), len(self._tape.nodes))
        self._unknown.update(i.value for i in inputs if i.value not in self._results)
        for node in nodes:
            if not self._unknown.isdisjoint(node.inputs) and not self._is_foregone(node):
                self._unknown.update(node.outputs)

    def _is_foregone(self, node: Node) -> bool:
        """Settles `rand() < 0`, the test of a layer drop whose probability is zero."""
        drawn = self._tape.producer.get(node.inputs[0])
        if node.call.name not in _COMPARISONS or len(node.inputs) > 1:
            return False
        if drawn is None or drawn.call.op != "mw.uniform":
            return False
        ends = node.call.evaluate([torch.tensor([0.0, 1 - 2.0**-24])], _CPU)[0]
        if ends[0] == ends[1]:
            self._results[node.outputs[0]] = ends[0].expand(node.outputs[0].shape)
        return bool(ends[0] == ends[1])

    def _compute(self, value: Value) -> Tensor | None:
        if value in self._unknown:
            return None
        if value not in self._results:
            node = self._tape.producer[value]
            operands = [t for v in node.inputs if (t := self._compute(v)) is not None]
            if torch.Tag.pointwise in getattr(node.call.target, "tags", ()):
                operands = list(map(compact, operands))
            for output, result in zip(node.outputs, node.call.evaluate(operands, _CPU)):
                self._results[output] = _thinned(result).expand(output.shape)
        return self._results[value]


def compact(tensor: Tensor) -> Tensor:
    """The tensor with size 1 along each dimension of stride 0."""
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]


def _thinned(tensor: Tensor) -> Tensor:
    tensor = compact(tensor)
    for dim, size in enumerate(tensor.shape):
        if size > 1 and tensor.numel() <= _SMALL and (tensor == tensor.narrow(dim, 0, 1)).all():
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
