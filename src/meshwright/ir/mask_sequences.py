"""A mask as sequences that lie end to end, which a kernel for variable lengths takes in one call.

A *sequence* is some queries with some keys. Either each query sees all of them, or the last one
sees up to the last key and each earlier one a key less, perhaps within a window. A packed document
is a sequence. A padded row is two: its tokens, and its padding, which sees all of those.
"""

import numpy as np
import torch

from meshwright.backends.async_copies import upload
from meshwright.backends.interface import Sequences

_BREAK, _GROWS, _SLIDES, _STAYS, _SHRINKS = range(5)
"""How a query's keys differ from those of the query before. What shrinks is taken backwards."""
_KINDS = np.array([[_STAYS, _GROWS], [_SHRINKS, _SLIDES]])
_MOST_CALLS, _MOST_COPIES = 3, 8


def sequences_in(
    spans: np.ndarray, shape: tuple[int, int, int], device: torch.device
) -> list[Sequences] | None:
    """For `(batch, queries, keys)`, and spans with no gaps. None if tiles would do better."""
    batch, length, width = shape
    if spans.shape[1] > 1:
        return None
    edges = np.broadcast_to(spans[:, 0, :, :2], (batch, length, 2))
    first, stop = (edges + width * np.arange(batch)[:, None, None]).reshape(-1, 2).T
    (rows,) = np.nonzero(first < stop)
    if not len(rows):
        return []
    first, stop = first[rows], stop[rows]
    steps = np.diff([first, stop], prepend=-2)
    follows = ((steps == 0) | (steps == 1)).all(0) & (np.diff(rows, prepend=-2) == 1)
    shares_a_key = first < np.roll(stop, 1)
    kinds = np.where(follows & shares_a_key, _KINDS[tuple(steps.clip(0, 1))], _BREAK)
    last = np.roll(kinds, 1)
    goes_on = (last == kinds) | (last == _BREAK) | ((last == _GROWS) & (kinds == _SLIDES))
    (begins,) = np.nonzero((kinds == _BREAK) | ~goes_on)
    ends = np.append(begins[1:], len(rows)) - 1
    kind = np.where(ends > begins, kinds[ends], _GROWS)
    ranges = np.stack([rows[begins], rows[ends] + 1, first[begins], stop[ends]])
    keys = ranges[3] - ranges[2]
    # 0 stands for no window, and -1 for no causal mask. A window that hides nothing does no harm.
    windows = np.where(kind == _SLIDES, stop[ends] - first[ends], np.where(kind == _STAYS, -1, 0))
    windows[(windows == 0) & (keys <= windows.max())] = windows.max()
    calls = np.unique(windows).tolist()
    if len(calls) > _MOST_CALLS or keys.sum() > _MOST_COPIES * batch * width:
        return None
    found = []
    for window in calls:
        own, backwards = ranges[:, windows == window], kind[windows == window] == _SHRINKS
        queries = _end_to_end(own[0], own[1], backwards, batch * length, device)
        seen = _end_to_end(own[2], own[3], backwards, batch * width, device)
        found.append(Sequences(*queries, *seen, window >= 0, window if window > 0 else None))
    return found


def _end_to_end(
    starts: np.ndarray, stops: np.ndarray, backwards: np.ndarray, total: int, device: torch.device
) -> tuple[torch.Tensor | None, torch.Tensor, int]:
    """The indices in the ranges, unless those are all in order; their edges; and the longest."""
    sizes = stops - starts
    edges = np.append(0, sizes.cumsum())
    inside = np.arange(edges[-1]) - edges[:-1].repeat(sizes)
    order = np.where(
        backwards.repeat(sizes), stops.repeat(sizes) - 1 - inside, starts.repeat(sizes) + inside
    )
    is_plain = np.array_equal(order, np.arange(total))
    indices = None if is_plain else upload(torch.from_numpy(order), device)
    return indices, upload(torch.from_numpy(edges).int(), device), int(sizes.max())
