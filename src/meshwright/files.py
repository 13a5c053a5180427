"""Atomic file writes, and one-line messages for files that cannot be read or written.

This module does not load torch.
"""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from meshwright.errors import CheckpointError, InputError


@contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing. Its bytes have reached the disk when the block ends."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path, suffix: str = ".partial") -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` if the block ends without an error.

    A reader sees the old content or the new, whenever the process dies. Processes that may write
    the same `path` at once each need a `suffix` of their own.
    """
    partial = path.parent / f"{path.name}{suffix}"
    try:
        yield partial
        os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def replace_file(path: Path, data: bytes) -> None:
    """Replace `path` atomically, in a way that also survives a loss of power."""
    with replacing(path) as partial, durable(partial) as file:
        file.write(data)
    with suppress(OSError):  # not every file system can flush a folder
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def explaining_read_errors(
    path: object, remedy: str = "Check the path and its permissions."
) -> Iterator[None]:
    """Turn an `OSError` into an `InputError` that names the file, by default `path`."""
    try:
        yield
    except OSError as error:
        name = os.fsdecode(error.filename) if error.filename else path
        raise InputError(f"cannot read {name}: {error.strerror or error}. {remedy}") from error


@contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError` that names the folder and a remedy."""
    try:
        yield
    except OSError as error:
        is_path = error.errno in (errno.EEXIST, errno.ENOTDIR, errno.EACCES, errno.EROFS)
        remedy = "Give another folder." if is_path else "Free some space, or give another folder."
        raise CheckpointError(
            f"cannot write to {folder}: {error.strerror or error}. {remedy}"
        ) from error


def write_cache_file(path: Path, text: str) -> None:
    """Whole or not at all. A cache that cannot be written only costs time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, f".{uuid.uuid4().hex}") as partial:
            partial.write_text(text)
