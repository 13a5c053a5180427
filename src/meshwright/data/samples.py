"""Cuts a stream of tokens into samples of one length, and shuffles them into batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from meshwright.errors import InputError

Rows = NDArray[np.integer]
"""Token ids, one sample to a row."""
EVERY_ROW = slice(None)


class Items(Protocol):
    """A sequence of tokens or of samples, which may be read only when it is sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, items: slice, /) -> Rows: ...


@dataclass(frozen=True)
class Samples:
    """Some of the rows of `length` into which `tokens` are cut: those with these `numbers`."""

    tokens: Items
    length: int
    numbers: range | NDArray[np.integer]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, places: slice | Iterable[int]) -> Rows:
        places = range(len(self))[places] if isinstance(places, slice) else places
        starts = (int(self.numbers[place]) * self.length for place in places)
        rows = [self.tokens[start : start + self.length] for start in starts]
        return np.array(rows, np.int64).reshape(-1, self.length)


def split_samples(tokens: Items, seq_len: int, shares: Sequence[float]) -> list[Samples]:
    """Cut `tokens` into rows, and those into consecutive parts. A part with a share gets a row."""
    count, needed = len(tokens) // seq_len, sum(share > 0 for share in shares)
    if count < needed:
        raise InputError(
            f"the data holds {len(tokens)} tokens, but a run with samples of {seq_len} needs at "
            f"least {needed * seq_len}. Give more text, or a smaller --seq-len."
        )
    rows, parts = range(count), []
    for share in reversed(shares):
        needed -= share > 0
        size = min(max(round(count * share / sum(shares)), 1), len(rows) - needed)
        first = len(rows) if not share else len(rows) - size if needed else 0
        rows, part = rows[:first], rows[first:]
        parts.append(Samples(tokens, seq_len, part))
    return parts[::-1]


def spread(rows: Rows, count: int) -> Rows:
    """At most `count` rows, evenly spaced."""
    return rows[np.linspace(0, len(rows), min(count, len(rows)), endpoint=False).astype(int)]


@lru_cache(2)
def shuffled(count: int, seed: int, epoch: int) -> NDArray[np.integer]:
    """The order of `count` samples in an epoch."""
    # Unlike Generator, RandomState gives the same numbers in every release of NumPy.
    return np.random.RandomState([seed, epoch]).permutation(count)


class Sampler:
    """The global batch of any step, as a function of the seed and the step alone.

    Each epoch is a permutation of the rows. Batches run on from one epoch into the next.
    """

    def __init__(self, rows: Samples, batch_size: int, seed: int) -> None:
        self._rows = rows
        self._batch_size = batch_size
        self._seed = seed

    def batch(self, step: int, rows: slice = EVERY_ROW) -> Rows:
        """Some rows of `step`, which counts from 1."""
        positions = range((step - 1) * self._batch_size, step * self._batch_size)[rows]
        places = (divmod(position, len(self._rows)) for position in positions)
        order = partial(shuffled, len(self._rows), self._seed)
        return self._rows[[order(epoch)[index] for epoch, index in places]]
