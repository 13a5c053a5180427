"""Passes over a graph whose values have layouts. Each is a pure function, and ignores the rank."""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch

from meshwright.compiler.min_cut import cheapest_to_keep, compared_exactly, is_free
from meshwright.compiler.redistributions import EXCHANGES, PACK, UNPACK, Placed, hop_of
from meshwright.ir.call import VIEWS
from meshwright.ir.flops import KEPT_BY_SELECTIVE_RECOMPUTE
from meshwright.ir.graph import blocks_of
from meshwright.ir.kernels import SELECT
from meshwright.ir.node import Node, Value, needed_for, producers, run_order


def recompute(placed: Placed, how: str) -> Placed:
    """Let the backward pass compute again what it needs from a block's forward pass.

    Before:  forward: h = f(x); y = g(h)    backward: dx = df(x, dg(h, dy))
    After:   forward: h = f(x); y = g(h)    backward: h2 = f(x); dx = df(x, dg(h2, dy))

    "full" keeps only what enters the block. "selective" also keeps the results of products with
    weights, of fused attention and of collectives. Both keep choices, such as a router's.
    """
    if how == "none":
        return placed
    region = _regions(placed)
    kept = _leaving(placed, region) | _choices(placed)
    for node in region:
        arrives = node.call.op == UNPACK and (how == "selective" or hop_of(node).axis is None)
        if (
            arrives
            or node.call.op == SELECT
            or (how == "selective" and node.call.name in KEPT_BY_SELECTIVE_RECOMPUTE)
        ):
            kept.update(node.outputs)
    return _repeating(placed, region, kept)


def keep_less(placed: Placed) -> Placed:
    """Repeat elementwise work in the backward pass, where that saves memory. Compiled, it is free.

    Before:  forward: s = silu(g); h = mul(s, u)    backward reads g, u, s and h
    After:   forward: the same                      backward reads g and u, and makes s and h
    """
    forward = [node for node in placed.nodes if node.phase == "forward"]
    free = {node: (node.origin.block, node.stage) for node in forward if is_free(node)}
    leaving = _leaving(placed, {node: (node.origin.block, node.stage) for node in forward})
    forced = leaving | compared_exactly(placed) | _choices(placed)
    return _repeating(placed, free, cheapest_to_keep(placed, free, forced) | forced)


def _choices(placed: Placed) -> set[Value]:
    """The indices that the forward pass derives from computed numbers, with what is ranked by them.

    Computed again by other kernels, two close scores may swap places. The backward pass would
    then send a token to another expert than the forward pass did.
    """
    derived = {source.value for source in placed.inputs if source.kind == "parameter"}
    found: set[Value] = set()
    for node in placed.nodes:
        if node.phase in ("before", "forward") and not derived.isdisjoint(node.inputs):
            derived.update(node.outputs)
            chooses = any(value.type.dtype in (torch.int32, torch.int64) for value in node.outputs)
            # A pooling's indices are larger than all else, and a swap there changes little.
            is_own_work = node.call.op not in (*VIEWS, *EXCHANGES, PACK)
            if chooses and is_own_work and "pool" not in node.call.name:
                found.update(node.outputs)
    return found


def _leaving(placed: Placed, region: Mapping[Node, Hashable]) -> set[Value]:
    """What a region makes, and the forward pass reads outside it."""
    producer = producers(region)
    return {
        value
        for node in placed.nodes
        if node.phase in ("before", "forward")
        for value in node.inputs
        if value in producer and region[producer[value]] != region.get(node)
    }


