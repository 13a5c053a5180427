"""The all-to-all exchanges of expert parallelism, whose sizes depend on the router's choices.

A rank's own rows are sorted by part, by rank and by expert. So they arrive by rank and by expert,
and are then put in the order of the experts.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.backends.grouped_matmul import known_as
from meshwright.comm.transport import Collective, Transport, Wait


class Leg(NamedTuple):
    """One part of a route: which of a rank's `own` rows go, and how many to and from each rank.

    `order` has, in the order of the experts, the places at which rows arrive.
    """

    own: slice
    sent: list[int]
    received: list[int]
    order: Tensor


def start_route(transport: Transport, counts: Collective, ends: Tensor) -> Callable[[], list[Any]]:
    """It gives the legs, and then each part's ends. That is a layer's one wait for the device."""
    loads = (ends - F.pad(ends[:-1], (1, 0))).view(counts.sent[0][0], len(counts.to), -1)
    wait = transport.start(counts, loads.transpose(0, 1).contiguous().unbind(), loads.dtype)

    def finish() -> list[Any]:
        arrived = torch.stack(wait(), 1)
        legs, all_ends, start = [], [], 0
        for coming, *on_host in zip(arrived, *torch.stack([loads, arrived]).tolist()):
            sent, received = (list(map(sum, side)) for side in on_host)
            own, start = slice(start, start + sum(sent)), start + sum(sent)
            legs.append(Leg(own, sent, received, _by_expert(coming, sum(received))))
            stops = list(accumulate(map(sum, zip(*on_host[1]))))
            all_ends.append(known_as(coming.sum(0).cumsum(0, dtype=torch.int32), stops))
        return [legs, *all_ends]

    return finish


def _by_expert(loads: Tensor, rows: int) -> Tensor:
    """`loads` has the length of each rank's run of rows for each expert."""
    lengths = loads.T.flatten()
    shifts = loads.flatten().cumsum(0).view(loads.shape).T.flatten() - lengths.cumsum(0)
    each = shifts.repeat_interleave(lengths, output_size=rows)
    return each + torch.arange(rows, device=loads.device)


def start_dispatch(
    transport: Transport, group: tuple[int, ...], part: int, x: Tensor, legs: Sequence[Leg], *_: Any
) -> Wait:
    leg = legs[part]
    arrived = x.new_empty(len(leg.order), *x.shape[1:])
    wait = _start(transport, group, x[leg.own].split(leg.sent), arrived.split(leg.received))

    def finish() -> list[Tensor]:
        wait()
        return [arrived.index_select(0, leg.order)]

    return finish


def start_combine(
    transport: Transport,
    group: tuple[int, ...],
    part: int,
    y: Tensor,
    legs: Sequence[Leg],
    so_far: Tensor | None = None,
) -> Wait:
    leg = legs[part]
    rows = y.new_empty(legs[-1].own.stop, *y.shape[1:]) if so_far is None else so_far
    going = y.new_empty(y.shape).index_copy_(0, leg.order, y)
    wait = _start(transport, group, going.split(leg.received), rows[leg.own].split(leg.sent))

    def finish() -> list[Tensor]:
        wait()
        return [rows]

    return finish


def _start(
    transport: Transport, group: tuple[int, ...], going: Sequence[Tensor], into: Sequence[Tensor]
) -> Wait:
    sent, received = (tuple(tuple(piece.shape) for piece in side) for side in (going, into))
    exchange = Collective("all_to_all", group, group, sent, received)
    return transport.start(exchange, going, going[0].dtype, into=into)
