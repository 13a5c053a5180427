"""Dropping positions before the head, where a loss drops them from the logits.

    Before:  z = slice(f(mm(h, w)));  dz = df(pad(d));  dh = mm(dz, w);  dw = mm(dz.T, h)
    After:   z = f(mm(slice(h), w));  dz = df(d);  dh = pad(mm(dz, w));  dw = mm(dz.T, slice(h))

Then all work on the logits has the same rows, which `compiler/row_loops.py` needs. `f` is any
elementwise work. The old nodes stay where something else still reads them.
"""

from dataclasses import replace

from meshwright.ir import call as calls
from meshwright.ir.call import FIRST, FULL, PERMUTE, RESHAPE, SLICE, Call, TensorType
from meshwright.ir.chunks import FEWEST_CLASSES
from meshwright.ir.graph import Graph
from meshwright.ir.node import Node, Value, producers
from meshwright.rules.table import is_elementwise, rule_or_whole


def with_early_slices(graph: Graph) -> Graph:
    for node in graph.nodes:
        if node.call.op == SLICE and node.phase == "forward":
            shape, (_, dim, _, _, step) = node.inputs[0].shape, node.call.args
            is_wide = len(shape) == 3 and shape[2] >= FEWEST_CLASSES
            if is_wide and (dim, step) == (1, 1) and node.outputs[0].type.numel:
                graph = _Rewriter(graph, node).rewritten()
    return graph


