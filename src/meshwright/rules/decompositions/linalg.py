"""Determinants and traces, written with factors and diagonals, and the check of a factorisation."""

from typing import Any

import torch
from torch import Tensor

from meshwright.rules.decompositions.context import Context, Table

LINALG = Table()


def _factored(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The sign of the row exchanges, the diagonal of U, and the factors and pivots.

    Torch factors the transpose of a real matrix that is contiguous, and its gradient counts on
    that. So the strides that the model sees decide here, and not those of a rank's shard.
    """
    transposes = matrices.is_contiguous() and not matrices.is_complex()
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrices.mT if transposes else matrices)
    in_place = torch.arange(1, pivots.shape[-1] + 1, device=pivots.device)
    sign = 1 - 2 * ((pivots != in_place).sum(-1) % 2)
    return sign, factors.diagonal(0, -2, -1), factors, pivots


@LINALG.of("_linalg_det.default")
def determinant(context: Context, matrices: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, *saved = _factored(matrices)
    return sign * diagonal.prod(-1), *saved


@LINALG.of("_linalg_slogdet.default")
def log_determinant(context: Context, matrices: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, *saved = _factored(matrices)
    return sign * diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), *saved


@LINALG.of("trace.default")
def trace(context: Context, matrix: Tensor) -> Any:
    return matrix.diagonal().sum() if matrix.ndim == 2 else NotImplemented


@LINALG.of("_linalg_check_errors")
def check_errors(context: Context, info: Tensor, function: str, *, is_matrix: bool) -> None:
    context.require_none(
        info != 0,
        f"`{function}` fails on a matrix that is singular, or not positive definite. "
        "Add a small multiple of the identity to it.",
    )
