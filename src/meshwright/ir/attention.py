"""Attention as one operation, whose fused kernel is chosen once the device is known.

Tensors are `(batch, heads, length, width)`. Keys and values may have fewer heads than queries.
The forward also gives the log-sum-exp of each row of scores, which the backward needs.

Where the queries are some of a causal sequence's rows, `causal` has their positions. A
mask is a tensor, or `(formula, band, spans, *factors)` as `ir/masks.py` describes.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from meshwright.backends.interface import Sequences
from meshwright.backends.registry import backend_of
from meshwright.ir import masks, varlen
from meshwright.ir.mask_sequences import sequences_in
from meshwright.layout.cuts import Runs

Mask = Tensor | tuple[Any, ...] | None
Corner = Sequence[int]
"""The row and the column of a mask at which a part of the scores begins."""
_SEQUENCES = WeakIdKeyDictionary()
"""For the spans of each mask that is in use."""


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, causal: bool | Runs, scale: float
) -> tuple[Tensor, Tensor]:
    if not isinstance(causal, bool):
        return _forward_in_runs(q, k, v, causal, scale)
    if isinstance(mask, tuple):
        formula, band, spans, *factors = mask
        if _can_skip(band, spans, q):
            return _forward_in_tiles(q, k, v, spans, factors, formula, scale, *band or ())
        mask = masks.evaluated(formula, factors)
    q, k, v = map(_dense_rows, (q, k, v))
    return backend_of(q.device.type).attention(q, k, v, _bias(mask, q), causal, scale)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Mask,
    causal: bool | Runs,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if not isinstance(causal, bool):
        return _backward_in_runs(grad, q, k, v, out, lse, causal, scale)
    if isinstance(mask, tuple):
        formula, band, spans, *factors = mask
        if _can_skip(band, spans, q):
            return _backward_in_tiles(
                grad, q, k, v, out, lse, spans, factors, formula, scale, *band or ()
            )
        mask = masks.evaluated(formula, factors)
    operands = *map(_dense_rows, (grad, q, k, v, out)), lse, _bias(mask, q)
    return backend_of(q.device.type).attention_backward(*operands, causal, scale)


def forward_in_part(
    q: Tensor, k: Tensor, v: Tensor, corner: Corner, mask: Any, _: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Some queries with some keys. A query that sees none of them gets a log-sum-exp of -inf."""
    formula, _, spans, *factors = mask
    return _forward_in_tiles(q, k, v, spans, factors, formula, scale, corner=corner)


