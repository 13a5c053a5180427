"""Copies between the host and a GPU that do not wait for the work which the GPU has queued."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Literal

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device. It travels from pinned memory, beside the kernels queued so far.

    The caller may change the host's tensor at once.
    """
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    computing, copying = torch.cuda.current_stream(device), _side_stream(device, "inputs")
    with torch.cuda.stream(copying):
        copy = pinned.copy_(tensor).to(device, non_blocking=True)
    computing.wait_stream(copying)
    copy.record_stream(computing)
    return copy


@cache
def _side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def host_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unwritten memory of the host, pinned if it is for copies to and from a GPU."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def in_host_memory(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor, or else a copy of it, as a `host_tensor`."""
    if tensor.is_cpu and tensor.is_contiguous() and (device.type != "cuda" or tensor.is_pinned()):
        return tensor
    return host_tensor(tensor.shape, tensor.dtype, device).copy_(tensor)


class Copy:
    """Copies of (target, source) between `host_tensor`s and a device, beside its kernels.

    They begin after the work that is queued so far, and `finish` makes later work wait for them.
    Until then this holds the tensors. Their memory is thus freed in the order of the device's work,
    and is used again at once, which after `record_stream` it would not be.
    """

    def __init__(
        self,
        pairs: Sequence[tuple[Tensor, Tensor]],
        device: torch.device,
        direction: Literal["to host", "to device"],
    ) -> None:
        self._pairs, self._end = pairs, None
        if device.type != "cuda":
            for target, source in pairs:
                target.copy_(source)
            return
        self._computing, copying = (
            torch.cuda.current_stream(device),
            _side_stream(device, direction),
        )
        copying.wait_stream(self._computing)
        with torch.cuda.stream(copying):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._end = copying.record_event()

    def finish(self) -> None:
        if self._end is not None:
            self._computing.wait_event(self._end)
        self._pairs, self._end = (), None

    __del__ = finish  # after an error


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
