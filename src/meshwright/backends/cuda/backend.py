"""The `Backend` of NVIDIA GPUs."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright import _torch
from meshwright.backends.cuda import attention, fused_attention
from meshwright.backends.interface import Backend, T

_FP8_TILE = 16
"""Both sides of the right factor of a product in fp8 must be multiples of this."""


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """As bytes, since few kernels take fp8."""
    return F.pad(matrix.view(torch.uint8), (0, columns, 0, rows)).view(matrix.dtype)


class CudaBackend(Backend):
    process_group = "nccl"
    is_asynchronous = True
    is_deterministic = False  # some kernels add atomically
    row_alignment = 8
    masked_rows = 1024
    chunk_rows = 4096
    dispatch_parts = 2
    fill_elements = 1 << 24  # few kernels
    # Left to time its kernels, each GPU would pick its own order for a sum. Replicas would then
    # differ in their bits, and so could a run and its resumption.
    inductor_options: ClassVar[dict[str, Any]] = {"deterministic": True}

    def attention(self, *args: Any) -> tuple[Tensor, Tensor]:
        return attention.forward(*args)

    def attention_backward(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        return attention.backward(*args)

    def takes_varlen(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return fused_attention.takes_varlen(q, k, v)

    def varlen_attention(self, *args: Any) -> tuple[Tensor, Tensor]:
        return fused_attention.varlen_forward(*args)

    def varlen_attention_backward(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        return fused_attention.varlen_backward(*args)

    def add_rows(self, total: Tensor, positions: Tensor, rows: Tensor) -> None:
        total.index_put_((positions,), rows, accumulate=True)

    def scaled_mm(self, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
        columns, depth = b.shape
        more_columns, deeper = -columns % _FP8_TILE, -depth % _FP8_TILE
        if more_columns or deeper:
            a, b = _padded(a, 0, deeper), _padded(b, more_columns, deeper)
            b_scales = F.pad(b_scales, (0, 0, 0, more_columns))
        scales = a_scales.contiguous(), b_scales.reshape(1, -1).contiguous()
        result = _torch.scaled_mm(a, b.T, *scales)
        return result[:, :columns].contiguous() if more_columns else result

    def lacks_for_fp8(self, device: torch.device) -> str:
        major, minor = torch.cuda.get_device_capability(device)
        has = f"the {torch.cuda.get_device_name(device)} has {major}.{minor}"
        return f"compute capability 8.9 or higher, and {has}" if (major, minor) < (8, 9) else ""

    def has_grouped_kernel(self, groups: int, *operands: Tensor) -> bool:
        def fits(t: Tensor) -> bool:
            is_dense = t.is_contiguous() or (t.ndim == 3 and t.mT.is_contiguous())
            widths = (size % 8 for size in t.shape[1:])
            is_aligned = not t.data_ptr() % 16 and not any(widths)
            return t.dtype == torch.bfloat16 and t.numel() > 0 and is_dense and is_aligned

        is_recent = torch.cuda.get_device_capability(operands[0].device)[0] in (9, 10)
        return is_recent and 0 < groups < 1024 and all(map(fits, operands))

    def make_repeatable(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = False

    def lacks_for_compiling(self) -> str:
        return "Triton" if importlib.util.find_spec("triton") is None else ""

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        graph = torch.cuda.CUDAGraph()
        # Other threads go on using the device, to save a checkpoint or to watch NCCL.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = work()
        return graph.replay, results

    def generators(self, device: torch.device) -> list[torch.Generator]:
        return [torch.default_generator, torch.cuda.default_generators[device.index]]

    def stream_of_this_thread(self, device: torch.device) -> Callable[[], None]:
        stream = torch.cuda.current_stream(device)

        def adopt() -> None:
            torch.cuda.set_stream(stream)
            torch.cuda.set_device(device)

        return adopt
