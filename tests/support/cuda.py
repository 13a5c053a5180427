"""What differs between a GPU and the emulated device, for the tests that run on both."""

import os
from contextlib import contextmanager

import emulated
import pytest
import torch

COMPILED = not emulated.is_on()
"""Inductor needs Triton for a CUDA device. `make test-triton` has it for the emulated one."""

only_emulated = pytest.mark.skipif(not emulated.is_on(), reason="needs the emulated device")
only_on_a_gpu = pytest.mark.skipif(emulated.is_on(), reason="needs a GPU")


@contextmanager
def attention_kernels():
    """The kinds that have run inside, on this thread. The profiler sees into our own operations."""
    used = set()
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        yield used
    names = {event.name for event in profile.function_events if event.name.startswith("aten::")}
    for kind in ("cudnn", "flash", "efficient"):
        used |= {kind} if f"aten::_scaled_dot_product_{kind}_attention" in names else set()
    used |= (
        {"varlen"} if "aten::_flash_attention_forward" in names and "flash" not in used else set()
    )


def visible(at_most):
    """CUDA_VISIBLE_DEVICES for a child process. There are as many emulated devices as it names."""
    count = at_most if emulated.is_on() else torch.cuda.device_count()
    names = None if emulated.is_on() else os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join((names.split(",") if names else [*map(str, range(count))])[:at_most])
