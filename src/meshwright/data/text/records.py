"""Reads the records of JSON, CSV, TSV, Parquet and Arrow files, holding no file whole.

Each format has a `RecordReader`. `read_columns` and `read_column` pick values from what it gives.
"""

import csv
import io
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from meshwright.data.text import decoding
from meshwright.data.text.decoding import Progress, opened, read_chunks, read_lines, too_long
from meshwright.errors import InputError

Records = Iterator[tuple[str, Mapping[str, Any]]]
"""Each record with its place in the file, such as `("line 3", {"text": "some text"})`."""
RecordReader = Callable[[Path, Sequence[str], Progress | None, Sequence[str]], Records]
"""Reads a file, given the columns that it must have, and last those that it may have.

It may leave out all others.
"""

SEPARATORS = ",\t;|"
IF_TEXT = "If the file is plain text, give --data-format text."
_TOO_DEEP = "it is nested too deeply"
_LINES_ABOVE_A_HEADER = 20
_BATCH_BYTES = 1 << 22


class MissingColumnError(InputError):
    """A file or a record lacks a column, or has it twice. The caller knows the remedy."""


def read_columns(
    file: Path,
    reader: RecordReader,
    keys: Sequence[str],
    progress: Progress | None = None,
    optional: Sequence[str] = (),
) -> Iterator[tuple[str, list[Any]]]:
    """The place of each record, and its values for `keys`, be they null, blank or nested.

    Those for `optional` follow, with None for each that the record lacks.
    """
    for place, record in reader(file, keys, progress, optional):
        try:
            values = [record[key] for key in keys]
        except KeyError:
            names = _spelled_in(list(record), keys, f"{file}, {place},")
            values = [record[name] for name in names]
        if optional:
            found = _present(list(record), optional)
            values += [record[found[key]] if key in found else None for key in optional]
        yield place, values


def read_column(
    file: Path, reader: RecordReader, key: str, progress: Progress | None
) -> Iterator[str]:
    """The checked text of each record. One whose text is null or blank is left out.

    So two calls do not line up. For values that belong together, use `read_columns`.
    """
    try:
        yield from _texts(file, key, read_columns(file, reader, [key], progress))
    except MissingColumnError as error:
        raise InputError(f"{error} Name the key of the text with --text-key NAME.") from None


def _texts(file: Path, key: str, rows: Iterable[tuple[str, list[Any]]]) -> Iterator[str]:
    for place, (text,) in rows:
        if not isinstance(text, str | None):
            raise InputError(
                f'{file}, {place}, has a "{key}" that is not a string. Give one document '
                "in each record, or name another key with --text-key NAME."
            )
        if not text or text.isspace():
            continue
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = f"half of a surrogate pair, {text[error.start]!a}"
            raise InputError(f"{file}, {place}, holds {half}. Remove it.") from None
        yield text


def _position(key: str, names: Sequence[str]) -> int | None:
    """The index of the column `key`. Case and spaces count only where they tell names apart."""
    for spelled in str, lambda name: name.strip().lower():
        if len(found := [i for i, name in enumerate(names) if spelled(name) == spelled(key)]) == 1:
            return found[0]
    return None


