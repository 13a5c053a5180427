"""Where the host would wait for the device, and the copies that are under way until it does."""

import itertools
import sys
import sysconfig
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

_LIBRARIES = (str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib")), "<")
_counters = []
_copies = []
_unawaited = []
_clock = itertools.count()


class HostWait(NamedTuple):
    """`file` and `line` are those of the innermost caller that is not an installed library."""

    kind: str
    file: str
    line: int

    def __repr__(self):
        return f"{self.kind} at {self.file}:{self.line}"


@contextmanager
def counting_host_waits():
    """Gives a `Counter` of the `HostWait`s of all threads inside the context.

    with counting_host_waits() as waits:
        run(batch)
    assert not waits
    """
    assert "emulated.runtime" in sys.modules, "only the emulated device counts host waits"
    _counters.append(Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


def now():
    """A moment in the device's work, for `catch_up`."""
    return next(_clock)


def host_waits(kind, until=None):
    """The host waits for the device's work up to a moment, or for all of it."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    for counter in _counters:
        counter[HostWait(kind, frame.f_code.co_filename, frame.f_lineno)] += 1
    catch_up(until)


def stream_waits(stream=None, until=None):
    """Some stream waits for the work of `stream` up to a moment, and then sees its uploads."""
    for upload in list(_unawaited):
        moment, own, target, values = upload
        if stream in (None, own) and (until is None or moment < until):
            _unawaited[:] = [other for other in _unawaited if other is not upload]
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                target.copy_(values)


def catch_up(until=None):
    stream_waits(until=until)
    while _copies and (until is None or _copies[0][0] < until):
        _, _, finish = _copies.pop(0)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            finish()


def _finish_earlier_copies(pinned):
    """The device is done with those that share an element with this one, by the time it starts."""

    def is_shared(other):
        start, stop = other.data_ptr(), other.data_ptr() + other.nbytes
        return start < pinned.data_ptr() + pinned.nbytes and pinned.data_ptr() < stop

    earlier = [finish for _, other, finish in _copies if is_shared(other)]
    _copies[:] = [copy for copy in _copies if copy[2] not in earlier]
    for finish in earlier:
        finish()


def _unwritten(tensor):
    return torch.nan if tensor.is_floating_point() else -1


def start_download(target, source):
    """Pinned memory holds NaN or -1 until the host has waited, so that an early read shows."""
    _finish_earlier_copies(target)
    target, values = target.data, source.clone()
    target.fill_(_unwritten(target))
    _copies.append((now(), target, lambda: target.copy_(values)))


def start_upload(target, source):
    """The device may read pinned memory at any time until the host has waited for it.

    What a side stream uploads is NaN or -1 until another stream has waited for that one.
    """
    _finish_earlier_copies(source)
    source, values = source.data, source.clone()
    if stream := torch.cuda.current_stream().stream_id:
        _unawaited.append((now(), stream, target.fill_(_unwritten(target)), values))
    else:
        target.copy_(values)

    def check():
        if not torch.isclose(source, values, rtol=0, atol=0, equal_nan=True).all():
            raise RuntimeError("Pinned memory was changed while a copy from it was under way.")

    _copies.append((now(), source, check))
