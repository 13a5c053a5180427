"""The rules of factorisations, solvers and diagonals. Each matrix of a batch stays whole."""

from meshwright.ir.call import Call
from meshwright.rules.notation import Maker, along, batched, einsum, last_whole
from meshwright.rules.rule import Dim, Factors, Rule


def _solve(call: Call) -> Rule | None:
    """The shapes tell torch whether the right side has vectors, so a shard's must tell the same."""
    matrices, sides = (tensor.shape for tensor in call.inputs)
    if len(sides) == 1 or sides == matrices[:-1]:
        return batched(2, 1, 1, 2, 1, 0)(call) if sides == matrices[:-1] else None
    return None if len(sides) == len(matrices) - 1 else batched(2, 2, 2, 2, 1, 0)(call)


def _pseudo_inverse(call: Call) -> Rule | None:
    """Its tolerances may be tensors, with one number for each matrix."""
    return batched(2, *[0] * (len(call.inputs) - 1), 2)(call)


def _diagonal(position: int, *default: int) -> Maker:
    """The arguments from `position` name the matrices' two dimensions. A diagonal is the last."""

    def make(call: Call) -> Rule:
        ranks = [len(tensor.shape) for tensor in (*call.inputs, *call.outputs)]
        rank = max(ranks)
        pair = {call.argument(position + i, f"dim{i + 1}", default[i]) % rank for i in range(2)}
        matrices: list[Dim] = [None if dim in pair else dim for dim in range(rank)]
        diagonals = [*(dim for dim in matrices if dim is not None), None]
        return Factors(call=call, dims=[matrices if own == rank else diagonals for own in ranks])

    return make


LINALG: dict[str, Maker] = {
    **dict.fromkeys(("linalg_solve_triangular", "linalg_matrix_exp"), last_whole(2)),
    **dict.fromkeys(("cholesky", "cholesky_inverse", "cholesky_solve"), last_whole(2)),
    **dict.fromkeys(("linalg_cholesky_ex", "linalg_inv_ex"), batched(2, 2, 0)),
    **dict.fromkeys(("linalg_lu_factor_ex", "linalg_ldl_factor_ex"), batched(2, 2, 1, 0)),
    **dict.fromkeys(("linalg_lu_solve", "linalg_ldl_solve", "ormqr"), batched(2, 1, 2, 2)),
    **dict.fromkeys(("linalg_eig", "_linalg_eigh"), batched(2, 1, 2)),
    "_linalg_svd": batched(2, 2, 1, 2),
    "linalg_qr": batched(2, 2, 2),
    "linalg_householder_product": batched(2, 1, 2),
    "linalg_lu": batched(2, 2, 2, 2),
    "lu_unpack": batched(2, 1, 2, 2, 2),
    "triangular_solve": batched(2, 2, 2, 2),
    "_linalg_solve_ex": _solve,
    "linalg_pinv": _pseudo_inverse,
    "linalg_cross": along(2, "dim", -1),
    "_cdist_forward": einsum("... p _, ... r _ -> ... p r"),
    "_cdist_backward": einsum("... p r, ... p _, ... r _, ... p r -> ... p _"),
    "diagonal": _diagonal(2, 0, 1),
    "diag_embed": _diagonal(2, -2, -1),
    **dict.fromkeys(("diagonal_scatter", "diagonal_backward"), _diagonal(3, 0, 1)),
}
