"""Our own operations, as functions of local tensors. Inductor traces through them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.backends.registry import backend_of
from meshwright.ir import attention, chunks, experts, fp8, key_blocks, local_function, masks
from meshwright.layout import cuts, pieces, random
from meshwright.layout.cuts import Runs
from meshwright.layout.placement import Region, Shape


def _local_rows(ids: Tensor, rows: Runs) -> tuple[Tensor, Tensor]:
    """Which ids are among the `rows` that this rank holds, and where. The others get row 0."""
    found = torch.zeros_like(ids, dtype=torch.bool)
    position = torch.zeros_like(ids)
    for start, stop in rows:
        inside = (ids >= start) & (ids < stop)
        found = found | inside
        position = torch.where(inside, ids + (cuts.below(rows, start) - start), position)
    return found, position


def lookup(table: Tensor, ids: Tensor, rows: Runs) -> Tensor:
    """An embedding in a table that holds only `rows`. Other ids give zeros."""
    found, position = _local_rows(ids, rows)
    return torch.where(found.unsqueeze(-1), torch.embedding(table, position), 0)


def row_terms(gradient: Tensor, ids: Tensor, rows: Runs, padding: int) -> tuple[Tensor, Tensor]:
    found, position = _local_rows(ids, rows)
    # Frequent ids sum thousands of terms, which bf16 would lose.
    terms = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    return torch.where((found & (ids != padding)).unsqueeze(-1), terms, 0), position


def add_rows(total: Tensor, gradient: Tensor, ids: Tensor, rows: Runs, padding: int) -> None:
    """`total += lookup_backward(...)`, by the kernel that sums in a fixed order on its device."""
    terms, position = row_terms(gradient, ids, rows, padding)
    terms, position = terms.reshape(-1, total.shape[1]).to(total.dtype), position.reshape(-1)
    backend_of(total.device.type).add_rows(total, position, terms)


def lookup_backward(gradient: Tensor, ids: Tensor, rows: Runs, padding: int) -> Tensor:
    terms, position = row_terms(gradient, ids, rows, padding)
    total = torch.ops.aten.embedding_dense_backward(terms, position, cuts.count(rows), -1, False)
    return total.to(gradient.dtype)


def _local_experts(ids: Tensor, held: Runs) -> Tensor:
    found, position = _local_rows(ids, held)
    return torch.where(found, position, -1)


def routed_mm(x: Tensor, weights: Tensor, ids: Tensor, held: Runs) -> Tensor:
    """With the weights of the experts `held`. The rows of others give zeros."""
    return experts.routed_mm(x, weights, _local_experts(ids, held))


def routed_outer(x: Tensor, y: Tensor, ids: Tensor, held: Runs) -> Tensor:
    return experts.routed_outer(x, y, _local_experts(ids, held), cuts.count(held))


def pad(tensor: Tensor, dim: int, before: int, after: int, fill: float) -> Tensor:
    return torch.constant_pad_nd(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [before, after], fill)


def filled(fills: Sequence[tuple[Shape, torch.dtype, float]], device: torch.device) -> Any:
    tensors = [torch.full(shape, fill, dtype=dtype, device=device) for shape, dtype, fill in fills]
    return tensors if len(tensors) > 1 else tensors[0]


def filled_rows(like: Tensor, fills: Sequence[tuple[Shape, torch.dtype, float]]) -> Any:
    """With as many rows as `like` has."""
    rows = like.shape[0]
    return filled([((rows, *shape[1:]), dtype, fill) for shape, dtype, fill in fills], like.device)


def take(tensor: Tensor, region: Region) -> Tensor:
    """Dense, as the tensor would be had it been computed in this layout."""
    return pieces.take(tensor, region).contiguous()


def layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: Shape, mean: Tensor, inverse_std: Tensor, *rest: Any
) -> Any:
    """Torch's kernel reads the saved statistics as if they were contiguous, whatever they are."""
    statistics = mean.contiguous(), inverse_std.contiguous()
    return tuple(torch.ops.aten.native_layer_norm_backward(gradient, x, shape, *statistics, *rest))


