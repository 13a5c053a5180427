"""Torch's many views, written with four: reshape, permute, expand and slice."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from meshwright.ir import call as calls
from meshwright.ir.call import Call, TensorType

_SAME = {"detach", "alias", "lift_fresh"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_SPLITS = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"}
_OTHERS = {"t", "transpose", "permute", "expand", "slice", "select", "unbind"}
VIEW_NAMES = frozenset(_SAME | _RESHAPES | _SPLITS | _OTHERS)


def canonical_views(
    name: str, source: TensorType, args: Sequence[Any], results: Sequence[TensorType]
) -> list[list[Call]]:
    """For each result, the views that give it. `args` are all arguments after the tensor."""
    rank = len(source.shape)
    if name in _SAME:
        return [[]]
    if name in _RESHAPES or (rank < 2 and name in ("t", "transpose", "permute")):
        return [[calls.reshape(source, results[0].shape)]]
    if name == "permute":
        return [[calls.permute(source, [dim % rank for dim in args[0]])]]
    if name in ("t", "transpose"):
        order, (a, b) = list(range(rank)), args or (0, 1)
        order[a], order[b] = order[b], order[a]
        return [[calls.permute(source, order)]]
    if name == "expand":
        shape = results[0].shape
        aligned = calls.reshape(source, (1,) * (len(shape) - rank) + source.shape)
        return [[aligned, calls.expand(aligned.outputs[0], shape)]]
    if name in _SPLITS:
        dim = args[1] % rank
        edges = list(accumulate((result.shape[dim] for result in results), initial=0))
        return [[calls.slice_of(source, dim, a, b)] for a, b in pairwise(edges)]

    dim = args[0] % rank
    if name == "slice":
        start, stop, step = slice(*args[1:]).indices(source.shape[dim])
        return [[calls.slice_of(source, dim, start, max(start, stop), step)]]
    picked = [args[1] % source.shape[dim]] if name == "select" else range(source.shape[dim])
    rows = [calls.slice_of(source, dim, index, index + 1) for index in picked]
    return [[row, calls.reshape(row.outputs[0], results[0].shape)] for row in rows]
