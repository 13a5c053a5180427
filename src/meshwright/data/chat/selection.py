"""Which examples a run uses, how they are cut to its length, and in which order it takes them."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from meshwright.data.chat.encoding import Tokens
from meshwright.data.chat.examples import Examples
from meshwright.data.samples import shuffled
from meshwright.errors import InputError, warn

Indices = NDArray[np.integer]


@dataclass(frozen=True)
class Selection:
    """The examples with these `numbers`. `lengths` and `counted` are those after the cut."""

    examples: Examples
    numbers: Indices
    lengths: Indices
    counted: Indices

    @classmethod
    def of(cls, examples: Examples, seq_len: int | None, name: str) -> Self:
        """All examples that have a counted token within `seq_len`. It warns of what it cuts."""
        longest = int(examples.lengths.max())
        whole = cls(examples, np.arange(len(examples)), examples.lengths, examples.counted)
        if seq_len is None or longest <= seq_len:
            return whole
        is_cut = (examples.lengths > seq_len).any(1)
        is_kept = (examples.first_counted < seq_len).all(1)
        remedy = f"The longest, at {examples.longest_place} has {longest:,} tokens."
        if not is_kept.any() or examples.has_images[is_cut].any():
            fault = "cuts an example with images" if is_kept.any() else "leaves no answer"
            raise InputError(
                f"seq_len is {seq_len:,}, which {fault} in {name}. {remedy} Leave out --seq-len."
            )
        counted = examples.counted.copy()
        for index in np.flatnonzero(is_cut & is_kept).tolist():
            counted[index] = [each.counted.sum() for each in examples.sequences(index, seq_len)]
        warn(
            f"{is_cut.sum():,} of the {len(examples):,} examples in {name} are longer than seq_len "
            f"= {seq_len:,}. Of those, {(is_cut & is_kept).sum():,} are cut, and "
            f"{(~is_kept).sum():,} are left out, since no token of an answer would remain. {remedy}"
        )
        cut = replace(whole, lengths=np.minimum(examples.lengths, seq_len), counted=counted)
        return cut[np.flatnonzero(is_kept)]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, places: Indices | slice) -> Self:
        rows = (each[places] for each in (self.numbers, self.lengths, self.counted))
        return type(self)(self.examples, *rows)

    @property
    def has_images(self) -> NDArray[np.bool_]:
        return self.examples.has_images[self.numbers]

    def sequences(self, place: int) -> list[Tokens]:
        return self.examples.sequences(self.numbers[place], self.lengths[place].max())

    def split(self, shares: tuple[float, float, float]) -> list[Self]:
        """For training, validation and test, drawn alike for every seed. Each share gets one."""
        order, parts = shuffled(len(self), 0, 2**32 - 1), []
        for index in 2, 1:
            before = sum(share > 0 for share in shares[:index])
            wanted = max(round(len(self) * shares[index] / sum(shares)), 1) * (shares[index] > 0)
            size = max(min(wanted, len(order) - before), 0) if before else len(order)
            order, part = order[: len(order) - size], order[len(order) - size :]
            parts.append(part)
        return [self[np.sort(part)] for part in (order, *reversed(parts))]


@dataclass(frozen=True)
class Epochs:
    """Each epoch takes each of `count` examples once, so its last batch may be short."""

    count: int
    batch_size: int
    seed: int

    @property
    def steps_each(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def places(self, step: int) -> Indices:
        """The examples of a step, which counts from 1."""
        epoch, number = divmod(step - 1, self.steps_each)
        first = number * self.batch_size
        return shuffled(self.count, self.seed, epoch)[first : first + self.batch_size]

    def heaviest(self, weights: Indices, steps: int) -> int:
        """Of the first `steps`, the one whose examples weigh most. It looks at up to 100 epochs."""
        starts = np.arange(0, self.count, self.batch_size)
        epochs = range(min(math.ceil(steps / self.steps_each), 100))
        orders = (shuffled(self.count, self.seed, epoch) for epoch in epochs)
        sums = np.concatenate([np.add.reduceat(weights[order], starts) for order in orders])
        return int(sums[:steps].argmax()) + 1
