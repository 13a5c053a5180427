"""Muon and Adafactor on sharded tensors. One rank, the tensor's *owner*, updates it whole.

Between steps their state is sharded like the weight, as Adam's is, so it is saved and shown in the
same way. In a step, the ranks that hold parts of a tensor send its owner their weights, gradients
and state. The owner runs torch's own update, and sends each its part back. This goes in rounds, in
which each rank owns at most one tensor, so the work is divided and few tensors are whole at a time.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright.comm.transport import Collective
from meshwright.ir.call import TensorType
from meshwright.layout import pieces
from meshwright.layout.placement import Pending, Region, Shape, Split, extent
from meshwright.runtime.optimizer_kinds import UNSHARDED_STATES, step_alone
from meshwright.runtime.store import Store

_Round = dict[int, str]
"""The parameter that each owner updates."""


class _Part(NamedTuple):
    """What a rank holds of a tensor: a flat stretch of its shard on the mesh."""

    region: Region
    start: int
    stop: int


class _Entry(NamedTuple):
    """An entry of a parameter's state. A `sharded` one is laid out like the parameter."""

    type: TensorType
    device: torch.device
    sharded: bool


class OwnedUpdates:
    """`handles` are this rank's shares of the weights, by which the optimizer keeps its state."""

    def __init__(self, store: Store, optimizer: Optimizer, handles: Mapping[str, Tensor]) -> None:
        self._store, self._optimizer, self._handles = store, optimizer, handles
        self._rank = store.transport.rank
        self._parts = cache(self._find_parts)
        self._rounds = lru_cache(maxsize=8)(self._find_rounds)
        self._entries: dict[TensorType, dict[str, _Entry]] = {}

    def is_needed(self, name: str) -> bool:
        """Whether this rank's share is anything but the whole tensor, in its own shape."""
        return self._store.is_divided(name) or self._store.storage_of[name].bucket.stage > 0

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor | None]) -> None:
        """Every rank calls this while the optimizer holds the handles, with its shares."""
        groups = {id(p): group for group in self._optimizer.param_groups for p in group["params"]}
        settings = {name: groups[id(self._handles[name])] for name in gradients}
        for owners in self._rounds(tuple(gradients)):
            self._update(owners, gradients, settings)

    def _find_parts(self, name: str) -> dict[int, _Part]:
        """Those of the ranks that together hold one copy of the tensor, with this rank."""
        plan, parts = self._store.plans[name], {}
        for peer in plan.stored.mesh.group(self._rank, *plan.stored.axes(Split)):
            bucket, region = self._store.bucket_on(name, peer), plan.stored.region(plan.shape, peer)
            for shard, rank in enumerate(bucket.sharers):
                parts[rank] = _Part(region, *bucket.owned_range(name, shard))
        return {rank: part for rank, part in parts.items() if part.start < part.stop}

    def _find_rounds(self, names: Sequence[str]) -> list[_Round]:
        """The largest tensors go first, each to the least busy of the ranks that hold some of it.

        Tensors that are spread over other sets of ranks have rounds of their own. All ranks take
        those sets in one order.
        """
        teams: dict[object, list[str]] = {}
        for name in (name for name in names if self._rank in self._store.plans[name].stored.mesh):
            gradient = self._store.plans[name].gradient
            team = gradient.mesh, gradient.axes(Split), gradient.axes(Pending)
            teams.setdefault(team, []).append(name)
        rounds: list[_Round] = []
        for members in teams.values():
            costs = {name: _cost(self._store.plans[name].shape) for name in members}
            loads, counts, first = Counter[int](), Counter[int](), len(rounds)
            for name in sorted(filter(self._parts, members), key=lambda name: -costs[name]):
                owner = min(self._parts(name), key=lambda rank: (loads[rank], rank))
                if first + counts[owner] == len(rounds):
                    rounds.append({})
                rounds[first + counts[owner]][owner] = name
                loads[owner] += costs[name]
                counts[owner] += 1
        return rounds

    def _state_entries(self, name: str, group: Mapping[str, Any]) -> dict[str, _Entry]:
        """From a trial step on zeros, so that no rank has to ask the owner."""
        handle = self._handles[name]
        kind = TensorType(self._store.plans[name].shape, handle.dtype)
        if kind not in self._entries:
            weight = handle.new_zeros(kind.shape)
            weight.grad = torch.zeros_like(weight)
            self._entries[kind] = {
                key: _Entry(TensorType.of(t), t.device, key not in UNSHARDED_STATES)
                for key, t in step_alone(self._optimizer, group, weight, {}).items()
            }
        return self._entries[kind]

    def _update(
        self, owners: _Round, gradients: Mapping[str, Any], groups: Mapping[str, Mapping[str, Any]]
    ) -> None:
        held = {owner: name for owner, name in owners.items() if self._rank in self._parts(name)}
        entries = {name: self._state_entries(name, groups[name]) for name in held.values()}
        states = {name: self._optimizer.state[self._handles[name]] for name in held.values()}
        shares = {
            owner: [self._handles[name], gradients[name]]
            + [states[name][k] for k, e in entries[name].items() if e.sharded and k in states[name]]
            for owner, name in held.items()
        }
        results: dict[int, list[Tensor]] = {}
        if (own := held.get(self._rank)) is None:
            self._exchange(shares, {})
        else:
            wholes = iter(self._gathered(own, shares))
            weight, weight.grad = next(wholes), next(wholes)
            kept = ((key, entry) for key, entry in entries[own].items() if key in states[own])
            state = {key: next(wholes) if e.sharded else states[own][key] for key, e in kept}
            state = step_alone(self._optimizer, groups[own], weight, state)
            columns = [self._cut(own, weight)] + [
                self._cut(own, state[key])
                if e.sharded
                else dict.fromkeys(self._parts(own), state[key])
                for key, e in entries[own].items()
            ]
            results = {rank: [column[rank] for column in columns] for rank in self._parts(own)}

        def types(name: str) -> list[TensorType]:
            share = TensorType.of(self._handles[name])
            rest = entries[name].values()
            return [
                share,
                *(e.type._replace(shape=share.shape) if e.sharded else e.type for e in rest),
            ]

        arrived = self._exchange(results, {owner: types(name) for owner, name in held.items()})
        for owner, name in held.items():
            self._handles[name].copy_(arrived[owner][0])
            for (key, entry), new in zip(entries[name].items(), arrived[owner][1:]):
                if key in states[name]:
                    states[name][key].copy_(new)  # in place, since the user may hold it
                else:
                    states[name][key] = new.to(entry.device)

    def _gathered(self, name: str, shares: Mapping[int, Sequence[Tensor]]) -> list[Tensor]:
        """Send `shares` to their owners. Gives the whole tensors of this rank's own parameter."""
        parts, shape = self._parts(name), self._store.plans[name].shape
        arrived = self._exchange(
            shares,
            {
                rank: [TensorType((part.stop - part.start,), t.dtype) for t in shares[self._rank]]
                for rank, part in parts.items()
            },
        )
        regions: dict[Region, list[int]] = {}
        for rank in sorted(parts, key=lambda rank: parts[rank].start):
            regions.setdefault(parts[rank].region, []).append(rank)

        def whole(index: int) -> Tensor:
            shards = [
                torch.cat([arrived[rank][index] for rank in ranks]).view(extent(region))
                for region, ranks in regions.items()
            ]
            return pieces.join(shards, list(regions), shape)

        return list(map(whole, range(len(shares[self._rank]))))

    def _cut(self, name: str, whole: Tensor) -> dict[int, Tensor]:
        shard = cache(lambda region: pieces.take(whole, region).reshape(-1))
        return {rank: shard(p.region)[p.start : p.stop] for rank, p in self._parts(name).items()}

    def _exchange(
        self, outgoing: Mapping[int, Sequence[Tensor]], incoming: Mapping[int, Sequence[TensorType]]
    ) -> dict[int, list[Tensor]]:
        """One message to each rank, with the bytes of its tensors end to end."""
        if not outgoing and not incoming:
            return {}
        transport = self._store.transport
        sent = [
            torch.cat(
                [t.to(transport.device).reshape(-1).contiguous().view(torch.uint8) for t in own]
            )
            for own in outgoing.values()
        ]
        sizes = [[type.bytes for type in types] for types in incoming.values()]
        shapes = tuple((len(each),) for each in sent), tuple((sum(each),) for each in sizes)
        collective = Collective("transfer", tuple(outgoing), tuple(incoming), *shapes)
        messages = transport.start(collective, sent, torch.uint8)()
        return {
            rank: [
                raw.clone().view(t.dtype).view(t.shape) for raw, t in zip(flat.split(own), types)
            ]
            for (rank, types), flat, own in zip(incoming.items(), messages, sizes)
        }


def _cost(shape: Shape) -> int:
    """Muon's iterations multiply a matrix by its transpose."""
    return math.prod(shape) * min(shape[-2:] if len(shape) > 1 else (1,))
