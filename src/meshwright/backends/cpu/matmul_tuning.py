"""Which of the kernels in `backends.matmul` is the fastest on this processor, by measuring."""

import hashlib
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor

from meshwright.backends.matmul import candidates, processor, product
from meshwright.files import write_cache_file
from meshwright.host import cache_folder

_ADVANTAGE = 1.15
"""How much faster than a simpler kernel one must be, so that noise seldom decides."""


def fastest(dtype: torch.dtype) -> str:
    """By timing the three products of a linear layer."""
    kernels = candidates(dtype)
    x, w = torch.full((256, 512), 0.5, dtype=dtype), torch.full((512, 512), 0.5, dtype=dtype)
    seconds = dict.fromkeys(kernels, math.inf)
    for _ in range(5):
        for kernel in kernels:
            if seconds[kernel] == math.inf or seconds[kernel] < 4 * min(seconds.values()):
                seconds[kernel] = min(seconds[kernel], _time(partial(product, kernel), x, w))
    best = kernels[0]
    for kernel in kernels[1:]:
        best = kernel if seconds[kernel] * _ADVANTAGE < seconds[best] else best
    return best


def _time(multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, w: Tensor) -> float:
    """This thread's own time, which other busy processes do not lengthen."""
    began = time.thread_time()
    for a, b in (x, w.t()), (x, w), (x.t(), x):
        multiply(a, b)
    return time.thread_time() - began


@cache
def kernel_of_this_machine(dtype: torch.dtype) -> str:
    """Kept on disk, so that two runs on one machine round alike."""
    question = f"{processor()} {torch.__version__} {dtype}"
    path = cache_folder() / "kernels" / hashlib.sha256(question.encode()).hexdigest()[:16]
    with suppress(OSError, ValueError):
        if (kernel := path.read_text()) in candidates(dtype):
            return kernel
    kernel = fastest(dtype)
    write_cache_file(path, kernel)
    return kernel
