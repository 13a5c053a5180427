"""Means, extremes and losses, written with sums and maxima, which can be split in any way."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.ir.call import TensorType
from meshwright.rules.decompositions.context import Context, Table

REDUCTIONS = Table()
_NONE, _MEAN = 0, 1  # torch's codes for the reduction of a loss


def _dims(tensor: Tensor, dims: Any) -> tuple[int, ...]:
    listed = [dims] if isinstance(dims, int) else dims or range(tensor.ndim)
    return tuple(sorted(dim % tensor.ndim for dim in listed)) if tensor.ndim else ()


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _reduce(context: Context, op: str, tensor: Tensor, dims: Any, keepdim: bool) -> Tensor:
    dims = _dims(tensor, dims)
    if not dims:
        return tensor
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(tensor.shape))
    (result,) = context.emit(op, (tensor, dims, True), [TensorType(kept, tensor.dtype)])
    return result if keepdim else result.squeeze(dims)


def along(tensor: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, in a shape that broadcasts against `tensor`."""
    indices = torch.arange(tensor.shape[dim], device=tensor.device)
    return indices.view(-1, *[1] * (tensor.ndim - 1 - dim % tensor.ndim))


@REDUCTIONS.of("sum")
def sum_(
    context: Context, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    terms = x.to(dtype)
    terms = wide(terms) if dtype.is_floating_point or dtype.is_complex else terms.long()
    return _reduce(context, "aten.sum.dim_IntList", terms, dim, keepdim).to(dtype)


@REDUCTIONS.of("nansum.default")
def nansum(context: Context, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return sum_(context, x.masked_fill(x != x, 0), *args, **kwargs)


@REDUCTIONS.of("count_nonzero")
def count_nonzero(context: Context, x: Tensor, dim: Any = None) -> Tensor:
    return sum_(context, x != 0, dim)


@REDUCTIONS.of("mean")
def mean(
    context: Context, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    count = math.prod(x.shape[d] for d in _dims(x, dim))
    return (sum_(context, wide(x.to(dtype or x.dtype)), dim, keepdim) / count).to(dtype or x.dtype)


@REDUCTIONS.of("amax", "max.default")
def amax(context: Context, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(context, "aten.amax.default", x, dim, keepdim)


@REDUCTIONS.of("amin", "min.default")
def amin(context: Context, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(context, "aten.amin.default", x, dim, keepdim)


@REDUCTIONS.of("aminmax.default")
def aminmax(
    context: Context, x: Tensor, *, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return amin(context, x, dim, keepdim), amax(context, x, dim, keepdim)


def _extreme(x: Tensor, best: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The best value, and the first index that holds it. As in torch, NaN beats any number."""
    found = (x == best) | (x != x)
    index = torch.where(found, along(x, dim), x.shape[dim]).amin(dim, keepdim)
    return best if keepdim else best.squeeze(dim), index


@REDUCTIONS.of("max.dim")
def max_(context: Context, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return _extreme(x, x.amax(dim, True), dim, keepdim) if x.ndim else NotImplemented


@REDUCTIONS.of("min.dim")
def min_(context: Context, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return _extreme(x, x.amin(dim, True), dim, keepdim) if x.ndim else NotImplemented


def _place_of(
    extreme: Callable[..., Any], context: Context, x: Tensor, dim: int | None, keepdim: bool
) -> Any:
    if dim is None or not x.ndim:
        return extreme(context, x.reshape(-1), 0)[1].reshape([1] * (x.ndim * keepdim))
    return extreme(context, x, dim, keepdim)[1]


@REDUCTIONS.of("argmax")
def argmax(context: Context, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _place_of(max_, context, x, dim, keepdim)


@REDUCTIONS.of("argmin")
def argmin(context: Context, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _place_of(min_, context, x, dim, keepdim)


@REDUCTIONS.of("any")
def any_(context: Context, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if x.dtype == torch.uint8 or dim in ([], ()):
        return NotImplemented
    return sum_(context, x != 0, dim, keepdim) > 0


@REDUCTIONS.of("all")
def all_(context: Context, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if x.dtype == torch.uint8 or dim in ([], ()):
        return NotImplemented
    return sum_(context, x == 0, dim, keepdim) == 0


@REDUCTIONS.of("var_mean.correction")
def var_mean(
    context: Context, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    if x.is_complex():
        return NotImplemented
    dims = _dims(x, dim)
    count = math.prod(x.shape[d] for d in dims) - (1 if correction is None else correction)
    centre = mean(context, wide(x), dims, True)
    variance = sum_(context, (wide(x) - centre).square(), dims, keepdim) / max(count, 0)
    return variance.to(x.dtype), (centre if keepdim else centre.squeeze(dims)).to(x.dtype)


@REDUCTIONS.of("var.correction")
def var(context: Context, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if x.is_complex() else var_mean(context, x, *args, **kwargs)[0]


@REDUCTIONS.of("std.correction")
def std(context: Context, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if x.is_complex() else var_mean(context, x, *args, **kwargs)[0].sqrt()


@REDUCTIONS.of("std_mean.correction")
def std_mean(context: Context, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if x.is_complex():
        return NotImplemented
    variance, centre = var_mean(context, x, *args, **kwargs)
    return variance.sqrt(), centre


@REDUCTIONS.of("linalg_vector_norm.default", "norm.Scalar", "norm.ScalarOpt_dim")
def vector_norm(
    context: Context,
    x: Tensor,
    order: float | None = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    if order is None or x.is_complex():
        return NotImplemented
    terms = wide(x.to(dtype or x.dtype))
    if order == 2:
        norm = sum_(context, terms.square(), dim, keepdim).sqrt()
    elif abs(order) == math.inf:
        norm = (amax if order > 0 else amin)(context, terms.abs(), dim, keepdim)
    elif order == 0:
        norm = sum_(context, terms != 0, dim, keepdim)
    else:
        norm = sum_(context, terms.abs() ** order, dim, keepdim) ** (1 / order)
    return norm.to(dtype or x.dtype)


@REDUCTIONS.of("logsumexp.default")
def logsumexp(context: Context, x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    if not x.numel() or x.is_complex():
        return NotImplemented
    top = amax(context, wide(x), dim, True)
    top = torch.where(top.abs() == math.inf, 0, top)
    total = (sum_(context, (wide(x) - top).exp(), dim, True).log() + top).to(
        x.dtype if x.is_floating_point() else torch.get_default_dtype()
    )
    return total if keepdim else total.squeeze(_dims(x, dim))


@REDUCTIONS.of("_log_softmax")
def log_softmax(context: Context, x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not x.numel():
        return NotImplemented
    shifted = wide(x) - wide(x).amax(dim, True)
    result = shifted - shifted.exp().sum(dim, True).log()
    return result if half_to_float else result.to(x.dtype)


@REDUCTIONS.of("_log_softmax_backward_data")
def log_softmax_backward(
    context: Context, gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    return (wide(gradient) - wide(output).exp() * wide(gradient).sum(dim, True)).to(dtype)


def _label_weights(
    scores: Tensor, labels: Tensor, weight: Tensor | None, ignored: int
) -> tuple[Tensor, Tensor, int]:
    """Which score each counted label picks, the weight of each label, and the class dimension."""
    dim = min(scores.ndim - 1, 1)
    counted = labels != ignored
    picked = torch.where(counted, labels, -1).unsqueeze(dim) == along(scores, dim)
    if weight is None:
        return picked, counted.to(torch.promote_types(scores.dtype, torch.float32)), dim
    weights = wide(weight)[labels.clamp(0, len(weight) - 1)]
    return picked, torch.where(counted, weights, 0), dim


@REDUCTIONS.of("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    context: Context,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
) -> tuple[Tensor, Tensor]:
    """A comparison with the label picks the score, so the classes may be split."""
    picked, weights, dim = _label_weights(scores, labels, weight, ignored)
    classes = scores.shape[dim]
    context.require_none(
        (labels != ignored) & ((labels < 0) | (labels >= classes)),
        f"a label is outside the {classes} classes. Give 0 to {classes - 1}, or {ignored} to skip.",
    )
    losses = -torch.where(picked, wide(scores), 0).sum(dim) * weights
    total_weight = weights.sum()
    if reduction != _NONE:
        losses = losses.sum() / total_weight if reduction == _MEAN else losses.sum()
    return losses.to(scores.dtype), total_weight.to(scores.dtype)


@REDUCTIONS.of("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    context: Context,
    gradient: Tensor,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    picked, weights, dim = _label_weights(scores, labels, weight, ignored)
    share = gradient / total_weight if reduction == _MEAN else gradient
    return torch.where(picked, (-share * weights).unsqueeze(dim), 0).to(scores.dtype)
