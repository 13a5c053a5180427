"""Splits a language model's data into training, validation and test, and gives its batches."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from meshwright.data.samples import EVERY_ROW, Items, Rows, Sampler, split_samples, spread
from meshwright.data.tokens.blends import Blend, share_of
from meshwright.data.tokens.files import TokenFile, open_token_file
from meshwright.data.tokens.sample_order import TokenSamples, split_ranges
from meshwright.data.tokens.sources import TokenSource
from meshwright.data.tokens.stream import TokenStream
from meshwright.errors import InputError

TRAIN, VALIDATION, TEST = range(3)


@dataclass(frozen=True)
class CorpusSpec:
    """What a run wants of its data.

    Attributes:
        shares: The proportions of the training, validation and test parts.
        held_out: For each part that is evaluated, how many samples are; 0 for all, once each.
        evaluations: How often the validation part is read. Its order depends on that.
    """

    seq_len: int
    batch_size: int
    steps: int
    seed: int
    shares: Sequence[float]
    held_out: dict[int, int]
    evaluations: int = 1


class Batches(Protocol):
    def __call__(self, step: int, rows: slice = ...) -> Rows:
        """Read only these rows of the batch of `step`, which counts from 1."""


@dataclass(frozen=True)
class Corpus:
    """The samples of a run. A row has `seq_len` tokens from text, and one more from token files.

    Attributes:
        tokens: How many tokens there are to train on.
        held_out: The rows of each evaluated part. A part with no sample is left out.
        order: What the sample order takes from the number of steps, which a resumed run may change.
    """

    tokens: int
    batch: Batches
    held_out: dict[int, Items]
    checksum: int
    order: Any = None


def from_text(tokens: TokenStream, spec: CorpusSpec) -> Corpus:
    parts = split_samples(tokens, spec.seq_len, spec.shares)
    held_out: dict[int, Items] = {}
    for part, count in spec.held_out.items():
        if size := len(parts[part]):
            numbers = spread(np.asarray(parts[part].numbers), count or size)
            held_out[part] = replace(parts[part], numbers=numbers)
    sampler = Sampler(parts[TRAIN], spec.batch_size, spec.seed)
    size = len(parts[TRAIN]) * spec.seq_len
    return Corpus(size, sampler.batch, held_out, tokens.checksum(size))


def from_token_files(sources: Sequence[TokenSource], vocabulary: int, spec: CorpusSpec) -> Corpus:
    files = [open_token_file(source.prefix) for source in sources]
    for file in files:
        file.spot_check(vocabulary)
    given = np.array([source.weight or 1.0 for source in sources])
    weights = (given / given.sum()).tolist()
    ranges = [split_ranges(len(file), spec.shares) for file in files]

    def without_tokens(part: int) -> list[TokenFile]:
        edges = ((file, own[part].start, own[part].stop) for file, own in zip(files, ranges))
        return [file for file, start, stop in edges if file.starts[start] == file.starts[stop]]

    def cut(part: int, count: int | None) -> list[TokenSamples]:
        alone = count is None or sources[0].weight is None
        counts = [count if count is None or alone else share_of(count, w) for w in weights]
        return [
            TokenSamples(file, own[part], spec.seq_len, vocabulary, wanted, spec.seed)
            for file, own, wanted in zip(files, ranges, counts)
        ]

    def mixed(samples: Sequence[TokenSamples], count: int) -> Items:
        return Blend(samples, weights, count) if len(samples) > 1 else _Concatenated(samples, count)

    held_out: dict[int, Items] = {}
    for part, count in spec.held_out.items():
        if without_tokens(part):
            continue
        if count:
            times = spec.evaluations if part == VALIDATION else 1
            held_out[part] = mixed(cut(part, count * times), count)
        elif total := sum(map(len, samples := cut(part, None))):
            held_out[part] = _Concatenated(samples, total)

    size = spec.batch_size
    if spec.steps and (empty := without_tokens(TRAIN)):
        raise InputError(
            f"the split leaves none of the {len(empty[0])} sequences of {empty[0].path} to train "
            "on. Give the first part a larger share."
        )
    samples = cut(TRAIN, size * spec.steps) if spec.steps else []
    items = mixed(samples, size * spec.steps)

    def batch(step: int, rows: slice = EVERY_ROW) -> Rows:
        own = range((step - 1) * size, step * size)[rows]
        return items[own.start : own.stop]

    described = [(f.checksum(), own[TRAIN].stop, w) for f, own, w in zip(files, ranges, weights)]
    return Corpus(
        sum(each.tokens for each in samples),
        batch,
        held_out,
        zlib.crc32(repr(described).encode()),
        [each.order for each in samples],
    )


@dataclass(frozen=True)
class _Concatenated:
    """The first `count` items of some sources, end to end."""

    sources: Sequence[Items]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, items: slice) -> Rows:
        start, stop, _ = items.indices(self.count)
        found = []
        for source in self.sources:
            found.append(source[max(start, 0) : max(stop, 0)])
            start, stop = start - len(source), stop - len(source)
        return np.concatenate(found)
