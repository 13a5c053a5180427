"""How one dimension is cut among the ranks of a mesh axis, and which indices each then holds."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate

Cut = tuple[tuple[int, int], ...]
"""Segments `(length, piece)`, end to end, repeated until the dimension is covered.

Of each segment, rank r of the mesh axis holds `[r * piece, (r + 1) * piece)`, as far as the
segment goes. On two ranks:

    ((5, 3),)                  5 elements as `torch.chunk` cuts them:  0 0 0 1 1
    ((6, 4),)                  3 heads of width 2:                     0 0 0 0 1 1
    ((4, 2), (2, 1), (2, 1))   a fused QKV:                            0 0 1 1 0 1 0 1
    ((2, 1),) on 6 elements    a flattened (3, 2), cut along the 2:    0 1 0 1 0 1
"""

Runs = tuple[tuple[int, int], ...]
"""A set of indices, as sorted `(start, stop)` ranges that neither touch nor are empty."""

_ROUNDS = 16


def chunked(size: int, ranks: int) -> Cut:
    """The cut of `torch.chunk`: equal pieces, and what is left for the last ranks."""
    return ((size, -(-size // ranks)),) if size else ((1, 1),)


def striped(size: int, ranks: int) -> Cut:
    """Short stretches dealt round, so that each rank has early indices and late ones alike.

    A round is at most half as long as a rank's share, since attention gathers whole rounds.
    """
    piece = -(-size // (ranks * max(_ROUNDS, 2 * ranks)))
    rounds, rest = divmod(size, piece * ranks)
    return shortest(((piece * ranks, piece),) * rounds + (chunked(rest, ranks) if rest else ()))


def period(cut: Cut) -> int:
    return sum(length for length, _ in cut)


def shortest(cut: Cut) -> Cut:
    """The same cut without repetition, so that equal cuts compare equal."""
    for count in range(1, len(cut)):
        if cut[:count] * (len(cut) // count) == cut:
            return cut[:count]
    return cut


def unrolled(cut: Cut, size: int) -> Cut:
    """Every segment of a dimension of `size`, written out."""
    return cut * (size // period(cut))


def widened(cut: Cut, inner: int) -> Cut:
    """The cut after each index has become `inner` consecutive ones."""
    return tuple((length * inner, piece * inner) for length, piece in cut)


def narrowed(cut: Cut, size: int, inner: int) -> Cut | None:
    """The cut of the middle factor of a dimension read as `(outer, size, inner)`.

    None where the cut does not follow that factor alone.
    """
    if any(length % inner or piece % inner for length, piece in cut):
        return None
    factor = tuple((length // inner, piece // inner) for length, piece in cut)
    return factor if size % period(factor) == 0 else None


def window(cut: Cut, size: int, start: int, stop: int) -> Cut | None:
    """The cut of the slice `[start, stop)`; None if that would break a segment."""
    segments = unrolled(cut, size)
    edges = [0, *accumulate(length for length, _ in segments)]
    if start == stop or start not in edges or stop not in edges:
        return None
    return shortest(segments[edges.index(start) : edges.index(stop)])


def merged(ranges: Iterable[tuple[int, int]]) -> Runs:
    """Sorted ranges as `Runs`."""
    runs: list[tuple[int, int]] = []
    for start, stop in ranges:
        if start >= stop:
            continue
        if runs and runs[-1][1] == start:
            start = runs.pop()[0]
        runs.append((start, stop))
    return tuple(runs)


@lru_cache(maxsize=4096)
def held(cut: Cut, size: int, index: int) -> Runs:
    """The indices that rank `index` of the axis holds."""
    segments = unrolled(cut, size)
    starts = accumulate((length for length, _ in segments), initial=0)
    return merged(
        (start + index * piece, start + min((index + 1) * piece, length))
        for start, (length, piece) in zip(starts, segments)
    )


def largest_share(cut: Cut) -> float:
    """The fraction of the dimension on the fullest rank, which is the first."""
    return sum(piece for _, piece in cut) / period(cut)


def count(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def common(first: Runs, second: Runs) -> Runs:
    """The indices in both."""
    found = []
    if not first or not second:
        return ()
    i = bisect_right(first, second[0][0], key=lambda run: run[1])
    j = bisect_right(second, first[0][0], key=lambda run: run[1])
    while i < len(first) and j < len(second):
        found.append((max(first[i][0], second[j][0]), min(first[i][1], second[j][1])))
        if first[i][1] < second[j][1]:
            i += 1
        else:
            j += 1
    return merged(found)


def below(runs: Runs, index: int) -> int:
    """How many of the indices are smaller than `index`."""
    return sum(min(stop, index) - start for start, stop in runs if start < index)


def counter(runs: Runs) -> Callable[[int], int]:
    """`below`, for many questions."""
    starts = [start for start, _ in runs]
    offsets = list(accumulate((stop - start for start, stop in runs), initial=0))

    def count_below(index: int) -> int:
        run = bisect_right(starts, index) - 1
        return 0 if run < 0 else min(offsets[run] + index - starts[run], offsets[run + 1])

    return count_below


def positions(part: Runs, whole: Runs) -> Runs:
    """Where the indices `part` lie in a tensor that holds the indices `whole`."""
    count_below = counter(whole)
    return merged((count_below(start), count_below(stop)) for start, stop in part)
