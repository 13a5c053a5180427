"""Reads text by the rules of version 1 of the run folder, so that such runs keep their tokens.

Blank lines were dropped, every format but JSON Lines was plain text, linked folders were skipped,
and a long document was cut at a line end after each 2**20 characters.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from meshwright.data.text.decoding import Progress, read_lines
from meshwright.data.text.documents import TextFiles, TextPiece
from meshwright.errors import InputError

_JSON_LINES = (".jsonl", ".ndjson")
_TAKEN_FROM_FOLDERS = (".txt", ".text", ".md", ".rst", *_JSON_LINES)
_PIECE_CHARACTERS = 1 << 20


class Version1Files(TextFiles):
    @classmethod
    def at(cls, path: Path, key: str) -> "Version1Files":
        if not path.is_dir():
            return cls([path], key)
        found = (file for file in path.rglob("*") if not file.is_dir())
        visible = (f for f in found if not any(p[0] == "." for p in f.relative_to(path).parts))
        return cls(sorted(file for file in visible if _ending(file) in _TAKEN_FROM_FOLDERS), key)

    def check(self) -> None:
        """The run has read these before."""

    def pieces(self, progress: Progress | None = None) -> Iterator[TextPiece]:
        for file in self.files:
            lines = (line for _, line in read_lines(file, progress) if line.strip())
            if _ending(file) not in (*_JSON_LINES, ".json"):
                yield from _pieces(f"{line}\n" for line in lines)
                continue
            try:
                for text in filter(str.strip, (json.loads(line)[self.key] for line in lines)):
                    is_long = len(text) > _PIECE_CHARACTERS
                    yield from _pieces(text.splitlines(keepends=True) if is_long else [text])
            except (ValueError, LookupError, TypeError, RecursionError):
                raise InputError(
                    f"{file} is not the data that this run began with. Give that, or another --out."
                ) from None


def _ending(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _pieces(lines: Iterable[str]) -> Iterator[TextPiece]:
    held: list[str] = []
    size = 0
    for line in lines:
        if size > _PIECE_CHARACTERS:
            yield TextPiece("".join(held), is_last=False)
            held, size = [], 0
        held.append(line)
        size += len(line)
    if held:
        yield TextPiece("".join(held))
