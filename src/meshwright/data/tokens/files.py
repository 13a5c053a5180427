"""Opens and checks token files: Megatron-LM's `.bin`/`.idx` pair, or `_ids.npy`/`_idx.npz`."""

import os
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from meshwright.data.cache import cached
from meshwright.errors import InputError
from meshwright.files import explaining_read_errors

HEADER = struct.Struct("<9sQBQQ")
"""The magic, the version, the code of the type, the sequences, and the documents plus one."""
MAGIC, VERSION = b"MMIDIDX\0\0", 1
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}

PAIRS = (("_ids.npy", "_idx.npz"), (".bin", ".idx"))
"""The endings of the tokens and of their index. Where a prefix has both pairs, the first counts."""

_REMEDY = "Copy both files again, or make them anew with `meshwright prepare`."
_SAMPLED_BLOCKS, _BLOCK = 256, 1 << 14


@dataclass(frozen=True, eq=False)
class TokenFile:
    """A memory-mapped pair of files. Sequence i is `tokens[starts[i] : starts[i + 1]]`."""

    path: Path
    tokens: NDArray[np.integer]
    starts: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def _blocks(self) -> range:
        """Where the blocks begin that are sampled for checks. They cover all of a small file."""
        return range(0, len(self.tokens), max(_BLOCK, len(self.tokens) // _SAMPLED_BLOCKS))

    def checksum(self) -> int:
        """A CRC-32 of all lengths and of the sampled blocks, whatever type the ids have."""
        total = zlib.crc32(self.starts.astype("<i8", copy=False).data)
        for start in self._blocks():
            total = zlib.crc32(self.tokens[start : start + _BLOCK].astype("<i8").data, total)
        return total

    def spot_check(self, vocabulary: int) -> None:
        for start in self._blocks():
            self.read(start, start + _BLOCK, vocabulary)

    def read(self, start: int, stop: int, vocabulary: int) -> NDArray[np.integer]:
        ids = self.tokens[start:stop]
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
            wide = ids.astype(np.int64)
            place = int(np.argmax((wide < 0) | (wide >= vocabulary)))
            raise InputError(
                f"{self.path} holds the token id {ids[place]}, at position {start + place}, but "
                f"the model has a vocabulary of {vocabulary}. Give data from the model's own "
                "tokenizer, or for fresh weights --set vocab_size=N."
            )
        return ids


def files_of(prefix: Path) -> tuple[Path, Path] | None:
    """The tokens and the index that share a prefix, whatever the case of their endings."""
    try:
        names = [name for name in os.listdir(prefix.parent) if name.startswith(prefix.name)]
    except OSError:
        return None
    by_ending = {name[len(prefix.name) :].lower(): prefix.parent / name for name in names}
    for tokens, index in PAIRS:
        if tokens in by_ending and index in by_ending:
            return by_ending[tokens], by_ending[index]
    for pair in PAIRS:
        for present, absent in pair, pair[::-1]:
            if present in by_ending:
                raise InputError(f"{by_ending[present]} lacks its {prefix}{absent}. {_REMEDY}")
    return None


def open_token_file(prefix: Path) -> TokenFile:
    files = files_of(prefix)
    if files is None:
        raise InputError(
            f"there is no {prefix}.bin and {prefix}.idx. Give the path of a pair of token files, "
            "without the ending."
        )
    tokens, index = files
    with explaining_read_errors(tokens):
        return (_open_bin if tokens.suffix.lower() == ".bin" else _open_npy)(tokens, index)


def _open_bin(tokens: Path, index: Path) -> TokenFile:
    with index.open("rb") as file:
        header = file.read(HEADER.size)
        if header.startswith(b"TNTIDX"):
            raise InputError(f'{index} has the old "lazy" layout, not "mmap". {_REMEDY}')
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise InputError(f"{index} is cut short, or is not the index of tokens. {_REMEDY}")
        _, version, code, count, documents = HEADER.unpack(header)
        if version != VERSION:
            raise InputError(f"{index} has version {version}, and only 1 is known. {_REMEDY}")
        if code not in TYPES:
            raise InputError(f"{index} has the type code {code}, which is no integer. {_REMEDY}")
        size, wanted = index.stat().st_size, HEADER.size + 12 * count + 8 * documents
        if size < wanted:  # Multimodal files have more.
            raise InputError(
                f"{index} is cut short: it has {size} bytes, and should have {wanted}. {_REMEDY}"
            )
        dtype = np.dtype(TYPES[code])

        def read_starts() -> list[NDArray[np.int64]]:
            starts = _starts(np.fromfile(file, "<i4", count), index)
            if not np.array_equal(np.fromfile(file, "<i8", count), starts[:-1] * dtype.itemsize):
                raise InputError(
                    f"{index} is damaged: its offsets contradict its lengths. {_REMEDY}"
                )
            return [starts]

        (starts,) = cached("starts", (), read_starts, [index])
    _check_size(tokens, tokens.stat().st_size, index, int(starts[-1]) * dtype.itemsize, "bytes")
    return TokenFile(tokens, np.asarray(np.memmap(tokens, dtype, "r")), starts)


def _open_npy(tokens: Path, index: Path) -> TokenFile:
    reading = index
    try:
        with np.load(index, allow_pickle=False) as arrays:
            starts = _starts(arrays["lens"], index)
        reading = tokens
        ids = np.load(tokens, mmap_mode="r", allow_pickle=False)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise ValueError(f"it holds {ids.dtype} of shape {list(ids.shape)}")
    except InputError:
        raise
    except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        cause = str(error).split(". ")[0].strip("'.")
        raise InputError(f"{reading} is cut short or damaged ({cause}). {_REMEDY}") from None
    _check_size(tokens, len(ids), index, int(starts[-1]), "tokens")
    return TokenFile(tokens, np.asarray(ids), starts)


def _starts(lengths: NDArray[np.integer], index: Path) -> NDArray[np.int64]:
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 0).any():
        raise InputError(f"{index} is damaged: its lengths are not counts. {_REMEDY}")
    if not lengths.any():
        raise InputError(f"{index} lists no tokens. Give data that is not empty.")
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=starts[1:])
    return starts


def _check_size(tokens: Path, found: int, index: Path, wanted: int, unit: str) -> None:
    if found != wanted:
        fault = "is cut short, or is of another index" if found < wanted else "is of another index"
        raise InputError(
            f"{tokens} {fault}: it has {found} {unit}, and {index.name} says {wanted}. {_REMEDY}"
        )
