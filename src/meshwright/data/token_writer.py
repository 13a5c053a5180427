"""Writing a `.bin`/`.idx` pair as the tokens come. It has its name only once it is whole."""

import os
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from meshwright.data.token_files import HEADER, MAGIC, PAIRS, TYPES, VERSION
from meshwright.errors import InputError

_SMALL_VOCABULARY = 65_500
_UINT16, _INT32 = 8, 4


class Totals(NamedTuple):
    documents: int
    tokens: int


def write_token_file(
    prefix: Path, sequences: Iterable[tuple[Sequence[int], bool]], vocabulary: int
) -> Totals:
    """Each sequence comes with whether it ends its document."""
    for _, ending in PAIRS:
        if os.path.exists(f"{prefix}{ending}"):
            raise InputError(f"{prefix}{ending} exists already. Remove it, or give another --out.")
    code = _UINT16 if vocabulary < _SMALL_VOCABULARY else _INT32
    partials = [Path(f"{prefix}{ending}.{os.getpid()}.partial") for ending in (".bin", ".idx")]
    lengths, documents = array("q"), array("q", [0])
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with partials[0].open("wb") as file:
            for ids, is_last in sequences:
                file.write(np.array(ids, TYPES[code]).data)
                lengths.append(len(ids))
                if is_last:
                    documents.append(len(lengths))
            _flush(file)
        with partials[1].open("wb") as file:
            file.write(HEADER.pack(MAGIC, VERSION, code, len(lengths), len(documents)))
            sizes = np.array(lengths) * np.dtype(TYPES[code]).itemsize
            file.write(np.array(lengths, "<i4").data)
            file.write((sizes.cumsum() - sizes).astype("<i8").data)
            file.write(np.array(documents, "<i8").data)
            _flush(file)
        for partial, ending in zip(partials, (".bin", ".idx")):
            os.replace(partial, f"{prefix}{ending}")
    except OSError as error:
        raise InputError(
            f"cannot write {prefix}.bin and .idx: {error.strerror}. Free some space, or give "
            "another --out."
        ) from None
    finally:
        for partial in partials:
            with suppress(OSError):
                partial.unlink()
    return Totals(len(documents) - 1, sum(lengths))


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
