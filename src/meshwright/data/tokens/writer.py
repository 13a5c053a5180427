"""Streams token ids into a `.bin`/`.idx` pair, which gets its name only once it is whole."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from meshwright.data.tokens.files import HEADER, MAGIC, PAIRS, TYPES, VERSION
from meshwright.errors import InputError
from meshwright.files import durable, replacing

_SMALL_VOCABULARY = 65_500
_UINT16, _INT32 = 8, 4
_SEQUENCE_TOKENS = 1 << 18
"""A longer document becomes several sequences, since a run deals out and shuffles those."""


class Totals(NamedTuple):
    documents: int
    tokens: int


def _code_for(vocabulary: int) -> int:
    return _UINT16 if vocabulary < _SMALL_VOCABULARY else _INT32


def type_for(vocabulary: int) -> str:
    return TYPES[_code_for(vocabulary)]


def write_token_file(
    prefix: Path, pieces: Iterable[tuple[Sequence[int], bool]], vocabulary: int
) -> Totals:
    """Each piece is some ids, and whether they end their document."""
    for ending in (ending for pair in PAIRS for ending in pair):
        if os.path.exists(f"{prefix}{ending}"):
            raise InputError(f"{prefix}{ending} exists already. Remove it, or give another --out.")
    suffix = f".{os.getpid()}.partial"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(Path(f"{prefix}.idx"), suffix) as index_path,
            replacing(Path(f"{prefix}.bin"), suffix) as tokens_path,
            durable(index_path) as index,
            durable(tokens_path) as tokens,
        ):
            return _write(pieces, _code_for(vocabulary), tokens, index, prefix.parent)
    except OSError as error:
        raise InputError(
            f"cannot write {prefix}.bin and .idx: {error.strerror}. Free some space, or give "
            "another --out."
        ) from None


def _write(
    pieces: Iterable[tuple[Sequence[int], bool]],
    code: int,
    tokens: BinaryIO,
    index: BinaryIO,
    spare: Path,
) -> Totals:
    """The index has three tables. The later two wait in files in the folder `spare`."""
    dtype = np.dtype(TYPES[code])
    sequences = documents = start = length = 0
    with tempfile.TemporaryFile(dir=spare) as starts, tempfile.TemporaryFile(dir=spare) as firsts:
        index.seek(HEADER.size)
        firsts.write(bytes(8))
        for ids, is_last in pieces:
            tokens.write(np.array(ids, dtype).data)
            length += len(ids)
            if is_last or length >= _SEQUENCE_TOKENS:
                index.write(length.to_bytes(4, "little"))
                starts.write((start * dtype.itemsize).to_bytes(8, "little"))
                sequences, start, length = sequences + 1, start + length, 0
            if is_last:
                firsts.write(sequences.to_bytes(8, "little"))
                documents += 1
        for table in starts, firsts:
            table.seek(0)
            shutil.copyfileobj(table, index)
    index.seek(0)
    index.write(HEADER.pack(MAGIC, VERSION, code, sequences, documents + 1))
    return Totals(documents, start)
