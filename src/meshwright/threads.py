"""Threads that run torch's code, and that are really gone when they have been waited for.

Torch keeps Python objects in C++ thread-local storage: its stacks of modes, and the context of a
backward pass. They are freed, under the GIL, after `Thread.join` has returned. If the interpreter
has begun to exit by then, it ends the thread inside a destructor, and the process aborts with
"terminate called without an active exception".
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from meshwright import _torch

T = TypeVar("T")
_TASKS = "/proc/self/task"
_POLL_SECONDS, _GRACE_SECONDS = 1e-5, 0.2
_Inbox = SimpleQueue[tuple[Callable[[], object], threading.Event]]
_idle: list[_Inbox] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def run(work: Callable[[], T]) -> T:
    """`work()` on a new thread, which has none of this one's modes, grad mode or autocast."""
    return start(work)()


def start(work: Callable[[], T]) -> Callable[[], T]:
    """Begin `work()` on a new thread. Gives what waits for its result, or raises its error."""
    results: list[T] = []
    errors: list[BaseException] = []

    def body() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    _torch.own_the_fake_device_guard()
    # As a daemon, it does not keep the process alive after Ctrl-C has ended the wait.
    thread = threading.Thread(target=body, daemon=True)
    thread.start()

    def wait() -> T:
        thread.join()
        _outlast(thread)
        if errors:
            raise errors.pop()
        return results.pop()

    return wait


def start_on_an_idle_one(work: Callable[[], object]) -> Callable[[], object]:
    """As `start`, for work that raises nothing, and that leaves its thread as it has found it.

    MKL keeps a record of each thread that ever multiplied, so new ones in every step would leak.
    These never end, and so cannot abort the exit either.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        start(partial(_serve, inbox := SimpleQueue()))
    inbox.put((work, done := threading.Event()))
    return done.wait


def _serve(inbox: _Inbox) -> None:
    while True:
        work, done = inbox.get()
        work()
        del work
        _idle.append(inbox)
        done.set()


def _outlast(thread: threading.Thread) -> None:
    """Wait for the system's thread. From Python 3.13 on, `join` does that."""
    if sys.version_info >= (3, 13):
        return
    if os.path.isdir(_TASKS):
        while os.path.exists(f"{_TASKS}/{thread.native_id}"):
            time.sleep(_POLL_SECONDS)
    else:
        atexit.unregister(_give_grace)
        atexit.register(_give_grace)


def _give_grace() -> None:
    time.sleep(_GRACE_SECONDS)