def _repeating(placed: Placed, region: Collection[Node], kept: Collection[Value]) -> Placed:
    """The backward pass repeats the nodes of `region`, as far back as the values that are kept."""
    producer = producers(region)
    again: dict[Value, Value] = {}
    layouts, nodes = dict(placed.layouts), []

    def repeat(values: tuple[Value, ...], reader: Node) -> None:
        wanted, pending = set(), list(values)
        while pending:
            value = pending.pop()
            maker = None if value in kept or value in again else producer.get(value)
            if maker is not None and maker not in wanted and _may_repeat(maker, reader):
                wanted.add(maker)
                pending += maker.inputs
        for node in sorted(wanted, key=order.__getitem__):
            outputs = tuple(Value(value.type, value.micro) for value in node.outputs)
            origin = replace(node.origin, block=reader.origin.block)
            inputs = tuple(again.get(value, value) for value in node.inputs)
            place: dict[str, Any] = {"origin": origin, "phase": reader.phase, "stage": reader.stage}
            nodes.append(replace(node, inputs=inputs, outputs=outputs, **place))
            layouts.update({new: layouts[old] for old, new in zip(node.outputs, outputs)})
            again.update({old: new for old, new in zip(node.outputs, outputs) if old not in kept})

    order = {node: position for position, node in enumerate(region)}
    for node in placed.nodes:
        if node.phase == "backward" or (node.phase == "after" and node.origin.block):
            repeat(node.inputs, node)
            node = replace(node, inputs=tuple(again.get(value, value) for value in node.inputs))
        nodes.append(node)
    return replace(placed, nodes=tuple(nodes), layouts=layouts)


def _may_repeat(maker: Node, reader: Node) -> bool:
    """A tower runs before the micro-batches, and its backward pass after them."""
    if maker.phase == "before":
        return reader.phase == "after" and maker.mesh == reader.mesh
    return reader.phase == "backward" and maker.stage == reader.stage


def _regions(placed: Placed) -> dict[Node, Hashable]:
    """The forward nodes to repeat, by block. With no blocks, √n runs of √n modules each."""
    forward = [node for node in placed.nodes if node.phase == "forward"]
    if any(node.origin.block for node in forward):
        early = [node for node in placed.nodes if node.phase == "before"]
        return {n: (n.origin.block, n.stage) for n in (*early, *forward) if n.origin.block}
    length = 2 * math.isqrt(max((node.origin.position for node in forward), default=0) // 2 + 1)
    return {node: (node.origin.position // length, node.stage) for node in forward}


def weight_gradients_last(placed: Placed) -> Placed:
    """Within each block, set apart the work that a zero-bubble schedule could put off.

    It is then compiled by itself under every schedule, and so rounds alike.
    """
    backward = [node for node in placed.nodes if node.phase == "backward"]
    place = {value: (node.origin.block, node.stage) for node in backward for value in node.outputs}
    read = ((value, (n.origin.block, n.stage)) for n in backward for value in n.inputs)
    urgent = set(needed_for((v for v, here in read if place.get(v, here) != here), backward))
    nodes: list[Node] = []
    for block in blocks_of(placed.nodes):
        is_split = block.nodes[0].phase == "backward" and block.nodes[0].origin.block
        late = {n: None for n in block.nodes if is_split and n not in urgent and not _receives(n)}
        nodes += [node for node in block.nodes if node not in late]
        nodes += [replace(n, origin=replace(n.origin, is_for_weights=True)) for n in late]
    return replace(placed, nodes=tuple(nodes))


def defer_weight_gradients(placed: Placed, keeps_blocks: bool) -> Placed:
    """Put off, to a phase of its own, the backward work that no other stage is waiting for.

    Before:  backward: dx = mm(dy, w); dw = mm(dy, x); send(dx)
    After:   backward: dx = mm(dy, w); send(dx)    weight gradient: dw = mm(dy, x)

    With `keeps_blocks`, a block gives up only what `weight_gradients_last` has set apart.
    """
    stage = {value: node.stage for node in placed.nodes for value in node.outputs}
    backward = [node for node in placed.nodes if node.phase == "backward"]
    handed_on = [
        v for node in backward for v in node.inputs if stage.get(v, node.stage) != node.stage
    ]
    if keeps_blocks:
        kept = (n for n in backward if n.origin.block and not n.origin.is_for_weights)
        handed_on += [value for node in kept for value in node.outputs]
    urgent = set(needed_for(handed_on, backward))
    nodes = (
        replace(node, phase="weight gradient")
        if node.phase == "backward" and node not in urgent and not _receives(node)
        else node
        for node in placed.nodes
    )
    return replace(placed, nodes=tuple(sorted(nodes, key=run_order)))


def _receives(node: Node) -> bool:
    return node.call.op == UNPACK and hop_of(node).axis is None
