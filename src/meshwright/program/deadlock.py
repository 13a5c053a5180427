"""Matching the ranks' exchanges against each other, so that a Program cannot hang.

The model is the strictest that a back end has: each rank works through its exchanges in order,
and one ends only when all of its peers have reached it too.

A *channel* is a group, or the way from one rank to another. Its parties must make the same
exchanges on it, so each rank sends rank 0 just a checksum of those, and the order in which it uses
its channels. Thousands of ranks are of only a few kinds, about one for each pipeline stage, and
rank 0 plays one rank of each.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from scipy.cluster.hierarchy import DisjointSet

from meshwright.comm.transport import Collective, digest
from meshwright.errors import DeadlockError

Event = tuple[Collective, torch.dtype]


class Channel(NamedTuple):
    """For a group, `first` and `last` are its ends. Otherwise, the sender and the receiver."""

    first: int
    last: int
    parties: int = 2
    members: int | None = None

    @classmethod
    def of(cls, group: tuple[int, ...]) -> "Channel":
        return cls(group[0], group[-1], len(group), hash(group))

    def __str__(self) -> str:
        if self.members is None:
            return f"from rank {self.first} to rank {self.last}"
        return f"among the {self.parties} ranks from {self.first} to {self.last}"


class Use(NamedTuple):
    """All of a rank's exchanges on one channel.

    Attributes:
        terms: A checksum of what all parties must have alike.
        balance: One of the all-to-all pieces sent, less those received. The parties' add up to 0.
    """

    channel: Channel
    terms: int
    balance: int


class Summary(NamedTuple):
    """`order` has, for each exchange, its places in `uses`. It is compressed JSON."""

    order: bytes
    uses: tuple[Use, ...]


def summarise(rank: int, events: Sequence[Event]) -> Summary:
    """`events` are the rank's exchanges, in the order in which it starts them."""
    legs: dict[Hashable, list[Use]] = {}
    places: dict[Channel, int] = {}
    sums: dict[Channel, tuple[int, int]] = defaultdict(lambda: (0, 0))
    order = []
    for collective, dtype in events:
        if (key := (id(collective), dtype)) not in legs:
            legs[key] = list(_legs(rank, collective, dtype))
        order.append([places.setdefault(leg.channel, len(places)) for leg in legs[key]])
        for channel, terms, balance in legs[key]:
            checksum = hash((sums[channel][0], terms))
            sums[channel] = checksum, sums[channel][1] + balance * (checksum | 1)
    uses = tuple(Use(channel, *sums[channel]) for channel in places)
    return Summary(zlib.compress(json.dumps(order).encode()), uses)


def _legs(rank: int, collective: Collective, dtype: torch.dtype) -> Iterator[Use]:
    """Python hashes tuples of numbers alike in every process."""
    kind, terms = collective.kind, digest((collective.kind, collective.reduction, dtype))
    if kind in ("transfer", "all_to_all"):
        sent = [(rank, *piece) for piece in collective.outgoing(collective.sent).items()]
        received = [(peer, rank, shape) for peer, shape in collective.incoming().items()]
    if kind == "transfer":
        for sender, receiver, shape in (*sent, *received):
            if sender != receiver:
                yield Use(Channel(sender, receiver), hash((terms, shape)), 0)
    elif kind == "all_to_all":
        yield Use(Channel.of(collective.to), terms, sum(map(hash, sent)) - sum(map(hash, received)))
    else:
        shapes = collective.sent if kind == "reduce_scatter" else collective.received
        yield Use(Channel.of(collective.to), hash((terms, shapes)), 0)


_Party = tuple[int, int]
"""A rank, and the channel's place in its `uses`."""


def check_no_deadlock(summaries: Sequence[Summary]) -> None:
    """`summaries` has one for each rank."""
    parties: dict[Channel, list[_Party]] = defaultdict(list)
    for rank, summary in enumerate(summaries):
        for place, use in enumerate(summary.uses):
            parties[use.channel].append((rank, place))
    orders = {order: json.loads(zlib.decompress(order)) for order in {s.order for s in summaries}}
    for channel, found in parties.items():
        uses = [summaries[rank].uses[place] for rank, place in found]
        rank, place = found[0]
        if len(found) != channel.parties:
            first = next(n for n, legs in enumerate(orders[summaries[rank].order]) if place in legs)
            raise _deadlock([f"rank {rank} waits in exchange {first}, {channel}, alone"])
        balance = sum(use.balance for use in uses)
        if balance or len({use.terms for use in uses}) > 1:
            raise _deadlock([f"the exchanges {channel} differ in kind, shape, type or number"])

    # Ranks of one kind can all move in step. Only if that fails must each be played by itself.
    for played_by in _first_of_its_kind(summaries, parties), range(len(summaries)):
        played = {rank: orders[summaries[rank].order] for rank in played_by}
        meetings = {frozenset((played_by[r], p) for r, p in found) for found in parties.values()}
        if not (stuck := _play(played, meetings)):
            return
    raise _deadlock(
        [
            f"rank {rank} waits in exchange {n}, {summaries[rank].uses[played[rank][n][0]].channel}"
            for rank, n in stuck.items()
        ]
    )


def _first_of_its_kind(
    summaries: Sequence[Summary], parties: dict[Channel, list[_Party]]
) -> list[int]:
    """For each rank. Those of one kind have one order, and meet the same kinds on each channel."""
    kinds: list[Hashable] = [summary.order for summary in summaries]
    previous = None
    while True:
        firsts: dict[Hashable, int] = {}
        found = [firsts.setdefault(kind, rank) for rank, kind in enumerate(kinds)]
        if found == previous:
            return found
        met = {c: frozenset((found[r], place) for r, place in own) for c, own in parties.items()}
        kinds = [
            (first, *(met[use.channel] for use in s.uses)) for first, s in zip(found, summaries)
        ]
        previous = found


def _play(orders: dict[int, list[list[int]]], meetings: set[frozenset[_Party]]) -> dict[int, int]:
    """The ranks that get stuck, and in which exchange. Meetings that share a party are one."""
    joined = DisjointSet(party for meeting in meetings for party in meeting)
    for first, *others in meetings:
        for other in others:
            joined.merge(first, other)
    members = joined.subsets()
    meeting_of = {party: number for number, parties in enumerate(members) for party in parties}
    absent, position = list(map(len, members)), dict.fromkeys(orders, -1)
    open_legs, free = dict.fromkeys(orders, 0), list(orders)
    while free:
        rank = free.pop()
        position[rank] += 1
        if position[rank] == len(orders[rank]):
            continue
        places = orders[rank][position[rank]]
        open_legs[rank] = len(places)
        free += [] if places else [rank]
        for number in (meeting_of[rank, place] for place in places):
            absent[number] -= 1
            if not absent[number]:
                absent[number] = len(members[number])
                for party, _ in members[number]:
                    open_legs[party] -= 1
                    free += [] if open_legs[party] else [party]
    return {rank: at for rank, at in position.items() if at < len(orders[rank])}


def _deadlock(lines: list[str]) -> DeadlockError:
    return DeadlockError("these Programs could deadlock:\n  " + "\n  ".join(lines[:4]))
