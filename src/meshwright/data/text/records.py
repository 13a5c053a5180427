"""Reads the text column of JSON, CSV, TSV, Parquet and Arrow files, holding none of them whole."""

import csv
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from meshwright.data.text import decoding
from meshwright.data.text.decoding import Progress, opened, read_chunks, read_lines, too_long
from meshwright.errors import InputError

Cells = Iterator[tuple[str, Any]]
"""The values of a column, each with its place in the file, such as `("line 3", "some text")`."""
ColumnReader = Callable[[Path, str, Progress | None], Cells]
"""Reads the column of a given name from a file. Each format in `formats.FORMATS` has one."""

SEPARATORS = ",\t;|"
IF_TEXT = "If the file is plain text, give --data-format text."
_LINES_ABOVE_A_HEADER = 20
_BATCH_BYTES = 1 << 22


def read_column(
    file: Path, reader: ColumnReader, key: str, progress: Progress | None
) -> Iterator[str]:
    """The checked text of each record. One whose text is null or blank is left out."""
    for place, text in reader(file, key, progress):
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


def _lacks(place: str, key: str, names: Sequence[str]) -> InputError:
    fault = f'has "{key}" twice' if key in names else f'has no "{key}"'
    shown = json.dumps([name[:40] for name in names[:20]], ensure_ascii=False)
    return InputError(
        f"{place} {fault}. Its keys are {shown}. Name the one that holds the text with "
        "--text-key NAME."
    )


def _field(record: Any, key: str, file: Path, place: str) -> Any:
    if isinstance(record, str | None):
        return record
    if not isinstance(record, dict):
        raise InputError(
            f'{file}, {place}, is not a JSON object. Give records such as {{"{key}": "..."}}.'
        )
    if key in record or not record:
        return record.get(key)
    if (position := _position(key, names := list(record))) is None:
        raise _lacks(f"{file}, {place},", key, names)
    return record[names[position]]


def read_json(file: Path, key: str, progress: Progress | None) -> Cells:
    """The first line tells JSON Lines from an array, or from indented objects."""
    with closing(read_chunks(file)) as chunks:
        first = next(chunks, "").lstrip().partition("\n")[0].rstrip()
    if first == "{" or first.startswith("["):
        return _streamed_json(file, first != "{", key, progress)
    return _json_lines(file, key, progress)


def _json_lines(file: Path, key: str, progress: Progress | None) -> Cells:
    for number, line in read_lines(file, progress):
        try:
            record = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise InputError(
                f"{file}, line {number}, is not valid JSON ({cause.replace('line 1 ', '')}). Write "
                f'one object on each line, such as {{"{key}": "..."}}. {IF_TEXT}'
            ) from None
        yield (place := f"line {number}"), _field(record, key, file, place)


def _streamed_json(file: Path, is_array: bool, key: str, progress: Progress | None) -> Cells:
    """Read an array, or indented objects in a row. Either may be one line of any length."""
    import ijson

    def events() -> Iterator[tuple[str, Any]]:
        parser = ijson.basic_parse_coro(
            found := ijson.sendable_list(), multiple_values=not is_array
        )
        pending = 0
        for chunk in filter(None, read_chunks(file, progress)):
            parser.send(chunk.encode())
            pending = 0 if found else pending + len(chunk)
            if pending > decoding.LONGEST_RECORD:
                raise too_long(f"{file}, record {number + 1},")
            yield from found
            found.clear()
        parser.close()

    number = 0
    try:
        for number, record in enumerate(_flat_records(events(), is_array), 1):
            yield (place := f"record {number}"), _field(record, key, file, place)
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{file} is not valid JSON after record {number} ({cause}). Give one array of records, "
            f"or one record on each line. {IF_TEXT}"
        ) from None


