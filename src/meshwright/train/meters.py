"""What a device can do, and what it has held: for MFU and peak memory."""

import math
import resource
import sys
import time

import torch

from meshwright.graph.precision import LOW_TYPES
from meshwright.ir import products
from meshwright.train.config import RunConfig

_DENSE_16_BIT_TFLOPS = {
    "H200 NVL": 835,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "A100": 312,
}
"""From NVIDIA's data sheets, without sparsity. The first name within a GPU's name counts."""


def peak_flops(config: RunConfig, device: torch.device) -> float:
    """Of one rank. Where no figure is known, that of the quickest of a few large products."""
    if config.peak_tflops:
        return config.peak_tflops * 1e12
    dtype = LOW_TYPES.get(config.strategy.precision, torch.float32)
    if device.type == "cuda" and dtype != torch.float32:
        name = torch.cuda.get_device_name(device)
        for known, tflops in _DENSE_16_BIT_TFLOPS.items():
            if known in name:
                return tflops * 1e12
    kernels = products.candidates(dtype) if device.type == "cpu" else ["aten"]
    return max(_measured_flops(kernel, dtype, device) for kernel in kernels)


def _measured_flops(kernel: str, dtype: torch.dtype, device: torch.device) -> float:
    side, best, end = 4096 if device.type == "cuda" else 512, math.inf, time.monotonic() + 1
    matrix = torch.full((side, side), 1 / side, dtype=dtype, device=device)
    for _ in range(8):
        began = time.perf_counter()
        float(products.product(kernel, matrix, matrix)[0, 0])
        best = min(best, time.perf_counter() - began)
        if time.monotonic() > end:
            break
    return 2 * side**3 / best


def peak_memory_bytes(device: torch.device) -> int:
    """So far: of the tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
