"""Matrix products on a CPU, where torch's own kernel may be far from the fastest.

A kernel's name says how it computes:

    aten              torch's own
    onednn            fp32 through oneDNN, which on some processors is twice as fast
    widened           16-bit operands in fp32, for processors that have no 16-bit arithmetic
    widened onednn    both
"""

import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import onednn_linear

HALF_TYPES = (torch.bfloat16, torch.float16)
_SMALLEST_FOR_ONEDNN = 1 << 20
_STRETCH = 1 << 16


def serves(kernel: str, dtype: torch.dtype) -> bool:
    if dtype in HALF_TYPES:
        return kernel.startswith("widened")
    return dtype == torch.float32 and kernel.endswith("onednn")


def takes_onednn(kernel: str, a: Tensor, b: Tensor) -> bool:
    return kernel.endswith("onednn") and a.numel() * b.shape[1] >= _SMALLEST_FOR_ONEDNN


def is_ours(kernel: str, a: Tensor, b: Tensor) -> bool:
    """Whether this product is anything but torch's own."""
    return serves(kernel, a.dtype) and (a.dtype in HALF_TYPES or takes_onednn(kernel, a, b))


def wide_product(kernel: str, a: Tensor, b: Tensor) -> Tensor:
    """In fp32, for operands that the kernel serves."""
    a, b = a.float(), b.float()
    if takes_onednn(kernel, a, b):
        return onednn_linear(a, b.t())
    return torch.mm(a, b)


def product(kernel: str, a: Tensor, b: Tensor) -> Tensor:
    return wide_product(kernel, a, b).to(a.dtype) if serves(kernel, a.dtype) else torch.mm(a, b)


def product_into(kernel: str, total: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """With no tensor in between, where the kernel and the types allow it."""
    if add and not a.shape[1]:
        return
    if serves(kernel, a.dtype) and total.dtype == torch.float32:
        a, b = a.float(), b.float()
    if total.is_cuda and a.dtype in HALF_TYPES and total.dtype == torch.float32:
        if add:
            torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
        else:
            torch.mm(a, b, out_dtype=total.dtype, out=total)
    elif a.dtype != total.dtype or is_ours(kernel, a, b):
        (add_into if add else Tensor.copy_)(total, product(kernel, a, b))
    elif add:
        total.addmm_(a, b)
    else:
        torch.mm(a, b, out=total)


def add_into(total: Tensor, term: Tensor) -> Tensor:
    """On a CPU, torch first widens all of a narrower term. A stretch of it stays in the cache."""
    if total.dtype == term.dtype or not (total.is_cpu and term.is_contiguous()):
        return total.add_(term)
    for sums, terms in zip(total.view(-1).split(_STRETCH), term.view(-1).split(_STRETCH)):
        sums.add_(terms)
    return total


def in_fp32(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The results that have the first argument's dimensions get its type back."""

    def wide(item: Any) -> Any:
        return item.float() if isinstance(item, Tensor) and item.dtype in HALF_TYPES else item

    def narrow(result: Tensor) -> Tensor:
        return result.to(args[0].dtype) if result.ndim == args[0].ndim else result

    found = function(*map(wide, args), **{name: wide(item) for name, item in kwargs.items()})
    return narrow(found) if isinstance(found, Tensor) else tuple(map(narrow, found))


def replacement(kernel: str, name: str, dtype: torch.dtype, target: Any) -> Any:
    """What to call in place of `target`, the operation of that name on operands of that type."""
    if name == "mm" and serves(kernel, dtype):
        return _bound(product, kernel)
    if name.startswith("grouped_") and serves(kernel, dtype):
        return _with_kernel(target, kernel)
    widens = name in ("bmm", "attention", "attention_backward") and dtype in HALF_TYPES
    return _bound(in_fp32, target) if widens and serves(kernel, dtype) else target


@cache
def _bound(function: Callable[..., Any], first: Any) -> Callable[..., Any]:
    """A plain function, since torch.fx wants a name."""

    def bound(*args: Any, **kwargs: Any) -> Any:
        return function(first, *args, **kwargs)

    return bound


@cache
def _with_kernel(function: Callable[..., Any], kernel: str) -> Callable[..., Any]:
    def with_kernel(*args: Any) -> Any:
        return function(*args, kernel=kernel)

    return with_kernel


@cache
def processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError), open("/proc/cpuinfo") as file:
        lines = (line.partition(":") for line in file)
        name = next((text.strip() for key, _, text in lines if key.strip() == "model name"), name)
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def candidates(dtype: torch.dtype) -> list[str]:
    """For a run that computes in this type, the simplest first."""
    kernels = ["aten", *["widened"] * (dtype in HALF_TYPES)]
    onednn = "widened onednn" if dtype in HALF_TYPES else "onednn"
    return [*kernels, onednn] if torch.backends.mkldnn.is_available() else kernels
