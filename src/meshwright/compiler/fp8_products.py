"""With precision="fp8", the products with weights take their factors in 8 bits.

    Before:  y = mm(x, permute(w))
    After:   sx = fp8_scales(amax(abs(x)));  sw = fp8_scales(amax(abs(w)))
             y = scaled_mm(to_fp8(x, sx), to_fp8(w, sw), sx, sw)

Where ranks split the dimension that the product sums over, the maxima are all-reduced, so each rank
rounds its part as one device would round the whole. `ir/fp8.py` describes the scales.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

import torch

from meshwright.compiler.redistributions import EXCHANGE, PACK, RELOCATE, UNPACK, Placed
from meshwright.errors import UnsupportedError
from meshwright.ir import call as calls
from meshwright.ir import fp8
from meshwright.ir.call import CAST, FIRST, VIEWS, Call, Operand, TensorType
from meshwright.ir.graph import Graph
from meshwright.ir.node import Node, Value, producers
from meshwright.layout.placement import REPLICATED, Layout, Pending, Placement, Split
from meshwright.layout.routes import route
from meshwright.rules.table import rule_or_whole

_MOST_OBLONG = 16
"""Rounding the factors of a narrower matrix, such as an adapter's, costs more than fp8 saves."""
_SCORING = ("_softmax", "_safe_softmax", "amax", "topk", "sort", "argmax")
_SAME_NUMBERS = (*VIEWS, CAST, PACK, EXCHANGE, UNPACK, RELOCATE)


def fp8_weights(graph: Graph) -> frozenset[str]:
    """The parameters whose products run in fp8: the matrices inside the network.

    Scores keep their 16 bits. A head's are the last product, and a router's are normalised or
    ranked before any other product reads them.
    """
    names, inner, scores = graph.parameter_names(), set[Value](), set[Value]()
    verdicts: dict[str, bool] = {}
    for node in reversed([node for node in graph.nodes if node.phase == "forward"]):
        is_inner, is_score = (not own.isdisjoint(node.outputs) for own in (inner, scores))
        for weight in (v for v in node.inputs if v in names and node.call.name == "mm"):
            is_broad = max(weight.shape) <= _MOST_OBLONG * min(weight.shape)
            suits = is_broad and is_inner and not is_score and weight.type.dtype == torch.bfloat16
            verdicts[names[weight]] = suits and verdicts.get(names[weight], True)
        is_product = rule_or_whole(node.call).heavy
        if is_product or is_inner:
            inner.update(node.inputs)
        if not is_product and (is_score or node.call.name in _SCORING):
            scores.update(node.inputs)
    if not any(verdicts.values()):
        raise UnsupportedError(
            'precision is "fp8", and no product of this model would run in it. It is for linear '
            "layers in bf16, other than heads, routers, experts and those with one side over "
            f'{_MOST_OBLONG} times the other. Give precision="bf16".'
        )
    return frozenset(name for name, suits in verdicts.items() if suits)


def with_fp8_products(placed: Placed, weights: Collection[str]) -> Placed:
    """Both those of the forward pass, and those that give the gradients of their inputs."""
    rewriter = _Rewriter(placed)
    chosen = {i.value for i in placed.inputs if i.kind == "parameter" and i.name in weights}
    for node in placed.nodes:
        reads_one = not chosen.isdisjoint(node.inputs)
        if reads_one and node.call.op in _SAME_NUMBERS:
            chosen.update(node.outputs)
        if reads_one and node.call.name == "mm":
            rewriter.add_product(node)
        else:
            rewriter.nodes.append(node)
    return replace(placed, nodes=tuple(rewriter.nodes), layouts=rewriter.layouts)


