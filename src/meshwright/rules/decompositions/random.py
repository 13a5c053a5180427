"""Torch's random operations, written with our layout-independent generator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.errors import CaptureError
from meshwright.ir.call import TensorType
from meshwright.rules.decompositions.context import Context, Table

DRAWS = Table()


def _draw(context: Context, kind: str, shape: Sequence[int], options: dict[str, Any]) -> Tensor:
    """The flat index is a sum of one range for each dimension, so any split of it is free."""
    if options.get("generator") is not None:
        raise CaptureError(
            "it draws from a generator of its own, whose numbers would depend on the mesh. "
            "Leave out `generator=`"
        )
    key = context.random_key()
    terms = [
        (torch.arange(size, device=key.device) * math.prod(shape[dim + 1 :])).view(
            size, *[1] * (len(shape) - dim - 1)
        )
        for dim, size in enumerate(shape)
    ]
    result = TensorType(tuple(shape), torch.int64 if kind == "bits" else torch.float32)
    return context.emit(f"mw.{kind}", (key, *terms), [result])[0]


def _shape_and_type(first: Any, options: dict[str, Any]) -> tuple[Sequence[int], torch.dtype]:
    if isinstance(first, Tensor):
        return first.shape, options.get("dtype") or first.dtype
    return first, options.get("dtype") or torch.get_default_dtype()


@DRAWS.of("rand", "rand_like")
def rand(context: Context, first: Any, **options: Any) -> Tensor:
    shape, dtype = _shape_and_type(first, options)
    drawn = _draw(context, "uniform", shape, options)
    if dtype.itemsize < 4:  # rounding must not reach 1
        drawn = drawn.clamp(max=1 - torch.finfo(dtype).eps / 2)
    return drawn.to(dtype)


@DRAWS.of("randn", "randn_like")
def randn(context: Context, first: Any, **options: Any) -> Tensor:
    shape, dtype = _shape_and_type(first, options)
    return _draw(context, "normal", shape, options).to(dtype)


def _integers(context: Context, shape: Any, bounds: Any, options: dict[str, Any]) -> Tensor:
    low, high = bounds if len(bounds) == 2 else (0, *bounds)
    upper, lower = (_draw(context, "bits", shape, options) for _ in range(2))
    return torch.remainder(upper // 2 * (1 << 32) + lower, high - low) + low


@DRAWS.of("randint")
def randint(context: Context, *args: Any, **options: Any) -> Tensor:
    return _integers(context, args[-1], args[:-1], options).to(options.get("dtype") or torch.int64)


@DRAWS.of("randint_like")
def randint_like(context: Context, like: Tensor, *bounds: int, **options: Any) -> Tensor:
    shape, dtype = _shape_and_type(like, options)
    return _integers(context, shape, bounds, options).to(dtype)


@DRAWS.of("randperm")
def randperm(context: Context, size: int, **options: Any) -> Tensor:
    order = _integers(context, (size,), (1 << 62,), options).argsort(stable=True)
    return order.to(options.get("dtype") or torch.int64)


@DRAWS.of("bernoulli")
def bernoulli(context: Context, like: Tensor, p: Any = None, **options: Any) -> Tensor:
    chance = like if p is None else p
    return (_draw(context, "uniform", like.shape, options) < chance).to(like.dtype)


@DRAWS.of("bernoulli_")
def bernoulli_(context: Context, target: Tensor, p: Any = 0.5, **options: Any) -> Tensor:
    return context.assign(target, bernoulli(context, target, p, **options))


@DRAWS.of("uniform_")
def uniform_(
    context: Context, target: Tensor, low: float = 0, high: float = 1, **options: Any
) -> Tensor:
    return context.assign(
        target, _draw(context, "uniform", target.shape, options) * (high - low) + low
    )


@DRAWS.of("normal_")
def normal_(
    context: Context, target: Tensor, mean: float = 0, std: float = 1, **options: Any
) -> Tensor:
    return context.assign(target, _draw(context, "normal", target.shape, options) * std + mean)


@DRAWS.of("normal")
def normal(context: Context, mean: Any, std: Any = 1, size: Any = None, **options: Any) -> Tensor:
    tensors = [item for item in (mean, std) if isinstance(item, Tensor)]
    shape, dtype = _shape_and_type(
        torch.broadcast_tensors(*tensors)[0] if tensors else size, options
    )
    return (_draw(context, "normal", shape, options) * std + mean).to(dtype)


@DRAWS.of("exponential_")
def exponential_(context: Context, target: Tensor, rate: float = 1, **options: Any) -> Tensor:
    drawn = _draw(context, "uniform", target.shape, options).clamp(min=2.0**-25)
    return context.assign(target, torch.log1p(-drawn) / -rate)


@DRAWS.of("native_dropout")
def native_dropout(
    context: Context, tensor: Tensor, p: float, train: bool | None
) -> tuple[Tensor, Tensor]:
    if train is False:
        return tensor, torch.ones_like(tensor, dtype=torch.bool)
    kept = _draw(context, "uniform", tensor.shape, {}) < 1 - p
    return tensor * kept * (0 if p == 1 else 1 / (1 - p)), kept
