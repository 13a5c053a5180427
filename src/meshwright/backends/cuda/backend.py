"""The `Backend` of NVIDIA GPUs."""

import importlib.util
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from meshwright.backends.cuda import attention
from meshwright.backends.interface import Backend


class CudaBackend(Backend):
    process_group = "nccl"
    is_asynchronous = True
    is_deterministic = False  # some kernels add atomically
    row_alignment = 8
    masked_rows = 1024
    chunk_rows = 4096
    fill_elements = 1 << 24  # few kernels
    # Left to time its kernels, each GPU would pick its own order for a sum. Replicas would then
    # differ in their bits, and so could a run and its resumption.
    inductor_options: ClassVar[dict[str, Any]] = {"deterministic": True}

    def attention(self, *args: Any) -> tuple[Tensor, Tensor]:
        return attention.forward(*args)

    def attention_backward(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        return attention.backward(*args)

    def add_rows(self, total: Tensor, positions: Tensor, rows: Tensor) -> None:
        total.index_put_((positions,), rows, accumulate=True)

    def lacks_for_compiling(self) -> str:
        return "Triton" if importlib.util.find_spec("triton") is None else ""

    def generators(self, device: torch.device) -> list[torch.Generator]:
        return [torch.default_generator, torch.cuda.default_generators[device.index]]

    def stream_of_this_thread(self, device: torch.device) -> Callable[[], None]:
        stream = torch.cuda.current_stream(device)

        def adopt() -> None:
            torch.cuda.set_stream(stream)
            torch.cuda.set_device(device)

        return adopt
