"""Attention over the sequences of `ir/mask_sequences.py`, with the tensors of `ir/attention.py`.

Queries and keys are gathered into their sequences, unless they already lie so, as packed documents
do. A query that is in no sequence gives zeros.
"""

from collections.abc import Sequence

from torch import Tensor

from meshwright.backends.interface import Sequences
from meshwright.backends.registry import backend_of


def forward(
    q: Tensor, k: Tensor, v: Tensor, calls: Sequence[Sequences], scale: float, unseen: float
) -> tuple[Tensor, Tensor]:
    """`unseen` is the log-sum-exp of a query that is in no sequence."""
    kernel, batch = backend_of(q.device.type).varlen_attention, len(q)
    q, k, v = map(_tokens, (q, k, v))
    found = [kernel(_of(q, c.queries), _of(k, c.keys), _of(v, c.keys), c, scale) for c in calls]
    places = [call.queries for call in calls]
    out = _placed([out for out, _ in found], places, len(q), 0)
    lse = _placed([lse for _, lse in found], places, len(q), unseen)
    return _rows(out, batch), _rows(lse, batch).contiguous()


def backward(
    tensors: Sequence[Tensor], calls: Sequence[Sequences], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`tensors` are the gradient, the queries, keys and values, the output and its log-sum-exp."""
    backend, batch = backend_of(tensors[0].device.type), len(tensors[0])
    grad, q, k, v, out, lse = map(_tokens, tensors)
    found = []
    for call in calls:
        rows = [_of(x, call.queries) for x in (grad, q, out, lse)]
        operands = *rows[:2], _of(k, call.keys), _of(v, call.keys), *rows[2:]
        found.append(backend.varlen_attention_backward(*operands, call, scale))
    of_queries, *of_keys = zip(*found)
    dq = _placed(of_queries, [call.queries for call in calls], len(q), 0)
    dk, dv = (_summed(terms, [call.keys for call in calls], k, lse) for terms in of_keys)
    return _rows(dq, batch), _rows(dk, batch), _rows(dv, batch)


def _tokens(tensor: Tensor) -> Tensor:
    """`(batch, heads, length, ...)` as `(tokens, heads, ...)`."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _rows(tokens: Tensor, batch: int) -> Tensor:
    return tokens.contiguous().unflatten(0, (batch, -1)).transpose(1, 2)


def _of(tokens: Tensor, places: Tensor | None) -> Tensor:
    return tokens if places is None else tokens.index_select(0, places)


def _placed(
    parts: Sequence[Tensor], places: Sequence[Tensor | None], count: int, fill: float
) -> Tensor:
    """No query is in two calls."""
    if places[0] is None:
        return parts[0]
    whole = parts[0].new_full((count, *parts[0].shape[1:]), fill)
    for part, own in zip(parts, places):
        whole.index_copy_(0, own, part)  # type: ignore[arg-type]
    return whole


def _summed(
    terms: Sequence[Tensor], places: Sequence[Tensor | None], keys: Tensor, lse: Tensor
) -> Tensor:
    if len(terms) == 1 and places[0] is None:
        return terms[0]
    total = lse.new_zeros(keys.shape)
    for term, own in zip(terms, places):
        if own is None:
            total.add_(term)
        else:
            total.index_add_(0, own, term.to(total.dtype))
    return total.to(keys.dtype)
