"""Finds the layout of a file of fine-tuning data, and reads its rows in any of our formats."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.data.chat.layouts import Example, Layout
from meshwright.data.chat.messages import RowError
from meshwright.data.text.decoding import Progress
from meshwright.data.text.folders import find_files
from meshwright.data.text.formats import FORMATS, TextFormat, format_of
from meshwright.data.text.hub import hub_dataset
from meshwright.data.text.records import MissingColumnError, read_columns
from meshwright.errors import InputError, MeshwrightWarning


class Place(NamedTuple):
    file: Path
    row: str

    def __str__(self) -> str:
        return f"{self.file}, {self.row},"

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise InputError(f"{self} {error}") from None


def has_columns(path: Path | None, given: TextFormat | None, *choices: Sequence[str]) -> bool:
    """Whether the first row of the data has all columns of some choice.

    Data that cannot be read has none. Its fault is reported when a task opens it.
    """
    if path is None:
        return False
    if dataset := hub_dataset(path):
        return any(map({*map(str.lower, dataset.columns())}.issuperset, choices))
    with suppress(InputError), warnings.catch_warnings(action="ignore", category=MeshwrightWarning):
        file = find_files(path, any_name=given is not None)[0]
        for columns in choices:
            with suppress(MissingColumnError):
                return _has_first_row(file, given, columns)
    return False


def _has_first_row(file: Path, given: TextFormat | None, columns: Sequence[str]) -> bool:
    reader = FORMATS[format_of(file, columns[0], given)].reader
    # A string in a JSON file reads as a row of any one column, so ask for more than one.
    return reader is not None and any(read_columns(file, reader, [*columns, *columns]))


def layout_of(file: Path, given: TextFormat | None, layouts: Sequence[Layout]) -> Layout:
    faults: list[str] = []
    for layout in layouts:
        try:
            if _has_first_row(file, given, layout.columns):
                return layout
            faults.insert(0, f"{file} has no rows with columns.")
        except MissingColumnError as error:
            faults.append(str(error))
    fault = faults[0]
    raise InputError(f"{fault} This task reads {', or '.join(map(str, layouts))}.")


def read_examples(
    files: Sequence[Path],
    given: TextFormat | None,
    layouts: Sequence[Layout],
    as_turns: bool,
    progress: Progress | None = None,
) -> Iterator[tuple[Place, Example]]:
    """Each file may have a layout of its own. With `as_turns`, plain text becomes messages."""
    kinds = set()
    for file, layout in [(file, layout_of(file, given, layouts)) for file in files]:
        kind = FORMATS[format_of(file, layout.columns[0], given)]
        assert kind.reader is not None
        names = (*layout.columns, *layout.optional)
        rows = read_columns(file, kind.reader, layout.columns, progress, layout.optional)
        try:
            for row, values in rows:
                values = _without_nulls(values) if kind.magic else values
                values = [None if each != each else each for each in values]  # NaN is pandas' null.
                with (place := Place(file, row)).naming_faults():
                    example = layout.read(dict(zip(names, values)), as_turns)
                kinds.add(type(example[0]))
                if len(kinds) > 1:
                    raise InputError(
                        f"{place} and the rows before it are not alike: some are plain text, and "
                        "some are conversations, or have a system message, tools or images. To "
                        "make conversations of all, give --chat-template default."
                    )
                yield place, example
        except MissingColumnError as error:
            raise InputError(f"{error} Give every row {layout}, as the first has.") from None


def _without_nulls(value: Any) -> Any:
    """Parquet and Arrow give each object all the keys that any object in its column has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
