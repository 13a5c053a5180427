"""The cost model: how many seconds a kernel or a collective takes on some hardware."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from meshwright.backends.registry import backend_of
from meshwright.errors import UnsupportedError
from meshwright.ir.masks import Band, tiles_in_band
from meshwright.predict.hardware import Hardware
from meshwright.predict.kernels import Kernel
from meshwright.predict.sparsity import Sparsity

_ATTENTION_TILE = {"cuda": 128, "cpu": 512}
"""A causal kernel skips whole tiles of keys."""


def kernel_seconds(hardware: Hardware, kernel: Kernel) -> float:
    """A kernel's launch, its arithmetic and its passes over memory count one after another."""
    seconds = hardware.kernel_microseconds / 1e6 + kernel.bytes / hardware.bandwidth
    if kernel.kind == "memory":
        return seconds
    if kernel.kind == "fp8":
        return seconds + kernel.flops / _fp8_rate(hardware)
    peak = (hardware.tflops if kernel.is_16_bit else hardware.fp32_tflops) * 1e12
    if kernel.kind == "matrix":
        return seconds + kernel.flops / (peak * hardware.matrix_efficiency)
    low, wide = hardware.attention_efficiency, hardware.fp32_attention_efficiency
    flops = kernel.flops * visible_share(
        kernel.keys, hardware.device, kernel.band, kernel.is_16_bit
    )
    return seconds + flops / (peak * (low if kernel.is_16_bit else wide))


def without_hidden_keys(kernel: Kernel, sparsity: Sparsity | None, device: str) -> Kernel:
    """A GPU skips what the batch hides only by its kernel for variable lengths, in 16 bits."""
    if sparsity is None or not kernel.mask or not (device == "cpu" or kernel.is_16_bit):
        return kernel
    share = sparsity.visible(kernel.mask, _ATTENTION_TILE[device])
    return kernel._replace(flops=round(kernel.flops * share))


def _fp8_rate(hardware: Hardware) -> float:
    """A CPU widens the factors to fp32."""
    if hardware.device == "cpu":
        return hardware.fp32_tflops * 1e12 * hardware.matrix_efficiency
    if hardware.fp8_tflops is None:
        raise UnsupportedError(
            f'precision is "fp8", and the hardware {hardware.name} has no fp8_tflops. Give '
            'precision="bf16", or hardware that has them, such as h100-80gb.'
        )
    return hardware.fp8_tflops * 1e12 * hardware.fp8_efficiency


def visible_share(
    keys: int, device: str, band: Band | None = None, is_16_bit: bool = False
) -> float:
    """What a mask hides by the batch's data, such as other documents, counts as visible."""
    is_varlen = device == "cuda" and is_16_bit
    if band is None or (band == (None, 0) and (device == "cpu" or is_varlen)):
        return min((keys + _ATTENTION_TILE[device]) / (2 * keys), 1) if keys else 1
    rows = _ATTENTION_TILE[device] if is_varlen else backend_of(device).masked_rows
    tiles = tiles_in_band(band, keys, rows)
    return sum((t.rows.stop - t.rows.start) * (t.keys.stop - t.keys.start) for t in tiles) / keys**2


def memory_seconds(hardware: Hardware, moved: float, kernels: int = 1) -> float:
    seconds = kernel_seconds(hardware, Kernel("memory", round(moved)))
    return seconds + (kernels - 1) * hardware.kernel_microseconds / 1e6


def offload_seconds(hardware: Hardware, size: Any) -> Any:
    """To copy `size` bytes, a number or an array, between a device and its host, one way."""
    if hardware.device == "cpu":
        return 2 * size / hardware.bandwidth
    return size / (hardware.to_host_gb_per_second * 1e9 * hardware.link_efficiency)


def with_offloaded_state(hardware: Hardware, seconds: Any, size: Any) -> Any:
    """An update that takes `seconds` by itself. On a GPU, both copies run beside it."""
    copy = offload_seconds(hardware, size)
    return seconds + 2 * copy if hardware.device == "cpu" else np.maximum(seconds, copy)


def fixed_point_seconds(hardware: Hardware, elements: int, adds: bool) -> float:
    """To bound and scale an fp32 term, and write or add it as int64. A CPU's cache spares some."""
    passes = (4 + 8 + 8 * adds) if hardware.device == "cpu" else (4 + 8 + 12 + 24 * adds)
    return memory_seconds(hardware, elements * passes, 3 + adds)


def count_hosts(hardware: Hardware, ranks: Collection[int]) -> int:
    return len({rank // hardware.devices_per_host for rank in ranks})


def exchange_seconds(hardware: Hardware, kind: str, sent: Any, ranks: int, hosts: int) -> Any:
    """`sent`, a number or an array, is what one of the `ranks` puts on the wire.

    A collective runs in rings, one through the network card of each rank that a host has in it.
    The latency of an all-reduce between hosts is that of a tree.
    """
    if ranks == 1:
        return 0.0
    inside, between = hardware.inside_host_gb_per_second, hardware.between_hosts_gb_per_second
    near, far = hardware.inside_host_microseconds, hardware.between_hosts_microseconds
    together = math.ceil(ranks / hosts)
    if kind in ("transfer", "all_to_all"):
        leaving = 1 if kind == "transfer" else (ranks - together) / (ranks - 1)
        rate, latency = (inside, near) if hosts == 1 else (min(between / leaving, inside), far)
    else:
        rate = inside if hosts == 1 else min(between * together, inside)
        latency = (ranks - hosts) * near + (hosts - 1) * far
        if kind == "all_reduce":
            latency = 2 * ((together - 1) * near + math.ceil(math.log2(hosts)) * far)
    return latency / 1e6 + sent / (rate * 1e9 * hardware.link_efficiency)
