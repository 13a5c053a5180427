"""Prefetching: a thread reads the next batches while the current step computes."""

import threading
from collections.abc import Callable, Generator, Iterable
from queue import SimpleQueue
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")


def read_ahead(
    read: Callable[[S], T], steps: Iterable[S], depth: int = 2
) -> Generator[T | Exception, None, None]:
    """Yield `read(step)` for each step. An exception is yielded in its turn, and not raised."""
    ready: SimpleQueue[list[T | Exception]] = SimpleQueue()
    room, closed = threading.Semaphore(depth), threading.Event()

    def work() -> None:
        try:
            for step in steps:
                if room.acquire() and closed.is_set():
                    return
                ready.put([read(step)])
        except Exception as error:
            ready.put([error])
        ready.put([])

    threading.Thread(target=work, name="meshwright reader", daemon=True).start()
    try:
        while found := ready.get():
            room.release()
            yield found[0]
    finally:
        closed.set()
        room.release()