class _Rewriter:
    """Products that read the same factor, as queries, keys and values do, round it once."""

    def __init__(self, placed: Placed) -> None:
        self.nodes: list[Node] = []
        self.layouts = dict(placed.layouts)
        self._producer = producers(placed.nodes)
        self._factors: dict[Hashable, tuple[Value, Value]] = {}

    def add_product(self, product: Node) -> None:
        (a, a_scales), (b, b_scales) = (self._factor(product, side) for side in (0, 1))
        (result,), wanted = product.outputs, self.layouts[product.outputs[0]]
        layout = wanted
        for axis in (axis for v in product.inputs for axis in self.layouts[v].axes(Pending)):
            layout = layout.along(axis, REPLICATED)
        operands = a, b, a_scales, b_scales
        made = self._add(product, _call(fp8.SCALED_MM, operands, result.type), operands, layout)
        self._converted(product, made, wanted)
        self.nodes[-1] = replace(self.nodes[-1], outputs=(result,))

    def _factor(self, product: Node, side: int) -> tuple[Value, Value]:
        """In fp8, with the summed dimension last; and its scales."""
        root, views = product.inputs[side], list[Call]()
        while (view := self._producer.get(root)) and view.call.op in VIEWS:
            root, views = view.inputs[0], [*views, view.call]
        matrix = product.inputs[side]
        place = product.phase, product.stage, product.origin.block
        key = root, *views, side, self.layouts[matrix], place
        if key not in self._factors:
            self._factors[key] = self._rounded(product, matrix, transposed=bool(side))
        return self._factors[key]

    def _rounded(self, product: Node, matrix: Value, transposed: bool) -> tuple[Value, Value]:
        # The terms of a sum would round otherwise than the sum.
        matrix = self._converted(product, matrix, self.layouts[matrix].reduced())
        if transposed:
            layout = self.layouts[matrix]
            turned = Layout(layout.mesh, tuple(map(_turned, layout.placements)))
            call = calls.permute(matrix.type, (1, 0))
            matrix = self._add(product, call, [matrix], turned, _turned(matrix.micro))
        if isinstance(_of_peaks(matrix.micro), Pending):
            raise UnsupportedError(
                f'precision is "fp8", and micro-batches would divide the numbers that share a '
                f'scale in {product.origin}. Give micro_batches=1, or precision="bf16".'
            )
        layout, column = self.layouts[matrix], (matrix.shape[0], 1)
        partial = Layout(layout.mesh, tuple(map(_of_peaks, layout.placements)))
        narrow, wide = TensorType(column, matrix.type.dtype), TensorType(column, torch.float32)
        peaks = matrix
        for call, at in (
            (calls.identity("aten.abs.default", matrix.type), layout),
            (
                Call("aten.amax.default", (FIRST, (1,), True), {}, (matrix.type,), (narrow,)),
                partial,
            ),
            (Call(CAST, (FIRST,), {"dtype": torch.float32}, (narrow,), (wide,)), partial),
        ):
            peaks = self._add(product, call, [peaks], at)
        peaks = self._converted(product, peaks, partial.reduced())
        scales = self._add(product, calls.identity(fp8.SCALES, wide), [peaks], partial.reduced())
        call = _call(fp8.TO_FP8, (matrix, scales), TensorType(matrix.shape, fp8.FP8))
        return self._add(product, call, (matrix, scales), layout), scales

    def _converted(self, product: Node, value: Value, target: Layout) -> Value:
        for hop in route(self.layouts[value], target):
            for op in (RELOCATE,) if hop.kind == "keep_one" else (PACK, EXCHANGE, UNPACK):
                layout = hop.source if op == PACK else hop.target
                value = self._add(product, calls.identity(op, value.type, hop), [value], layout)
        return value

    def _add(
        self,
        product: Node,
        call: Call,
        inputs: Sequence[Value],
        layout: Layout,
        micro: Placement | None = None,
    ) -> Value:
        """The result lies in the micro-batches as the first input does, unless `micro` says."""
        result = Value(call.outputs[0], inputs[0].micro if micro is None else micro)
        self.nodes.append(replace(product, call=call, inputs=tuple(inputs), outputs=(result,)))
        self.layouts[result] = layout
        return result


def _call(op: str, inputs: Sequence[Value], result: TensorType) -> Call:
    operands = tuple(map(Operand, range(len(inputs))))
    return Call(op, operands, {}, tuple(value.type for value in inputs), (result,))


def _turned(placement: Placement) -> Placement:
    return Split(1 - placement.dim, placement.cut) if isinstance(placement, Split) else placement


def _of_peaks(placement: Placement) -> Placement:
    """How the largest magnitudes of a matrix's rows are placed, if the matrix is placed so."""
    return Pending("max") if isinstance(placement, Split) and placement.dim == 1 else placement
