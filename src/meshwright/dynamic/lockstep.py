"""Checking that the ranks exchange the same tensors, in the same order.

Every rank runs the same script, and yet they can part: a loop over a `set` of strings has another
order in each process, and a plain tensor may hold other numbers. An exchange would then add up
pieces of different tensors. So each exchange is named by the `lineage` of what it carries.

In the first steps the hosts compare that name before each exchange, so a mismatch raises on every
rank and cannot hang. Later they compare one hash of all the names, before each update.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from torch import Tensor

from meshwright.comm.transport import Transport
from meshwright.dynamic import plain_inputs
from meshwright.dynamic.micro_batches import MicroTransport
from meshwright.errors import ONE_ORDER, BatchError, InputError, ShardingError, warn
from meshwright.introspection import callsite
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Replicated

Deferrable = Literal["numbers", "gradients"]
"""Exchanges that may as well wait: the sums of single numbers, and those of gradients."""

FIRST_STEPS = 3
_MOST_COMPARISONS = 20_000
"""Ends the first steps of a loop that never updates a distributed weight."""
_DEFERRABLE: tuple[Deferrable, ...] = ("numbers", "gradients")
_SUMMARIES_KEPT = 2048
_ON_THE_HOSTS = 1
_FAR = 1 << 62
_of_transport: "weakref.WeakKeyDictionary[Transport, Lockstep]" = weakref.WeakKeyDictionary()


def of(transport: Transport) -> "Lockstep":
    if (found := _of_transport.get(transport)) is None:
        found = of(transport.real) if isinstance(transport, MicroTransport) else Lockstep(transport)
        _of_transport[transport] = found
    return found


def same_everywhere(number: int, transport: Transport) -> bool:
    """`Transport.same_everywhere`, from inside an operation."""
    of(transport).meet(_ON_THE_HOSTS)
    return transport.same_everywhere(number)


class Lockstep:
    """One rank's record. Unless a method says otherwise, every rank calls it.

    Attributes:
        is_on: Whether tensors get a lineage. After the first steps they need one only if the
            ranks hash strings differently, or have been seen to take different orders.
        is_strict: Whether this is one of the first steps. Plain tensors are then read, too.
        backward: None, or a sum over what the backward passes since the last update computed.
        key: That of the latest random operation.
        failures: How often the ranks have parted. What each had noted of that step may differ.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = weakref.proxy(transport)
        self.is_on = self.is_strict = self.is_in_run = False
        self.backward: int | None = None
        self.key = self.failures = 0
        self.summaries: deque[plain_inputs.Fingerprint] = deque(maxlen=_SUMMARIES_KEPT)
        self._hashes_differ: bool | None = None
        self._has_lineages = True
        self._steps_left = self._comparisons = self._trail = self._made = self._block = 0
        self._put_off: set[Deferrable] = set()
        self._put_off_for_good: set[Deferrable] = set()

    def new_lineage(self, is_parameter: bool = False) -> int:
        """For a tensor from outside. The first one, or a parameter, begins the first steps."""
        if (is_parameter or not self._made) and not self.is_in_run:
            self._steps_left, self._comparisons = FIRST_STEPS, 0
            self._has_lineages, self.backward = True, None
            self._switch(strict=True)
        self._made += 1
        return hash((self._made, 1))

    def check_again(self) -> None:
        """The time until the next update counts as one of the first steps."""
        if not self.is_in_run and not self.is_strict:
            self._steps_left, self._comparisons = 1, 0
            self._switch(strict=True)

    def _switch(self, strict: bool) -> None:
        if self._transport.world_size == 1:
            return
        if self._hashes_differ is None:
            self._hashes_differ = not self._transport.same_everywhere(hash("a set") % _FAR)
        self.is_strict, self.is_on = strict, strict or self._hashes_differ or bool(self._put_off)
        if not strict:
            self.summaries.clear()

    @contextmanager
    def step_of_a_run(self, strict: bool) -> Iterator[None]:
        was_strict, self.is_in_run, self._trail, self._comparisons = self.is_strict, True, 0, 0
        self._switch(strict)
        try:
            yield
        finally:
            self.is_in_run, self.backward = False, None
            self._switch(was_strict)

    def meet(
        self,
        outline: int,
        lineage: int = 0,
        mesh: Mesh | None = None,
        kind: Deferrable | None = None,
    ) -> bool:
        """Call this before an exchange. `outline` stands for its shapes and its type.

        False means that an exchange of a `kind` must be left for later, as the ranks come to those
        in different orders.
        """
        if kind in self._put_off:
            return False
        if self.is_strict:
            if not self._compare(outline, lineage, mesh, kind):
                return False
            self._comparisons += 1
            if self._comparisons >= _MOST_COMPARISONS and not self.is_in_run:
                self._switch(strict=False)
        elif self.is_on:
            self._trail = hash((self._trail, outline, lineage * self._has_lineages))
        return True

    def read_block(self, block: int) -> None:
        """Before a weight of ZeRO stage 3 is read. Only some ranks come to the gather itself."""
        if block != self._block:
            self._block = block
            self.meet(block)

    def compare_replicas(self, local: Tensor | None, layout: Layout, name: str) -> None:
        """For the pieces that the user's code gives. Outside the mesh `local` is None."""
        mesh, axes = layout.mesh, layout.axes(Replicated)
        if not self.is_strict or all(mesh.shape[axis] == 1 for axis in axes):
            return
        summary = None if local is None or local.is_meta else plain_inputs.summary_of(local)
        found = self._transport.all_gather_object(summary)
        for rank in mesh.ranks:
            own, first = found[rank], found[other := mesh.group(rank, *axes)[0]]
            if own is not None and first is not None and not own.is_near(first):
                raise ShardingError(
                    f"{name} is said to be replicated, but rank {other} and rank {rank} give "
                    "different numbers. Along an axis on which they differ, give Shard or Partial."
                )

    def confirm(self) -> None:
        """After the passes, and before any weight changes."""
        if not self.is_on:
            return
        trail, backward = self._trail, self.backward or 0
        self._trail, self._block, self.backward = 0, 0, None
        self._compare(trail, backward, None, None)
        if "gradients" in self._put_off - self._put_off_for_good:
            warn(
                "the ranks compute their gradients in different orders, so all are reduced after "
                f"the backward pass, which takes more time and memory. {ONE_ORDER}"
            )
        self._put_off_for_good = set(self._put_off)

    def before_update(self) -> None:
        """In the user's own loop, a weight is about to change. One rank alone may call this, if no
        backward pass has come before."""
        if self.is_on and self.backward is not None and not self.is_in_run:
            self.confirm()
            self._steps_left -= 1
            if self._steps_left <= 0:
                self._switch(strict=False)

    def _compare(
        self, outline: int, lineage: int, mesh: Mesh | None, kind: Deferrable | None
    ) -> bool:
        transport = self._transport
        pairs = (outline, lineage, 0 if mesh is None else hash(mesh.ranks))
        numbers = [sign * (number % _FAR) for number in pairs for sign in (1, -1)]
        is_own = (
            mesh is not None and transport.rank in mesh and len(mesh.ranks) < transport.world_size
        )
        numbers += [not is_own, *(kind == k for k in _DEFERRABLE)]
        while True:
            found = transport.largest(*numbers)
            outlines, lineages, meshes = (found[i] == -found[i + 1] for i in (0, 2, 4))
            if not meshes and not found[6]:  # on meshes of their own, ranks need not agree
                self.is_on = self.is_strict = False
                return True
            if outlines and meshes and (lineages or not self._has_lineages):
                return True
            if not any(found[7:]):
                self._explain(outlines and meshes)
                return True
            self._put_off.update(k for k, is_met in zip(_DEFERRABLE, found[7:]) if is_met)
            if kind is not None:
                return False

    def _explain(self, may_be_rounding: bool) -> None:
        """Raise, unless the lineages differ because plain tensors were rounded differently."""
        transport, own = self._transport, list(self.summaries)
        first = transport.broadcast_object(own)
        unlike = plain_inputs.first_unlike(own, first)
        if (rank := transport.first_rank(unlike is not None)) is not None:
            raise self._failure((rank, transport.broadcast_object(unlike, rank)))
        if not (may_be_rounding and transport.largest(plain_inputs.rounds_apart(own, first))[0]):
            raise self._failure(None)
        self._has_lineages = False

    def _failure(self, unlike: tuple[int, plain_inputs.Fingerprint | None] | None) -> InputError:
        self._put_off, self.failures = set(self._put_off_for_good), self.failures + 1
        self._trail, self._block, self.backward = 0, 0, None
        self.summaries.clear()
        if unlike is None or (summary := unlike[1]) is None:
            return InputError(
                f"the ranks have come to exchange different tensors, {callsite.here()} or before. "
                "Every rank must compute the same from the same plain tensors and numbers, and "
                f"communicate in one order. {ONE_ORDER}"
            )
        return BatchError(
            f"the plain tensor of shape {list(summary.shape)} at {summary.place} is not the same "
            f"on rank {unlike[0]} as on rank 0. A plain tensor counts as replicated. Give all "
            "ranks one seed and the same global batch, with no DistributedSampler, or make a "
            "distributed tensor of each rank's rows with shard_dataloader or dtensor_from_local. "
            "transformers.Trainer gives each rank other rows: make its get_train_dataloader and "
            "get_eval_dataloader return a plain DataLoader. "
            f"{ONE_ORDER if self._hashes_differ else ''}".rstrip()
        )
