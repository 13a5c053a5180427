"""`Transport`, the collectives that ranks can start. Real and simulated jobs each have one."""

import functools
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
from torch import Tensor

from meshwright.errors import InputError
from meshwright.layout.pieces import FOLDS
from meshwright.layout.placement import Reduction, Shape
from meshwright.layout.routes import CollectiveKind

T = TypeVar("T")
Communicator = tuple[int, ...] | Literal["up", "down"]
Pieces = Sequence[Tensor] | Tensor
"""Tensors, or the rows of one: thousands of ranks' equal shards need no tensor each."""
Wait = Callable[[], list[Tensor]]
"""Waits for a collective, and gives the tensors that arrived."""
_Failure = tuple[type[Exception], str]


@dataclass(frozen=True)
class Collective:
    """One rank's part in an exchange.

    `sent` has a shape for each rank of `to`, or a single one where all get the same tensor
    (all-reduce, all-gather). `received` has a shape for each rank of `sources`, or a single one
    where the terms are reduced (all-reduce, reduce-scatter). In a transfer, which is a set of
    sends and receives, `to` and `sources` are any ranks; otherwise both are the whole group.
    """

    kind: CollectiveKind
    to: tuple[int, ...]
    sources: tuple[int, ...]
    sent: tuple[Shape, ...]
    received: tuple[Shape, ...]
    reduction: Reduction = "sum"

    @classmethod
    def all_reduce(
        cls, group: tuple[int, ...], shape: Shape, reduction: Reduction = "sum"
    ) -> "Collective":
        return cls("all_reduce", group, group, (shape,), (shape,), reduction)

    @property
    def reduces(self) -> bool:
        return self.kind in ("all_reduce", "reduce_scatter")

    def outgoing(self, items: Iterable[T]) -> dict[int, T]:
        """For each receiver its item, out of a list like `sent`."""
        listed = list(items)
        return dict(zip(self.to, listed if len(listed) > 1 else listed * len(self.to)))

    def incoming(self) -> dict[int, Shape]:
        """For each sender the shape that it sends to this rank."""
        shapes = self.received * len(self.sources) if self.reduces else self.received
        return dict(zip(self.sources, shapes))

    def communicator(self, sender: int, receiver: int) -> Communicator:
        """What carries one leg of the exchange. NCCL runs the work of each in one queue.

        So that nothing queues behind a pipeline's send that has not been received yet, transfers
        have two of their own: one towards higher ranks, and one towards lower ones.
        """
        if self.kind == "transfer":
            return "up" if sender < receiver else "down"
        return tuple(sorted(self.to))

    def elements_sent(self, rank: int) -> int:
        """What `rank` puts on the wire, with an all-reduce counted as a ring does it."""
        shapes = self.outgoing(self.sent)
        total = sum(math.prod(shape) for peer, shape in shapes.items() if peer != rank)
        return 2 * total // len(self.to) if self.kind == "all_reduce" else total

    def label(self, rank: int) -> str:
        """The kind, with a transfer called what it is on this rank: "send", "receive" or both."""
        sides = {"send": self.to, "receive": self.sources}
        ways = "+".join(word for word, peers in sides.items() if set(peers) - {rank})
        return ways if self.kind == "transfer" else self.kind

    def combine(self, arrived: list[Tensor], into: Pieces | None) -> list[Tensor]:
        """The results, from one tensor for each rank of `sources`."""
        if self.reduces:
            arrived = [functools.reduce(FOLDS[self.reduction], arrived)]
        if into is None:
            return arrived
        return [target.copy_(result) for target, result in zip(into, arrived)]


