"""Cutting pieces out of a local tensor, and joining pieces into one.

The sizes may be symbols of the compiler, which can be compared but not hashed.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter

import torch
from torch import Tensor

from meshwright.layout import cuts
from meshwright.layout.cuts import Runs
from meshwright.layout.placement import Reduction, Region, Shape, extent

FOLDS: dict[Reduction, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def take(tensor: Tensor, region: Region) -> Tensor:
    """The elements at the positions `region`. The result may be a view."""
    for dim, runs in enumerate(region):
        size = tensor.shape[dim]
        if len(runs) <= 1:
            start, stop = runs[0] if runs else (0, 0)
            if stop - start < size:
                tensor = tensor.narrow(dim, start, stop - start)
        elif _is_regular(runs, size):
            start, stop = runs[0]
            rows = tensor.unflatten(dim, (len(runs), size // len(runs)))
            tensor = rows.narrow(dim + 1, start, stop - start).flatten(dim, dim + 1)
        else:
            tensor = torch.cat([tensor.narrow(dim, a, b - a) for a, b in runs], dim)
    return tensor


def put(tensor: Tensor, region: Region, piece: Tensor) -> None:
    """Write `piece` to the positions that `take` reads."""
    for dim, runs in enumerate(region):
        if len(runs) > 1:
            parts = piece.split([stop - start for start, stop in runs], dim)
            for run, part in zip(runs, parts):
                put(tensor, (*region[:dim], (run,), *region[dim + 1 :]), part)
            return
    take(tensor, region).copy_(piece)


def join(pieces: Sequence[Tensor], regions: Sequence[Region], shape: Shape) -> Tensor:
    """The tensor of `shape` that has each piece at its positions. The regions tile it as a grid."""
    filled = [(piece, region) for piece, region in zip(pieces, regions) if all(extent(region))]
    return _join_from(0, filled, shape) if filled else pieces[0].new_empty(shape)


def _join_from(dim: int, pieces: list[tuple[Tensor, Region]], shape: Shape) -> Tensor:
    if len(pieces) == 1:
        return pieces[0][0]

    def runs_of(piece: tuple[Tensor, Region]) -> Runs:
        return piece[1][dim]

    rows = groupby(sorted(pieces, key=runs_of), runs_of)
    slabs = [(runs, _join_from(dim + 1, list(row), shape)) for runs, row in rows]
    if len(slabs) == 1:
        return slabs[0][1]
    repeats = len(slabs[0][0])
    if repeats > 1 and all(len(r) == repeats and _is_regular(r, shape[dim]) for r, _ in slabs):
        folded = [slab.unflatten(dim, (repeats, -1)) for _, slab in slabs]
        return torch.cat(folded, dim + 1).flatten(dim, dim + 1)
    parts = [
        (start, slab.narrow(dim, cuts.below(runs, start), stop - start))
        for runs, slab in slabs
        for start, stop in runs
    ]
    return torch.cat([part for _, part in sorted(parts, key=itemgetter(0))], dim)


def _is_regular(runs: Runs, size: int) -> bool:
    """Whether the runs are the same columns of every row, with the dimension read as rows."""
    step, (start, stop) = size // len(runs), runs[0]
    regular = tuple((start + i * step, stop + i * step) for i in range(len(runs)))
    return step * len(runs) == size and runs == regular


def indices(runs: Runs, device: torch.device) -> Tensor:
    """The indices themselves, in order."""
    ranges = [torch.arange(start, stop, device=device) for start, stop in runs or ((0, 0),)]
    return ranges[0] if len(ranges) == 1 else torch.cat(ranges)


def neutral(reduction: Reduction, dtype: torch.dtype) -> float:
    """The term that does not change a reduction."""
    if reduction == "sum":
        return 0
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return -torch.inf if reduction == "max" else torch.inf
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max
