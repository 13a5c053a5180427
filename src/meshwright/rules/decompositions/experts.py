"""Routed experts as products by row, whose shapes do not depend on where the tokens go."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.ir import experts
from meshwright.ir.call import TensorType
from meshwright.rules.decompositions.context import Context, Table

EXPERTS = Table()
_OURS = "meshwright"
_REGISTRY = "transformers.integrations.moe"


@EXPERTS.of("routed_mm")
def _routed_mm(context: Context, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    result = TensorType((len(x), weights.shape[2]), x.dtype)
    return context.emit(experts.ROUTED_MM, (x, weights, ids, ((0, len(weights)),)), [result])[0]


@EXPERTS.of("routed_outer")
def _routed_outer(context: Context, x: Tensor, y: Tensor, ids: Tensor, count: int) -> Tensor:
    result = TensorType((count, x.shape[1], y.shape[1]), x.dtype)
    return context.emit(experts.ROUTED_OUTER, (x, y, ids, ((0, count),)), [result])[0]


@EXPERTS.of("_grouped_mm")
def _grouped_mm(
    context: Context,
    a: Tensor,
    b: Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> Any:
    """Torch's form, for rows that are sorted by expert, and the gradient of its weights."""
    if offs is None or bias is not None or out_dtype not in (None, a.dtype) or a.ndim != 2:
        return NotImplemented
    rows = len(a) if b.ndim == 3 else len(b)
    ids = (torch.arange(rows, device=offs.device)[:, None] >= offs).sum(1)
    if b.ndim == 3:
        return _routed_mm(context, a, b, ids)
    return _routed_outer(context, a.T, b, ids, len(offs))


@contextmanager
def routing_experts(modules: Iterable[nn.Module], implementation: str = _OURS) -> Iterator[None]:
    """The modules that take their forward pass from transformers' registry get ours from it."""
    registry = getattr(sys.modules.get(_REGISTRY), "ALL_EXPERTS_FUNCTIONS", None)
    configs = {
        module: vars(module)["config"]
        for module in (modules if registry is not None else ())
        if "is_transposed" in vars(module) and "config" in vars(module)
    }
    if registry is not None:
        registry.register(_OURS, _by_rows)
    try:
        for module, config in configs.items():
            vars(module)["config"] = _Overlay(config, _experts_implementation=implementation)
        yield
    finally:
        for module, config in configs.items():
            vars(module)["config"] = config


class _Overlay:
    """An object with some attributes replaced."""

    def __init__(self, under: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _under=under)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_under"), name)


def _by_rows(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Transformers' own code for `bmm(weights[ids], rows)`, with those copies never made."""
    stacks = {
        name: _Stack(p) for name, p in module._parameters.items() if p is not None and p.ndim == 3
    }
    return _as_if_compiled()["batched_mm_experts_forward"](
        _Overlay(module, **stacks), *args, **kwargs
    )


@cache
def _as_if_compiled() -> dict[str, Any]:
    """The registry's functions, which otherwise cut a large batch into chunks across the ranks."""
    own = vars(sys.modules[_REGISTRY])
    names = {**own, "is_torchdynamo_compiling": lambda: True}
    for name, item in own.items():
        if isinstance(item, FunctionType) and item.__globals__ is own:
            names[name] = FunctionType(
                item.__code__, names, name, item.__defaults__, item.__closure__
            )
    return names


@dataclass(frozen=True)
class _Stack:
    """The experts' matrices. With `ids`, it stands for `weights[ids]`."""

    weights: Tensor
    ids: Tensor | None = None

    def __getitem__(self, ids: Tensor) -> "_Stack":
        return _Stack(self.weights, ids)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if func is not torch.bmm:
            return NotImplemented
        is_left = isinstance(args[0], _Stack)
        (stack, x), dim = (args, 2) if is_left else (args[::-1], 1)
        weights, device = stack.weights.mT if is_left else stack.weights, x.device.type
        if torch.is_autocast_enabled(device) and weights.dtype != torch.float64:
            weights = weights.to(torch.get_autocast_dtype(device))
        rows = x.squeeze(dim).to(weights.dtype)
        return experts.routed_mm(rows, weights, stack.ids).unsqueeze(dim)
