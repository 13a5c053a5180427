"""How a job ends early: by a signal such as Ctrl-C, or by an error on one of its ranks."""

import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from meshwright.errors import InputError, MeshwrightError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
"""A job that one of them has stopped exits with 128 plus its number."""
_ECHO_SECONDS = 0.2


@contextmanager
def on_stop_signals(first: Callable[[int], None], later: Callable[[int], None]) -> Iterator[None]:
    """Call `first` for the first stop signal, and `later` for each one after it.

    A wrapper may send one signal twice in a row, which counts as one. So do the two hang-ups of a
    terminal that has closed: the shell's, and the system's when the shell ends.
    """
    since: list[float] = []
    terminals = list(filter(os.isatty, range(3)))

    def handle(number: int, frame: object) -> None:
        has_closed = number == signal.SIGHUP and not all(map(os.isatty, terminals))
        if not since:
            since.append(time.monotonic())
            first(number)
        elif time.monotonic() - since[0] > _ECHO_SECONDS and not has_closed:
            later(number)

    heard = (n for n in STOP_SIGNALS if signal.getsignal(n) != signal.SIG_IGN)  # nohup ignores one
    previous = {number: signal.signal(number, handle) for number in heard}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class RunError(MeshwrightError):
    """A run that had good input could not go on."""


def blame(rank: int, error: BaseException) -> MeshwrightError:
    """The error that the user sees for an exception on `rank`. Only a surprise has a traceback."""
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, RunError):
        return RunError(str(error))
    return RunError(f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")
