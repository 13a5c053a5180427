"""Memory and traffic, measured in one way for every contender, outside the timed steps."""

import ctypes
import gc
import math
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.backends.cpu.shared_memory import SharedMemory

_SAMPLE_SECONDS = 2e-4
_ELEMENT_BYTES = {
    "double": 8,
    "long int": 8,
    "float": 4,
    "int": 4,
    "c10::BFloat16": 2,
    "c10::Half": 2,
}


def resident_bytes(device: torch.device) -> int:
    """The bytes of the tensors that this process keeps between steps."""
    while gc.collect():  # what one collection frees may leave more to collect
        pass
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    sizes = {}
    for item in gc.get_objects():
        if issubclass(type(item), Tensor):
            for tensor in (item, item.grad if type(item) is nn.Parameter else None):
                if tensor is not None and type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu:
                    storage = tensor.untyped_storage()
                    sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())


def added_bytes(step: Callable[[], object], device: torch.device) -> int | None:
    """The most that a step has allocated at once, over what was there before.

    On a CPU, a thread samples the C library's count. None where that library is not glibc.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if (allocated := malloc_counter()) is None:
        step()
        return None
    done, seen = threading.Event(), [allocated()]

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            seen.append(allocated())

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        step()
    finally:
        done.set()
        sampler.join()
    return max(seen) - seen[0]


_MALLOC_FIELDS = (
    *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
    *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
)


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLOC_FIELDS)


def malloc_counter() -> Callable[[], int] | None:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if function is None:
        return None
    function.restype = _MallocInfo

    def allocated() -> int:
        info = function()
        return info.uordblks + info.hblkhd

    return allocated


def traffic(step: Callable[[], object], shared_memory: SharedMemory) -> tuple[int, int]:
    """The collectives and sends of a step as the back end gets them, and the bytes put in."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities, (count, size) = [torch.profiler.ProfilerActivity.CPU], shared_memory.sent
    with torch.profiler.profile(
        activities=activities, record_shapes=True, acc_events=True
    ) as profile:
        step()
    sizes = [
        _input_bytes(event)
        for event in profile.events() or ()
        if event.name.startswith(("gloo:", "nccl:"))
        and not event.name.endswith(("recv", "coalesced"))
    ]
    return len(sizes) + shared_memory.sent[0] - count, sum(sizes) + shared_memory.sent[1] - size


def _input_bytes(event: Any) -> int:
    types = getattr(event, "input_dtypes", None) or ["float"] * len(event.input_shapes)
    return sum(math.prod(s) * _ELEMENT_BYTES.get(t, 1) for s, t in zip(event.input_shapes, types))
