"""The all-to-all exchanges of expert parallelism, whose sizes depend on the router's choices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.comm.transport import Collective, Transport, Wait


class RowRouting(NamedTuple):
    """This rank's rows in the order of their ranks, and how many go to and come from each."""

    order: Tensor
    sent: list[int]
    received: list[int]


def start_route(
    transport: Transport, counts: Collective, owners: Sequence[int], ids: Tensor
) -> Callable[[], list[RowRouting]]:
    """`owners` has, for each id, its rank's place in the group. The wait is one for the device."""
    places = torch.tensor(owners, device=ids.device)[ids.clamp(0, len(owners) - 1)]
    sent = (places == torch.arange(len(counts.to), device=ids.device)[:, None]).sum(1)
    wait = transport.start(counts, sent.split(1), sent.dtype)
    order = places.argsort(stable=True)
    return lambda: [RowRouting(order, *torch.stack([sent, torch.cat(wait())]).tolist())]


def start_dispatch(
    transport: Transport, group: tuple[int, ...], x: Tensor, route: RowRouting
) -> Wait:
    wait = _start(transport, group, x.index_select(0, route.order), route.sent, route.received)
    return lambda: [torch.cat(wait())]


def start_combine(
    transport: Transport, group: tuple[int, ...], x: Tensor, route: RowRouting
) -> Wait:
    wait = _start(transport, group, x, route.received, route.sent)

    def finish() -> list[Tensor]:
        rows = torch.cat(wait())
        return [torch.empty_like(rows).index_copy_(0, route.order, rows)]

    return finish


def _start(
    transport: Transport, group: tuple[int, ...], x: Tensor, sent: list[int], received: list[int]
) -> Wait:
    going, coming = (tuple((rows, *x.shape[1:]) for rows in side) for side in (sent, received))
    exchange = Collective("all_to_all", group, group, going, coming)
    return transport.start(exchange, x.split(sent), x.dtype)
