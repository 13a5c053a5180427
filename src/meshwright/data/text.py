"""Documents from a text file, a JSON Lines file, or a folder of them."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from meshwright.data.lines import Progress, read_lines
from meshwright.errors import InputError, MeshwrightWarning

PIECE_CHARACTERS = 1 << 20
"""What a tokenizer is given at once. Its working memory is many times its input."""

_JSON_LINES = (".jsonl", ".ndjson")
_TAKEN_FROM_FOLDERS = (".txt", ".text", ".md", ".rst", *_JSON_LINES)
_GIVE_DATA = "Give text, JSON Lines, the prefix of a .bin/.idx pair, or a folder of them."


class Piece(NamedTuple):
    """A document, or some lines of a long one."""

    text: str
    is_last: bool = True


def read_pieces(
    files: Sequence[Path], text_key: str = "text", progress: Progress | None = None
) -> Iterator[Piece]:
    """A text file is one document, and so is each line of JSON Lines."""
    empty = True
    for file in files:
        lines = ((number, line) for number, line in read_lines(file, progress) if line.strip())
        documents: Iterable[Iterable[str]] = [(f"{line}\n" for _, line in lines)]
        if _ending(file) in (*_JSON_LINES, ".json"):
            texts = _read_json_lines(file, lines, text_key)
            documents = (_in_lines(text) for text in texts if text.strip())
        for document in documents:
            for piece in _pieces(document):
                empty = False
                yield piece
    if empty:
        where = files[0] if len(files) == 1 else os.path.commonpath([f.absolute() for f in files])
        raise InputError(f"the data at {where} is empty. Give a file or a folder that holds text.")


def _in_lines(text: str) -> list[str]:
    return text.splitlines(keepends=True) if len(text) > PIECE_CHARACTERS else [text]


def _pieces(lines: Iterable[str]) -> Iterator[Piece]:
    held: list[str] = []
    size = 0
    for line in lines:
        if size > PIECE_CHARACTERS:
            yield Piece("".join(held), is_last=False)
            held, size = [], 0
        held.append(line)
        size += len(line)
    if held:
        yield Piece("".join(held))


def _ending(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def find_files(path: Path) -> list[Path]:
    if os.path.isdir(path):
        return _list_folder(path)
    if not os.path.exists(path):
        raise InputError(f"the data at {path} does not exist. {_GIVE_DATA}")
    if not os.path.isfile(path):
        raise InputError(f"{path} is a pipe or a device, but every rank reads it. {_GIVE_DATA}")
    return [path]


def _list_folder(folder: Path) -> list[Path]:
    visible = sorted(
        file
        for file in folder.rglob("*")
        if not file.is_dir() and not any(p.startswith(".") for p in file.relative_to(folder).parts)
    )
    taken = [file for file in visible if _ending(file) in _TAKEN_FROM_FOLDERS]
    left = [file for file in visible if _ending(file) not in _TAKEN_FROM_FOLDERS]
    endings = ", ".join(_TAKEN_FROM_FOLDERS)
    if not taken:
        raise InputError(
            f"the folder {folder} holds no file that ends in {endings} or .idx. "
            "Give a text file by its own path."
        )
    if left:
        warnings.warn(
            f"{len(left)} of the files in {folder} are left out, such as {left[0].name}. "
            f"Only those that end in {endings} are read.",
            MeshwrightWarning,
            stacklevel=2,
        )
    return taken


def _read_json_lines(file: Path, lines: Iterable[tuple[int, str]], key: str) -> Iterator[str]:
    remedy = f'Write one object on each line, such as {{"{key}": "..."}}.'
    for number, line in lines:
        place = f"{file}, line {number},"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{place} is not valid JSON ({error.msg}: column {error.colno}). {remedy}"
            ) from error
        if not isinstance(record, dict):
            raise InputError(f"{place} is not a JSON object. {remedy}")
        if key not in record:
            raise InputError(
                f'{place} has no "{key}". Its keys are {json.dumps(list(record))}. '
                "Name the one that holds the text with --set text_key=NAME."
            )
        if not isinstance(text := record[key], str):
            raise InputError(f'{place} has a "{key}" that is not a string. {remedy}')
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{place} holds half of a surrogate pair, {text[error.start]!a}. Remove it."
            ) from error
        yield text
