"""Letting the host work out the spans of a mask that depends on the batch alone.

    Before:  s = mask_spans(factors);  out = attention(q, k, v, (formula, band, s, *factors))
    After:   s is an input, which stays on the host

The host needs the spans to choose kernels. Reading them from a GPU would make it wait, so it
computes them from its own copy of the batch, and only for its own rows.
"""

from dataclasses import replace
from typing import NamedTuple

from meshwright.compiler.redistributions import (
    EXCHANGE,
    IN_BLOCKS,
    PACK,
    RELOCATE,
    UNPACK,
    Placed,
    hop_of,
)
from meshwright.ir import call as calls
from meshwright.ir import masks
from meshwright.ir.call import CAST, FIRST, VIEWS, Call, TensorType
from meshwright.ir.graph import Input
from meshwright.ir.kernels import PIN, SELECT
from meshwright.ir.node import Node, Value, needed_for
from meshwright.layout.placement import REPLICATED, Layout, Region, Split, extent, within
from meshwright.program.program import HostInput, LocalGraph
from meshwright.rules.local import local_call, splits

_IDENTITIES = (PACK, EXCHANGE, UNPACK, RELOCATE, SELECT, PIN)


class HostMask(NamedTuple):
    """The `nodes` lead from the `sources` to the spans. The `axes` divide all that work by rows."""

    sources: tuple[Input, ...]
    nodes: tuple[Node, ...]
    axes: frozenset[str]


def with_host_masks(placed: Placed) -> tuple[Placed, dict[str, HostMask]]:
    """Also gives how each new input is computed, by its name."""
    layouts, inputs, nodes = dict(placed.layouts), list(placed.inputs), list[Node]()
    found: dict[str, HostMask] = {}
    wholes: dict[Value, Value | None] = {}
    parts: dict[tuple[Value, str, int], Value] = {}

    def whole_of(spans: Value) -> Value | None:
        if spans not in wholes:
            wholes[spans] = None
            if mask := _host_mask(spans, placed):
                found[name := f"mask {len(found)}"] = mask
                wholes[spans] = whole = Value(spans.type)
                layouts[whole] = layouts[spans]
                inputs.append(Input("host", name, whole, mesh=layouts[spans].mesh))
        return wholes[spans]

    for node in placed.nodes:
        mask = node.call.args[-3] if node.call.op in (*IN_BLOCKS, *IN_BLOCKS.values()) else None
        if isinstance(mask, tuple) and (own := whole_of(spans := node.inputs[mask[2].index])):
            if isinstance(spans.micro, Split):
                if (key := (own, node.phase, node.stage)) not in parts:
                    parts[key] = part = Value(spans.type, spans.micro)
                    layouts[part], call = layouts[own], calls.identity(SELECT, own.type)
                    nodes.append(replace(node, call=call, inputs=(own,), outputs=(part,)))
                own = parts[key]
            node = replace(node, inputs=tuple(own if v is spans else v for v in node.inputs))
        nodes.append(node)
    if not found:
        return placed, found
    live = tuple(needed_for((output.value for output in placed.outputs), nodes))
    on_host = frozenset([*filter(None, wholes.values()), *parts.values()])
    return replace(
        placed, inputs=tuple(inputs), nodes=live, layouts=layouts, on_host=on_host
    ), found


def _host_mask(spans: Value, placed: Placed) -> HostMask | None:
    nodes = needed_for([spans], placed.nodes)
    read = {value for node in nodes for value in node.inputs}
    sources = tuple(source for source in placed.inputs if source.value in read)
    if any(source.kind in ("parameter", "random") for source in sources):
        return None
    if not all(map(_is_exact_and_small, nodes)):
        return None
    layout = placed.layouts[spans]
    axes = {name for name, own in zip(layout.mesh.names, layout.placements) if splits(own, 0)}
    for hop in (hop_of(node) for node in nodes if node.call.op in (EXCHANGE, RELOCATE)):
        if hop.axis is None:
            axes.clear()
        elif hop.kind != "slice":
            axes.discard(hop.source.mesh.names[hop.axis])
    return HostMask(sources, tuple(nodes), frozenset(axes))


def _is_exact_and_small(node: Node) -> bool:
    """Arithmetic on floats might round otherwise on the host than on the device."""
    call = node.call
    if call.op == masks.SPANS:
        is_dense = any(min((1, 1, *x.shape)[-2:]) > 1 for x in call.inputs)
        return not is_dense and masks.is_boolean(call.args[1], [x.dtype for x in call.inputs])
    if call.op in (*_IDENTITIES, *VIEWS, CAST, calls.FULL):
        return True
    is_exact = not any(x.dtype.is_floating_point or x.dtype.is_complex for x in call.outputs)
    return is_exact and call.op.startswith(("aten.", "mw.pad"))


def host_input(mask: HostMask, placed: Placed, rank: int) -> HostInput:
    """What `rank` computes: its own rows of each value, and then its part of the spans."""

    def region(value: Value) -> Region:
        layout = placed.layouts[value]
        pairs = zip(layout.mesh.names, layout.placements)
        own = tuple(placement if name in mask.axes else REPLICATED for name, placement in pairs)
        holder = rank if mask.axes else layout.mesh.ranks[0]
        return Layout(layout.mesh, own).region(value.shape, holder)

    def add(call: Call, operands: list[Value]) -> tuple[Value, ...]:
        operands = operands if call.op != "mw.filled" else []
        nodes.append(Node(call, tuple(operands), tuple(map(Value, call.outputs))))
        return nodes[-1].outputs

    def take(value: Value, part: Region) -> Value:
        own, type = local[value], TensorType(extent(part), value.type.dtype)
        call = Call("mw.take", (FIRST, within(part, region(value))), {}, (own.type,), (type,))
        return own if type == own.type else add(call, [own])[0]

    nodes: list[Node] = []
    values = [source.value for source in mask.sources]
    local = {value: Value(TensorType(extent(region(value)), value.type.dtype)) for value in values}
    for node in mask.nodes:
        if node.call.op in _IDENTITIES:
            local[node.outputs[0]] = take(node.inputs[0], region(node.outputs[0]))
            continue
        call = local_call(node.call, *(list(map(region, s)) for s in (node.inputs, node.outputs)))
        call = replace(call, op=masks.SPANS_BY_SEARCH) if call.op == masks.SPANS else call
        local.update(zip(node.outputs, add(call, [local[value] for value in node.inputs])))
    (spans,) = mask.nodes[-1].outputs
    result = take(spans, placed.layouts[spans].region(spans.shape, rank))
    graph = LocalGraph(tuple(local[value] for value in values), tuple(nodes), (result,))
    return HostInput(graph, tuple((s.kind, s.name, region(s.value)) for s in mask.sources))
