"""Finds the data files below a path, leaving out a dataset's card and its held-out splits."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from meshwright.data.text.decoding import COMPRESSED
from meshwright.data.text.formats import ENDINGS, KINDS_OF_FILE, endings_of, named_format
from meshwright.data.text.hub import hub_dataset
from meshwright.errors import InputError, warn
from meshwright.files import explaining_read_errors

_GIVE_DATA = f"Give a file ({KINDS_OF_FILE}), the prefix of a .bin/.idx pair, or a folder."
_BOOKKEEPING = re.compile(
    r"(dataset_(infos?|dict)|dataset-metadata|state|config)\.json|cache-\w+\.arrow|.*\.lock"
    r"|_success|_(common_)?metadata|thumbs\.db|desktop\.ini|~\$.*"
)
_ABOUT = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)\b"
    r"|(readme_\w+|licen[cs]e_[a-z]+|contributing|code_of_conduct|datasheet|data(set)?[-_]?card"
    r"|requirements|checksums?|(md5|sha\d+)sums?)\.(md|rst|txt)$"
)
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)")
_PROSE = (".md", ".rst")
_TRAIN, _HELD_OUT = (
    re.compile(rf"(^|[-._ \d/])({words})[-._ \d/]")
    for words in ("train|training", "validation|valid|val|dev|test|testing|eval|evaluation")
)


def find_files(path: Path, any_name: bool = False) -> list[Path]:
    """With `any_name`, a file's name need not say which format it has."""
    if os.path.isdir(path):
        return _data_in(path, any_name)
    if dataset := hub_dataset(path):
        return dataset.files()
    if not os.path.exists(path):
        raise InputError(f"the data at {path} does not exist. {_GIVE_DATA}")
    if not os.path.isfile(path):
        raise InputError(f"{path} is a pipe or a device. Save what it gives to a file.")
    return [path]


def _data_in(folder: Path, any_name: bool) -> list[Path]:
    files = [f for f in _walk(folder) if not _BOOKKEEPING.fullmatch(f.name.lower())]
    known = [file for file in files if any_name or _is_named_as_data(file)]
    data = [file for file in known if not _ABOUT.match(file.name.lower())]
    if not data:
        raise InputError(
            f"the folder {folder} holds no file of data that ends in {', '.join(ENDINGS)} or .idx. "
            "Give a file by its own path, or say what all are with --data-format."
        )
    if all(set(endings_of(file)[-1:]).intersection(_PROSE) for file in data):
        data = known  # A manual's README is a part of it.
    _left_out(folder, files, data, "A README, and a file whose name gives no format, is no data.")
    _refuse_copies(data)
    return _training_split(folder, data)


def _is_named_as_data(file: Path) -> bool:
    return bool(named_format(file)) or (file.suffix.lower() in COMPRESSED and not endings_of(file))


def _walk(folder: Path) -> Iterator[Path]:
    """In name order, with numbers by value. Links are followed, and no folder is entered twice."""

    def by_value(name: str) -> list[object]:
        parts = re.split(r"(\d+)", name)
        return [(int(part), part) if index % 2 else part for index, part in enumerate(parts)]

    def below(parent: Path) -> Iterator[Path]:
        entered.add(parent.resolve())
        with explaining_read_errors(parent):
            names = sorted(os.listdir(parent), key=by_value)
        for path in (parent / name for name in names if not name.startswith((".", "__MACOSX"))):
            if path.is_file():
                yield path
            elif not path.exists():
                raise InputError(f"{path} is a link to nothing. Restore its target, or remove it.")
            elif path.is_dir() and path.resolve() not in entered:
                yield from below(path)

    entered: set[Path] = set()
    return below(folder)


def _refuse_copies(files: Sequence[Path]) -> None:
    """Refuse `a.jsonl` beside `a.jsonl.gz` or `a.parquet`: held-out text would be trained on."""
    first: dict[object, Path] = {}
    shards: dict[object, tuple[Path, str]] = {}
    for file in files:
        bare = file.with_suffix("") if file.suffix.lower() in COMPRESSED else file
        is_table = ENDINGS.get(bare.suffix.lower(), "text") != "text"
        other = first.setdefault((bare.with_suffix(""),) if is_table else bare, file)
        if shard := _SHARD.match(file.name):  # A save with another number leaves the old shards.
            begun, count = shards.setdefault((file.parent, shard[1]), (file, shard[2]))
            other = other if count == shard[2] else begun
        if other != file:
            raise InputError(
                f"{other} and {file.name} seem to be the same data twice. Give one by its own "
                "path, or move or rename one."
            )


def _training_split(folder: Path, files: list[Path]) -> list[Path]:
    """Splits are known by the names that `datasets` knows them by."""
    names = {file: file.relative_to(folder).as_posix().lower() for file in files}
    is_saved = (folder / "dataset_dict.json").exists()
    held_out = {file for file, name in names.items() if _HELD_OUT.search(name)}
    training = {file for file, name in names.items() if _TRAIN.search(name)} - held_out
    if not training:
        return files
    taken = [file for file in files if (file in training if is_saved else file not in held_out)]
    _left_out(folder, files, taken, "Of several splits, only the training split is read.")
    return taken


def _left_out(folder: Path, files: Sequence[Path], taken: Sequence[Path], reason: str) -> None:
    if left := sorted({*files}.difference(taken)):
        warn(
            f"{len(left)} of the files in {folder} are left out, such as "
            f"{left[0].relative_to(folder)}. {reason}"
        )
