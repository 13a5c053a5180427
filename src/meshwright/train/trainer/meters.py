"""A device's peak FLOPs and peak memory, for the MFU and the memory that a run logs."""

import math
import resource
import sys
import time
from functools import cache

import torch

from meshwright.backends import matmul
from meshwright.capture.precision import LOW_TYPES
from meshwright.train.config.run_config import RunConfig

_DENSE_16_BIT_TFLOPS = {
    "H200 NVL": 835,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "A100": 312,
}
"""From NVIDIA's data sheets, without sparsity. The first name within a GPU's name counts."""
_MEASURING_SECONDS = 0.25


def peak_flops(config: RunConfig, device: torch.device) -> float:
    """One rank's peak. If no figure is known, the fastest of a few large matmuls is timed."""
    if config.logging.peak_tflops:
        return config.logging.peak_tflops * 1e12
    dtype = LOW_TYPES.get(config.strategy.precision, torch.float32)
    if device.type == "cuda" and dtype != torch.float32:
        name = torch.cuda.get_device_name(device)
        for known, tflops in _DENSE_16_BIT_TFLOPS.items():
            if known in name:
                return tflops * 1e12
    return _measured_flops(dtype, device)


@cache
def _measured_flops(dtype: torch.dtype, device: torch.device) -> float:
    """The kernels take turns for long enough to outlast a busy moment, and a cold first call."""
    kernels = matmul.candidates(dtype) if device.type == "cpu" else ["aten"]
    side, best, rounds = 4096 if device.type == "cuda" else 512, math.inf, 0
    matrix = torch.full((side, side), 1 / side, dtype=dtype, device=device)
    end = time.perf_counter() + _MEASURING_SECONDS
    while rounds < 2 or time.perf_counter() < end:
        for kernel in kernels:
            began = time.perf_counter()
            float(matmul.product(kernel, matrix, matrix)[0, 0])
            best = min(best, time.perf_counter() - began)
        rounds += 1
    return 2 * side**3 / best


def peak_memory_bytes(device: torch.device) -> int:
    """The most memory used so far: by the tensors on a GPU, or by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
