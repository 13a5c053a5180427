"""Decompresses and decodes text files, whichever editor, system or compressor saved them."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.files import explaining_read_errors

COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
LONGEST_RECORD = 64_000_000
"""The most characters in a line of JSON or a table's cell, which are held in memory whole."""
CHUNK_CHARACTERS = 1 << 16

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_UNDECODED = re.compile("[\0\udc80-\udcff]")  # what "surrogateescape" leaves of a bad byte
_MARKS = re.compile("^\ufeff+", re.MULTILINE)  # Files joined with `cat` have some in later lines.
_REMEDY = "Save it as UTF-8 text."
_LONGEST_CONFIG = 4_000_000

Progress = Callable[[int], object]
"""A callback that is told how many more bytes have been read from the disk."""


def _by_pyarrow(codec: str, file: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, codec)


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": partial(_by_pyarrow, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_by_pyarrow, "lz4"),
}


class _Reporting(io.FileIO):
    progress: Progress | None = None

    def readinto(self, buffer: Any) -> Any:
        count = super().readinto(buffer)
        if self.progress is not None:
            self.progress(count or 0)
        return count


@contextmanager
def opened(path: Path, progress: Progress | None = None) -> Iterator[Any]:
    """The file's bytes, decompressed. What goes wrong while they are read is an `InputError`."""
    with explaining_read_errors(path), _Reporting(path) as raw:
        raw.progress, file = progress, io.BufferedReader(raw, CHUNK_CHARACTERS)
        found = (make for magic, make in _DECOMPRESSORS.items() if re.match(magic, file.peek()))
        try:
            make = next(found, None)
            yield file if make is None else io.BufferedReader(make(file), CHUNK_CHARACTERS)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "strerror", None):  # from the system, and not from a decompressor
                raise
            raise InputError(f"{path} is cut short or damaged. Copy it again.") from error


def read_chunks(path: Path, progress: Progress | None = None) -> Generator[str, None, None]:
    """The text, a little at a time, with "\\n" for every line end and no byte-order marks."""
    with opened(path, progress) as data:
        marked = (name for marks, name in _ENCODINGS.items() if data.peek().startswith(marks))
        encoding, line = next(marked, "utf-8"), 1
        file = io.TextIOWrapper(data, encoding, "surrogateescape")
        try:
            while chunk := file.read(CHUNK_CHARACTERS) + file.readline(CHUNK_CHARACTERS):
                if bad := _UNDECODED.search(chunk):
                    fault = "holds a NUL byte" if bad[0] == "\0" else "is not UTF-8 text"
                    line += chunk.count("\n", 0, bad.start())
                    raise InputError(f"{path}, line {line}, {fault}. {_REMEDY}")
                line += chunk.count("\n")
                yield _MARKS.sub("", chunk) if "\ufeff" in chunk else chunk
        except UnicodeError as error:
            raise InputError(f"{path} is not valid {encoding.upper()} text. {_REMEDY}") from error


def read_lines(path: Path, progress: Progress | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number from 1, and without its end."""
    number, begun = 0, list[str]()
    for chunk in read_chunks(path, progress):
        *lines, rest = chunk.split("\n")
        if lines:
            lines[0], begun = "".join([*begun, lines[0]]), []
        yield from enumerate(lines, number + 1)
        number += len(lines)
        begun.append(rest)
        if sum(map(len, begun)) > LONGEST_RECORD:
            raise too_long(f"{path}, line {number + 1},")
    if any(begun):
        yield number + 1, "".join(begun)


def too_long(place: str) -> InputError:
    return InputError(
        f"{place} has over {LONGEST_RECORD:,} characters. Divide it, or save that document as a "
        "plain text file, which may have any length."
    )


def read_text(path: Path) -> str:
    """Read a config file whole. One that is too long to be a config is refused."""
    text = ""
    for chunk in read_chunks(path):
        if len(text := text + chunk) > _LONGEST_CONFIG:
            raise InputError(
                f"{path} has over {_LONGEST_CONFIG:,} characters, so it is no config. "
                "If it is the data, put --data before it."
            )
    return text
