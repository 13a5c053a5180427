"""Finds the token files that `--data` names: a prefix, a folder of them, or a weighted blend."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from meshwright.data.text.hub import hub_dataset
from meshwright.data.tokens.files import PAIRS, files_of
from meshwright.errors import InputError

_ENDINGS = tuple(ending for pair in PAIRS for ending in pair)


class TokenSource(NamedTuple):
    """`weight` is None for a file that stands alone."""

    prefix: Path
    weight: float | None


def find_sources(path: Path) -> list[TokenSource]:
    """The list is empty where `path` is something else, such as text."""
    if os.path.isdir(path):
        return _in_folder(path)
    if (prefix := _prefix_of(path)) != path and os.path.exists(path):
        return [TokenSource(prefix, None)]
    if os.path.exists(path):
        return []
    if files_of(path):
        return [TokenSource(path, None)]
    return _blend(str(path).split())


def absolute(path: Path) -> Path:
    """Rewrite a path or a blend so that it names the same data from any working directory."""
    if hub_dataset(path):
        return path
    if os.path.exists(path) or not (blend := _blend(str(path).split())):
        return path.absolute()
    words = [f"{weight!r} {prefix.absolute()}" for prefix, weight in blend]
    return Path(" ".join(words)) if all(len(word.split()) == 2 for word in words) else path


def _prefix_of(path: Path) -> Path:
    ending = next((e for e in _ENDINGS if path.name.lower().endswith(e) and path.name != e), "")
    return path.with_name(path.name[: -len(ending)]) if ending else path


def _in_folder(folder: Path) -> list[TokenSource]:
    files = [path for path in folder.iterdir() if not path.name.startswith(".")]
    if not any(file.name.lower().endswith(index) for file in files for _, index in PAIRS):
        return []
    prefixes = sorted({_prefix_of(file) for file in files if _prefix_of(file) != file})
    return [TokenSource(prefix, 1.0 if len(prefixes) > 1 else None) for prefix in prefixes]


def _blend(words: list[str]) -> list[TokenSource]:
    if len(words) < 2 or math.isnan(_number(words[0])):
        return []
    weights = list(map(_number, words[::2]))
    if len(words) % 2 or not all(0 < weight < math.inf for weight in weights):
        raise InputError(
            f'cannot read the blend "{" ".join(words)}". Write a weight above 0 before each '
            'prefix, such as "0.7 data/a 0.3 data/b".'
        )
    prefixes = (_prefix_of(Path(os.path.expanduser(word))) for word in words[1::2])
    return list(map(TokenSource, prefixes, weights))


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan
