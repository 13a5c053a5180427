"""Describes a rank's shard of a tensor as boxes: dense blocks, each with its global position.

Any shard is a few boxes, so loading on another mesh only has to intersect them. For example, ZeRO's
flat elements 2 to 8 of a 3 x 4 matrix are the boxes [0:1, 2:4], [1:2, 0:4] and [2:3, 0:1].
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from meshwright.layout import cuts
from meshwright.layout.placement import Region, Shape, extent


class Box(NamedTuple):
    """`data` is a view of the elements from the global indices `corner` on."""

    corner: Shape
    data: Tensor


def whole_box(tensor: Tensor) -> list[Box]:
    return [Box((0,) * tensor.ndim, tensor.detach())]


def boxes_of(share: Tensor, region: Region, start: int) -> list[Box]:
    """Cut `share`, which holds the flattened elements of `region` from `start` on, into boxes."""
    flat, found = share.detach().view(-1), []
    for corner, shape in _slabs(extent(region), start, start + len(flat)):
        slab, flat = flat[: math.prod(shape)].view(shape), flat[math.prod(shape) :]
        spans = (_spans(runs, first, size) for runs, first, size in zip(region, corner, shape))
        for combination in itertools.product(*spans):
            view = slab[tuple(local for _, local in combination)]
            found.append(Box(tuple(index for index, _ in combination), view))
    return found


def _slabs(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """A flat range as the corners and shapes of dense blocks: a ragged head, whole rows, a tail."""
    if not shape:
        yield from [((), ())] * (stop - start)
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        rows = 0 if column else (stop - start) // width
        if rows:
            yield (row, *[0] * (len(shape) - 1)), (rows, *shape[1:])
            start += rows * width
            continue
        count = min(width - column, stop - start)
        for corner, inner in _slabs(shape[1:], column, column + count):
            yield (row, *corner), (1, *inner)
        start += count


def _spans(runs: cuts.Runs, first: int, size: int) -> list[tuple[int, slice]]:
    """For `size` local positions from `first`: where each unbroken stretch starts globally."""
    found = []
    for start, stop in runs:
        offset = cuts.below(runs, start) - first
        low, high = max(offset, 0), min(offset + stop - start, size)
        if low < high:
            found.append((start + low - offset, slice(low, high)))
    return found


def overlap(
    corner: Shape, shape: Shape, other_corner: Shape, other_shape: Shape
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """What two boxes share, as positions in the first and in the second."""
    first, second = [], []
    for a, a_size, b, b_size in zip(corner, shape, other_corner, other_shape):
        low, high = max(a, b), min(a + a_size, b + b_size)
        if low >= high:
            return None
        first.append(slice(low - a, high - a))
        second.append(slice(low - b, high - b))
    return tuple(first), tuple(second)
