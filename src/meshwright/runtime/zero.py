"""When ZeRO and data parallelism gather weights and sum gradients. Both modes follow this.

A `ZeroSchedule` is told what the step does, and answers with actions on buckets. The compiler walks
a Program through one, and writes each action down as an instruction. Dynamic mode tells one as the
model runs, and carries each action out at once. For two blocks at ZeRO stage 3:

    the step                         the actions
    use(block 0, ahead=block 1)      gather 0, gather 1
    use(block 1, ahead=nothing)      release 0
    gradients_ready(block 1, last)   scatter 1
    gradients_ready(block 0, last)   scatter 0, and reduce 1 if other ranks hold copies of its shard
    finish()                         reduce 0
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Literal

from meshwright.runtime.buckets import Bucket

BucketAction = Literal["gather", "release", "scatter", "reduce"]
"""An all-gather of weights, freeing those, a reduce-scatter of gradients, or an all-reduce."""


def is_due(stage: int, is_last: bool) -> bool:
    """Gradients travel once a step. From stage 2 on, they travel after each micro-batch."""
    return is_last or stage >= 2


class ZeroSchedule:
    """One rank's traffic for one step. Buckets go by their numbers, which all ranks share.

    Args:
        act: Begins an action on a bucket, or writes it down.
        unsharded: What ZeRO shards stays whole from one micro-batch to the next.
        late: Buckets whose all-reduce waits for `finish`, where all of its ranks are.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        act: Callable[[BucketAction, int], None],
        unsharded: bool,
        late: Container[int] = (),
    ) -> None:
        self._buckets, self._act, self._unsharded, self._late = buckets, act, unsharded, late
        self._present: dict[int, None] = {}
        self._unscattered: set[int] = set()
        self._unreduced: set[int] = set()
        self._scattering: list[int] = []

    def use(self, now: Sequence[int], ahead: Sequence[int]) -> None:
        """At stage 3, two blocks' weights are in memory: those in use, and those that come next."""
        wanted = dict.fromkeys((*now, *ahead))
        if not self._unsharded:
            self.release(number for number in self._present if number not in wanted)
        for number in (number for number in wanted if number not in self._present):
            self._act("gather", number)
        self._present |= wanted

    def release(self, numbers: Iterable[int] | None = None) -> None:
        """Free some of the gathered weights, or all of them."""
        for number in list(self._present if numbers is None else numbers):
            del self._present[number]
            self._act("release", number)

    def add_gradient(self, number: int) -> None:
        """Some rank has added a term to a gradient in this bucket."""
        if self._buckets[number].stage:
            self._unscattered.add(number)
        if len(self._buckets[number].copies) > 1:
            self._unreduced.add(number)

    def is_due(self, stage: int, is_last: bool) -> bool:
        return is_due(0 if self._unsharded else stage, is_last)

    def gradients_ready(self, number: int, is_last: bool) -> None:
        """A micro-batch has added its last term to this bucket, and the backward pass goes on."""
        bucket = self._buckets[number]
        if not self.is_due(bucket.stage, is_last):
            return
        if bucket.stage:
            self._scatter(number)
            # That has seen the scatters of other blocks to their end. The ranks of another
            # pipeline stage do not come here, so they would begin the all-reduce at another time.
            for other in list(self._scattering):
                theirs = self._buckets[other]
                if theirs.label != bucket.label and all(r in bucket.mesh for r in theirs.copies):
                    self._scattering.remove(other)
                    self._reduce(other)
        if is_last and number in self._unreduced and number not in self._late:
            (self._scattering.append if bucket.stage else self._reduce)(number)

    def finish(self) -> None:
        """Begin every exchange that is left, in an order that all ranks share."""
        for number in sorted(self._unscattered):
            self._scatter(number)
        for number in sorted(self._unreduced, key=lambda number: (number in self._late, number)):
            self._reduce(number)

    def _scatter(self, number: int) -> None:
        self._unscattered.discard(number)
        self._act("scatter", number)

    def _reduce(self, number: int) -> None:
        self._unreduced.remove(number)
        self._act("reduce", number)


def to_refresh(buckets: Sequence[Bucket], updated: Iterable[str]) -> list[int]:
    """The buckets whose weights in use must follow an update. At stage 3 none are kept."""
    names = set(updated)
    return [
        number
        for number, bucket in enumerate(buckets)
        if bucket.stage < 3 and bucket.rank in bucket.mesh and not names.isdisjoint(bucket.members)
    ]
