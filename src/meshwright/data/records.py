"""One column of a file of records: JSON, CSV, TSV, Parquet or Arrow. No file is held whole."""

import csv
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from meshwright.data import lines
from meshwright.data.formats import IF_TEXT, SEPARATORS, Format
from meshwright.data.lines import Progress, opened, read_chunks, read_lines, too_long
from meshwright.errors import InputError

Cells = Iterator[tuple[int, Any]]
"""Each value, after the number of its line or its row."""

_LINES_ABOVE_A_HEADER = 20
_BATCH_BYTES = 1 << 22


def read_column(file: Path, kind: Format, key: str, progress: Progress | None) -> Iterator[str]:
    """A record whose text is null or blank is an empty row, and is left out."""
    if kind in ("parquet", "arrow"):
        unit, cells = "row", _columnar(file, kind, key, progress)
    elif kind != "json":
        unit, cells = "line", _table(file, kind, key, progress)
    elif (first := _first_line(file)) == "{" or first.startswith("["):
        unit, cells = "record", _streamed_json(file, first != "{", key, progress)
    else:
        unit, cells = "line", _json_lines(file, key, progress)
    for number, text in cells:
        if not isinstance(text, str | None):
            raise InputError(
                f'{file}, {unit} {number}, has a "{key}" that is not a string. Give one document '
                "in each record, or name another key with --text-key NAME."
            )
        if not text or text.isspace():
            continue
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = f"half of a surrogate pair, {text[error.start]!a}"
            raise InputError(f"{file}, {unit} {number}, holds {half}. Remove it.") from None
        yield text


def _position(key: str, names: Sequence[str]) -> int | None:
    """Letter case and spaces around a name count only where they tell two names apart."""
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


def _field(record: Any, key: str, file: Path, unit: str, number: int) -> Any:
    if isinstance(record, str | None):
        return record
    if not isinstance(record, dict):
        raise InputError(
            f"{file}, {unit} {number}, is not a JSON object. "
            f'Give records such as {{"{key}": "..."}}.'
        )
    if key in record or not record:
        return record.get(key)
    if (position := _position(key, names := list(record))) is None:
        raise _lacks(f"{file}, {unit} {number},", key, names)
    return record[names[position]]


def _first_line(file: Path) -> str:
    with closing(read_chunks(file)) as chunks:
        return next(chunks, "").lstrip().partition("\n")[0].rstrip()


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
        yield number, _field(record, key, file, "line", number)


def _streamed_json(file: Path, is_array: bool, key: str, progress: Progress | None) -> Cells:
    """An array, or indented objects one after another. Either may be one line of any length."""
    import ijson

    def events() -> Iterator[tuple[str, Any]]:
        parser = ijson.basic_parse_coro(
            found := ijson.sendable_list(), multiple_values=not is_array
        )
        pending = 0
        for chunk in filter(None, read_chunks(file, progress)):
            parser.send(chunk.encode())
            pending = 0 if found else pending + len(chunk)
            if pending > lines.LONGEST_RECORD:
                raise too_long(f"{file}, record {number + 1},")
            yield from found
            found.clear()
        parser.close()

    number = 0
    try:
        for number, record in enumerate(_flat_records(events(), is_array), 1):
            yield number, _field(record, key, file, "record", number)
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{file} is not valid JSON after record {number} ({cause}). Give one array of records, "
            f"or one record on each line. {IF_TEXT}"
        ) from None


def _flat_records(events: Iterable[tuple[str, Any]], top: int) -> Iterator[Any]:
    """What lies `top` deep, less what its fields nest. `ijson.items` needs the depth squared."""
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


def _table(file: Path, kind: Format, key: str, progress: Progress | None) -> Cells:
    """By Python's reader: pyarrow's takes all that follows an unclosed quote for one cell."""
    quoting: Any = csv.QUOTE_NONE if kind == "unquoted-tsv" else csv.QUOTE_MINIMAL
    csv.field_size_limit(lines.LONGEST_RECORD)
    above, separator, names = _header(file, "," if kind == "csv" else "\t", key, quoting)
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
            yield number, row[position]
    except csv.Error as error:
        if separator == "\t":
            remedy += " If quotes mean nothing in this file, give --data-format unquoted-tsv."
        raise InputError(
            f"{file}, line {last + 1}, has a stray quote ({error}). {remedy}"
        ) from None


def _header(file: Path, usual: str, key: str, quoting: Any) -> tuple[int, str, list[str]]:
    """Its line, the separator and the names. Empty rows and titles may stand above it."""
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


def _columnar(file: Path, kind: Format, key: str, progress: Progress | None) -> Cells:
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
            if kind == "parquet":
                columns = _of_parquet(data, position_in)
            else:
                columns = _of_arrow(data, position_in, progress)
            yield from enumerate((text for column in columns for text in column.to_pylist()), 1)
        except (pyarrow.ArrowException, UnicodeError) as error:
            cause = str(error).partition(". ")[0]
            raise InputError(
                f"{file} is cut short, damaged, or no {kind.title()} file ({cause}). Copy it again."
            ) from None


def _of_parquet(data: Any, position_in: Any) -> Iterable[Any]:
    from pyarrow import parquet

    reader = parquet.ParquetFile(data, buffer_size=_BATCH_BYTES, pre_buffer=False)
    name = reader.schema_arrow.names[position_in(reader.schema_arrow)]
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        rows = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), 256)
        for batch in reader.iter_batches(rows, [index], [name], use_threads=False):
            yield batch.column(0)


def _of_arrow(data: Any, position_in: Any, progress: Progress | None) -> Iterable[Any]:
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
