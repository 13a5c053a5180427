"""Grouped matrix products: each run of rows is multiplied with a matrix of its own.

`ends` has, as int32, where each group's rows end. Its last group has no matrix, and gives zeros.
`kernel` is a name from `backends.matmul`. Where the device has no grouped kernel, the host loops
over the groups, and waits once for each `ends` to learn their sizes.
"""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from meshwright.backends.matmul import add_into, product_into
from meshwright.backends.registry import backend_of

_ON_HOST = "_meshwright_on_host"


def known_as(ends: Tensor, numbers: list[int]) -> Tensor:
    """Spares the wait. Nothing ever writes to `ends`."""
    setattr(ends, _ON_HOST, numbers)
    return ends


def _groups(ends: Tensor, count: int) -> Iterator[slice]:
    if not hasattr(ends, _ON_HOST):
        known_as(ends, ends.tolist())
    stops = getattr(ends, _ON_HOST)[:count]
    return map(slice, [0, *stops], stops)


def product(kernel: str, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """A grouped kernel leaves the rows with no matrix unwritten, so the caller clears them."""
    if backend_of(x.device.type).has_grouped_kernel(len(matrices), x, matrices):
        return F.grouped_mm(x, matrices, offs=ends[: len(matrices)])
    result, done = x.new_empty(len(x), matrices.shape[2]), 0
    for matrix, rows in zip(matrices, _groups(ends, len(matrices))):
        if (done := rows.stop) > rows.start:
            product_into(kernel, result[rows], x[rows], matrix, add=False)
    result[done:] = 0
    return result


def outer_into(kernel: str, totals: Tensor, x: Tensor, y: Tensor, ends: Tensor, add: bool) -> None:
    """`totals[g]` is set to, or grows by, `x[rows of g].T @ y[rows of g]`."""
    if backend_of(x.device.type).has_grouped_kernel(len(totals), x, y):
        ends = ends[: len(totals)]
        is_empty = ends == F.pad(ends[:-1], (1, 0))  # Some kernels leave their results unwritten.
        terms = F.grouped_mm(x.T, y, offs=ends).masked_fill_(is_empty[:, None, None], 0)
        (add_into if add else Tensor.copy_)(totals, terms)
        return
    for total, rows in zip(totals, _groups(ends, len(totals))):
        if rows.stop > rows.start:
            product_into(kernel, total, x[rows].T, y[rows], add)
        elif not add:
            total.zero_()
