"""The functions of `torch.cuda`, which in a CPU build of torch have nothing behind them."""

import ctypes
import functools
import importlib.util
import time
from types import SimpleNamespace

import torch

from emulated import kernels, loader, nccl, waits

_device = loader.library()
_device.allocated_bytes.restype = _device.peak_bytes.restype = ctypes.c_int64
_on_host_wait = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda op: waits.host_waits(op.decode()))

PROPERTIES = SimpleNamespace(
    name="Emulated H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block_optin=227 << 10,
    L2_cache_size=50 << 20,
    warp_size=32,
    gcnArchName="",
)


class Stream(torch.Stream):
    """All work but a copy from or to pinned memory is done when it is launched."""

    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        waits.stream_waits(stream.stream_id)

    def query(self):
        waits.catch_up()
        return True

    def synchronize(self):
        waits.host_waits("Stream.synchronize")


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._is_timed, self._moment, self._seconds = enable_timing, None, None

    def record(self, stream=None):
        self._moment, self._seconds = waits.now(), time.perf_counter()
        self._stream = (stream or torch.cuda.current_stream()).stream_id

    def wait(self, stream=None):
        if self._moment is not None:
            waits.stream_waits(self._stream, self._moment)

    def query(self):
        if self._moment is not None:
            waits.catch_up(self._moment)
        return True

    def synchronize(self):
        if self._moment is not None:
            waits.host_waits("Event.synchronize", self._moment)

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if None in (self._moment, end._moment):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1e3 * (end._seconds - self._seconds)


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)


def _exchange_device(index):
    before = _device.get_device()
    if index < 0:
        return -1
    kernels.require(index < torch.cuda.device_count(), "CUDA error: invalid device ordinal")
    _device.set_device(index)
    return before


def _stream_as_tuple(index):
    stream = torch._C._accelerator_getStream(_device.get_device() if index < 0 else index)
    return stream.stream_id, stream.device_index, stream.device_type


def _memory_stats(index):
    now = {"all": {"current": _device.allocated_bytes(), "peak": _device.peak_bytes()}}
    kinds = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
    return {**dict.fromkeys(kinds, now), "num_alloc_retries": 0, "num_ooms": 0}


def _free_and_total_memory(device=None):
    return PROPERTIES.total_memory - _device.allocated_bytes(), PROPERTIES.total_memory


def _new_storage(cls, *args, device=None, **kwargs):
    """The constructor of a CPU build knows no CUDA allocator, and `deepcopy` calls it."""
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, device=device, **kwargs)
    with torch._C._DisableTorchDispatch():
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, size):
    """FSDP frees its gathered weights so, and a CPU build refuses it."""
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    other, kept = _new_storage(type(storage), size, device=storage.device), min(size, len(storage))
    ctypes.memmove(other.data_ptr(), storage.data_ptr(), kept)
    _device.swap_memory(*(ctypes.c_void_p(each._cdata) for each in (storage, other)))
    return storage


def install():
    count = loader.visible_devices()
    _device.start(count, _on_host_wait)
    importlib.import_module("emulated.attention")
    importlib.import_module("emulated.grouped")
    kernels.install()
    nccl.install()
    importlib.import_module("emulated.graphs").install()
    # As CUDA does, it reads the environment when it is first asked, and never again.
    device_count = functools.cache(lambda: min(count, loader.visible_devices()))
    bindings = {
        "getDeviceCount": device_count,
        "getDevice": lambda: _device.get_device(),
        "setDevice": _exchange_device,
        "synchronize": lambda: waits.host_waits("synchronize"),
        "getCurrentStream": _stream_as_tuple,
        "getDefaultStream": lambda index: (0, *_stream_as_tuple(index)[1:]),
        "getCurrentRawStream": lambda index: _stream_as_tuple(index)[0],
        "setStream": lambda **identity: torch._C._accelerator_setStream(torch.Stream(**identity)),
        "memoryStats": _memory_stats,
        "resetPeakMemoryStats": lambda index: _device.reset_peak(),
        "emptyCache": lambda: None,
    }
    for name, function in bindings.items():
        setattr(torch._C, f"_cuda_{name}", function)
    vars(torch.cuda).update(
        _initialized=True,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _get_device_properties=lambda index: PROPERTIES,
        default_generators=tuple(map(torch.ops.emulated.default_generator, range(count))),
        device_count=device_count,
        mem_get_info=_free_and_total_memory,
        Stream=Stream,
        Event=Event,
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.UntypedStorage.__new__ = _new_storage
    torch.UntypedStorage.resize_ = _resize_storage
    if importlib.util.find_spec("triton"):
        importlib.import_module("emulated.inductor").install()