class _Rewriter:
    """A value's *part* has the kept positions alone. A `padded` value is zero at all others."""

    def __init__(self, graph: Graph, cut: Node) -> None:
        self._graph, self._cut, self._producer = graph, cut, producers(graph.nodes)
        self._batch, self._length, self._classes = cut.inputs[0].shape
        self._start, self._kept = cut.call.args[2], cut.outputs[0].shape[1]
        self._parts: dict[Value, Value] = {}
        self._padded: set[Value] = set()
        self._whole: set[Node] = set()
        self._nodes: list[Node] = []

    def rewritten(self) -> Graph:
        """All or nothing, since a product on all rows beside one on their part would be waste."""
        (logits,), graph = self._cut.inputs, self._graph
        if not self._comes_from_a_head(logits):
            return graph
        for node in graph.nodes:
            self._at = node
            if (made := self._replacement(node)) is not None:
                call = calls.reshape(made.type, node.outputs[0].shape)
                node = replace(node, call=call, inputs=(made,))
            self._nodes.append(node)
        found = graph.rebuilt(self._nodes)
        is_gone = self._whole.isdisjoint(found.nodes)
        return found if is_gone and self._padded.isdisjoint(producers(found.nodes)) else graph

    def _is_wide(self, value: Value) -> bool:
        rows = ((self._batch, self._length), (self._batch * self._length,))
        return value.shape[:-1] in rows and value.shape[-1] == self._classes

    def _can_cut(self, node: Node) -> bool:
        """Whether the operands of its result's part are parts, or the same for all rows."""
        if node.call.op == RESHAPE:
            return self._is_wide(node.inputs[0]) and self._is_wide(node.outputs[0])
        fit = all(self._is_wide(v) or set(v.shape[:-1]) <= {1} for v in node.inputs)
        return is_elementwise(node.call) and node.call.op != FULL and len(node.outputs) == 1 and fit

    def _comes_from_a_head(self, value: Value) -> bool:
        while (node := self._producer.get(value)) and node.call.name != "mm":
            wide = [operand for operand in node.inputs if self._is_wide(operand)]
            if not wide or not self._can_cut(node):
                return False
            value = wide[0]
        return node is not None and self._classes >= 2 * node.inputs[0].shape[1]

    def _replacement(self, node: Node) -> Value | None:
        call, result = node.call, node.outputs[0]
        if call == self._cut.call and node.inputs == self._cut.inputs:
            return self._part(node.inputs[0])
        is_pad = call.op == "mw.pad" and node.inputs[0].shape == self._cut.outputs[0].shape
        if is_pad and call.args == self._padding(node.inputs[0].type).args:
            self._parts[result] = node.inputs[0]
            self._padded.add(result)
        zeros = [value in self._padded for value in node.inputs]
        if not any(zeros):
            return None
        rule = rule_or_whole(call)
        if call.op == PERMUTE and tuple(call.args[1]) == (1, 0) and self._is_wide(node.inputs[0]):
            part = self._parts[node.inputs[0]]
            self._parts[result] = self._add(calls.permute(part.type, (1, 0)), part)
            self._padded.add(result)
        elif call.name == "mm" and zeros == [True, False]:
            return self._product(node)
        elif call.name == "sum" and self._is_wide(node.inputs[0]):
            if set(call.args[1]) >= set(range(len(result.shape) - 1)):
                part = self._parts[node.inputs[0]]
                return self._add(replace(call, inputs=(part.type,)), part)
        elif self._is_wide(result) and self._can_cut(node) and rule.keeps_zeros(zeros):
            self._part(result)
            self._padded.add(result)
        return None

    def _product(self, node: Node) -> Value:
        (left, right), part = node.inputs, self._parts[node.inputs[0]]
        if self._producer[left].call.op == PERMUTE:
            return self._mm(node, part, self._sliced(right))
        rows = self._mm(node, part, right)
        rows = self._add(calls.reshape(rows.type, (self._batch, self._kept, rows.shape[1])), rows)
        return self._add(self._padding(rows.type), rows)

    def _padding(self, part: TensorType) -> Call:
        args = (FIRST, 1, self._start, self._length - self._start - self._kept, 0)
        result = TensorType((self._batch, self._length, part.shape[2]), part.dtype)
        return Call("mw.pad", args, {}, (part,), (result,))

    def _part(self, value: Value) -> Value:
        if value in self._parts:
            return self._parts[value]
        node, reader = self._producer.get(value), self._at
        if node is not None and node.phase == reader.phase:
            self._at = node  # The product still belongs to the head, and so to its stage.
        if node is not None and node.call.name == "mm":
            self._whole.add(node)
            part = self._mm(node, self._sliced(node.inputs[0]), node.inputs[1])
        elif node is not None and self._can_cut(node):
            operands = [self._part(v) if self._is_wide(v) else v for v in node.inputs]
            result = TensorType(self._shape_of_part(value), value.type.dtype)
            call = replace(node.call, inputs=tuple(v.type for v in operands), outputs=(result,))
            if call.op == RESHAPE:
                call = calls.reshape(operands[0].type, result.shape)
            part = self._add(call, *operands)
        else:
            part = self._sliced(value)
        self._parts[value], self._at = part, reader
        return part

    def _shape_of_part(self, value: Value) -> tuple[int, ...]:
        rows = (self._batch, self._kept) if len(value.shape) == 3 else (self._batch * self._kept,)
        return (*rows, value.shape[-1])

    def _sliced(self, value: Value) -> Value:
        if value not in self._parts:
            shape = (self._batch, self._length, value.shape[-1])
            part = self._add(calls.reshape(value.type, shape), value)
            part = self._add(
                calls.slice_of(part.type, 1, self._start, self._start + self._kept), part
            )
            self._parts[value] = self._add(
                calls.reshape(part.type, self._shape_of_part(value)), part
            )
        return self._parts[value]

    def _mm(self, like: Node, left: Value, right: Value) -> Value:
        result = TensorType((left.shape[0], right.shape[1]), like.outputs[0].type.dtype)
        call = replace(like.call, inputs=(left.type, right.type), outputs=(result,))
        return self._add(call, left, right)

    def _add(self, call: Call, *inputs: Value) -> Value:
        self._nodes.append(self._at.beside(call, inputs))
        return self._nodes[-1].outputs[0]
