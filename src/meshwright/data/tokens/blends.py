"""Mixes several datasets by weight with no randomness, as Megatron-LM's blended dataset does.

Item i comes from the source that is furthest behind: the first with the largest
`weight * max(i, 1) - taken`. That rule is sequential, but it soon forgets where it began. So it is
run on many short stretches at once from guessed counts, and each stretch whose guess was wrong is
run again from the end of the one before, until all of them join up.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from meshwright.data.samples import Items, Rows

_STRETCH = 256
_CELLS = 1 << 13
"""Stretches times sources that are worked on at once."""


def share_of(count: int, weight: float) -> int:
    """How many samples a source must offer to a blend of `count`. `weight` is normalised."""
    return math.ceil(count * weight * 1.005) + 20


class Blend:
    """The mixed samples. It keeps the choices for one window of items, so read it in order."""

    def __init__(self, sources: Sequence[Items], weights: Sequence[float], count: int) -> None:
        self._sources, self._count = sources, count
        self._weights = np.array(weights, np.float64)
        self._stretches = max(min(_CELLS // len(sources), math.ceil(count / _STRETCH)), 1)
        self._taken = [np.zeros(len(sources))]  # before each window that has been reached
        self._window = -1

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, items: slice) -> Rows:
        picks = map(self.pick, range(self._count)[items])
        return np.concatenate([self._sources[source][i : i + 1] for source, i in picks])

    def pick(self, item: int) -> tuple[int, int]:
        """The source of an item, and its place there."""
        window, offset = divmod(item, self._stretches * _STRETCH)
        while self._window != window:
            self._choose(min(window, len(self._taken) - 1))
        return int(self._chosen.flat[offset]), int(self._places.flat[offset])

    def _choose(self, window: int) -> None:
        firsts = (window * self._stretches + np.arange(self._stretches)) * _STRETCH
        before = _rounded(firsts[:, None] * self._weights, firsts)
        before[0] = self._taken[window]
        after = np.empty_like(before)
        self._chosen, self._places = np.empty((2, self._stretches, _STRETCH), np.int64)
        pending = np.arange(self._stretches)
        while len(pending):
            taken, lanes = before[pending], np.arange(len(pending))
            for offset in range(_STRETCH):
                due = np.maximum(firsts[pending] + offset, 1)[:, None] * self._weights
                chosen = (due - taken).argmax(1)
                self._chosen[pending, offset] = chosen
                self._places[pending, offset] = taken[lanes, chosen]
                taken[lanes, chosen] += 1
            after[pending] = taken
            pending = 1 + np.flatnonzero((after[:-1] != before[1:]).any(1))
            before[pending] = after[pending - 1]
        self._window = window
        self._taken[window + 1 : window + 2] = [after[-1]]


def _rounded(due: NDArray[np.float64], totals: NDArray[np.integer]) -> NDArray[np.float64]:
    """Each row in whole numbers that add up to its total, the largest remainders rounded up."""
    counts = np.floor(due)
    ranks = (counts - due).argsort(1, kind="stable").argsort(1)
    return counts + (ranks < (totals - counts.sum(1))[:, None])
