"""This module counts the machine's GPUs and fills the mesh, without loading torch."""

import importlib.metadata
import math
import os
import subprocess
import sys
from collections.abc import Mapping

from meshwright.errors import InputError
from meshwright.layout.mesh import resolve_sizes

NO_GPU = "device is gpu, but torch finds no GPU here. Give --device cpu."
_CPU_PROCESSES = 2


def local_mesh(sizes: Mapping[str, int], device: str = "auto") -> dict[str, int]:
    """Resolve `sizes` for this machine. A size of -1, or an empty mesh, takes every GPU.

    On the CPU that size is 1, or 2 if the mesh would otherwise have a single process.
    """
    if sizes and -1 not in sizes.values():
        return resolve_sizes(sizes, None)
    gpus = 0 if device == "cpu" else count_gpus()
    fixed = math.prod(size for size in sizes.values() if size > 0)
    return resolve_sizes(sizes, gpus or max(fixed, _CPU_PROCESSES))


def count_gpus() -> int:
    if importlib.metadata.version("torch").endswith("+cpu"):
        return 0
    # Only torch knows which GPUs it can use: its build, the driver and the environment all count.
    probe = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(probe, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def hide_gpus_from_cpu_run(device: str) -> None:
    """Call this before torch looks for GPUs. The workers inherit the variable."""
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def one_device(asked: str) -> str:
    """The device, "cuda" or "cpu", for work that a single process does."""
    word = asked.strip().lower()
    if word not in ("auto", "cpu", "cuda", "gpu"):
        raise InputError(f'device is "{asked}". Give cuda or cpu.')
    if word != "cpu" and count_gpus():
        return "cuda"
    if word in ("cuda", "gpu"):
        raise InputError(NO_GPU)
    return "cpu"
