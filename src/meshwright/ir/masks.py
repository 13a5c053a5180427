"""An attention mask as a formula of small tensors, and the tiles of scores that it leaves visible.

A mask such as `(key <= query) & (document[key] == document[query])` is elementwise in its
*factors*, which broadcast against the scores. So any tile of it can be computed alone. Its *spans*
say for each query where the visible keys begin and end, and how many of those are unmasked. They
are found once, and every layer picks its tiles by them. A host that does not wait for its device
works them out itself. Where it cannot, it goes by the mask's *band*, which follows from shapes.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.backends.registry import backend_of
from meshwright.ir.mask_intervals import intervals

SPANS, SPANS_BY_SEARCH = "mw.mask_spans", "mw.mask_spans_by_search"
UNKNOWN = -1
"""Fills the spans that the host could not work out."""

Band = tuple[int | None, int | None]
"""How far before and after its query a visible key can lie, in any batch. None is any distance."""

_FEW_ROWS = 32
_FEW_SCORES = 64 * 64
_ELEMENTS_AT_ONCE = 1 << 19


def formula_of(steps: Sequence[tuple[str, Sequence[Any], dict[str, Any]]]) -> str:
    """Each step is an ATen overload with its arguments, and the last one gives the mask.

    An argument `[n]` stands for tensor n, counting the factors and then each step's result. The
    formula is text, since that is what an operation of torch can be given.
    """
    return json.dumps(steps, default=str)


@cache
def _steps(formula: str) -> list[tuple[Any, list[Any], dict[str, Any]]]:
    found = []
    for op, args, options in json.loads(formula):
        _, name, overload = op.split(".")
        if "dtype" in options:
            options["dtype"] = getattr(torch, options["dtype"].removeprefix("torch."))
        found.append((getattr(getattr(torch.ops.aten, name), overload), args, options))
    return found


def evaluated(formula: str, factors: Sequence[Tensor]) -> Tensor:
    """The mask, with four dimensions."""
    known = list(factors)
    for op, args, options in _steps(formula):
        known.append(op(*(known[a[0]] if isinstance(a, list) else a for a in args), **options))
    return known[-1][(None,) * (4 - known[-1].ndim)]


def is_boolean(formula: str, types: Sequence[torch.dtype]) -> bool:
    """Of the mask whose factors have these types. Any other is a bias."""
    return (
        evaluated(formula, [torch.ones(1, dtype=t, device="cpu") for t in types]).dtype
        == torch.bool
    )


def part_of(factors: Sequence[Tensor], batch: slice, rows: slice, keys: slice) -> list[Tensor]:
    """The factors of one tile."""
    places = (batch, slice(None), rows, keys)
    return [
        x[tuple(at if n > 1 else slice(None) for at, n in zip(places[4 - x.ndim :], x.shape))]
        for x in factors
    ]


def _spans_shape(factors: Sequence[Tensor]) -> tuple[int, ...]:
    return (*torch.broadcast_shapes((1, 1, 1, 1), *(x.shape for x in factors))[:3], 3)


def spans(factors: Sequence[Tensor], formula: str) -> Tensor:
    """A device whose host does not wait for it could not act on them, and gets zeros."""
    if backend_of(factors[0].device.type).is_asynchronous:
        return factors[0].new_zeros(_spans_shape(factors), dtype=torch.int32)
    return _spans(list(factors), formula)


def spans_by_search(factors: Sequence[Tensor], formula: str) -> Tensor:
    """Without making the mask, and so `UNKNOWN` unless each query sees one interval of keys."""
    steps = [(op.split(".")[1], args) for op, args, _ in json.loads(formula)]
    has_options = any(options for *_, options in _steps(formula))
    if has_options or (found := intervals(steps, factors)) is None:
        return factors[0].new_full(_spans_shape(factors), UNKNOWN, dtype=torch.int32)
    first, stop = found
    return torch.from_numpy(np.concatenate([first, stop, stop - first], -1) * (first < stop)).int()


def are_known(spans: Tensor) -> bool:
    """To the host."""
    return spans.is_cpu and spans.numpy()[0, 0, 0, 0] != UNKNOWN


@torch.library.custom_op("meshwright::mask_spans", mutates_args=())
def _spans(factors: list[Tensor], formula: str) -> Tensor:
    if are_known(searched := spans_by_search(factors, formula)):
        return searched
    found = np.empty(_spans_shape(factors), np.int32)
    batch, heads, length, _ = found.shape
    keys = max(x.shape[-1] for x in factors if x.ndim)
    step = max(_ELEMENTS_AT_ONCE // (batch * heads * keys), 1)
    for rows in (slice(start, start + step) for start in range(0, length, step)):
        mask = evaluated(formula, part_of(factors, slice(None), rows, slice(None)))
        if mask.dtype == torch.bool:
            shown = clear = mask.numpy()
        else:
            # A bias hides a key only beside a better one. A row of the lowest number sees all.
            clear = (mask == 0).numpy()
            shown = ~((mask <= torch.finfo(mask.dtype).min).numpy() & clear.any(-1, keepdims=True))
        first, stop = shown.argmax(-1), keys - shown[..., ::-1].argmax(-1)
        counts = clear.view(np.uint8).sum(-1, dtype=np.int32)
        found[:, :, rows] = np.stack([first, stop * shown.any(-1), counts], -1)
    return torch.from_numpy(found)


_spans.register_fake(
    lambda factors, formula: factors[0].new_empty(_spans_shape(factors), dtype=torch.int32)
)


class Tile(NamedTuple):
    """Some queries, with all the keys that they see. "causal" and "clear" ones need no mask."""

    batch: slice
    rows: slice
    keys: slice
    kind: Literal["causal", "clear", "masked"]


def _evenly(start: int, stop: int, fewest: int) -> Iterator[tuple[int, int]]:
    count = max((stop - start) // fewest, 1)
    return pairwise(start + (stop - start) * n // count for n in range(count + 1))


def tiles_in_band(band: Band, length: int, tile_rows: int, keys: int = 0) -> list[Tile]:
    keys = keys or length
    before, after = (max(length, keys) if reach is None else reach for reach in band)
    return [
        Tile(slice(None), slice(a, b), slice(max(a - before, 0), min(b + after, keys)), "masked")
        for a, b in _evenly(0, length, tile_rows)
    ]


def spans_within(spans: np.ndarray, rows: slice, keys: slice) -> np.ndarray:
    """Those of a part of the mask. Where a span has masked keys, none counts as clear."""
    first, stop, clear = np.moveaxis(spans[:, :, rows] if spans.shape[2] > 1 else spans, -1, 0)
    is_clear = clear == stop - first
    first, stop = (np.clip(edge, keys.start, keys.stop) - keys.start for edge in (first, stop))
    return np.stack([first, stop, (stop - first) * is_clear], -1) * (first < stop)[..., None]


def tiles_in_spans(spans: np.ndarray, length: int, keys: int, tile_rows: int) -> list[Tile]:
    """Each of the `length` queries is in one tile, or in none if it sees no key."""
    everything = slice(None)
    if length * keys <= _FEW_SCORES:
        return [Tile(everything, slice(0, length), slice(0, keys), "masked")]
    first, stop, clear = np.broadcast_to(spans, (*spans.shape[:2], length, 3)).T
    first, stop = np.where(stop > 0, first, keys).min(1), stop.max(1)  # over the heads
    is_clear = (clear == (stop - first)[:, None]).all(1)
    rows = list(zip(first.T, stop.T, is_clear.T))
    if all(np.array_equal(row, rows[0]) for row in rows[1:]):
        return [Tile(everything, *tile) for tile in _tiles_of_row(*rows[0], tile_rows)]
    return [
        Tile(slice(n, n + 1), *tile)
        for n, row in enumerate(rows)
        for tile in _tiles_of_row(*row, tile_rows)
    ]


def _tiles_of_row(
    first: Any, stop: Any, is_clear: Any, tile_rows: int
) -> Iterator[tuple[slice, slice, Any]]:
    for start, end in _documents(first, stop):
        own = slice(start, end)
        grows = (first[own] == first[start]) & (
            stop[own] - first[own] == np.arange(end - start) + 1
        )
        causal = int(np.logical_and.accumulate(grows & is_clear[own]).sum())
        if causal == end - start or causal >= tile_rows:
            yield slice(start, start + causal), slice(first[start], first[start] + causal), "causal"
            start += causal
        if start == end:
            continue
        is_block = _are_alike(first[start:end], stop[start:end])
        for a, b in _evenly(start, end, end - start if is_block else tile_rows):
            seen = slice(first[a:b].min(), stop[a:b].max())
            needs_no_mask = is_clear[a:b].all() and _are_alike(first[a:b], stop[a:b])
            if seen.start < seen.stop:
                yield slice(a, b), seen, "clear" if needs_no_mask else "masked"


def _are_alike(first: Any, stop: Any) -> bool:
    return bool((first == first[0]).all() and (stop == stop[0]).all())


def _documents(first: Any, stop: Any) -> Iterator[tuple[int, int]]:
    """Runs of queries that share no key with the query before. Very short ones go together."""
    edges = np.concatenate([[0], np.flatnonzero(first[1:] >= stop[:-1]) + 1, [len(first)]])
    is_long = np.diff(edges) >= _FEW_ROWS
    is_kept = np.concatenate([[True], is_long[1:] | is_long[:-1], [True]])
    return pairwise(edges[is_kept].tolist())