def _present(names: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """For those of `keys` that are among `names`, the name that stands for each."""
    return {key: names[at] for key in keys if (at := _position(key, names)) is not None}


def _spelled_in(names: Sequence[str], keys: Sequence[str], place: str) -> list[str]:
    """For each of `keys`, the one of `names` that stands for it."""
    positions = [_position(key, names) for key in keys]
    if None in positions:
        raise _lacks(place, keys, names)
    return [names[position] for position in positions if position is not None]


def _lacks(place: str, keys: Sequence[str], names: Sequence[str]) -> MissingColumnError:
    key = next((key for key in keys if _position(key, names) is None), keys[0])
    fault = f'has "{key}" twice' if key in names else f'has no "{key}"'
    shown = json.dumps([name[:40] for name in names[:20]], ensure_ascii=False)
    return MissingColumnError(f"{place} {fault}. Its keys are {shown}.")


def read_json(
    file: Path, keys: Sequence[str], progress: Progress | None, optional: Sequence[str]
) -> Records:
    """The first line tells JSON Lines from an array, or from indented objects."""
    with closing(read_chunks(file)) as chunks:
        first = next(chunks, "").lstrip().partition("\n")[0].rstrip()
    example = json.dumps(dict.fromkeys(keys, "..."), ensure_ascii=False)
    if first == "{" or first.startswith("["):
        values = _streamed_json(file, first != "{", progress)
    else:
        values = _json_lines(file, example, progress)
    for place, value in values:
        if isinstance(value, str) and len(keys) == 1:
            value = {keys[0]: value}
        if not isinstance(value, dict | None):
            raise InputError(
                f"{file}, {place}, is not a JSON object. Give records such as {example}."
            )
        if value:
            yield place, value


def _json_lines(file: Path, example: str, progress: Progress | None) -> Iterator[tuple[str, Any]]:
    for number, line in read_lines(file, progress):
        try:
            value = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            cause = _TOO_DEEP if isinstance(error, RecursionError) else str(error)
            raise InputError(
                f"{file}, line {number}, is not valid JSON ({cause.replace('line 1 ', '')}). Write "
                f"one object on each line, such as {example}. {IF_TEXT}"
            ) from None
        yield f"line {number}", value


def _streamed_json(
    file: Path, is_array: bool, progress: Progress | None
) -> Iterator[tuple[str, Any]]:
    """Read an array, or indented objects in a row. Either may be one line of any length."""
    import ijson

    def events() -> Iterator[tuple[str, Any]]:
        parser = ijson.basic_parse_coro(
            found := ijson.sendable_list(), multiple_values=not is_array
        )
        pending = 0
        for chunk in filter(None, read_chunks(file, progress)):
            parser.send(chunk.encode())
            before = number
            yield from found
            found.clear()
            pending = 0 if number > before else pending + len(chunk)
            if pending > decoding.LONGEST_RECORD:
                raise too_long(f"{file}, record {number + 1},")
        parser.close()

    number = 0
    try:
        for number, value in enumerate(_values_at(events(), is_array), 1):
            yield f"record {number}", value
    except (ijson.JSONError, UnicodeError, RecursionError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{file} is not valid JSON after record {number} ({cause}). Give one array of records, "
            f"or one record on each line. {IF_TEXT}"
        ) from None


def _values_at(events: Iterable[tuple[str, Any]], top: int) -> Iterator[Any]:
    """The values at depth `top`, as `json.loads` gives them. `ijson.items` is quadratic in depth.

    An array is no record, so it is given as soon as it begins, to be refused.
    """
    inside: list[Any] = []
    name = None
    for event, value in events:
        depth = len(inside)
        if event == "map_key":
            name = value
        elif event.startswith("end_"):
            closed = inside.pop()
            if depth == top + 1:
                yield closed
        elif depth > sys.getrecursionlimit():
            raise RecursionError(_TOO_DEEP)
        else:
            if event.startswith("start_"):
                inside.append(value := {} if event == "start_map" else [])
            elif isinstance(value, Decimal):
                value = float(value)
            if depth > top and isinstance(parent := inside[depth - 1], dict):
                parent[name] = value
            elif depth > top:
                parent.append(value)
            elif depth == top and event != "start_map":
                yield value


def read_table(
    usual: str,
    quoting: Any,
    file: Path,
    keys: Sequence[str],
    progress: Progress | None,
    optional: Sequence[str],
) -> Records:
    """This uses Python's reader: pyarrow's takes all that follows an unclosed quote for a cell."""
    csv.field_size_limit(decoding.LONGEST_RECORD)
    above, separator, names = _header(file, usual, keys, quoting)
    positions = {key: at for key in (*keys, *optional) if (at := _position(key, names)) is not None}
    last = above
    needed = max((index + 1 for index, name in enumerate(names) if name.strip()), default=0)
    ended = (f"{line}\n" for _, line in islice(read_lines(file, progress), above, None))
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    rows = csv.reader(
        ended, delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )
    remedy = "Put a cell in quotes if it holds a quote, a separator or a line end, and double the "
    remedy += "quotes inside it."
    try:
        for row in rows:
            number, last = last + 1, above + rows.line_num
            if row == names or not any(map(str.strip, row)):  # Joined files repeat the header.
                continue
            if not names or len(row) < needed or any(row[len(names) :]):
                raise InputError(
                    f"{file}, line {number}, has {len(row)} cells, and the header {len(names)}. "
                    + remedy
                )
            yield f"line {number}", {key: row[at] for key, at in positions.items()}
    except csv.Error as error:
        if separator == "\t":
            remedy += " If quotes mean nothing in this file, give --data-format unquoted-tsv."
        raise InputError(
            f"{file}, line {last + 1}, has a stray quote ({error}). {remedy}"
        ) from None


def _header(
    file: Path, usual: str, keys: Sequence[str], quoting: Any
) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names. Empty rows and titles may stand above it."""
    first = None
    widths: set[tuple[str, int]] = set()
    for number, line in islice(read_lines(file), _LINES_ABOVE_A_HEADER):
        splits = {
            separator: next(csv.reader([line], delimiter=separator, quoting=quoting))
            for separator in usual + SEPARATORS
        }
        for separator, names in splits.items():
            # Below a row as wide, this is no header, but a row in which some cell is that word.
            has_keys = all(_position(key, names) is not None for key in keys)
            if has_keys and (separator, len(names)) not in widths:
                return number, separator, names
            if sum(bool(name.strip()) for name in names) > 1:
                widths.add((separator, len(names)))
        names = max(splits.values(), key=len)
        if any(map(str.strip, names)) and (first is None or len(first[1]) < 2 <= len(names)):
            first = number, names
    if first is None:
        return 0, usual, []
    error = _lacks(f"the header of {file}, in line {first[0]},", keys, first[1])
    raise MissingColumnError(f"{error} If the file has no header, add one.")


def read_columnar(
    name: str,
    batches_of: Callable[..., Any],
    file: Path,
    keys: Sequence[str],
    progress: Progress | None,
    optional: Sequence[str],
) -> Records:
    """Read through pyarrow. `batches_of` gives the wanted columns, a few rows at a time."""
    import pyarrow

    def wanted_in(schema: Any) -> list[str]:
        names = schema.names
        return [*_spelled_in(names, keys, str(file)), *_present(names, optional).values()]

    with ExitStack() as stack:
        data: Any = stack.enter_context(opened(file, progress))
        if not isinstance(data.raw, io.FileIO):  # Compressed, and its index is at the end.
            shutil.copyfileobj(data, data := stack.enter_context(tempfile.NamedTemporaryFile()))
            data.seek(0)
            progress = None
        try:
            batches = batches_of(data, wanted_in, progress)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        except (pyarrow.ArrowException, UnicodeError) as error:
            cause = str(error).partition(". ")[0]
            raise InputError(
                f"{file} is cut short, damaged, or no {name} file ({cause}). Copy it again."
            ) from None


def parquet_batches(data: Any, wanted_in: Any, progress: Progress | None) -> Iterable[Any]:
    from pyarrow import parquet

    reader = parquet.ParquetFile(data, buffer_size=_BATCH_BYTES, pre_buffer=False)
    names = wanted_in(reader.schema_arrow)
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        rows = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), 256)
        yield from reader.iter_batches(rows, [index], names, use_threads=False)


def arrow_batches(data: Any, wanted_in: Any, progress: Progress | None) -> Iterable[Any]:
    """The file is mapped, since all its rows may be one batch."""
    from pyarrow import ipc, memory_map

    mapped = memory_map(os.fspath(data.name))
    if data.peek().startswith(b"ARROW1"):
        reader = ipc.open_file(mapped)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = ipc.open_stream(mapped)
    names = wanted_in(reader.schema)
    for batch in batches:
        for start in range(0, len(batch), 256):
            rows = batch.slice(start, 256)
            if progress is not None:
                progress(rows.nbytes)
            yield rows.select(names)
