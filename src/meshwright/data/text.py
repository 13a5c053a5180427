"""Documents from a text file, a JSON Lines file, or a folder of them."""

import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from meshwright.data.lines import read_lines
from meshwright.errors import InputError, MeshwrightWarning, UnsupportedError

_JSON_LINES = (".jsonl", ".ndjson")
_TAKEN_FROM_FOLDERS = (".txt", ".text", ".md", ".rst", *_JSON_LINES)
_GIVE_TEXT = "Give a text file, a JSON Lines file, or a folder of them."


def read_documents(path: Path, text_key: str = "text") -> Iterator[str]:
    """The documents at `path`: one for each text file, and one for each line of JSON Lines."""
    empty = True
    for file in _find_files(path):
        is_json = file.suffix.lower() in (*_JSON_LINES, ".json")
        for document in _read_json_lines(file, text_key) if is_json else [_read_text(file)]:
            if document.strip():
                empty = False
                yield document
    if empty:
        raise InputError(f"the data at {path} is empty. Give a file or a folder that holds text.")


def _find_files(path: Path) -> list[Path]:
    if os.path.isdir(path):
        return _list_folder(path)
    prefix = str(path).removesuffix(".bin").removesuffix(".idx")
    if os.path.exists(f"{prefix}.idx") and (prefix != str(path) or not os.path.exists(path)):
        raise UnsupportedError(
            f"{prefix} is a .bin/.idx pair, which this version does not read. {_GIVE_TEXT}"
        )
    if not os.path.exists(path):
        raise InputError(f"the data at {path} does not exist. {_GIVE_TEXT}")
    if not os.path.isfile(path):
        raise InputError(f"{path} is a pipe or a device, but every rank reads it. {_GIVE_TEXT}")
    return [path]


def _list_folder(folder: Path) -> list[Path]:
    visible = sorted(
        file
        for file in folder.rglob("*")
        if not file.is_dir() and not any(p.startswith(".") for p in file.relative_to(folder).parts)
    )
    taken = [file for file in visible if file.suffix.lower() in _TAKEN_FROM_FOLDERS]
    left = [file for file in visible if file.suffix.lower() not in _TAKEN_FROM_FOLDERS]
    endings = ", ".join(_TAKEN_FROM_FOLDERS)
    if not taken:
        raise InputError(
            f"the folder {folder} holds no file that ends in {endings}. This version reads text "
            "only, and no token files or DiT features. Give a text file by its own path."
        )
    if left:
        warnings.warn(
            f"{len(left)} of the files in {folder} are left out, such as {left[0].name}. "
            f"Only those that end in {endings} are read.",
            MeshwrightWarning,
            stacklevel=2,
        )
    return taken


def _read_text(file: Path) -> str:
    return "".join(f"{line}\n" for _, line in read_lines(file) if line.strip())


def _read_json_lines(file: Path, key: str) -> Iterator[str]:
    remedy = f'Write one object on each line, such as {{"{key}": "..."}}.'
    for number, line in read_lines(file):
        if not line.strip():
            continue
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
