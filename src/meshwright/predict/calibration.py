"""Measures the devices at hand for a few seconds, to describe the hardware `local`."""

import hashlib
import itertools
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright import host
from meshwright.backends import matmul
from meshwright.backends.cpu.ring_buffer import RING_BYTES, Link
from meshwright.backends.cpu.shared_memory import SharedMemory
from meshwright.backends.matmul import processor
from meshwright.backends.registry import backend_of
from meshwright.comm.transport import Collective
from meshwright.files import write_cache_file
from meshwright.host import cache_folder
from meshwright.ir import attention, fp8
from meshwright.ir.flops import multiply_adds
from meshwright.predict.durations import visible_share
from meshwright.predict.hardware import BUILT_IN, LOCAL, Hardware

UNMEASURED_GB_PER_SECOND = 25
"""The speed that is assumed for the network between hosts."""

Work = Callable[[], object]

_USUAL_CORE = {
    **dict.fromkeys(("tflops", "fp32_tflops"), 0.1),
    **dict.fromkeys(("memory_gb_per_second", "inside_host_gb_per_second"), 10),
    **dict.fromkeys(("kernel_microseconds", "inside_host_microseconds"), 30),
}
_SECONDS = 2
_KEPT_SECONDS = 3600
"""A measurement is kept so that `plan` and `train` agree, but not so long that a bad one lasts."""


def local_memory(device: torch.device, ranks: int) -> int:
    """The bytes of memory that each of the `ranks` on this host has."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host.memory_bytes() // ranks


def with_local_memory(device: torch.device, ranks: int) -> Hardware:
    """This machine's memory, and the usual speeds of its kind of device. Nothing is measured."""
    size = local_memory(device, ranks) / 2**30
    changes = {"name": LOCAL, "device": device.type, "memory_gib": size}
    return with_usual_speeds(BUILT_IN["h100-80gb"].model_copy(update=changes))


def with_usual_speeds(hardware: Hardware) -> Hardware:
    """For choices that must come out alike in every run, which measurements would not.

    Hardware that the user has described is not measured, and so keeps its speeds.
    """
    if hardware.name != LOCAL:
        return hardware
    kept = {name: getattr(hardware, name) for name in ("name", "device", "memory_gib")}
    speeds = {"between_hosts_gb_per_second": UNMEASURED_GB_PER_SECOND}
    own = _USUAL_CORE if hardware.device == "cpu" else {}
    return BUILT_IN["h100-80gb"].model_copy(update=kept | speeds | own)


