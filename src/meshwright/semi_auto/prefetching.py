"""ZeRO stage 3 in the user's own loop: weights are all-gathered in buckets, ahead of their use.

An optimizer knows no blocks. So each step notes the order in which it reads the weights, and the
next one cuts that list into buckets. A weight that is on no list is gathered by itself.

A gathered weight serves only the pass that fetched it: one call of the outermost module, or a
backward pass. So whatever the user's code writes between the passes is seen, however it is written.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.comm.transport import Wait
from meshwright.dynamic import buckets, lockstep
from meshwright.dynamic.buckets import Redistribution
from meshwright.dynamic.shards import Shards
from meshwright.introspection import callsite
from meshwright.layout.placement import REPLICATED
from meshwright.runtime.zero import BucketAction, ZeroSchedule

_READS_KEPT = 1 << 16
_BACKWARD = object()
Read = tuple[Shards, torch.dtype]
"""A weight, and the type in which it is read."""
Stamp = tuple[int, int]


def _stamp(shards: Shards) -> Stamp:
    """It changes with each write, also with one to the tensor that `to_local` gave."""
    local = shards.piece.local
    return shards.changes, 0 if local.is_inference() else _torch.write_count(local)


class _Gathered:
    """One bucket, from the start of its all-gather."""

    def __init__(self, reads: Counter[Read], axis: int) -> None:
        self.left, self._stamps = reads.copy(), {read: _stamp(read[0]) for read in reads}
        moves = [Redistribution(w, w.layout.along(axis, REPLICATED), dtype) for w, dtype in reads]
        self._wait: Wait | None = buckets.start(moves)
        self._locals: dict[Read, Tensor] = {}

    def finish(self) -> None:
        if self._wait is not None:
            self._locals, self._wait = dict(zip(self._stamps, self._wait())), None

    def take(self, read: Read) -> Tensor | None:
        self.finish()
        self.left[read] -= 1
        local = self._locals[read] if self.left[read] else self._locals.pop(read)
        return local if self._stamps[read] == _stamp(read[0]) else None


class _Bucket(NamedTuple):
    """`reads` are how often each weight is read. It may follow another bucket of the same pass."""

    in_backward: bool
    reads: Counter[Read]
    follows_another: bool


class Prefetcher:
    """For the weights on one mesh. Every rank of the job reads them in the same order."""

    def __init__(self, axis: int, limit: int) -> None:
        self.axis, self._limit = axis, limit
        self._reads: deque[tuple[object, Read]] = deque(maxlen=_READS_KEPT)
        self._buckets: list[_Bucket] = []
        self._present: dict[int, _Gathered] = {}
        self._schedule = ZeroSchedule((), self._act, unsharded=False)
        self._now, self._failures = -1, 0

    def gathered(self, shards: Shards) -> Tensor | None:
        return self.fetch((shards, shards.last_piece.local.dtype))

    def for_cast(self, weight: Shards, cast: Shards) -> "_Cast | None":
        is_float = cast.last_piece.local.is_floating_point()
        return _Cast(self.axis, self, weight, (_stamp(weight), _stamp(cast))) if is_float else None

    def fetch(self, read: Read) -> Tensor | None:
        watch = lockstep.of(read[0].transport)
        if self._failures != watch.failures:
            self._failures = watch.failures
            self._reads.clear()
            self.end_step()
        watch.meet(read[0].lineage, mesh=read[0].mesh)
        running = _BACKWARD if _torch.in_backward() else callsite.outermost_call()
        if self._reads and self._reads[-1][0] is not running:
            self._schedule.release()
        self._reads.append((running, read))
        if self._now not in self._present or not self._present[self._now].left[read]:
            if (number := self._next_with(read, running is _BACKWARD)) is None:
                return None
            self._schedule.release(self._present.keys() & {self._now})
            self._now, following = number, self._buckets[number + 1 : number + 2]
            self._schedule.use([number], [number + 1 for b in following if b.follows_another])
        return self._present[self._now].take(read)

    def _next_with(self, read: Read, in_backward: bool) -> int | None:
        count = len(self._buckets)
        for number in ((self._now + step) % count for step in range(1, count + 1)):
            bucket = self._buckets[number]
            if bucket.in_backward == in_backward and read in bucket.reads:
                return number
        return None

    def _act(self, action: BucketAction, number: int) -> None:
        if action == "gather":
            self._present[number] = _Gathered(self._buckets[number].reads, self.axis)
        else:
            self._present.pop(number).finish()

    def end_step(self) -> None:
        self._schedule.release()
        self._buckets, self._now = [], -1
        for running, reads in groupby(self._reads, itemgetter(0)):
            bucket, size = Counter[Read](), self._limit
            for _, read in reads:
                if size >= self._limit and read not in bucket:
                    follows, bucket, size = bool(bucket), Counter(), 0
                    self._buckets.append(_Bucket(running is _BACKWARD, bucket, follows))
                size += 0 if read in bucket else buckets.bytes_of(read[0])
                bucket[read] += 1
        self._reads.clear()


def end_step(weights: Iterable[Shards]) -> None:
    """Before the update of these."""
    prefetchers: dict[Prefetcher, None] = {}
    for shards in weights:
        if isinstance(shards.prefetched, _Cast):  # `Module.to` has made a cast the weight itself
            shards.prefetched = shards.prefetched.prefetcher
        if isinstance(shards.prefetched, Prefetcher):
            prefetchers[shards.prefetched] = None
    for prefetcher in prefetchers:
        prefetcher.end_step()


@dataclass(frozen=True)
class _Cast:
    """A weight in another type, as autocast makes it. It travels in that type."""

    axis: int
    prefetcher: Prefetcher
    weight: Shards
    stamps: tuple[Stamp, Stamp]

    def gathered(self, shards: Shards) -> Tensor | None:
        if (_stamp(self.weight), _stamp(shards)) != self.stamps:
            return None
        return self.prefetcher.fetch((self.weight, shards.last_piece.local.dtype))

    def for_cast(self, weight: Shards, cast: Shards) -> None:
        return None