def _on_contiguous_operands(name: str) -> Callable[..., Any]:
    operation = getattr(torch.ops.aten, name).default

    def kernel(*args: Any) -> Any:
        return operation(*[a.contiguous() if isinstance(a, Tensor) else a for a in args])

    return kernel


NEED_CONTIGUOUS_OPERANDS = (
    *("fractional_max_pool2d_backward", "fractional_max_pool3d_backward"),
    "adaptive_max_pool3d_backward",
)
"""Torch's kernels read the saved indices as if they were contiguous, whatever they are."""


def _with_resolved_results(name: str) -> Callable[..., Any]:
    operation = getattr(torch.ops.aten, name).default

    def kernel(*args: Any, **kwargs: Any) -> Any:
        found = operation(*args, **kwargs)
        if isinstance(found, Tensor):
            return found.resolve_conj()
        return tuple(result.resolve_conj() for result in found)

    return kernel


CONJUGATE_LAZILY = ("linalg_lu_solve", "_linalg_solve_ex")
"""Torch's kernels may conjugate a complex result by a flag alone, which is not part of a value."""


def view_as_complex(pairs: Tensor) -> Tensor:
    """Torch's view needs each pair to be aligned and side by side."""
    return torch.complex(*pairs.unbind(-1))


def view_as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(dtype)


def _same(tensor: Tensor, *_: Any) -> Tensor:
    return tensor


def _compress(rows: Tensor, mask: Tensor, _groups: int) -> Tensor:
    return rows[mask]


def _spread(rows: Tensor, mask: Tensor, _groups: int) -> Tensor:
    return rows.new_zeros(len(mask), *rows.shape[1:]).index_put((mask,), rows)


COMPRESS, SPREAD = "mw.compress", "mw.spread"
"""Selections by a mask. Only the host runs them: `capture/masking.py` rewrites those of a Graph."""


PIN, SELECT, COLLECT = "mw.pin", "mw.select", "mw.collect"
"""Identities: a mark; the step from a whole batch to one micro-batch; and the step back."""

PIN_GRADIENT = "mw.pin_gradient"
"""An identity that sends a gradient back to the mesh of its second operand."""

KERNELS: dict[str, Callable[..., Any]] = {
    "mw.attention": attention.forward,
    "mw.attention_backward": attention.backward,
    key_blocks.ATTENTION: attention.forward_in_part,
    key_blocks.ATTENTION_BACKWARD: attention.backward_in_part,
    key_blocks.FOLD: key_blocks.fold,
    key_blocks.FOLDED: key_blocks.folded,
    masks.SPANS: masks.spans,
    masks.SPANS_BY_SEARCH: masks.spans_by_search,
    "mw.lookup": lookup,
    "mw.lookup_backward": lookup_backward,
    experts.ROUTED_MM: routed_mm,
    experts.ROUTED_OUTER: routed_outer,
    experts.SORT: experts.sort_by_expert,
    experts.GROUPED_MM: experts.grouped_mm,
    experts.GROUPED_OUTER: experts.grouped_outer,
    chunks.COUNTED: chunks.counted_rows,
    chunks.PUT_BACK: chunks.put_rows_back,
    chunks.PADDED: chunks.padded_rows,
    chunks.UNPADDED: chunks.unpadded_rows,
    fp8.SCALES: fp8.scales,
    fp8.TO_FP8: fp8.to_fp8,
    fp8.SCALED_MM: fp8.scaled_mm,
    "mw.pad": pad,
    local_function.LOCAL_MAP: local_function.apply,
    "mw.filled": filled,
    "mw.filled_rows": filled_rows,
    "mw.bits": random.bits,
    "mw.uniform": random.uniform,
    "mw.normal": random.normal,
    "mw.take": take,
    "mw.native_layer_norm_backward": layer_norm_backward,
    **{f"mw.{name}": _on_contiguous_operands(name) for name in NEED_CONTIGUOUS_OPERANDS},
    **{f"mw.{name}": _with_resolved_results(name) for name in CONJUGATE_LAZILY},
    "mw.view_as_complex": view_as_complex,
    "mw.view_as_type": view_as_type,
    "mw.join": pieces.join,
    COMPRESS: _compress,
    SPREAD: _spread,
    PIN: _same,
    PIN_GRADIENT: _same,
    SELECT: _same,
    COLLECT: _same,
}