def backward_in_part(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The terms of the gradients that come from those scores."""
    *tensors, corner, (formula, _, spans, *factors), _, scale = args
    return _backward_in_tiles(*tensors, spans, factors, formula, scale, corner=corner)


def _heads_inside_rows(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor that lies as the products around attention want it."""
    return like.new_empty(like.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)


def _blank_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return _heads_inside_rows(q), q.new_empty(q.shape[:3], dtype=wide)


def _can_skip(band: masks.Band | None, spans: Tensor, q: Tensor) -> bool:
    """Whether attention with a mask's formula runs in pieces, and not on all scores at once."""
    is_long = q.shape[2] >= 2 * backend_of(q.device.type).masked_rows
    return spans.is_cpu or (band is not None and is_long)


def _visible(
    spans: Tensor, band: masks.Band, corner: Corner | None, q: Tensor, k: Tensor
) -> list[masks.Tile]:
    backend, length, keys = backend_of(q.device.type), q.shape[2], k.shape[2]
    is_launch_bound = backend.is_asynchronous and length < 2 * backend.masked_rows
    if is_launch_bound or not masks.are_known(spans):
        return masks.tiles_in_band(band, length, backend.masked_rows, keys)
    own = masks.spans_within(spans.numpy(), *_part(corner, q, k))
    return masks.tiles_in_spans(own, length, keys, backend.masked_rows)


def _sequences(
    spans: Tensor, corner: Corner | None, q: Tensor, k: Tensor, v: Tensor
) -> list[Sequences] | None:
    """Where a kernel for variable lengths can take the place of tiles. All layers share them."""
    if not (backend_of(q.device.type).takes_varlen(q, k, v) and masks.are_known(spans)):
        return None
    known, shape = _SEQUENCES.setdefault(spans, {}), (len(q), q.shape[2], k.shape[2])
    if (key := (*shape, *(corner or ()))) not in known:
        own = masks.spans_within(spans.numpy(), *_part(corner, q, k))
        known[key] = sequences_in(own, shape, q.device)
    return known[key]


def _part(corner: Corner | None, q: Tensor, k: Tensor) -> tuple[slice, slice]:
    row, key = corner or (0, 0)
    return slice(row, row + q.shape[2]), slice(key, key + k.shape[2])


def _masking(tile: masks.Tile, formula: str, factors: list[Tensor]) -> tuple[Tensor | None, bool]:
    if tile.kind != "masked":
        return None, tile.kind == "causal"
    return masks.evaluated(formula, masks.part_of(factors, *tile[:3])), False


@torch.library.custom_op("meshwright::attention_in_tiles", mutates_args=())
def _forward_in_tiles(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    factors: list[Tensor],
    formula: str,
    scale: float,
    before: int | None = None,
    after: int | None = None,
    corner: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Scores outside the tiles are never computed. A query that sees no key gives zeros."""
    unseen = -torch.inf if corner else 0
    if calls := _sequences(spans, corner, q, k, v):
        return varlen.forward(_dense_rows(q), _dense_rows(k), _dense_rows(v), calls, scale, unseen)
    out, lse = map(Tensor.fill_, _blank_results(q), (0, unseen))
    factors = masks.part_of(factors, slice(None), *_part(corner, q, k))
    for tile in _visible(spans, (before, after), corner, q, k) if calls is None else ():
        rows, keys = ((tile.batch, slice(None), at) for at in (tile.rows, tile.keys))
        mask, causal = _masking(tile, formula, factors)
        out[rows], lse[rows] = forward(q[rows], k[keys], v[keys], mask, causal, scale)
        if corner and mask is not None and mask.dtype == torch.bool:
            lse[rows].masked_fill_(~mask.any(-1), -torch.inf)
    return out, lse


@torch.library.custom_op("meshwright::attention_backward_in_tiles", mutates_args=())
def _backward_in_tiles(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Tensor,
    factors: list[Tensor],
    formula: str,
    scale: float,
    before: int | None = None,
    after: int | None = None,
    corner: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if calls := _sequences(spans, corner, q, k, v):
        return varlen.backward([*map(_dense_rows, (grad, q, k, v, out)), lse], calls, scale)
    dq = _heads_inside_rows(q).zero_()
    dk, dv = (_heads_inside_rows(x, lse.dtype).zero_() for x in (k, v))
    factors = masks.part_of(factors, slice(None), *_part(corner, q, k))
    for tile in _visible(spans, (before, after), corner, q, k) if calls is None else ():
        rows, keys = ((tile.batch, slice(None), at) for at in (tile.rows, tile.keys))
        operands = grad[rows], q[rows], k[keys], v[keys], out[rows], lse[rows]
        dq[rows], of_keys, of_values = backward(*operands, *_masking(tile, formula, factors), scale)
        dk[keys].add_(of_keys)
        dv[keys].add_(of_values)
    return dq, dk.to(k.dtype), dv.to(v.dtype)


_forward_in_tiles.register_fake(_blank_results)
_backward_in_tiles.register_fake(lambda grad, *rest: tuple(map(_heads_inside_rows, rest[:3])))


def _tiles_of_runs(runs: Runs, keys: int) -> Iterator[tuple[slice, list[tuple[slice, bool]]]]:
    """Each run of rows sees all the keys before it, and its own causally. No other is touched."""
    offset = 0
    for start, stop in runs:
        spans = ((0, min(start, keys), False), (start, min(stop, keys), True))
        yield slice(offset, offset + stop - start), [(slice(a, b), c) for a, b, c in spans if a < b]
        offset += stop - start


def _forward_in_runs(
    q: Tensor, k: Tensor, v: Tensor, runs: Runs, scale: float
) -> tuple[Tensor, Tensor]:
    outs, lses = [], []
    for rows, spans in _tiles_of_runs(runs, k.shape[2]):
        parts = [
            forward(q[:, :, rows], k[:, :, at], v[:, :, at], None, c, scale) for at, c in spans
        ]
        lses.append(lse := reduce(torch.logaddexp, (own for _, own in parts)))
        terms = (out * (own - lse).exp().unsqueeze(-1) for out, own in parts)
        outs.append(reduce(torch.add, terms).to(q.dtype).transpose(1, 2))
    return torch.cat(outs, 1).transpose(1, 2), torch.cat(lses, 2)


def _backward_in_runs(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    runs: Runs,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
    for rows, spans in _tiles_of_runs(runs, k.shape[2]):
        own_grad, own_q, own_out, own_lse = (x[:, :, rows] for x in (grad, q, out, lse))
        for at, causal in spans:
            operands = (own_grad, own_q, k[:, :, at], v[:, :, at], own_out, own_lse)
            terms = backward(*operands, None, causal, scale)
            for total, place, term in zip((dq, dk, dv), (rows, at, at), terms):
                total[:, :, place] += term
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)


def _dense_rows(tensor: Tensor) -> Tensor:
    step = backend_of(tensor.device.type).row_alignment
    starts = (tensor.storage_offset(), *tensor.stride()[:-1])
    aligned = tensor.shape[-1] % step or not any(n % step for n in starts)
    if aligned and tensor.stride(-1) == 1 and all(tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _bias(mask: Tensor | None, q: Tensor) -> Tensor | None:
    if mask is None or mask.dtype == q.dtype:
        return mask
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).to(q.dtype)