def local(device: torch.device, ranks: int, kernels: Callable[[torch.dtype], str]) -> Hardware:
    """This host's hardware when shared by `ranks`. `kernels` names a CPU's matmul for a dtype."""
    threads = host.threads_for(ranks)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
    side_by_side = max(min(ranks, host.count_cores() // threads), 1)
    question = f"{name} {torch.__version__} {threads} {side_by_side} {torch.cuda.device_count()}"
    question += f" {list(Hardware.model_fields)}"
    path = cache_folder() / "hardware" / hashlib.sha256(question.encode()).hexdigest()[:16]
    measured = None
    with suppress(OSError, ValueError):
        if time.time() - path.stat().st_mtime < _KEPT_SECONDS:
            measured = Hardware.model_validate_json(path.read_bytes())
    if measured is None:
        with _threads(threads), torch.no_grad():
            measured = _measure(device, kernels)
            if device.type == "cpu":
                measured = _slowed(measured, _lag(side_by_side))
        write_cache_file(path, measured.model_dump_json())
    changes: dict[str, Any] = {"memory_gib": local_memory(device, ranks) / 2**30}
    changes["devices_per_host"] = torch.cuda.device_count() if device.type == "cuda" else ranks
    if device.type == "cpu" and (crowding := ranks * threads / host.count_cores()) > 1:
        measured = _slowed(measured, crowding)
    return measured.model_copy(update=changes)


def _slowed(hardware: Hardware, factor: float) -> Hardware:
    rates = ("tflops", "fp32_tflops", "memory_gb_per_second", "inside_host_gb_per_second")
    changes = {field: getattr(hardware, field) / factor for field in rates}
    for field in "kernel_microseconds", "inside_host_microseconds":
        changes[field] = getattr(hardware, field) * factor
    return hardware.model_copy(update=changes)


def _lag(ranks: int) -> float:
    """The time until so many ranks have all done some work, over the CPU time of one alone.

    They share caches and perhaps cores, lose time to the rest of the host, and await the slowest.
    """
    pool = torch.full((ranks, 24, 1024, 512), 0.01)

    def layers(own: Tensor) -> None:
        for weight in own[2:]:
            torch.mm(weight, own[0, :512], out=own[1])  # threads would contend for new memory

    alone, together, end = list[float](), list[float](), time.monotonic() + _SECONDS
    with ThreadPoolExecutor(ranks, initializer=torch.init_num_threads) as threads:
        while time.monotonic() < end or len(alone) < 3:
            began = time.perf_counter()
            list(threads.map(layers, pool))
            together.append(time.perf_counter() - began)
            began = time.thread_time()
            layers(pool[0])
            alone.append(time.thread_time() - began)
    return max(sum(together[1:]) / sum(alone[1:]), 1)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _seconds(works: Mapping[Hashable, Work], device: torch.device) -> dict[Hashable, float]:
    """Time each work. They take turns, so that caches are as cold as in a step for all of them.

    On a CPU it is this thread's own time, which other processes do not lengthen. It is the mean,
    since a step adds up its slow kernels too.
    """
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    used = [i for i in range(torch.cuda.device_count()) if torch.cuda.memory_allocated(i)]
    times: dict[Hashable, list[float]] = {name: [] for name in works}
    end = time.monotonic() + _SECONDS
    while time.monotonic() < end or min(map(len, times.values())) < 3:
        for name, work in works.items():
            began = clock()
            work()
            for index in used if device.type == "cuda" else ():
                torch.cuda.synchronize(index)
            times[name].append(max(clock() - began, 1e-6))
    return {name: statistics.mean(own[1:]) for name, own in times.items()}


def _measure(device: torch.device, kernels: Callable[[torch.dtype], str]) -> Hardware:
    """Operands are taken in turn from a pool that is larger than the caches, as a step's are."""
    on_gpu = device.type == "cuda"
    side, length, launches = (4096, 2048, 100) if on_gpu else (512, 256, 4)
    pool = torch.full((16 if on_gpu else 96, side, side), 0.01, device=device)
    turns, heads = itertools.cycle(pool), (side // length * 2, side // 64, length, 64)
    types = {"fp32_": torch.float32, "": torch.bfloat16}
    works: dict[Hashable, Work] = {"memory": partial(_gate, turns, pool[0].clone())}
    for dtype in types.values():
        kernel, own = "aten" if on_gpu else kernels(dtype), pool.to(dtype)
        weights = itertools.cycle(own.view(-1, 2 * side, side))
        q = own[:2].view(heads[0], length, -1, 64).transpose(1, 2)
        works["attention", dtype] = partial(_attend, kernel, q)
        works["layer", dtype] = partial(_layer, kernel, own[0], weights)
    if on_gpu:
        pinned = torch.empty(pool[0].shape, device="cpu", pin_memory=True)
        works["to host"] = partial(pinned.copy_, pool[0], non_blocking=True)
    if on_gpu and not backend_of("cuda").lacks_for_fp8(device):
        factor, scales = pool[0].to(fp8.FP8), torch.ones(side, 1, device=device)
        works["fp8"] = partial(fp8.scaled_mm, factor, factor, scales, scales)
    works["launch"] = partial(_launch, pool[0, 0, :8], launches)
    with (_between_gpus if on_gpu else _between_processes)(pool) as send:
        works |= {"latency": partial(send, 1), "link": partial(send, side * side)}
        seconds = _seconds(works, device)
    bandwidth = 5 * pool[0].nbytes / seconds["memory"]

    def rate(name: Hashable, flops: float, moved: int) -> float:
        return flops / max(seconds[name] - moved / bandwidth, seconds[name] / 2)

    names, fields = ("attention", "attention_backward"), dict[str, Any]()
    attention_flops = 2.0 * sum(multiply_adds(name, [heads] * 3, heads) for name in names)
    attention_flops *= visible_share(length, device.type)
    for prefix, dtype in types.items():
        matrix = side * side * dtype.itemsize
        peak = rate(("layer", dtype), 12 * side**3, 15 * matrix)
        attending = rate(("attention", dtype), attention_flops, 24 * matrix)
        fields[f"{prefix}tflops"] = peak / 1e12
        fields[f"{prefix}attention_efficiency"] = min(attending / peak, 1)
    if "fp8" in seconds:
        fields["fp8_tflops"] = rate("fp8", 2 * side**3, 4 * side * side) / 1e12
    if on_gpu:
        fields["to_host_gb_per_second"] = pool[0].nbytes / seconds["to host"] / 1e9
    ends = 1 if on_gpu else 2  # this thread does the work of both ranks
    return Hardware(
        name=LOCAL,
        device="cuda" if on_gpu else "cpu",
        memory_gib=1,
        memory_gb_per_second=bandwidth / 1e9,
        memory_efficiency=1,
        matrix_efficiency=1,
        fp8_efficiency=1,
        kernel_microseconds=seconds["launch"] / launches * 1e6,
        inside_host_gb_per_second=ends * pool[0].nbytes / seconds["link"] / 1e9,
        inside_host_microseconds=seconds["latency"] / ends * 1e6,
        between_hosts_gb_per_second=UNMEASURED_GB_PER_SECOND,
        link_efficiency=0.8 if on_gpu else 1,
        **fields,
    )


def _launch(tiny: Tensor, count: int) -> None:
    for _ in range(count):
        torch.ops.aten.mul.Tensor(tiny, tiny)


def _gate(operands: Iterator[Tensor], result: Tensor) -> None:
    torch.sigmoid(next(operands), out=result).mul_(next(operands))


def _layer(kernel: str, x: Tensor, weights: Iterator[Tensor]) -> None:
    y = matmul.product(kernel, x, next(weights).t())
    matmul.product(kernel, y, next(weights))
    matmul.product(kernel, y.t(), x)


def _attend(kernel: str, q: Tensor) -> None:
    forward = matmul.replacement(kernel, "attention", q.dtype, attention.forward)
    backward = matmul.replacement(kernel, "attention_backward", q.dtype, attention.backward)
    backward(q, q, q, q, *forward(q, q, q, None, True, 0.1), None, True, 0.1)


@contextmanager
def _between_gpus(pool: Tensor) -> Iterator[Callable[[int], object]]:
    """Gives what copies so many elements to the next GPU."""
    neighbour = (pool.device.index + 1) % torch.cuda.device_count()
    source, target = pool.view(-1), torch.empty(pool[0].numel(), device=neighbour)
    yield lambda size: target[:size].copy_(source[:size])


@contextmanager
def _between_processes(pool: Tensor) -> Iterator[Callable[[int], object]]:
    """Gives what reduces so many elements, through shared memory, at both ends."""
    turns = itertools.cycle(pool.view(len(pool), -1))
    with tempfile.TemporaryFile() as memory:
        memory.truncate(2 * RING_BYTES)
        links = [Link(r, 1 - r, end, memory.fileno()) for r, end in enumerate(socket.socketpair())]
    ranks = [SharedMemory(r, {(1 - r, False): link}, 60) for r, link in enumerate(links)]

    def exchange(size: int) -> None:
        collective = Collective("reduce_scatter", (0, 1), (0, 1), ((size,),), ((size,),), "max")
        terms = [next(turns)[:size] for _ in ranks]
        for wait in [rank.reduce(collective, [t], t) for rank, t in zip(ranks, terms)][::-1]:
            wait()

    with closing(ranks[0]), closing(ranks[1]):
        yield exchange
