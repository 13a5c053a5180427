"""A disk cache for prepared data: one process builds an entry, and all map it into memory.

An entry is named by all that it depends on, so one that is out of date is never found. The cache
only saves time and memory: an entry that is damaged, or cannot be written, is built again.
"""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from meshwright.data.locks import try_lock
from meshwright.errors import InputError, warn
from meshwright.files import explaining_read_errors
from meshwright.host import cache_folder
from meshwright.source_digest import source_digest

Arrays = list[NDArray[Any]]
T = TypeVar("T")
_SUMS = "checksums.json"
_READ_WHOLE_BYTES = 16 << 20
_COARSEST_CLOCK_SECONDS = 2
_ABANDONED_SECONDS = 3600


def cached_folder(
    kind: str,
    description: object,
    write: Callable[[Path], None],
    open: Callable[[Path], T],
    files: Sequence[Path] = (),
) -> T:
    """Return `open(folder)`, where `write(folder)` has been called now or by an earlier process.

    `write` may depend only on meshwright's code, on the content of `files`, and on what
    `repr(description)` shows. `open` must raise if the folder is damaged.
    """
    before = _signature(files)

    def fill(folder: Path) -> None:
        write(folder)
        if _signature(files) != before:
            raise InputError(
                f"the data at {os.path.commonpath([file.absolute() for file in files])} changed "
                "while it was read. Start again once it is complete."
            )

    digest = hashlib.sha256(repr((source_digest(), before, description)).encode()).hexdigest()
    entry = cache_folder() / "data" / f"{kind}-{digest[:40]}"
    if (found := _if_sound(open, entry)) is not None:
        return found
    with _first_or_after(entry.with_suffix(".lock")):
        if (found := _if_sound(open, entry)) is not None:
            return found
        try:
            _write(entry, fill, open)
            return open(entry)
        except OSError as error:
            cause = f"cannot write to the cache {entry.parent}: {error.strerror or error}"
    remedy = "Set MESHWRIGHT_CACHE to a folder with room."
    warn(f"{cause}. So each rank prepares the data for itself. {remedy}")
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            fill(Path(folder))
            return open(Path(folder))  # What is mapped outlives its name.
    except OSError:
        raise InputError(f"{cause}. {remedy}") from None


def cached(
    kind: str, description: object, build: Callable[[], Arrays], files: Sequence[Path] = ()
) -> Arrays:
    """Like `cached_folder`, for the arrays that `build` returns. They come back read-only."""
    return cached_folder(kind, description, lambda folder: _save(folder, build()), _mapped, files)


def cached_listing(folders: Sequence[Path], kind: str, build: Callable[[], Arrays]) -> Arrays:
    """Like `cached`, for a `build` that reads nothing but the names in these folders."""
    try:
        found = [folder.stat() for folder in folders]
    except OSError:
        return build()  # which explains what is wrong with the folder
    if any(time.time() - each.st_ctime < _COARSEST_CLOCK_SECONDS for each in found):
        return build()  # A change that follows now might leave the folder's times as they are.
    return cached(kind, list(map(_times, folders, found)), build)


def _times(path: Path, stat: os.stat_result) -> object:
    return str(path.absolute()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _signature(files: Sequence[Path]) -> list[object]:
    """A value that changes when a file does. Large files are known by their times, and not read.

    Unlike the time of modification, that of the last change cannot be set back by a copy.
    """
    with explaining_read_errors("the data"):
        found = [file.stat() for file in files]
        if sum(each.st_size for each in found) <= _READ_WHOLE_BYTES:
            return [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files]
    return list(map(_times, files, found))


def _checksums(arrays: Arrays) -> list[list[object]]:
    return [[array.dtype.str, len(array), zlib.crc32(array.data)] for array in arrays]


def _save(folder: Path, arrays: Arrays) -> None:
    for index, array in enumerate(arrays):
        np.save(folder / f"{index}.npy", array, allow_pickle=False)
    (folder / _SUMS).write_text(json.dumps(_checksums(arrays)), encoding="utf-8")


def _mapped(entry: Path) -> Arrays:
    sums = json.loads((entry / _SUMS).read_bytes())
    files = (entry / f"{index}.npy" for index in range(len(sums)))
    arrays = [np.asarray(np.load(file, mmap_mode="r", allow_pickle=False)) for file in files]
    if _checksums(arrays) != sums:
        raise OSError(f"{entry} is damaged")
    return arrays


def _if_sound(open: Callable[[Path], T], entry: Path) -> T | None:
    with suppress(Exception):  # NumPy passes on whatever a damaged header raises in its parser
        return open(entry)
    return None


def _write(entry: Path, write: Callable[[Path], None], open: Callable[[Path], object]) -> None:
    """A sound entry is never replaced, since other hosts may have it mapped."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    for left in entry.parent.glob("*.partial"):  # by a job that was killed
        with suppress(OSError):
            changed = max(path.stat().st_mtime for path in (left, *left.rglob("*")))
            if time.time() - changed > _ABANDONED_SECONDS:
                shutil.rmtree(left)
    with tempfile.TemporaryDirectory(".partial", entry.name, entry.parent) as folder:
        partial = Path(folder, "entry")
        partial.mkdir()
        write(partial)
        if entry.exists() and _if_sound(open, entry) is None:
            shutil.rmtree(entry, ignore_errors=True)
        try:
            os.rename(partial, entry)
        except OSError:
            if _if_sound(open, entry) is None:
                raise


@contextmanager
def _first_or_after(lock: Path) -> Iterator[None]:
    """The first process enters alone, and the others together once it has left.

    Were they to take turns, bad data that is found late would be read by one after another.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # Without locks, more than one process builds the same entry.
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(lock.open("a+b"))
            if not try_lock(file):
                fcntl.flock(file, fcntl.LOCK_SH)
        yield
