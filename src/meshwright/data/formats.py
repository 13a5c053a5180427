"""Which format a data file has. Its name and its content must not contradict each other."""

import re
from contextlib import closing
from pathlib import Path
from typing import Literal

from meshwright.data.lines import COMPRESSED, opened, read_chunks
from meshwright.errors import InputError

TextFormat = Literal["text", "json", "csv", "tsv", "unquoted-tsv"]
"""What a user can say of a file that holds text."""
Format = Literal[TextFormat, "parquet", "arrow"]

ENDINGS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl", ".json"), "json"),
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
}
SEPARATORS = ",\t;|"
IF_TEXT = "If the file is plain text, give --data-format text."

_BINARY: dict[bytes, Format] = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\xff" * 4: "arrow",
}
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
    """In lower case, less those of compression."""
    return [ending for ending in map(str.lower, file.suffixes) if ending not in COMPRESSED]


def named_format(file: Path) -> Format | None:
    """`a.jsonl.txt` and `a.jsonl.0001` are JSON, and `a.json.md` is text."""
    endings = endings_of(file)
    is_added = len(endings) > 1 and (endings[-1] == ".txt" or endings[-1][1:].isdecimal())
    found = (ENDINGS.get(ending) for ending in endings[-1 - is_added :])
    return next(filter(None, found), None)


def format_of(file: Path, key: str, given: TextFormat | None) -> Format:
    """`key` names the column that holds the text."""
    with opened(file) as data:
        head = data.peek()
    for magic, what in _REFUSED.items():
        if re.match(magic, head):
            raise InputError(f"{file} is {what}.")
    if found := next((kind for magic, kind in _BINARY.items() if head.startswith(magic)), None):
        return found
    named = named_format(file)
    if given is not None or named not in (None, "text"):
        return given or named or "text"
    with closing(read_chunks(file)) as chunks:
        seeming = _seeming_format(next(chunks, ""), key)
    if named == "text" and seeming != "text":
        ending = ".jsonl" if seeming == "json" else f".{seeming}"
        raise InputError(
            f"{file} is named as plain text, but it begins like {seeming.upper()}. End its name "
            f"in {ending}, or give --data-format {seeming}. {IF_TEXT}"
        )
    return seeming


def _seeming_format(start: str, key: str) -> Format:
    if _JSON.match(start):
        return "json"
    first = start.lstrip().partition("\n")[0]
    first = first if len(first) < _LONGEST_HEADER else ""
    cell = rf'(^|[{SEPARATORS}])"?(?i:{re.escape(key)})"?([{SEPARATORS}](?! )|$)'
    is_labelled = re.search(cell, first) and re.search(f"[{SEPARATORS}]", first)
    if is_labelled or re.fullmatch(f'"?{re.escape(key)}"?|sep=.', first):
        return "tsv" if "\t" in first else "csv"
    if header := _HEADER.match(start):
        between, rows = header["between"], start[header.end() :].split("\n")[:-1]
        names = [name.strip('" \n').lower() for name in header[0].split(between)]
        is_regular = len(rows) > 1 and all(between in row for row in rows[:5])
        if key.lower() in names or (is_regular and " " not in header[0]):
            return "tsv" if between == "\t" else "csv"
    return "text"
