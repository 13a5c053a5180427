"""Arrays that one process builds on disk, and that all others map into memory.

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
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshwright.errors import InputError, MeshwrightWarning
from meshwright.host import cache_folder

Arrays = list[NDArray[Any]]
_SUMS = "checksums.json"
_READ_WHOLE_BYTES = 16 << 20
_COARSEST_CLOCK_SECONDS = 2


def cached(kind: str, description: object, build: Callable[[], Arrays]) -> Arrays:
    """What `build` gives, read-only. The `repr` of `description` stands for all its inputs."""
    digest = hashlib.sha256(repr((_code_version(), description)).encode()).hexdigest()
    entry = cache_folder() / "data" / f"{kind}-{digest[:40]}"
    if found := _mapped(entry):
        return found
    with _first_or_after(entry.with_suffix(".lock")):
        if found := _mapped(entry):
            return found
        arrays = build()
        try:
            _write(entry, arrays)
        except OSError as error:
            warnings.warn(
                f"cannot write to the cache {entry.parent}: {error.strerror or error}. So each "
                "rank prepares the data in its own memory. Set MESHWRIGHT_CACHE to a folder with "
                "room.",
                MeshwrightWarning,
                stacklevel=1,
            )
    return _mapped(entry) or arrays


def cached_from(
    files: Sequence[Path], kind: str, description: object, build: Callable[[], Arrays]
) -> Arrays:
    """As `cached`, for a `build` that also reads these files."""
    try:
        before = _signature(files)
    except OSError:
        return build()  # which explains what is wrong with the file

    def unless_changed() -> Arrays:
        arrays = build()
        if _signature(files) != before:
            raise InputError(
                f"the data at {os.path.commonpath([file.absolute() for file in files])} changed "
                "while it was read. Start again once it is complete."
            )
        return arrays

    return cached(kind, (before, description), unless_changed)


def cached_listing(folders: Sequence[Path], kind: str, build: Callable[[], Arrays]) -> Arrays:
    """As `cached`, for a `build` that reads nothing but the names in these folders."""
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
    """It changes when a file does. Large ones are known by their times, so as not to be read.

    Unlike the time of modification, that of the last change cannot be set back by a copy.
    """
    found = [file.stat() for file in files]
    if sum(each.st_size for each in found) <= _READ_WHOLE_BYTES:
        return [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files]
    return list(map(_times, files, found))


@cache
def _code_version() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _checksums(arrays: Arrays) -> list[list[object]]:
    return [[array.dtype.str, len(array), zlib.crc32(array.data)] for array in arrays]


def _mapped(entry: Path) -> Arrays | None:
    with suppress(Exception):  # NumPy passes on whatever a damaged header raises in its parser
        sums = json.loads((entry / _SUMS).read_bytes())
        files = (entry / f"{index}.npy" for index in range(len(sums)))
        arrays = [np.asarray(np.load(file, mmap_mode="r", allow_pickle=False)) for file in files]
        if _checksums(arrays) == sums:
            return arrays
    return None


def _write(entry: Path, arrays: Arrays) -> None:
    """A sound entry is never replaced, since other hosts may have it mapped."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", entry.name, entry.parent) as folder:
        partial = Path(folder, "entry")
        partial.mkdir()
        for index, array in enumerate(arrays):
            np.save(partial / f"{index}.npy", array, allow_pickle=False)
        (partial / _SUMS).write_text(json.dumps(_checksums(arrays)), encoding="utf-8")
        if entry.exists() and not _mapped(entry):
            shutil.rmtree(entry, ignore_errors=True)
        try:
            os.rename(partial, entry)
        except OSError:
            if not _mapped(entry):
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
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                fcntl.flock(file, fcntl.LOCK_SH)
        yield
