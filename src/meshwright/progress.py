"""A progress bar for work that one process does."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(task: str) -> Iterator[Callable[[int, int], None]]:
    """On standard error. Call what it gives with the work that is done, and all the work."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            line = bar.add_task(task, total=None)
            yield lambda done, total: bar.update(line, completed=done, total=total)
        return
    shown = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            print(f"{task}: {done / total:.0%}", file=sys.stderr, flush=True)

    yield show


@contextmanager
def reading_bar(task: str, files: Sequence[Path]) -> Iterator[Callable[[int], None]]:
    """A `progress_bar` over some files. Call what it gives with each further count of bytes."""
    done, size = 0, sum(file.stat().st_size for file in files)

    def advance(count: int) -> None:
        nonlocal done
        show(min(done := done + count, size), size or 1)

    with progress_bar(task) as show:
        yield advance
