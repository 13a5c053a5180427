"""The `Backend` of CPUs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright.backends.cpu.matmul_tuning import kernel_of_this_machine
from meshwright.backends.interface import Backend
from meshwright.backends.matmul import in_fp32

aten = torch.ops.aten
_SHORT = 192


def is_better_in_fp32(q: Tensor) -> bool:
    """Of the backward on a CPU. For short sequences its tiles are too small for 16-bit products."""
    return q.dtype.itemsize == 2 and q.shape[2] < _SHORT


class CpuBackend(Backend):
    process_group = "gloo"
    is_asynchronous = False
    is_deterministic = True
    row_alignment = 1
    fill_elements = 1 << 18  # they stay in the cache
    masked_rows = 192
    chunk_rows = 512
    tile_rows = 16
    cached_elements = 1 << 16

    def attention(self, *args: Any) -> tuple[Tensor, Tensor]:
        *qkv, bias, causal, scale = args
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(*qkv, 0.0, causal, attn_mask=bias, scale=scale)

    def attention_backward(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        *tensors, bias, causal, scale = args
        kernel: Any = aten._scaled_dot_product_flash_attention_for_cpu_backward
        kernel = partial(in_fp32, kernel) if is_better_in_fp32(tensors[1]) else kernel
        return kernel(*tensors, 0.0, causal, attn_mask=bias, scale=scale)

    def add_rows(self, total: Tensor, positions: Tensor, rows: Tensor) -> None:
        total.index_add_(0, positions, rows)

    def scaled_mm(self, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
        return torch.mm(a.float() * a_scales, (b.float() * b_scales).T).bfloat16()

    def make_repeatable(self) -> None:
        """Kernels divide their sums among the threads, and ranks that share a host have fewer."""
        torch.set_num_threads(1)

    def matmul_kernel(self, dtype: torch.dtype) -> str:
        return kernel_of_this_machine(dtype)
