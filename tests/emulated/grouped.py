"""Torch's grouped product. Only bf16 on Hopper and Blackwell has a kernel that needs no wait.

That kernel leaves unwritten the rows past the last group, and the matrix of an empty group.
"""

import torch

from emulated import waits
from emulated.kernels import kernel, require


def _check_strides(matrix):
    inner, outer = sorted(matrix.stride()[-2:])
    require(inner == 1, f"Invalid strides/sizes, got {matrix.stride()} for strides")
    require(not outer * matrix.itemsize % 16, "strides should be multiple of 16 bytes")
    require(not matrix.data_ptr() % 16, "expected data_ptr to be aligned to 16 bytes")


@kernel("_grouped_mm")
def _grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    require(bias is None and out_dtype in (None, a.dtype), "no bias, and no other type")
    require(a.dtype == b.dtype != torch.float64, "Expected Float32, BFloat16 or Float16")
    require(offs.dtype == torch.int32 and offs.ndim == 1, "Offsets have to be 1D and int32")
    require(b.ndim == 2 or len(b) == len(offs), "matrix batch sizes have to match")
    _check_strides(a), _check_strides(b)
    is_fast = a.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
    if not is_fast:
        waits.host_waits("_grouped_mm")
    require(not is_fast or len(offs) < 1024, "Can't process more than 1024 groups")
    shape = (len(a), b.shape[2]) if b.ndim == 3 else (len(offs), len(a), b.shape[1])
    result, stops = a.new_full(shape, torch.nan), offs.tolist()
    for group, rows in enumerate(map(slice, [0, *stops], stops)):
        if b.ndim == 3:
            result[rows] = a[rows].float() @ b[group].float()
        elif rows.stop > rows.start or not is_fast:
            result[group] = a[:, rows].float() @ b[rows].float()
    return result
