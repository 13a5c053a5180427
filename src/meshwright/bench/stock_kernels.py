"""Our matrix kernel put under stock PyTorch, so that a benchmark compares all but that."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import scoped_library
from meshwright.ir import products

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


@contextmanager
def lending(kernel: str) -> Iterator[None]:
    """It replaces torch's own CPU kernels, so compiled code gets it too."""
    replacements: dict[str, Any] = {"mm": _mm, "mm.out": _mm, "addmm": _addmm, "addmm.out": _addmm}
    if kernel.startswith("widened"):
        replacements |= dict.fromkeys((_ATTENTION, f"{_ATTENTION}_backward"), _attention)
    with scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for name, function in replacements.items():
                own = torch.library.get_kernel(f"aten::{name}", "CPU")
                replacement = partial(_either, function, kernel, own)
                library.impl(name, replacement, "CPU", with_keyset=True, allow_override=True)
        yield


def _either(
    function: Callable[..., Any], kernel: str, own: Any, keys: Any, *args: Any, **kwargs: Any
) -> Any:
    stock = partial(own.call_boxed, keys)
    is_small = args[0].dtype == torch.float32 and not (
        function is not _attention and products.takes_onednn(kernel, *args[-2:])
    )
    if products.serves(kernel, args[0].dtype) and not is_small:
        return function(kernel, stock, *args, **kwargs)
    return stock(*args, **kwargs)


def _mm(kernel: str, stock: Any, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    result = products.wide_product(kernel, a, b)
    return result.to(a.dtype) if out is None else out.copy_(result)


def _addmm(kernel: str, stock: Any, bias: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    if options.keys() - {"out"}:
        return stock(bias, a, b, **options)
    result = products.wide_product(kernel, a, b).add_(bias)
    return options["out"].copy_(result) if options else result.to(a.dtype)


def _attention(kernel: str, stock: Any, *args: Any, **kwargs: Any) -> Any:
    return products.in_fp32(stock, *args, **kwargs)
