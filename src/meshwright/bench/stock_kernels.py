"""This module lends our CPU kernels to stock PyTorch, so that they do not decide a benchmark."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import scoped_library
from meshwright.backends import matmul
from meshwright.backends.cpu.backend import is_better_in_fp32

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


@contextmanager
def with_our_kernels(kernel: str) -> Iterator[None]:
    """Inside, our kernels replace torch's own CPU kernels, in compiled code too."""
    replacements: dict[str, Callable[..., Any]] = {f"{_ATTENTION}_backward": _attention_backward}
    if kernel != "aten":
        replacements |= {"mm": _mm, "mm.out": _mm, "addmm": _addmm, "addmm.out": _addmm}
        replacements[_ATTENTION] = _attention
    with scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for name, function in replacements.items():
                own = torch.library.get_kernel(f"aten::{name}", "CPU")
                replacement = partial(_with_stock, function, kernel, own)
                library.impl(name, replacement, "CPU", with_keyset=True, allow_override=True)
        yield


def _with_stock(
    function: Callable[..., Any], kernel: str, own: Any, keys: Any, *args: Any, **kwargs: Any
) -> Any:
    return function(kernel, partial(own.call_boxed, keys), *args, **kwargs)


def _mm(kernel: str, stock: Any, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    if not matmul.is_ours(kernel, a, b):
        return stock(a, b, **options)
    result = matmul.wide_product(kernel, a, b)
    return options["out"].copy_(result) if options else result.to(a.dtype)


def _addmm(kernel: str, stock: Any, bias: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    if options.keys() - {"out"} or not matmul.is_ours(kernel, a, b):
        return stock(bias, a, b, **options)
    result = matmul.wide_product(kernel, a, b).add_(bias)
    return options["out"].copy_(result) if options else result.to(a.dtype)


def _attention(kernel: str, stock: Any, *args: Any, **kwargs: Any) -> Any:
    widens = args[0].dtype.itemsize == 2 and matmul.serves(kernel, args[0].dtype)
    return matmul.in_fp32(stock, *args, **kwargs) if widens else stock(*args, **kwargs)


def _attention_backward(kernel: str, stock: Any, *args: Any, **kwargs: Any) -> Any:
    if is_better_in_fp32(args[1]):
        return matmul.in_fp32(stock, *args, **kwargs)
    return _attention(kernel, stock, *args, **kwargs)
