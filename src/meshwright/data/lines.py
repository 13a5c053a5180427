"""The one place where bytes become text, whichever editor or system saved the file."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from meshwright.errors import InputError

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" leaves of a bad byte
_REMEDY = "Save it as plain UTF-8 text, or unpack it if it is compressed."


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number from 1, without byte-order marks and line ends."""
    try:
        with path.open("rb") as raw:
            head = raw.read(4)
        encoding = next((e for marks, e in _ENCODINGS.items() if head.startswith(marks)), "utf-8")
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                if "\0" in line:
                    raise InputError(f"{path}, line {number}, holds a NUL byte. {_REMEDY}")
                if _UNDECODED.search(line):
                    raise InputError(f"{path}, line {number}, is not UTF-8 text. {_REMEDY}")
                # Files joined with `cat` have a mark at the start of later lines too.
                yield number, line.removesuffix("\n").lstrip("\ufeff")
    except UnicodeError as error:
        raise InputError(f"{path} is not valid {encoding.upper()} text. {_REMEDY}") from error
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error
