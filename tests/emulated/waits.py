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


def catch_up(until=None):
    while _copies and (until is None or _copies[0][0] < until):
        _, _, finish = _copies.pop(0)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            finish()


def start_download(target, source):
    """Pinned memory holds NaN or -1 until the host has waited, so that an early read shows."""
    target, values = target.data, source.clone()
    target.fill_(torch.nan if target.is_floating_point() else -1)
    _copies.append((now(), target.untyped_storage(), lambda: target.copy_(values)))


def start_upload(target, source):
    """The device may read pinned memory at any time until the host has waited for it."""
    for moment, storage, _ in list(_copies):
        if storage is source.untyped_storage():  # what the stream has brought down by then
            catch_up(moment + 1)
    source, values = source.data, source.clone()
    target.copy_(values)

    def check():
        if not torch.isclose(source, values, rtol=0, atol=0, equal_nan=True).all():
            raise RuntimeError("Pinned memory was changed while a copy from it was under way.")

    _copies.append((now(), None, check))