def _flat_records(events: Iterable[tuple[str, Any]], top: int) -> Iterator[Any]:
    """The values at depth `top`, without nested content. `ijson.items` is quadratic in depth."""
    record: Any = None
    name: Any = None
    depth = 0
    for event, value in events:
        opens, closes = event.startswith("start_"), event.startswith("end_")
        value = {} if event == "start_map" else [] if opens else value
        depth -= closes
        if depth == top:
            record = record if closes else value
            if not opens:
                yield record
        elif depth == top + 1 and event == "map_key":
            name = value
        elif depth == top + 1 and isinstance(record, dict) and not closes:
            record[name] = value
        depth += opens


def read_table(usual: str, quoting: Any, file: Path, key: str, progress: Progress | None) -> Cells:
    """This uses Python's reader: pyarrow's takes all that follows an unclosed quote for a cell."""
    csv.field_size_limit(decoding.LONGEST_RECORD)
    above, separator, names = _header(file, usual, key, quoting)
    position, last = _position(key, names), above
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
            if position is None or len(row) < needed or any(row[len(names) :]):
                raise InputError(
                    f"{file}, line {number}, has {len(row)} cells, and the header {len(names)}. "
                    + remedy
                )
            yield f"line {number}", row[position]
    except csv.Error as error:
        if separator == "\t":
            remedy += " If quotes mean nothing in this file, give --data-format unquoted-tsv."
        raise InputError(
            f"{file}, line {last + 1}, has a stray quote ({error}). {remedy}"
        ) from None


def _header(file: Path, usual: str, key: str, quoting: Any) -> tuple[int, str, list[str]]:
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
            if _position(key, names) is not None and (separator, len(names)) not in widths:
                return number, separator, names
            if sum(bool(name.strip()) for name in names) > 1:
                widths.add((separator, len(names)))
        names = max(splits.values(), key=len)
        if any(map(str.strip, names)) and (first is None or len(first[1]) < 2 <= len(names)):
            first = number, names
    if first is None:
        return 0, usual, []
    error = _lacks(f"the header of {file}, in line {first[0]},", key, first[1])
    raise InputError(f"{error} If the file has no header, add one.")


def read_columnar(
    name: str, columns_of: Callable[..., Any], file: Path, key: str, progress: Progress | None
) -> Cells:
    """Read through pyarrow. `columns_of` gives the column as a series of short arrays."""
    import pyarrow

    def position_in(schema: Any) -> int:
        if (position := _position(key, schema.names)) is None:
            raise _lacks(str(file), key, schema.names)
        return position

    with ExitStack() as stack:
        data: Any = stack.enter_context(opened(file, progress))
        if not isinstance(data.raw, io.FileIO):  # Compressed, and its index is at the end.
            shutil.copyfileobj(data, data := stack.enter_context(tempfile.NamedTemporaryFile()))
            data.seek(0)
            progress = None
        try:
            columns = columns_of(data, position_in, progress)
            texts = (text for column in columns for text in column.to_pylist())
            yield from ((f"row {number}", text) for number, text in enumerate(texts, 1))
        except (pyarrow.ArrowException, UnicodeError) as error:
            cause = str(error).partition(". ")[0]
            raise InputError(
                f"{file} is cut short, damaged, or no {name} file ({cause}). Copy it again."
            ) from None


def parquet_columns(data: Any, position_in: Any, progress: Progress | None) -> Iterable[Any]:
    from pyarrow import parquet

    reader = parquet.ParquetFile(data, buffer_size=_BATCH_BYTES, pre_buffer=False)
    name = reader.schema_arrow.names[position_in(reader.schema_arrow)]
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        rows = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), 256)
        for batch in reader.iter_batches(rows, [index], [name], use_threads=False):
            yield batch.column(0)


def arrow_columns(data: Any, position_in: Any, progress: Progress | None) -> Iterable[Any]:
    """The file is mapped, since all its rows may be one batch."""
    from pyarrow import ipc, memory_map

    mapped = memory_map(os.fspath(data.name))
    if data.peek().startswith(b"ARROW1"):
        reader = ipc.open_file(mapped)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = ipc.open_stream(mapped)
    position = position_in(reader.schema)
    for batch in batches:
        for start in range(0, len(batch), 256):
            rows = batch.slice(start, 256)
            if progress is not None:
                progress(rows.nbytes)
            yield rows.column(position)
