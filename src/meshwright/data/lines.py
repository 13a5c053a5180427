"""The one place where bytes become text, whichever editor or system saved the file."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from meshwright.errors import InputError

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_GZIP = b"\x1f\x8b"
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" leaves of a bad byte
_REMEDY = "Save it as UTF-8 text, plain or in gzip."
_LINES_BETWEEN_REPORTS = 256

Progress = Callable[[int], object]
"""Is told how many more bytes have been read from the disk."""


def read_lines(path: Path, progress: Progress | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number from 1, without byte-order marks and line ends."""
    number = reported = 0
    try:
        with path.open("rb") as raw:
            data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
            head = data.peek(4)
            marked = (name for marks, name in _ENCODINGS.items() if head.startswith(marks))
            encoding = next(marked, "utf-8")
            with io.TextIOWrapper(data, encoding, "surrogateescape") as file:
                for number, line in enumerate(file, start=1):
                    if "\0" in line:
                        raise InputError(f"{path}, line {number}, holds a NUL byte. {_REMEDY}")
                    if _UNDECODED.search(line):
                        raise InputError(f"{path}, line {number}, is not UTF-8 text. {_REMEDY}")
                    if progress and number % _LINES_BETWEEN_REPORTS == 0:
                        progress(raw.tell() - reported)
                        reported = raw.tell()
                    # Files joined with `cat` have a mark at the start of later lines too.
                    yield number, line.removesuffix("\n").lstrip("\ufeff")
                if progress:
                    progress(raw.tell() - reported)
    except UnicodeError as error:
        raise InputError(f"{path} is not valid {encoding.upper()} text. {_REMEDY}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(
            f"{path} is cut short or damaged after line {number}. Copy it again."
        ) from error
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error


def read_text(path: Path) -> str:
    return "".join(f"{line}\n" for _, line in read_lines(path))
