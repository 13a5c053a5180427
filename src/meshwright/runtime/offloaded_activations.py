"""Carries out `Offload` and `Prefetch`: activations go to pinned memory, and come back."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.backends.async_copies import Copy, host_tensor

_ALIGNMENT = 256
"""A tensor comes back as well aligned as it was, which kernels may count on."""


class _View(NamedTuple):
    """How a tensor lies in one of the stretches of memory that travel."""

    stretch: int
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class Offloaded(NamedTuple):
    """Tensors in the host's memory: each buffer, with how many of its bytes they take."""

    buffers: list[tuple[Tensor, int]]
    views: list[_View]


class ActivationOffloader:
    """Tensors keep their strides, and those that share memory travel once and share it again.

    Pinned buffers are used again in the order of the device's work. Torch's allocator would wait
    until that work is done, and so pin more for each micro-batch that the host is ahead.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare: dict[int, list[Tensor]] = defaultdict(list)

    def offload(self, tensors: Sequence[Tensor]) -> Callable[[], list[Offloaded]]:
        """Gives what ends the copy, and lets go of the tensors."""
        stretches, views = _stretches_of(tensors)
        buffers = [(self._buffer(len(stretch)), len(stretch)) for stretch in stretches]
        pairs = [(buffer[:size], stretch) for (buffer, size), stretch in zip(buffers, stretches)]
        copy = Copy(pairs, self._device, "to host")

        def wait() -> list[Offloaded]:
            copy.finish()
            return [Offloaded(buffers, views)]

        return wait

    def prefetch(self, offloaded: Offloaded) -> Callable[[], list[Tensor]]:
        """Gives what ends the copy, and gives the tensors."""
        sources = [buffer[:size] for buffer, size in offloaded.buffers]
        stretches = [torch.empty_like(source, device=self._device) for source in sources]
        copy = Copy(list(zip(stretches, sources)), self._device, "to device")

        def wait() -> list[Tensor]:
            copy.finish()
            for buffer, _ in offloaded.buffers if self._device.type != "cpu" else ():
                self._spare[len(buffer)].append(buffer)
            return [
                torch.empty(0, dtype=dtype, device=self._device).set_(
                    stretches[number].untyped_storage(), offset, shape, strides
                )
                for number, offset, shape, strides, dtype in offloaded.views
            ]

        return wait

    def _buffer(self, size: int) -> Tensor:
        if self._device.type != "cpu":
            size = 1 << size.bit_length() - (size.bit_count() == 1)  # as torch pins it anyway
        spare = self._spare.get(size)
        return spare.pop() if spare else host_tensor((size,), torch.uint8, self._device)


def _stretches_of(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[_View]]:
    """For each storage, the bytes from the first to the last that any of the tensors has."""
    sharing: dict[torch.UntypedStorage, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        sharing[tensor.untyped_storage()].append(position)
    stretches, views = list[Tensor](), dict[int, _View]()
    for storage, positions in sharing.items():
        starts, stops = zip(*(_extent(tensors[position]) for position in positions))
        start = min(starts) // _ALIGNMENT * _ALIGNMENT
        for position, own in zip(positions, starts):
            tensor = tensors[position]
            offset = (own - start) // tensor.itemsize
            views[position] = _View(
                len(stretches), offset, tensor.shape, tensor.stride(), tensor.dtype
            )
        blank = torch.empty(0, dtype=torch.uint8, device=storage.device)
        stretches.append(blank.set_(storage, start, (max(stops) - start,), (1,)))
    return stretches, [views[position] for position in range(len(tensors))]


def _extent(tensor: Tensor) -> tuple[int, int]:
    """In bytes of its storage."""
    if not tensor.numel():
        return 0, 0
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize
