"""Which matrix kernel a run uses: measured once for a machine, and the same on all ranks."""

import hashlib
from contextlib import suppress
from functools import cache

import torch

from meshwright.backends.cpu import matmul
from meshwright.capture.precision import LOW_TYPES
from meshwright.comm.transport import Transport
from meshwright.host import cache_folder
from meshwright.planner.cache import write_entry
from meshwright.strategy import Strategy


def choose_kernel(strategy: Strategy, transport: Transport) -> str:
    """Every rank calls this."""
    if transport.device.type != "cpu":
        return "aten"
    dtype = LOW_TYPES.get(strategy.precision, torch.float32)
    return transport.announce("" if transport.rank else kernel_of_this_machine(dtype))


@cache
def kernel_of_this_machine(dtype: torch.dtype) -> str:
    """Kept on disk, so that two runs on one machine round alike."""
    question = f"{matmul.processor()} {torch.__version__} {dtype}"
    path = cache_folder() / "kernels" / hashlib.sha256(question.encode()).hexdigest()[:16]
    with suppress(OSError, ValueError):
        if (kernel := path.read_text()) in matmul.candidates(dtype):
            return kernel
    kernel = matmul.fastest(dtype)
    write_entry(path, kernel)
    return kernel
