"""Copies between the host and a GPU that do not wait for the work which the GPU has queued."""

import time
from functools import cache

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device. It travels from pinned memory, beside the kernels queued so far.

    The caller may change the host's tensor at once.
    """
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    computing, copying = torch.cuda.current_stream(device), _upload_stream(device)
    with torch.cuda.stream(copying):
        copy = pinned.copy_(tensor).to(device, non_blocking=True)
    computing.wait_stream(copying)
    copy.record_stream(computing)
    return copy


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Moment:
    """When the device has done all the work that was queued before this."""

    def __init__(self, device: torch.device) -> None:
        self.time, self.event = time.perf_counter(), None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record()

    def wait(self) -> None:
        """Work that was queued later is not waited for."""
        if self.event is not None:
            self.event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        """Once it has been waited for."""
        if self.event is None or earlier.event is None:
            return self.time - earlier.time
        return earlier.event.elapsed_time(self.event) / 1000


class Download:
    """Numbers on their way to the host."""

    def __init__(self, *numbers: Tensor) -> None:
        self._numbers = torch.stack([number.double() for number in numbers])
        if self._numbers.is_cuda:
            pinned = torch.empty(len(numbers), dtype=torch.float64, device="cpu", pin_memory=True)
            self._numbers = pinned.copy_(self._numbers, non_blocking=True)
        self.arrival = Moment(numbers[0].device)

    def wait(self) -> list[float]:
        self.arrival.wait()
        return self._numbers.tolist()
