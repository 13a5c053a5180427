"""Lays the examples of one step into rows of equal length, with little padding.

A step has the same examples whether it is packed or not. Packing only puts several into one row:

    padded   aaaaaa      packed   aaaaaad.
             bbb...               bbbcccc.
             cccc..
             d.....

Lengths are rounded up to one of eight sizes in each doubling, so that a run meets few shapes.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

LONGEST_ROW = 4096
"""A row with several examples is no longer than this, or than the longest example."""
_SIZES_IN_A_DOUBLING, _FINEST = 8, 8


class Arrangement(NamedTuple):
    """For each row, the indices of its items."""

    rows: list[list[int]]
    length: int

    @property
    def positions(self) -> int:
        return len(self.rows) * self.length


@dataclass(frozen=True)
class Packer:
    """With no `pieces`, each item has a row of its own.

    Attributes:
        longest: No row is longer. Every item fits in this.
        pieces: The number of rows is a multiple of this, so that all ranks and micro-batches have
            equal work.
        is_tight: Rows are as long as the longest item, and `pieces` is not used. The arrangement
            is then the same on every mesh.
    """

    longest: int
    pieces: int | None = None
    is_tight: bool = False

    def arrange(self, lengths: Sequence[int]) -> Arrangement:
        if self.pieces is None:
            return Arrangement([[item] for item in range(len(lengths))], self._fit(max(lengths)))
        room = self._fit(max(lengths)) if self.is_tight else self.longest
        step = 1 if self.is_tight else self.pieces
        count = math.ceil(sum(lengths) / room / step) * step
        while True:
            rows, fullest = _balanced(lengths, min(count, len(lengths)))
            if fullest <= room:
                return Arrangement(rows, self._fit(fullest))
            count += step * math.ceil(count / step / 32)

    def _fit(self, length: int) -> int:
        grain = max((1 << length.bit_length() - 1) // _SIZES_IN_A_DOUBLING, _FINEST)
        return min(math.ceil(length / grain) * grain, self.longest)


def _balanced(lengths: Sequence[int], count: int) -> tuple[list[list[int]], int]:
    """The longest item that is left goes to the emptiest row. Also gives the fullest row's sum."""
    rows: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, row) for row in range(count)]
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        load, row = loads[0]
        rows[row].append(item)
        heapq.heapreplace(loads, (load + lengths[item], row))
    return rows, max(loads)[0]
