"""The table of data formats, and how a file's format is told from its name and its content.

To add a format, write a `RecordReader` in `records.py` and give it a row in `FORMATS`.
"""

import csv
import re
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from meshwright.data.text import records
from meshwright.data.text.decoding import COMPRESSED, opened, read_chunks
from meshwright.data.text.records import IF_TEXT, SEPARATORS
from meshwright.errors import InputError


class Format(NamedTuple):
    """How to recognise and read one format.

    Attributes:
        reader: Gives its records. Plain text has none: a file is one document.
        magic: The bytes with which its files begin. A format without any is known by its
            `endings`, or named with `--data-format`.
    """

    endings: tuple[str, ...]
    reader: records.RecordReader | None
    magic: tuple[bytes, ...] = ()


FORMATS = {
    "text": Format((".txt", ".text", ".md", ".rst"), None),
    "json": Format((".jsonl", ".ndjson", ".jsonlines", ".jl", ".json"), records.read_json),
    "csv": Format((".csv",), partial(records.read_table, ",", csv.QUOTE_MINIMAL)),
    "tsv": Format((".tsv", ".tab"), partial(records.read_table, "\t", csv.QUOTE_MINIMAL)),
    "unquoted-tsv": Format((), partial(records.read_table, "\t", csv.QUOTE_NONE)),
    "parquet": Format(
        (".parquet", ".parq", ".pq"),
        partial(records.read_columnar, "Parquet", records.parquet_batches),
        (b"PAR1\x15",),
    ),
    "arrow": Format(
        (".arrow", ".arrows", ".feather"),
        partial(records.read_columnar, "Arrow", records.arrow_batches),
        (b"ARROW1\0\0", b"\xff" * 4),
    ),
}
ENDINGS = {ending: name for name, each in FORMATS.items() for ending in each.endings}
TextFormat: Any = Literal[tuple(name for name, each in FORMATS.items() if not each.magic)]
"""The values of `--data-format`."""
FORMAT_HELP = f"One of {', '.join(get_args(TextFormat))}. Default: as each name says."
KINDS_OF_FILE = ", ".join(dict.fromkeys(ENDINGS.values()))
"""The formats in words, for help and for errors."""

_REFUSED = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    rb"(?s).{257}ustar(\x0000|  \x00)": "a tar archive. Unpack it, and give the folder",
    rb"%PDF-\d": "a PDF. Extract its text first",
    rb"version https://git-lfs": "a pointer of Git LFS, and not the data. Run `git lfs pull`",
}
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"(\\.|[^"\\\n])*+"\s*[,\]]')
_LONGEST_HEADER = 1000
_NAME = r' *"?[^\W\d][\w.-]*"? *'
_HEADER = re.compile(rf"\s*({_NAME})?(?P<between>[{SEPARATORS}]){_NAME}((?P=between){_NAME})*\n")


def endings_of(file: Path) -> list[str]:
    """The file's suffixes in lower case, without those of compression."""
    return [ending for ending in map(str.lower, file.suffixes) if ending not in COMPRESSED]


def named_format(file: Path) -> str | None:
    """`a.jsonl.txt` and `a.jsonl.0001` are JSON, and `a.json.md` is text."""
    endings = endings_of(file)
    is_added = len(endings) > 1 and (endings[-1] == ".txt" or endings[-1][1:].isdecimal())
    found = (ENDINGS.get(ending) for ending in endings[-1 - is_added :])
    return next(filter(None, found), None)


def format_of(file: Path, key: str, given: TextFormat | None) -> str:
    """The name of the file's row in `FORMATS`. `key` names the column that holds the text.

    Magic bytes decide first, then `given`, the file's name, and last how its text begins.
    """
    with opened(file) as data:
        head = data.peek()
    for magic, what in _REFUSED.items():
        if re.match(magic, head):
            raise InputError(f"{file} is {what}.")
    if found := next((name for name, each in FORMATS.items() if head.startswith(each.magic)), None):
        return found
    named = named_format(file)
    if given is not None or named not in (None, "text"):
        return given or named or "text"
    with closing(read_chunks(file)) as chunks:
        sniffed = _sniffed_format(next(chunks, ""), key)
    if named == "text" and sniffed != "text":
        ending = ".jsonl" if sniffed == "json" else f".{sniffed}"
        raise InputError(
            f"{file} is named as plain text, but it begins like {sniffed.upper()}. End its name "
            f"in {ending}, or give --data-format {sniffed}. {IF_TEXT}"
        )
    return sniffed


def _sniffed_format(start: str, key: str) -> str:
    """Guess from the start of a text. It is stricter than the readers, to leave prose alone."""
    if _JSON.match(start):
        return "json"
    first = start.lstrip().partition("\n")[0]
    first = first if len(first) < _LONGEST_HEADER else ""
    # A header of any names, if one cell is the key. In prose, a space follows the comma.
    cell = rf'(^|[{SEPARATORS}])"?(?i:{re.escape(key)})"?([{SEPARATORS}](?! )|$)'
    is_labelled = re.search(cell, first) and re.search(f"[{SEPARATORS}]", first)
    if is_labelled or re.fullmatch(f'"?{re.escape(key)}"?|sep=.', first):
        return "tsv" if "\t" in first else "csv"
    # A header of identifiers, if the key is among them or the next rows have its separator.
    if header := _HEADER.match(start):
        between, rows = header["between"], start[header.end() :].split("\n")[:-1]
        names = [name.strip('" \n').lower() for name in header[0].split(between)]
        is_regular = len(rows) > 1 and all(between in row for row in rows[:5])
        if key.lower() in names or (is_regular and " " not in header[0]):
            return "tsv" if between == "\t" else "csv"
    return "text"
