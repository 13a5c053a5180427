"""Rewriting selections by a mask, so that rows stay on their ranks and in their micro-batches.

How many rows `logits[labels != -100]` takes from each rank depends on the data. So the work on them
is done on all rows instead, and the mask is applied where they are summed or put back:

    Before:  a = compress(x, mask);  b = f(a);  loss = sum(b)
    After:   b = f(x);  loss = sum(where(mask, b, 0))

The rules say how far that goes. The Graph then has no size that depends on the count. A selection
that remains, such as that which puts the features of images among the tokens, becomes a lookup.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from meshwright.ir import call as calls
from meshwright.ir.call import CAST, FIRST, VIEWS, Call, Operand, TensorType
from meshwright.ir.graph import Graph, Input
from meshwright.ir.kernels import COMPRESS, SPREAD
from meshwright.ir.node import Node, Value, needed_for, producers
from meshwright.layout.pieces import neutral
from meshwright.layout.placement import Pending, Split, whole
from meshwright.rules.local import local_call, names_split_indices, splits
from meshwright.rules.rule import Choice, Windows
from meshwright.rules.table import rule_or_whole


class _Axis(NamedTuple):
    """A dimension with one index for each of the `size` true elements of a flat `mask`."""

    mask: Value
    size: int
    groups: int


class _Dense(NamedTuple):
    """A value with an index along `dim` for every element of the mask. The false ones are junk."""

    value: Value
    dim: int
    axis: _Axis


def without_selections(graph: Graph) -> Graph:
    if all(node.call.op not in (COMPRESS, SPREAD) for node in graph.nodes):
        return graph
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        rewriter.rewrite(node)
    return graph.rebuilt(rewriter.nodes, inputs=_with_true_rows(graph))


def _with_true_rows(graph: Graph) -> list[Input]:
    """A batch may have as many images as rows by chance. The mask shows that they are not rows."""
    unrelated: set[Value] = set()
    for node in graph.nodes:
        if node.call.op == SPREAD and node.phase == "forward" and node.call.args[2] == 1:
            before = needed_for(node.inputs[:1], graph.nodes)
            if not any(
                n.call.op == COMPRESS and n.outputs[0].type.dtype.is_floating_point for n in before
            ):
                unrelated.update(value for each in before for value in each.inputs)
    return [
        replace(i, rows=False)
        if i.value in unrelated and i.value.type.dtype.is_floating_point
        else i
        for i in graph.inputs
    ]


def _resized(type: TensorType, dim: int, size: int) -> TensorType:
    return TensorType((*type.shape[:dim], size, *type.shape[dim + 1 :]), type.dtype)


class _Rewriter:
    """Every value keeps a node that makes it. Those that nothing reads in the end are dropped.

    What the forward pass has spread without selecting it first, such as the features of images,
    gets its gradient in its own size.
    """

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._producer = producers(graph.nodes)
        self._dense: dict[Value, _Dense] = {}
        self._sums: dict[Value, _Axis] = {}
        self._of_items: set[_Axis] = set()
        self._made: dict[tuple[Any, ...], Value] = {}

    def rewrite(self, node: Node) -> None:
        self._at, (result, *_) = node, node.outputs
        if node.call.op in (COMPRESS, SPREAD):
            x, mask = node.inputs
            axis = _Axis(
                mask, (result if node.call.op == COMPRESS else x).shape[0], node.call.args[2]
            )
            if node.call.op == SPREAD:
                if node.phase == "forward" and x not in self._dense:
                    self._of_items.add(axis)
                self._define(result, self._masked(self._as_dense(x, 0, axis), 0, axis, 0))
                return
            if node.phase == "forward" or axis not in self._of_items:
                self._dense[result] = _Dense(x, 0, axis)
            self._define(result, self._compressed(x, 0, axis))
            return
        for index, value in enumerate(node.inputs):
            dense = self._dense.get(value)
            if dense and (choice := _along(node, index, dense.dim, dense.axis)):
                self._on_all_rows(node, choice, dense.axis)
                return
        summed = self._sums.get(node.inputs[0]) if node.inputs else None
        if summed and node.call.op in (*VIEWS, CAST):
            self._sums[result] = summed
        self.nodes.append(self._with_count(node, summed) if summed else node)

    def _on_all_rows(self, node: Node, choice: Choice, axis: _Axis) -> None:
        results = self._densely(node, choice, axis)
        for value, result, placement in zip(node.outputs, results, choice.outputs):
            if isinstance(placement, Split):
                self._dense[value] = _Dense(result, placement.dim, axis)
                result = self._compressed(result, placement.dim, axis)
            else:
                self._sums[value] = axis
            self._define(value, result)

    def _densely(self, node: Node, choice: Choice, axis: _Axis) -> tuple[Value, ...]:
        """The node's call on all rows. Where it sums over them, the junk is masked first."""
        reduction = next((p.reduction for p in choice.outputs if isinstance(p, Pending)), None)
        inputs = list(node.inputs)
        for index, placement in enumerate(choice.inputs):
            if isinstance(placement, Split):
                value = self._as_dense(inputs[index], placement.dim, axis)
                dtype = value.type.dtype
                fill = neutral(reduction, dtype) if reduction else _harmless(node.call, dtype)
                if fill is not None:
                    value = self._masked(value, placement.dim, axis, fill)
                inputs[index] = value
        shapes = (
            _resized(type, p.dim, axis.mask.shape[0]).shape if isinstance(p, Split) else type.shape
            for type, p in zip(node.call.outputs, choice.outputs)
        )
        call = local_call(node.call, [whole(v.shape) for v in inputs], list(map(whole, shapes)))
        made = self._with_count(self._at.beside(call, inputs), axis)
        self.nodes.append(made)
        return made.outputs

    def _as_dense(self, value: Value, dim: int, axis: _Axis) -> Value:
        """Cheap nodes, such as the `expand` of a sum's gradient, are repeated on all rows."""
        if (dense := self._dense.get(value)) and dense[1:] == (dim, axis):
            return dense.value
        if (key := (value, dim, axis)) not in self._made:
            node = self._producer.get(value)
            is_cheap = node and len(node.outputs) == 1 and not rule_or_whole(node.call).heavy
            choice = _along(node, len(node.inputs), dim, axis) if node and is_cheap else None
            if node and choice and self._is_broadcast(node, choice, axis):
                (self._made[key],) = self._densely(node, choice, axis)
            else:
                self._made[key] = self._looked_up(value, dim, axis)
        return self._made[key]

    def _is_broadcast(self, node: Node, choice: Choice, axis: _Axis) -> bool:
        """Whether the node's result comes from dense values, and from ones without that axis."""
        for value, placement in zip(node.inputs, choice.inputs):
            if isinstance(placement, Split) and value not in self._dense:
                maker = self._producer.get(value)
                if not maker or len(maker.outputs) > 1 or rule_or_whole(maker.call).heavy:
                    return False
                further = _along(maker, len(maker.inputs), placement.dim, axis)
                if not further or not self._is_broadcast(maker, further, axis):
                    return False
        return True

    def _with_count(self, node: Node, axis: _Axis) -> Node:
        """A mean divides by the count. Computed from the mask, that is no constant of the Graph."""
        call = node.call
        divisor = call.args[1] if call.name == "div" and len(call.args) == 2 else None
        if type(divisor) is not int or divisor % axis.size or call.kwargs:
            return node
        if (dtype := call.inputs[0].dtype) not in (torch.float32, torch.float64):
            return node
        count = self._call(
            "aten.sum.dim_IntList", (self._cast(axis.mask, torch.int64), (0,), True), (1,)
        )
        count = self._call("aten.mul.Tensor", (self._reshaped(count, ()), divisor // axis.size), ())
        inputs = (node.inputs[0], self._cast(count, dtype))
        types = tuple(value.type for value in inputs)
        call = Call("aten.div.Tensor", (FIRST, Operand(1)), {}, types, call.outputs)
        return replace(node, call=call, inputs=inputs)

    def _masked(self, x: Value, dim: int, axis: _Axis, fill: Any) -> Value:
        fill = self._add(calls.full(TensorType((), x.type.dtype), fill))
        mask = self._reshaped(axis.mask, (*axis.mask.shape, *[1] * (len(x.shape) - 1 - dim)))
        return self._call("aten.where.self", (mask, x, fill), x.shape, x.type.dtype)

    def _positions(self, axis: _Axis, groups: int) -> Value:
        """For each element of the mask, the index in its group of the last true one so far."""
        shape = (groups, axis.mask.shape[0] // groups)
        counts = self._reshaped(self._cast(axis.mask, torch.int64), shape)
        counts = self._call("aten.cumsum.default", (counts, 1), shape)
        counts = self._call("aten.sub.Tensor", (counts, 1), shape)
        return self._call("aten.clamp_min.default", (counts, 0), shape)

    def _by_group(self, x: Value, axis: _Axis) -> tuple[Value, Value]:
        """`x` as (groups, rows of each, the rest), and the positions in the dense form of that."""
        x = self._reshaped(x, (axis.groups, x.shape[0] // axis.groups, *x.shape[1:]))
        positions = self._positions(axis, axis.groups)
        spaced = self._reshaped(positions, (*positions.shape, *[1] * (len(x.shape) - 2)))
        return x, self._add(calls.expand(spaced.type, (*positions.shape, *x.shape[2:])), spaced)

    def _looked_up(self, x: Value, dim: int, axis: _Axis) -> Value:
        """Where each row of the batch selects as many, it needs nothing from the other rows."""
        shape = _resized(x.type, dim, axis.mask.shape[0]).shape
        if dim == 0 and axis.groups > 1:
            x, positions = self._by_group(x, axis)
            return self._reshaped(
                self._call("aten.gather.default", (x, 1, positions), positions.shape), shape
            )
        positions = self._reshaped(self._positions(axis, 1), axis.mask.shape)
        return self._call("aten.index_select.default", (x, dim, positions), shape)

    def _compressed(self, x: Value, dim: int, axis: _Axis) -> Value:
        """Each selected row is added to zeros, as are the zeros of the others."""
        terms, result = self._masked(x, dim, axis, 0), _resized(x.type, dim, axis.size)
        if dim == 0 and axis.groups > 1:
            terms, positions = self._by_group(terms, axis)
            zeros = self._add(calls.full(_resized(terms.type, 1, axis.size // axis.groups), 0))
            total = self._call(
                "aten.scatter_add.default", (zeros, 1, positions, terms), zeros.shape
            )
            return self._reshaped(total, result.shape)
        zeros = self._add(calls.full(result, 0))
        positions = self._reshaped(self._positions(axis, 1), axis.mask.shape)
        return self._call("aten.index_add.default", (zeros, dim, positions, terms), result.shape)

    def _define(self, value: Value, source: Value) -> None:
        call = calls.reshape(source.type, value.shape)
        self.nodes.append(replace(self._at, call=call, inputs=(source,), outputs=(value,)))

    def _reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        return self._add(calls.reshape(x.type, tuple(shape)), x)

    def _cast(self, x: Value, dtype: torch.dtype) -> Value:
        result = TensorType(x.shape, dtype)
        return self._add(Call(CAST, (FIRST,), {"dtype": dtype}, (x.type,), (result,)), x)

    def _call(
        self, op: str, args: Iterable[Any], shape: Sequence[int], dtype: torch.dtype | None = None
    ) -> Value:
        """The result has the type of the first operand, unless another is given."""
        inputs = [item for item in args if isinstance(item, Value)]
        numbers = iter(range(len(inputs)))
        args = tuple(Operand(next(numbers)) if isinstance(a, Value) else a for a in args)
        result = TensorType(tuple(shape), dtype or inputs[0].type.dtype)
        return self._add(Call(op, args, {}, tuple(v.type for v in inputs), (result,)), *inputs)

    def _add(self, call: Call, *inputs: Value) -> Value:
        self.nodes.append(self._at.beside(call, inputs))
        return self.nodes[-1].outputs[0]


def _harmless(call: Call, dtype: torch.dtype) -> int | None:
    """What must replace the junk in an operand, since an index or a divisor can raise an error."""
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool or call.op in VIEWS:
        return None
    if call.name in ("div", "floor_divide", "remainder", "fmod"):
        return 1
    return None if torch.Tag.pointwise in getattr(call.target, "tags", ()) else 0


def _along(node: Node, tensor: int, dim: int, axis: _Axis) -> Choice | None:
    """How the node treats each index of that dimension by itself, or sums over them, if it does."""
    rule, cut = rule_or_whole(node.call), ((axis.size, 1),)
    choice = rule.following(tensor, Split(dim, cut))
    if choice is None:
        return None
    for shape, placement in zip(rule.shapes, (*choice.inputs, *choice.outputs)):
        if isinstance(placement, Split) and (placement.cut, shape[placement.dim]) != (
            cut,
            axis.size,
        ):
            return None
    if isinstance(rule, Windows) and any(splits(p, rule.dim) for p in choice.outputs):
        return None
    is_fused = node.call.name.startswith(("attention", "routed"))
    return None if is_fused or names_split_indices(rule, choice) else choice
