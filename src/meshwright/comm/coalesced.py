"""Redistributing many tensors at once. Those that take the same hop share one collective."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.comm.redistribute import Move, move
from meshwright.comm.transport import Pieces, Transport, Wait
from meshwright.layout import pieces
from meshwright.layout.placement import Layout, Shape
from meshwright.layout.routes import hop_groups, route


class Item(NamedTuple):
    """The arguments of one `redistribute`. The result is written `into` a tensor, if given."""

    local: Tensor
    shape: Shape
    source: Layout
    target: Layout
    into: Tensor | None = None


def start_together(items: Sequence[Item], transport: Transport) -> Wait:
    """Every rank of the job calls this. Each tensor's last hop is still under way afterwards."""
    routes = [route(item.source, item.target) for item in items]
    shapes, targets = [item.shape for item in items], [item.into for item in items]
    wait: Wait = [item.local for item in items].copy
    for left in range(max(map(len, routes), default=0), 0, -1):
        moves: dict[int, Move] = {}
        for number, hops in enumerate(routes):
            if len(hops) >= left:
                transport.open_groups(hop_groups(hops[-left]))
                moves[number] = move(hops[-left], shapes[number], transport.rank)
        wait = _start_hops(wait(), moves, targets if left == 1 else [None] * len(items), transport)
    return wait


def _start_hops(
    locals_: list[Tensor],
    moves: dict[int, Move],
    targets: Sequence[Tensor | None],
    transport: Transport,
) -> Wait:
    results, groups = dict(enumerate(locals_)), dict[object, list[int]]()
    for number, own in moves.items():
        local, exchange, target = locals_[number], own.collective, targets[number]
        if exchange is None or exchange.kind == "transfer":
            found = own.carry_out(local, transport)
            results[number] = found if target is None else target.copy_(found)
        else:
            key = exchange.kind, exchange.to, exchange.reduction, local.dtype, local.device
            groups.setdefault(key, []).append(number)
            del results[number]
    waits = [
        (numbers, _start_one([(locals_[n], moves[n]) for n in numbers], transport))
        for numbers in groups.values()
    ]

    def wait() -> list[Tensor]:
        for numbers, arrival in waits:
            for number, parts in zip(numbers, arrival()):
                own, target = moves[number], targets[number]
                assert own.shape is not None
                if target is None:
                    target = pieces.join(parts, own.places, own.shape)
                else:
                    for part, place in zip(parts, own.places):
                        pieces.put(target, place, part)
                results[number] = target
        return [results[number] for number in range(len(results))]

    return wait


def _start_one(
    group: Sequence[tuple[Tensor, Move]], transport: Transport
) -> Callable[[], list[Sequence[Tensor]]]:
    """One collective. Its wait gives the pieces that have arrived for each tensor."""
    taken = [[pieces.take(local, region) for region in own.takes] for local, own in group]
    exchanges = [own.collective for _, own in group if own.collective is not None]
    dtype = group[0][0].dtype
    if len(group) == 1:
        alone = transport.start(exchanges[0], taken[0], dtype)
        return lambda: [alone()]
    sent, received = (
        tuple((sum(map(math.prod, shapes)),) for shapes in zip(*side))
        for side in ([each.sent for each in exchanges], [each.received for each in exchanges])
    )
    flat = torch.cat([part.reshape(-1) for part in chain(*zip(*taken))])
    rows: Pieces = flat.split([size for (size,) in sent])
    if len(sent) > 1 and len(set(sent)) == 1:
        rows = flat.view(len(sent), *sent[0])
    merged = replace(exchanges[0], sent=sent, received=received)
    in_place = merged.kind == "all_reduce" and flat.device == transport.device
    wait = transport.start(merged, rows, dtype, into=[flat] if in_place else None)

    def unpack(arrived: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        return list(map(Tensor.view, arrived.split(list(map(math.prod, shapes))), shapes))

    shapes = list(zip(*(each.received for each in exchanges)))
    return lambda: list(zip(*map(unpack, wait(), shapes)))
