"""The operations that take the counted rows of a loss through a loop, and back to their places."""

from functools import reduce

import torch
from torch import Tensor

FEWEST_CLASSES = 1024
"""A narrower result of a product is not taken for logits."""

COUNTED, PUT_BACK = "mw.counted_rows", "mw.put_rows_back"
PADDED, UNPADDED = "mw.padded_rows", "mw.unpadded_rows"


def counted_rows(*guards: Tensor) -> Tensor:
    """The indices of the rows that some label or some gradient keeps."""
    keeps = (guard != 0 if guard.is_floating_point() else guard >= 0 for guard in guards)
    return reduce(torch.logical_or, keeps)[:, 0].nonzero()[:, 0]


def put_rows_back(rows: int, indices: Tensor, *parts: Tensor) -> Tensor:
    """The rows that were skipped get zeros."""
    result = parts[0].new_zeros(rows, parts[0].shape[1])
    for own, part in zip(indices.split([len(part) for part in parts]), parts):
        result.index_copy_(0, own, part)
    return result


def padded_rows(part: Tensor, rows: int) -> Tensor:
    return torch.constant_pad_nd(part, (0, 0, 0, rows - len(part)))


def unpadded_rows(padded: Tensor, like: Tensor) -> Tensor:
    return padded[: len(like)]