class Transport(ABC):
    """One rank's connection to the others. Unless a method says otherwise, every rank calls it.

    Attributes:
        runs_in_background: An exchange costs the rank no time until it is awaited, and may still
            be under way when the program ends. That is so with NCCL, and not between CPUs.
        is_recordable: Its exchanges can be part of a CUDA graph.
    """

    rank: int
    world_size: int
    device: torch.device
    compiles = runs_in_background = True
    is_recordable = False
    _observers: tuple[Callable[[Collective, torch.dtype], None], ...] = ()

    @abstractmethod
    def open_groups(self, groups: Iterable[tuple[int, ...]]) -> None:
        """Get groups ready for collectives. All ranks name the same ones, members or not."""

    def start(
        self,
        collective: Collective,
        tensors: Pieces,
        dtype: torch.dtype,
        *,
        into: Pieces | None = None,
    ) -> Wait:
        """Begin an exchange, on the ranks that it names.

        `into` are contiguous tensors for the results. This rank's own may be the one it sends.
        Where it is one tensor, read that after the wait, and not what the wait gives.
        What is sent must not be changed before the wait.
        """
        for observer in self._observers:
            observer(collective, dtype)
        return self._start(collective, tensors, dtype, into)

    @abstractmethod
    def _start(
        self, collective: Collective, tensors: Pieces, dtype: torch.dtype, into: Pieces | None
    ) -> Wait: ...

    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        """Over all ranks of the job. With only one, it is the tensor itself."""
        if self.world_size == 1:
            return tensor
        everyone = tuple(range(self.world_size))
        collective = Collective.all_reduce(everyone, tuple(tensor.shape), reduction)
        return self.start(collective, [tensor], tensor.dtype)()[0]

    @contextmanager
    def observed_by(self, observer: Callable[[Collective, torch.dtype], None]) -> Iterator[None]:
        """Inside, `observer` hears of each exchange that this rank starts. One rank may do this."""
        before, self._observers = self._observers, (*self._observers, observer)
        try:
            yield
        finally:
            self._observers = before

    def widens(self, collective: Collective) -> bool:
        """Whether `start` takes this reduction's terms in a narrower type, and sends them so."""
        return False

    @abstractmethod
    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a contiguous tensor with rank 0's."""

    @abstractmethod
    def all_gather_object(self, item: T) -> list[T]:
        """Every rank's Python object, in the order of the ranks.

        Each rank unpickles all of them, so this is for small objects, and for explaining a failure.
        """

    def gather_object(self, item: T) -> list[T]:
        """As `all_gather_object`, for rank 0 alone. The others get an empty list."""
        items = self.all_gather_object(item)
        return [] if self.rank else items

    def broadcast_object(self, item: T, source: int = 0) -> T:
        """The Python object of the rank `source`."""
        return self.all_gather_object(item)[source]

    def start_largest(self, *numbers: int) -> Callable[[], list[int]]:
        """Begin `largest`, which goes on in the background. Gives what waits for its result.

        On the other ranks it meets `start_largest`, and not `largest`.
        """
        found = list(map(max, zip(*self.all_gather_object(numbers))))
        return lambda: found

    def largest(self, *numbers: int) -> list[int]:
        """The largest of each number over the ranks. They are below 2**63."""
        return self.start_largest(*numbers)()

    def same_everywhere(self, number: int) -> bool:
        high, low = self.largest(number, -number)
        return high == -low

    def disagreement(self, item: T) -> tuple[T, int, T] | None:
        """Rank 0's item, the first rank whose `repr` of it differs, and that rank's; or None."""
        if self.same_everywhere(digest(item)):
            return None
        first = self.broadcast_object(item)
        rank = self.first_rank(repr(item) != repr(first))
        return None if rank is None else (first, rank, self.broadcast_object(item, rank))

    def require_alike(self, facts: Mapping[str, object], remedy: str) -> None:
        """Raise on every rank, and name the first fact about which two of them disagree."""
        if found := self.disagreement(dict(sorted(facts.items()))):
            first, rank, theirs = found
            key = next(k for k in (*first, *theirs) if repr(first.get(k)) != repr(theirs.get(k)))
            raise InputError(
                f"the ranks disagree about the {key}: it is {first.get(key)!r} on rank 0 and "
                f"{theirs.get(key)!r} on rank {rank}. {remedy}"
            )

    def first_rank(self, holds: bool) -> int | None:
        """The lowest rank on which something holds."""
        (distance,) = self.largest(self.world_size - self.rank if holds else 0)
        return self.world_size - distance if distance else None

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the body, which does not communicate, fails on some rank, raise on all of them."""
        try:
            yield
        except InputError as error:
            self._first_failure((type(error), str(error)))
            raise
        except Exception as error:
            self._first_failure((RuntimeError, f"rank {self.rank} failed: {error!r}"))
            raise
        if failure := self._first_failure(None):
            kind, message = failure
            raise kind(message)

    def _first_failure(self, own: _Failure | None) -> _Failure | None:
        rank = self.first_rank(own is not None)
        return None if rank is None else self.broadcast_object(own, rank)


def digest(item: object) -> int:
    """56 bits that stand for an object's `repr`."""
    return int.from_bytes(hashlib.blake2b(repr(item).encode(), digest_size=7).digest(), "little")
