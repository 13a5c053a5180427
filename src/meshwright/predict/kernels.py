"""Works out which kernels a rank's local graph launches, and how much memory it takes meanwhile.

Run eagerly, every result but a view is stored. Under Inductor, elementwise work is fused into its
readers, and is stored only where it leaves the graph or a library's kernel reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from meshwright.compiler.min_cut import is_free
from meshwright.ir.call import VIEWS, Call
from meshwright.ir.flops import multiply_adds
from meshwright.ir.fp8 import SCALED_MM
from meshwright.ir.masks import Band
from meshwright.ir.node import Node, Value
from meshwright.program.program import ComputeInTiles, LocalGraph

Strides = tuple[int, ...] | None
"""None for those of a contiguous tensor."""

_META = torch.device("meta")
_GATHERING = ("lookup", "index", "index_select", "gather")
_INLINED = (
    *(*_GATHERING, "pad", "cat", "join", "take", "filled", "bits", "uniform", "normal"),
    *("fp8_scales", "to_fp8"),
)
_REDUCING = (
    *("sum", "amax", "amin", "_softmax", "_safe_softmax", "_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward"),
)


class Kernel(NamedTuple):
    """`keys` is the length of a causal attention's rows, of which it skips about half.

    With a `band`, they are the rows of a masked attention, which skips the tiles outside that.
    `mask` is the formula of its mask.
    """

    kind: Literal["memory", "matrix", "fp8", "attention"]
    bytes: int
    flops: int = 0
    is_16_bit: bool = False
    keys: int = 0
    band: Band | None = None
    mask: str = ""


@dataclass(frozen=True)
class GraphCost:
    """The cost of one local graph. Its buffers are numbered, with the graph's inputs first.

    Attributes:
        peak: The most bytes that it has allocated at once.
        sizes: The bytes of each buffer that it leaves behind.
        outputs: The buffer and the strides of each output.
    """

    kernels: tuple[Kernel, ...]
    peak: int
    sizes: dict[int, int]
    outputs: tuple[tuple[int, Strides], ...]


def kernel_of(call: Call, moved: int) -> Kernel:
    shapes = [tensor.shape for tensor in call.inputs]
    flops = 2 * multiply_adds(call.name, shapes, call.outputs[0].shape)
    if not flops:
        return Kernel("memory", moved)
    if call.op == SCALED_MM:
        return Kernel("fp8", moved, flops)
    is_16_bit = call.inputs[0].dtype.itemsize == 2
    if not call.name.startswith("attention"):
        return Kernel("matrix", moved, flops, is_16_bit)
    keys = shapes[1 + (call.name != "attention")][2]
    mask, band = call.args[-3][:2] if isinstance(call.args[-3], tuple) else ("", None)
    keys = keys if call.args[-2] or band else 0
    return Kernel("attention", moved, flops, is_16_bit, keys, band, mask)


def graph_cost(
    graph: LocalGraph, strides: Sequence[Strides], compiled: bool, widens: bool
) -> GraphCost:
    like, views = _strides(graph, strides)
    inlined = _inlined(graph, views) if compiled else set()

    # For each value, the stored buffers behind it, with how much of each it reads.
    behind = {value: {number: value.type.bytes} for number, value in enumerate(graph.inputs)}
    sizes: dict[int, int] = {}
    stored: list[tuple[Node, dict[int, int], list[int]]] = []
    for node in graph.nodes:
        reads: dict[int, int] = {}
        for position, value in enumerate(node.inputs):
            is_part = node in views or (not position and node.call.name in _GATHERING)
            for buffer, size in behind[value].items():
                size = min(size, node.outputs[0].type.bytes) if is_part else size
                reads[buffer] = max(reads.get(buffer, 0), size)
        if node in views or node in inlined:
            behind[node.outputs[0]] = reads
            continue
        made = [len(graph.inputs) + len(sizes) + i for i in range(len(node.outputs))]
        for buffer, value in zip(made, node.outputs):
            sizes[buffer], behind[value] = value.type.bytes, {buffer: value.type.bytes}
        stored.append((node, reads, made))

    leaving = [next(iter(behind[value])) for value in graph.outputs]
    layouts = (None if like[v].is_contiguous() else like[v].stride() for v in graph.outputs)
    return GraphCost(
        tuple(_kernels(stored, sizes, compiled)),
        _peak(stored, sizes, set(leaving), compiled, widens),
        {buffer: sizes[buffer] for buffer in leaving if buffer in sizes},
        tuple(zip(leaving, layouts)),
    )


def in_tiles(cost: GraphCost, compute: ComputeInTiles) -> GraphCost:
    """The cost of all rows, from that of one tile. Its results are copied to their places."""
    graph, rows, tile = compute.graph, compute.rows, compute.tile
    if rows == tile:
        return cost
    first, places = len(graph.inputs), compute.in_place_of
    written = {
        places.get(number, first + number): value.type.bytes // tile * rows
        for number, value in enumerate(graph.outputs)
    }
    sizes = {buffer: size for buffer, size in written.items() if buffer >= first}
    kernels = (*cost.kernels * -(-rows // tile), Kernel("memory", sum(written.values())))
    outputs = tuple((buffer, None) for buffer in written)
    return GraphCost(kernels, cost.peak + sum(sizes.values()), sizes, outputs)


_Stored = Sequence[tuple[Node, dict[int, int], list[int]]]
"""The nodes whose results are stored, each with the buffers that it reads and writes."""


def _strides(graph: LocalGraph, given: Sequence[Strides]) -> tuple[dict[Value, Tensor], set[Node]]:
    """Each value on the meta device, and the nodes that copy nothing. A reshape may have to."""

    def blank(value: Value, strides: Strides = None) -> Tensor:
        if strides is None:
            return torch.empty(value.shape, device=_META)
        return torch.empty_strided(value.shape, strides, device=_META)

    like, views = dict(zip(graph.inputs, map(blank, graph.inputs, given))), set()
    for node in graph.nodes:
        call, operands = node.call, [like[value] for value in node.inputs]
        if call.op in VIEWS or call.name == "take":
            (result,) = call.evaluate(operands, _META)
            like[node.outputs[0]] = result
            if result.untyped_storage() is operands[0].untyped_storage():
                views.add(node)
            continue
        for value in node.outputs:
            follows = is_free(node) or call.name.startswith("attention")
            models = (t for t in operands if follows and t.shape == value.shape and all(t.stride()))
            model = next(models, None)
            like[value] = blank(value) if model is None else torch.empty_like(model)
    return like, views


def _is_fusible(node: Node) -> bool:
    return is_free(node) or node.call.name in (*_INLINED, *_REDUCING)


def _inlined(graph: LocalGraph, views: set[Node]) -> set[Node]:
    needed, found = set(graph.outputs), set()
    for node in reversed(graph.nodes):
        is_needed = not needed.isdisjoint(node.outputs)
        if not _is_fusible(node) or (node in views and is_needed):
            needed.update(node.inputs)
        elif not is_needed and node.call.name not in _REDUCING and len(node.outputs) == 1:
            found.add(node)
    return found


def _kernels(stored: _Stored, sizes: dict[int, int], compiled: bool) -> list[Kernel]:
    """Compiled, the work between two of a library's kernels passes over each buffer once."""
    kernels: list[Kernel] = []
    touched: set[int] = set()
    for node, reads, made in stored:
        if not (compiled and _is_fusible(node)):
            touched = set()
        moved = sum(size for buffer, size in reads.items() if buffer not in touched)
        kernels.append(kernel_of(node.call, moved + sum(sizes[buffer] for buffer in made)))
        if _is_fusible(node):
            touched.update(reads, made)
    return kernels


def _widened_bytes(call: Call) -> int:
    """The fp32 copies of a 16-bit product's operands and results, which the results replace."""
    if not kernel_of(call, 0).is_16_bit:
        return 0
    operands, results = (
        sum(tensor.bytes for tensor in each if tensor.dtype.itemsize == 2)
        for each in (call.inputs, call.outputs)
    )
    return max(2 * operands + results, 2 * results)


def _peak(
    stored: _Stored, sizes: dict[int, int], leaving: set[int], compiled: bool, widens: bool
) -> int:
    """Compiled, an elementwise result takes the place of an operand that is read no more."""
    last = {buffer: node for node, reads, made in stored for buffer in (*made, *reads)}
    now = peak = 0
    for node, reads, made in stored:
        done = [b for b in (*reads, *made) if b in sizes and b not in leaving and last[b] is node]
        now += sum(sizes[buffer] for buffer in made)
        in_place = compiled and is_free(node) and any(sizes[b] == sizes[made[0]] for b in done)
        in_place = in_place or node.call.name.endswith("_")
        scratch = _widened_bytes(node.call) if widens else 0
        peak = max(peak, now + scratch - in_place * sizes[made[0]])
        now -= sum(sizes[buffer] for buffer in done)
    return peak
