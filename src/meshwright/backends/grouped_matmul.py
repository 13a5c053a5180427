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


def _groups(ends: Tensor, count: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The tensors' rows for each of `count` groups, and then the rest."""
    if not hasattr(ends, _ON_HOST):
        known_as(ends, ends.tolist())
    stops = getattr(ends, _ON_HOST)[:count]
    return zip(*(tensor.tensor_split(stops) for tensor in tensors))


def product(kernel: str, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """A grouped kernel leaves the rows with no matrix unwritten, so the caller clears them."""
    if backend_of(x.device.type).has_grouped_kernel(len(matrices), x, matrices):
        return F.grouped_mm(x, matrices, offs=ends[: len(matrices)])
    result = x.new_empty(len(x), matrices.shape[2])
    *groups, (_, rest) = _groups(ends, len(matrices), x, result)
    for matrix, (rows, total) in zip(matrices, groups):
        if rows.shape[0]:
            product_into(kernel, total, rows, matrix, add=False)
    rest.zero_()
    return result


def outer_into(kernel: str, totals: Tensor, x: Tensor, y: Tensor, ends: Tensor, add: bool) -> None:
    """`totals[g]` is set to, or grows by, `x[rows of g].T @ y[rows of g]`."""
    if backend_of(x.device.type).has_grouped_kernel(len(totals), x, y):
        ends = ends[: len(totals)]
        is_empty = ends == F.pad(ends[:-1], (1, 0))  # Some kernels leave their results unwritten.
        terms = F.grouped_mm(x.T, y, offs=ends).masked_fill_(is_empty[:, None, None], 0)
        (add_into if add else Tensor.copy_)(totals, terms)
        return
    for total, (left, right) in zip(totals, _groups(ends, len(totals), x, y)):
        if left.shape[0]:
            product_into(kernel, total, left.T, right, add)
        elif not add:
            total.zero_()
