"""The operations of attention whose keys arrive in blocks, and which scores a block has.

Each block gives some queries a result and the log-sum-exp of their scores. Folding these together,
weighted by their shares of the softmax, gives the result over all keys.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.ir.masks import Band
from meshwright.layout import cuts
from meshwright.layout.cuts import Cut, Runs

ATTENTION, ATTENTION_BACKWARD = "mw.attention.part", "mw.attention_backward.part"
FOLD, FOLDED = "mw.fold", "mw.folded"


def fold(lse: Tensor, part: Tensor) -> tuple[Tensor, ...]:
    """Adds a part's scores to `lse`, in place. Gives the weights of the sum and of the part."""
    both = torch.stack([lse, part])
    total = torch.logaddexp(lse, part)
    lse.copy_(total)
    return both.sub_(total.masked_fill_(total == -torch.inf, 0)).exp_().unsqueeze(-1).unbind()


def folded(out: Tensor, lse: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As the kernels give them: a query that has seen no key has a log-sum-exp of 0."""
    return out.to(dtype), lse.masked_fill(lse == -torch.inf, 0)


def blocks(cut: Cut, length: int, ranks: int) -> list[tuple[int, int]]:
    """Stretches of whole segments, so that every rank holds a like share of each.

    Two of them, one in use and one on its way, are as long as a rank's own share.
    """
    count = 2 * ranks
    edges = [0, *accumulate(size for size, _ in cuts.unrolled(cut, length))]
    chosen = (edges[(len(edges) - 1) * number // count] for number in range(count + 1))
    return list(pairwise(dict.fromkeys(chosen)))


class Part(NamedTuple):
    """Some of a rank's queries by their places on it, and some keys by their positions."""

    rows: tuple[int, int]
    keys: tuple[int, int]
    is_causal: bool = False

    @property
    def scores(self) -> int:
        return cuts.count((self.rows,)) * cuts.count((self.keys,))


def parts(queries: Runs, block: tuple[int, int], causal: bool, band: Band | None) -> list[Part]:
    """The scores that the queries at those positions may have with a block of keys."""
    found: list[Part] = []
    for part in _parts_of_runs(queries, block, causal, band or (None, None)):
        last = found[-1] if found else None
        if last and (last.rows[1], *last[1:]) == (part.rows[0], *part[1:]):
            part = part._replace(rows=(found.pop().rows[0], part.rows[1]))
        found.append(part)
    return found


def _parts_of_runs(
    queries: Runs, block: tuple[int, int], causal: bool, band: Band
) -> Iterator[Part]:
    (first, end), (before, after), below = block, band, cuts.counter(queries)
    if causal:
        for start, stop in cuts.common(queries, (block,)):
            rows = below(start), below(stop)
            yield from [Part(rows, (first, start))] * (first < start)
            yield Part(rows, (start, stop), True)
        yield from [Part((below(end), cuts.count(queries)), block)] * any(
            b > end for _, b in queries
        )
        return
    for start, stop in queries:
        low = first if before is None else max(start - before, first)
        high = end if after is None else min(stop + after, end)
        yield from [Part((below(start), below(stop)), (low, high))] * (low < high)
