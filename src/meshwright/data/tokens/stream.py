"""Stores tokenized text in the cache as one array of ids, which is never read or held whole.

The entry has the running CRC-32 at the end of each block. So a block is checked when it is read,
and the checksum of any beginning costs one block.
"""

import json
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from meshwright.data.tokens.writer import type_for
from meshwright.errors import InputError

_TOKENS, _SUMS, _FACTS = "tokens.bin", "checksums.bin", "facts.json"
_BLOCK = 1 << 15
_BLOCKS_CHECKED_AT_ONCE = 64


def write_stream(folder: Path, pieces: Iterable[Sequence[int]], vocabulary: int) -> None:
    ids, dtype = chain.from_iterable(pieces), type_for(vocabulary)
    count = largest = total = 0
    with (folder / _TOKENS).open("wb") as tokens, (folder / _SUMS).open("wb") as sums:
        while len(block := np.fromiter(islice(ids, _BLOCK), "<i4")):
            count, largest = count + len(block), max(largest, int(block.max()))
            total = zlib.crc32(block.data, total)
            tokens.write(block.astype(dtype).data)
            sums.write(total.to_bytes(4, "little"))
    if not count:
        raise InputError("the tokenizer finds no token in the data. Give another --tokenizer.")
    facts = {"count": count, "largest": largest, "dtype": dtype}
    (folder / _FACTS).write_text(json.dumps(facts), encoding="utf-8")


class TokenStream:
    """What `write_stream` wrote. Opening checks blocks from all over it, and all of a small one.

    Attributes:
        largest: The highest id.
    """

    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / _FACTS).read_bytes())
        self._folder, self.largest = folder, int(facts["largest"])
        self._tokens = np.memmap(folder / _TOKENS, facts["dtype"], "r", shape=facts["count"])
        self._sums = np.memmap(folder / _SUMS, "<u4", "r", shape=-(-len(self) // _BLOCK))
        self._checked: set[int] = set()
        self._check(range(0, len(self._sums), -(-len(self._sums) // _BLOCKS_CHECKED_AT_ONCE)))

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, part: slice) -> NDArray[np.integer]:
        start, stop, _ = part.indices(len(self))
        self._check(range(start // _BLOCK, -(-stop // _BLOCK)))
        return np.asarray(self._tokens[part])

    def checksum(self, count: int) -> int:
        """The CRC-32 of the first `count` tokens, as 32-bit integers."""
        return self._sum_from(count // _BLOCK, count)

    def _sum_from(self, block: int, stop: int) -> int:
        ids = self._tokens[block * _BLOCK : stop].astype("<i4")
        return zlib.crc32(ids.data, int(self._sums[block - 1]) if block else 0)

    def _check(self, blocks: Iterable[int]) -> None:
        for block in (block for block in blocks if block not in self._checked):
            if self._sum_from(block, (block + 1) * _BLOCK) != self._sums[block]:
                with suppress(OSError):
                    (self._folder / _FACTS).unlink()
                raise InputError(
                    f"the cached tokens in {self._folder} are damaged. Run the command again, and "
                    "they are made anew."
                )
            self._checked.add(block)
