"""Matching the ranks' exchanges against each other, so that a Program cannot hang.

The model is the strictest that a back end has: each rank works through its exchanges in order,
and one ends only when all of its peers have reached it too.
"""

from collections.abc import Sequence

import torch

from meshwright.errors import DeadlockError
from meshwright.layout.transport import Collective

Event = tuple[Collective, torch.dtype]


def check_no_deadlock(events: Sequence[Sequence[Event]]) -> None:
    """`events[rank]` are the exchanges of that rank, in the order in which it starts them."""
    position = [0] * len(events)
    unmatched = [_messages(rank, own, 0) for rank, own in enumerate(events)]
    ready = list(range(len(events)))
    while ready:
        rank = ready.pop()
        for message in [m for m in unmatched[rank] if m in unmatched[_peer(m, rank)]]:
            for party in message[:2]:
                unmatched[party].discard(message)
            if not unmatched[_peer(message, rank)]:
                ready.append(_peer(message, rank))
        if not unmatched[rank] and position[rank] < len(events[rank]):
            position[rank] += 1
            unmatched[rank] = _messages(rank, events[rank], position[rank])
            ready.append(rank)
    stuck = [
        f"rank {rank} waits in exchange {position[rank]}, {own[position[rank]][0]}"
        for rank, own in enumerate(events)
        if position[rank] < len(own)
    ]
    if stuck:
        raise DeadlockError("these Programs could deadlock:\n  " + "\n  ".join(stuck[:4]))


Message = tuple[int, int, object]
"""The sender, the receiver, and all that the two must agree on."""


def _peer(message: Message, rank: int) -> int:
    return message[0] if message[1] == rank else message[1]


def _messages(rank: int, events: Sequence[Event], position: int) -> set[Message]:
    if position == len(events):
        return set()
    collective, dtype = events[position]
    group = None if collective.kind == "transfer" else collective.to
    terms = (collective.kind, collective.reduction, group, dtype)
    sent = collective.outgoing(collective.sent).items()
    messages: set[Message] = {(rank, peer, (terms, shape)) for peer, shape in sent}
    messages |= {(peer, rank, (terms, shape)) for peer, shape in collective.incoming().items()}
    return {message for message in messages if message[0] != message[1]}
