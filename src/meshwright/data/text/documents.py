"""Streams the documents of some files, in pieces that are small enough for a tokenizer."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from meshwright.data.text.decoding import Progress, read_chunks
from meshwright.data.text.formats import FORMATS, TextFormat, format_of
from meshwright.data.text.records import read_column
from meshwright.errors import InputError
from meshwright.progress import reading_bar

PIECE_CHARACTERS = 1 << 14
"""A tokenizer's working memory is many times its input, and each piece goes to one thread."""

_CONTEXT_CHARACTERS = 64
_CUTS = tuple(map(re.compile, (r"(?s).*\w(?= \w)", r"(?s).*\S\n(?=\S)", r"(?s).*[^\w\s](?=\w)")))
"""Where tokenizers end a token, the surest first."""


class TextPiece(NamedTuple):
    """A document, or a part of a long one. `context` is the end of the part before it."""

    text: str
    is_last: bool = True
    context: str = ""


class TextFiles(NamedTuple):
    """A file of plain text is one document. In any other, each record's `key` is one."""

    files: Sequence[Path]
    key: str = "text"
    format: TextFormat | None = None

    def pieces(self, progress: Progress | None = None) -> Iterator[TextPiece]:
        documents = (each for file in self.files for each in self._documents(file, progress))
        pieces = chain.from_iterable(map(in_pieces, documents))
        if (first := next(pieces, None)) is None:
            where = os.path.commonpath([file.absolute() for file in self.files])
            raise InputError(f"the data at {where} is empty. Give a file or a folder of text.")
        return chain([first], pieces)

    @contextmanager
    def with_progress(self, task: str) -> Iterator[Iterator[TextPiece]]:
        """Give the pieces, and show a progress bar named `task` while they are read."""
        self.check()
        with reading_bar(task, self.files) as advance:
            yield self.pieces(advance)

    def check(self) -> None:
        """Read the start of each file, so that hours of work do not end at a wrong one."""
        for file in self.files[1:]:  # The first is read at once, and is not unpacked twice.
            next(self._documents(file, None), None)

    def _documents(self, file: Path, progress: Progress | None) -> Iterator[Iterable[str]]:
        if reader := FORMATS[format_of(file, self.key, self.format)].reader:
            yield from ([text] for text in read_column(file, reader, self.key, progress))
        elif any(map(str.strip, read_chunks(file))):
            yield _with_last_line_end(read_chunks(file, progress))


def _with_last_line_end(chunks: Iterable[str]) -> Iterator[str]:
    chunk = ""
    for chunk in filter(None, chunks):
        yield chunk
    yield "" if chunk.endswith("\n") else "\n"


def in_pieces(chunks: Iterable[str]) -> Iterator[TextPiece]:
    """Cut one document into pieces. The cuts do not depend on the `chunks` in which it comes."""
    text = context = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > PIECE_CHARACTERS:
            window = text[start : start + PIECE_CHARACTERS]
            found = (cut.match(window, len(window) // 2) for cut in _CUTS)
            piece = window[: next((match.end() for match in found if match), None)]
            yield TextPiece(piece, False, context)
            start, context = start + len(piece), piece[-_CONTEXT_CHARACTERS:]
        text = text[start:]
    yield TextPiece(text, True, context)
