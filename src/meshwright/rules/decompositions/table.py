"""Operations that are written with simpler ones, so that few need a rule."""

from collections.abc import Callable, Sequence
from functools import cache
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import get_decompositions, outside_dispatch_modes
from meshwright.ir.call import TensorType
from meshwright.rules.decompositions.bags import BAGS
from meshwright.rules.decompositions.context import Context, Table
from meshwright.rules.decompositions.experts import EXPERTS
from meshwright.rules.decompositions.linalg import LINALG
from meshwright.rules.decompositions.norms import NORMS
from meshwright.rules.decompositions.random import DRAWS
from meshwright.rules.decompositions.reductions import REDUCTIONS, along

aten = torch.ops.aten
OTHERS = Table()

_AS_TORCH_WRITES_THEM = (
    *("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "soft_margin_loss"),
    *("mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward"),
    *("binary_cross_entropy_backward", "binary_cross_entropy_with_logits", "dot", "mv", "addr"),
    *("tril", "triu", "glu", "glu_backward", "_prelu_kernel", "_prelu_kernel_backward"),
    *("log_sigmoid_forward", "log_sigmoid_backward", "native_dropout_backward"),
    *(
        "_euclidean_dist",
        "soft_margin_loss_backward",
        "_weight_norm_interface",
        "pixel_shuffle",
        "pixel_unshuffle",
    ),
    *("channel_shuffle", "rot90", "block_diag", "renorm", "dist", "vdot"),
)


@cache
def decomposition_of(func: Any) -> Callable[..., Any] | None:
    """A function `(context, *args, **kwargs)` for an ATen overload, if there is one."""
    namespace, name, overload = str(func).split(".")
    if namespace not in ("aten", "meshwright") or any(
        argument.is_out for argument in func._schema.arguments
    ):
        return None
    for table in (OTHERS, REDUCTIONS, NORMS, DRAWS, EXPERTS, BAGS, LINALG):
        if found := table.get(f"{name}.{overload}") or table.get(name):
            return found
    if name in _AS_TORCH_WRITES_THEM and (theirs := get_decompositions([func]).get(func)):
        return lambda context, *args, **kwargs: theirs(*args, **kwargs)
    return None


def _filled(like: Any, shape: Any, fill: Any, options: dict[str, Any]) -> Tensor:
    dtype = options.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
    return torch.full(shape, fill, dtype=dtype, device=options.get("device") or like.device)


def _enter_factories(name: str, fill: int) -> None:
    """Factories depend on a shape, and not on the tensor that they take it from."""
    OTHERS[name] = lambda _, shape, **options: _filled(None, shape, fill, options)
    OTHERS[f"{name}_like"] = lambda _, x, **options: _filled(x, x.shape, fill, options)
    OTHERS[f"new_{name}"] = lambda _, x, shape, **options: _filled(x, shape, fill, options)


for _factory in (("zeros", 0), ("ones", 1), ("empty", 0)):
    _enter_factories(*_factory)
OTHERS.update(
    {
        "full_like": lambda _, x, fill, **options: _filled(x, x.shape, fill, options),
        "new_full": lambda _, x, shape, fill, **options: _filled(x, shape, fill, options),
        "scalar_tensor": lambda _, fill, **options: _filled(None, (), fill, options),
        "new_empty_strided": lambda _, x, shape, __, **options: _filled(x, shape, 0, options),
        "empty_strided": lambda _, shape, __, **options: _filled(None, shape, 0, options),
        "zero_": lambda context, x: context.assign(x, torch.zeros_like(x)),
        "copy_": lambda context, x, source, non_blocking=False: context.assign(x, source),
        "copy": lambda _, x, source, non_blocking=False: source.to(x.dtype).expand(x.shape),
        "fill.Scalar": lambda _, x, fill: torch.full_like(x, fill),
        "fill.Tensor": lambda _, x, fill: fill.to(x.dtype).expand(x.shape),
        "polygamma_": lambda context, x, order: context.assign(x, torch.polygamma(order, x)),
        "lift_fresh_copy": lambda _, x: x,
    }
)


def _enter_copy(name: str, overload: str = "default") -> None:
    """A decomposition's result is a new tensor, so the view will do for its copy."""
    view = aten.reshape if name == "view" else getattr(aten, name)
    OTHERS[f"{name}_copy.{overload}"] = lambda _, *args, **kwargs: view(*args, **kwargs)


for _view in (
    *("view", "alias", "t", "permute", "expand", "narrow", "unsqueeze", "diagonal", "unfold"),
    *("squeeze", "squeeze.dim", "squeeze.dims", "transpose.int", "unbind.int", "split_with_sizes"),
):
    _enter_copy(*_view.split("."))


@OTHERS.of("addmm.default", "baddbmm.default", "addmv.default")
def add_product(
    context: Context, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    product = torch.bmm(a, b) if a.ndim == 3 else torch.mm(a, b) if b.ndim == 2 else torch.mv(a, b)
    if not (product.is_floating_point() or product.is_complex()):
        alpha, beta = int(alpha), int(beta)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@OTHERS.of("addbmm.default")
def add_products(context: Context, bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    return add_product(context, bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@OTHERS.of("_trilinear.default")
def trilinear(context: Context, a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    """`nn.Bilinear` and its gradients. `dims` are those that each operand lacks, and the summed."""
    letters = ascii_lowercase[: a.ndim + len(dims[0])]
    *operands, result = (
        "".join(letter for dim, letter in enumerate(letters) if dim not in absent)
        for absent in ([dim % len(letters) for dim in listed] for listed in dims[:4])
    )
    return torch.einsum(f"{','.join(operands)}->{result}", a, b, c)


@OTHERS.of("convolution")
def convolution(context: Context, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
    if bias is None:
        return NotImplemented
    return aten.convolution(x, weight, None, *rest) + bias.view(-1, *[1] * (x.ndim - 2))


@OTHERS.of("convolution_backward")
def convolution_backward(context: Context, gradient: Tensor, *rest: Any) -> Any:
    """One call for each gradient, since each is split in its own way."""
    x, weight, _, *geometry, wanted = rest
    if sum(wanted) == 1 and not wanted[2]:
        return NotImplemented
    results = [
        aten.convolution_backward(gradient, x, weight, None, *geometry, [i == 0, i == 1, False])[i]
        if wanted[i]
        else None
        for i in range(2)
    ]
    return (*results, gradient.sum([0, *range(2, x.ndim)]) if wanted[2] else None)


@OTHERS.of("cat.default")
def cat(context: Context, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Empty operands, such as a cache that has nothing in it yet, are left out."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    parts = [tensor.to(dtype) for tensor in tensors if tensor.shape != (0,)] or [tensors[0]]
    dim %= parts[0].ndim
    shape = list(parts[0].shape)
    if any([*p.shape[:dim], shape[dim], *p.shape[dim + 1 :]] != shape for p in parts):
        return NotImplemented  # torch words the error
    shape[dim] = sum(part.shape[dim] for part in parts)
    parts = [part for part in parts if part.shape[dim]] or parts[:1]
    if len(parts) == 1:
        return parts[0].contiguous()
    return context.emit("aten.cat.default", (parts, dim), [TensorType(tuple(shape), dtype)])[0]


@OTHERS.of("stack.default")
def stack(context: Context, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@OTHERS.of("repeat")
def repeat(context: Context, x: Tensor, times: Sequence[int]) -> Tensor:
    shape = [1] * (len(times) - x.ndim) + list(x.shape)
    spaced = x.reshape([n for size in shape for n in (1, size)])
    tiled = spaced.expand([n for pair in zip(times, shape) for n in pair])
    return tiled.reshape([count * size for count, size in zip(times, shape)])


def _pad(context: Context, x: Tensor, dim: int, before: int, after: int, fill: Any) -> Tensor:
    size = x.shape[dim]
    x = x.narrow(dim, max(-before, 0), size - max(-before, 0) - max(-after, 0))
    before, after = max(before, 0), max(after, 0)
    if not before and not after:
        return x
    shape = (*x.shape[:dim], before + x.shape[dim] + after, *x.shape[dim + 1 :])
    return context.emit("mw.pad", (x, dim, before, after, fill), [TensorType(shape, x.dtype)])[0]


@OTHERS.of("constant_pad_nd")
def constant_pad(context: Context, x: Tensor, widths: Sequence[int], fill: Any = 0) -> Tensor:
    for pair in range(len(widths) // 2):
        x = _pad(context, x, x.ndim - 1 - pair, widths[2 * pair], widths[2 * pair + 1], fill)
    return x


@OTHERS.of("slice_backward")
def slice_backward(
    context: Context, gradient: Tensor, shape: Sequence[int], dim: int, *bounds: int
) -> Tensor:
    dim %= len(shape)
    start, _, step = slice(*bounds).indices(shape[dim])
    if step > 1:
        spaced = _pad(context, gradient.unsqueeze(dim + 1), dim + 1, 0, step - 1, 0)
        gradient = spaced.flatten(dim, dim + 1)
    return _pad(context, gradient, dim, start, shape[dim] - start - gradient.shape[dim], 0)


@OTHERS.of("select_backward")
def select_backward(
    context: Context, gradient: Tensor, shape: Sequence[int], dim: int, index: int
) -> Tensor:
    dim, index = dim % len(shape), index % shape[dim]
    return _pad(context, gradient.unsqueeze(dim), dim, index, shape[dim] - index - 1, 0)


@OTHERS.of("select_scatter.default")
def select_scatter(context: Context, x: Tensor, source: Tensor, dim: int, index: int) -> Any:
    size = x.shape[dim]
    if not -size <= index < size:
        return NotImplemented
    before, _, after = x.split([index % size, 1, size - index % size - 1], dim)
    return torch.cat([before, source.to(x.dtype).unsqueeze(dim), after], dim)


def _require_rows(context: Context, ids: Tensor, rows: int, what: str) -> None:
    context.require_none(
        (ids < 0) | (ids >= rows), f"an index is outside the {rows} {what}. Give 0 to {rows - 1}."
    )


@OTHERS.of("embedding")
def embedding(context: Context, table: Tensor, ids: Tensor, *_: Any) -> Any:
    if table.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    _require_rows(context, ids, len(table), "rows of the embedding")
    result = TensorType((*ids.shape, table.shape[1]), table.dtype)
    return context.emit("mw.lookup", (table, ids, ((0, len(table)),)), [result])[0]


@OTHERS.of("embedding_dense_backward")
def embedding_backward(
    context: Context, gradient: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    if by_frequency:
        return NotImplemented
    result = TensorType((rows, gradient.shape[-1]), gradient.dtype)
    return context.emit("mw.lookup_backward", (gradient, ids, ((0, rows),), padding), [result])[0]


def _picks_one(x: Tensor, dim: int, index: Tensor) -> bool:
    return x.ndim > 0 and index.shape == tuple(
        1 if d == dim % x.ndim else size for d, size in enumerate(x.shape)
    )


@OTHERS.of("gather.default")
def gather(
    context: Context, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False
) -> Any:
    """Picking one element of each row is a comparison and a sum, so the row may be split."""
    if not _picks_one(x, dim, index) or not x.is_floating_point():
        return NotImplemented
    _require_rows(context, index, x.shape[dim], "elements that it gathers from")
    return torch.where(index == along(x, dim), x, 0).sum(dim, keepdim=True)


@OTHERS.of("scatter_add.default")
def scatter_add(context: Context, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if x.ndim == 1 and index.ndim == 1 and source.shape == index.shape:
        return x.index_add(0, index if index.numel() else index.long(), source)
    if not _picks_one(x, dim, index) or source.shape != index.shape or not x.is_floating_point():
        return NotImplemented
    _require_rows(context, index, x.shape[dim], "elements that it scatters to")
    return x + torch.where(index == along(x, dim), source, 0)


@OTHERS.of("take.default")
def take(context: Context, x: Tensor, index: Tensor) -> Any:
    if index.dtype != torch.int64:
        return NotImplemented
    return aten.index(x.reshape(-1), [index.reshape(-1)]).reshape(index.shape)


@OTHERS.of("put.default")
def put(
    context: Context, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
) -> Any:
    if index.dtype != torch.int64 or index.numel() != source.numel():
        return NotImplemented
    flat = aten.index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate)
    return flat.reshape(x.shape)


@OTHERS.of("histc.default")
def histc(context: Context, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    """A sum over the elements, so they may be split."""
    if low >= high:
        return NotImplemented
    flat = x.flatten()
    inside = (flat >= low) & (flat <= high)
    place = (
        ((torch.where(inside, flat, low) - low) * bins / (high - low)).long().clamp(max=bins - 1)
    )
    return flat.new_zeros(bins, dtype=torch.int64).index_add(0, place, inside.long()).to(x.dtype)


@OTHERS.of("index.Tensor")
def index(context: Context, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Indexing each dimension with its own range, as mask builders do, is only a reshape."""
    if _one_for_each_row(context, x, indices):
        return torch.gather(x, 1, _row_picks(x, indices)).squeeze(1)
    if len(indices) != x.ndim or x.ndim < 2:
        return NotImplemented
    homes = []
    for size, picks in zip(x.shape, indices):
        if picks is None or picks.dtype != torch.int64 or picks.numel() != size:
            return NotImplemented
        if size not in picks.shape or not _is_range(context.numbers(picks)):
            return NotImplemented
        if size > 1:
            homes.append(picks.shape.index(size) - picks.ndim)
    if homes != sorted(set(homes)):
        return NotImplemented
    return x.reshape(torch.broadcast_shapes(*(p.shape for p in indices if p is not None)))


def _one_for_each_row(context: Context, x: Tensor, indices: Sequence[Any]) -> bool:
    """Whether this is `x[arange(rows), picks]`, which keeps the rows apart."""
    return (
        len(indices) == 2
        and x.is_floating_point()
        and all(i is not None and TensorType.of(i) == (x.shape[:1], torch.int64) for i in indices)
        and _is_range(context.numbers(indices[0]))
    )


def _row_picks(x: Tensor, indices: Sequence[Any]) -> Tensor:
    picks = torch.where(indices[1] < 0, indices[1] + x.shape[1], indices[1])
    return picks.view(-1, *[1] * (x.ndim - 1)).expand(len(x), 1, *x.shape[2:])


def _is_range(numbers: Tensor | None) -> bool:
    with outside_dispatch_modes():
        return numbers is not None and numbers.flatten().tolist() == list(range(numbers.numel()))


@OTHERS.of("index_put.default")
def index_put(
    context: Context, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False
) -> Any:
    """`x[mask] = number` has a shape that does not depend on the mask."""
    if accumulate and _one_for_each_row(context, x, indices):
        picks = _row_picks(x, indices)
        return x.scatter_add(1, picks, values.expand(picks.squeeze(1).shape).unsqueeze(1))
    *skipped, mask = indices
    if any(index is not None for index in skipped) or mask is None:
        return NotImplemented
    dims = x.shape[len(skipped) :]
    if TensorType.of(mask) != (dims[: mask.ndim], torch.bool) or values.numel() != 1:
        return NotImplemented
    mask = mask.view((*mask.shape, *[1] * (len(dims) - mask.ndim)))
    value = values.reshape(()).to(x.dtype)
    return torch.where(mask, x + value if accumulate else value, x)


@OTHERS.of("_index_put_impl_")
def index_put_impl_(
    context: Context, x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: bool
) -> Tensor:
    return context.assign(x, aten.index_put(x, indices, values, accumulate))


@OTHERS.of("_assert_async")
def assert_async(context: Context, condition: Tensor, message: str = "") -> None:
    context.require_none(condition == 0, f"an assertion fails. {message}")
