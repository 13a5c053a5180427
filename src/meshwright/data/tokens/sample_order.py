"""Cuts a token file into samples, shuffled as Megatron-LM and PaddleNLP do (docs/data.md)."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from meshwright.data.cache import cached
from meshwright.data.samples import Rows
from meshwright.data.tokens.files import TokenFile
from meshwright.errors import InputError

_MOST_ENTRIES = 1 << 30


def split_ranges(count: int, shares: Sequence[float]) -> list[range]:
    """Consecutive parts of `count` sequences, in these proportions."""
    ends = list(accumulate(round(share / sum(shares) * count) for share in shares))
    edges = [0, *(max(end - (ends[-1] - count), 0) for end in ends)]
    return [range(start, stop) for start, stop in pairwise(edges)]


class TokenSamples:
    """Rows of `length + 1` tokens from the joined sequences. Neighbours share one token.

    With `wanted`, there are at least that many, from as many shuffled epochs as it takes. With
    None, there is one pass in the order of the file.

    Attributes:
        order: Beside the seed and the data, all that decides the order.
    """

    def __init__(
        self,
        file: TokenFile,
        sequences: range,
        length: int,
        vocabulary: int,
        wanted: int | None,
        seed: int,
    ) -> None:
        self._file, self._length, self._vocabulary = file, length, vocabulary
        self.tokens = tokens = int(file.starts[sequences.stop] - file.starts[sequences.start])
        epochs = 1 if wanted is None else -(-(wanted * length + 1) // tokens)
        count = (epochs * tokens - 1) // length
        if max(epochs * len(sequences), count) > _MOST_ENTRIES and epochs > 1:
            raise InputError(
                f"the run would read {file.path} {epochs:,} times over, and its index would not "
                "fit in memory. Give more data, or fewer steps."
            )
        # A last epoch that is only begun is not mixed in, or some text would go unread.
        earlier, per_epoch = ((epochs - 1) * tokens - 1) // length, (tokens - 1) // length
        apart = wanted is not None and epochs > 1 and wanted - earlier < int(0.8 * per_epoch)
        self.order = [epochs, apart]

        def index() -> list[Rows]:
            order = np.tile(np.arange(sequences.start, sequences.stop), epochs)
            samples = np.arange(count, dtype=np.uint32 if count < 1 << 32 else np.int64)
            if wanted is not None:
                random = np.random.RandomState(seed)
                for numbers, cut in (order, -len(sequences)), (samples, earlier):
                    for part in (numbers[:cut], numbers[cut:]) if apart else (numbers,):
                        random.shuffle(part)
            return [order, samples, np.diff(file.starts)[order].cumsum()]

        starts = hashlib.sha256(file.starts[sequences.start : sequences.stop + 1].data).hexdigest()
        description = (starts, sequences, length, self.order, wanted is None or (seed,))
        self._sequences, self._samples, self._ends = cached("order", description, index)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, items: slice) -> Rows:
        firsts = self._samples[items].astype(np.int64) * self._length
        rows = np.empty((len(firsts), self._length + 1), np.int64)
        for row, position, entry in zip(rows, firsts, self._ends.searchsorted(firsts, "right")):
            filled = 0
            while filled < len(row):
                left = int(self._ends[entry] - position) - filled
                start = int(self._file.starts[self._sequences[entry] + 1]) - left
                size = min(left, len(row) - filled)
                row[filled : filled + size] = self._file.read(start, start + size, self._vocabulary)
                filled, entry = filled + size, entry + 1
        return rows
