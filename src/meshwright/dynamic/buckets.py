"""Moving many distributed tensors, such as gradients or weights, with a few large collectives.

All sizes here are global ones, so that every rank closes a bucket at the same tensor.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from meshwright.comm.coalesced import Item, start_together
from meshwright.comm.transport import Wait
from meshwright.dynamic import lockstep
from meshwright.dynamic.shards import Shards
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Pending

T = TypeVar("T")
_SMALLEST, _LARGEST, _BUCKETS = 1 << 20, 32 << 20, 12


class Redistribution(NamedTuple):
    """Of a tensor that is no view. It may travel in another `dtype`, and end `into` a tensor."""

    shards: Shards
    target: Layout
    dtype: torch.dtype | None = None
    into: Tensor | None = None


def bytes_of(shards: Shards) -> int:
    return math.prod(shards.shape) * shards.last_piece.local.itemsize


def bucket_bytes(tensors: Iterable[Shards]) -> int:
    """A small model has small buckets, so that it has several, and they take little memory."""
    return min(max(sum(map(bytes_of, tensors)) // _BUCKETS, _SMALLEST), _LARGEST)


class Filling(Generic[T]):
    """For each mesh, the bucket that is not full yet."""

    def __init__(self, limit: int) -> None:
        self._limit, self._open = limit, dict[Mesh, tuple[list[T], int]]()

    def add(self, item: T, shards: Shards) -> list[T]:
        """Gives the bucket of this item if that is now full, and otherwise an empty list."""
        items, size = self._open.pop(shards.mesh, ([], 0))
        items.append(item)
        if (size := size + bytes_of(shards)) >= self._limit:
            return items
        self._open[shards.mesh] = items, size
        return []

    def rest(self) -> list[list[T]]:
        rest, self._open = self._open, {}
        return [items for items, _ in rest.values()]


def start(bucket: Sequence[Redistribution]) -> Wait:
    """Every rank calls this. The wait gives the new local tensors, as often as it is called."""
    tensors = [each.shards for each in bucket]
    transport, items = tensors[0].transport, []
    shapes, labels = (hash(tuple(each)) for each in zip(*((t.shape, t.label) for t in tensors)))
    lockstep.of(transport).meet(shapes, labels, tensors[0].mesh)
    for shards, target, dtype, into in bucket:
        local, source = shards.piece
        items.append(Item(local.to(dtype or local.dtype), shards.shape, source, target, into))
    waits = [start_together(items, transport)]
    return cache(lambda: waits.pop()())


def start_in_place(bucket: Sequence[Redistribution]) -> Callable[[], None]:
    """As `start`, and the tensors themselves get their new layouts. A read waits for them."""
    wait, tensors = start(bucket), [each.shards for each in bucket]
    for number, (shards, target, *_) in enumerate(bucket):
        shards.expect(target, partial(lambda number: wait()[number], number))

    def finish() -> None:
        wait()
        for shards in tensors:
            shards.arrive()

    return finish


def carry_out(
    moves: Sequence[Redistribution],
    begin: Callable[[Sequence[Redistribution]], Callable[[], object]] = start_in_place,
) -> None:
    """Bucket by bucket. Each is packed while the one before it travels."""
    filling = Filling[Redistribution](bucket_bytes(each.shards for each in moves))
    full = [bucket for each in moves if (bucket := filling.add(each, each.shards))]
    earlier: Callable[[], object] = list
    for bucket in (*full, *filling.rest()):
        wait = begin(bucket)
        earlier()
        earlier = wait
    earlier()


def settle_together(tensors: Iterable[Shards]) -> None:
    """`Shards.settle` on each."""
    roots = dict.fromkeys(shards.root for shards in tensors)
    carry_out([Redistribution(r, r.layout.reduced()) for r in roots if r.layout.axes(Pending)])
