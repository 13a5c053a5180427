"""Batch, group and weight normalisation, written with sums, which can be split in any way."""

from collections.abc import Sequence

from torch import Tensor

from meshwright.rules.decompositions.context import Context, Table
from meshwright.rules.decompositions.reductions import var_mean, wide

NORMS = Table()


def _per_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [wide(vector).view(-1, *[1] * (x.ndim - 2)) for vector in vectors]


@NORMS.of("native_batch_norm.default")
def batch_norm(
    context: Context,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The statistics are those of the global batch, however it is split."""
    centre, variance = running_mean, running_var
    if training:
        variance, centre = var_mean(context, wide(x), [0, *range(2, x.ndim)], correction=0)
        count = x.numel() // x.shape[1]
        for running, seen in (running_mean, centre), (running_var, variance * count / (count - 1)):
            if running is not None:
                context.assign(running, (1 - momentum) * running + momentum * seen)
    inverse_std = (variance + eps).rsqrt()
    shift, scale = _per_channel(x, centre, inverse_std if weight is None else inverse_std * weight)
    result = (wide(x) - shift) * scale
    if bias is not None:
        result = result + _per_channel(x, bias)[0]
    if not training and x.is_cpu:  # as torch's kernel
        centre = inverse_std = centre.new_empty(0)
    return result.to(x.dtype), centre, inverse_std


@NORMS.of("native_batch_norm_backward")
def batch_norm_backward(
    context: Context,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    centre: Tensor,
    inverse_std: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    dims, count, gradient = [0, *range(2, x.ndim)], x.numel() // x.shape[1], wide(gradient)
    if not training:  # torch's kernels then save no statistics
        centre, inverse_std = running_mean, (wide(running_var) + eps).rsqrt()
    shift, spread = _per_channel(x, centre, inverse_std)
    normalised = (wide(x) - shift) * spread
    of_weight, of_bias = (gradient * normalised).sum(dims), gradient.sum(dims)
    if training:
        slope, offset = _per_channel(x, of_weight / count, of_bias / count)
        gradient = gradient - offset - normalised * slope
    scale = spread if weight is None else spread * _per_channel(x, weight)[0]
    dtype = x.dtype if weight is None else weight.dtype
    results = ((gradient * scale).to(x.dtype), of_weight.to(dtype), of_bias.to(dtype))
    return tuple(result if want else None for result, want in zip(results, wanted))


@NORMS.of("native_group_norm.default")
def group_norm(
    context: Context,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rows: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = wide(x).reshape(rows, groups, channels // groups, area)
    variance, centre = var_mean(context, grouped, [2, 3], correction=0, keepdim=True)
    inverse_std = (variance + eps).rsqrt()
    result = ((grouped - centre) * inverse_std).reshape(x.shape)
    if weight is not None:
        result = result * _per_channel(x, weight)[0]
    if bias is not None:
        result = result + _per_channel(x, bias)[0]
    saved = (statistic.reshape(rows, groups).to(x.dtype) for statistic in (centre, inverse_std))
    return result.to(x.dtype), next(saved), next(saved)


@NORMS.of("native_group_norm_backward.default")
def group_norm_backward(
    context: Context,
    gradient: Tensor,
    x: Tensor,
    centre: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    rows: int,
    channels: int,
    area: int,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    shape = (rows, groups, channels // groups, area)
    shift, spread = (wide(t).reshape(rows, groups, 1, 1) for t in (centre, inverse_std))
    normalised, gradient = (wide(x).reshape(shape) - shift) * spread, wide(gradient).reshape(shape)
    of_weight, of_bias = (t.sum([0, 3]).flatten() for t in (gradient * normalised, gradient))
    if weight is not None:
        gradient = gradient * wide(weight).reshape(groups, -1, 1)
    slope, offset = (t.mean([2, 3], True) for t in (gradient * normalised, gradient))
    of_x = ((gradient - offset - normalised * slope) * spread).reshape(x.shape)
    dtype = x.dtype if weight is None else weight.dtype
    results = (of_x.to(x.dtype), of_weight.to(dtype), of_bias.to(dtype))
    return tuple(result if want else None for result, want in zip(results, wanted))


@NORMS.of("_weight_norm_interface_backward.default")
def weight_norm_backward(
    context: Context, gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = wide(direction) / norms
    of_length = (gradient * unit).sum_to_size(length.shape)
    of_direction = (gradient - unit * of_length) * (length / norms)
    return of_direction.to(direction.dtype), of_length.to(length.dtype)
