"""The steps of a fine-tuning run: the batch of each, their sizes, and a summary for the user."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import groupby

import numpy as np

from meshwright.data.chat.collation import Collator
from meshwright.data.chat.selection import Epochs, Indices, Selection
from meshwright.train.tasks.base import Batch, HeldOut, StepSize

_STEPS_LOOKED_AT, _SHOWN_CHARACTERS = 200, 240


def batch_of(examples: Selection, places: Iterable[int], collator: Collator) -> Batch:
    return collator.batch(list(map(examples.sequences, places)))


def held_out(examples: Selection, collator: Collator) -> HeldOut:
    """The loss is a mean over the counted tokens, or over the pairs if the examples are pairs."""
    weights = examples.counted[:, 0] if examples.counted.shape[1] == 1 else None

    def samples(at: slice) -> Batch:
        return batch_of(examples, range(len(examples))[at], collator)

    return HeldOut(len(examples), samples, weights=weights, tokens=int(examples.counted.sum()))


class ExampleSteps:
    """Every rank reads the whole batch, since only the whole can be packed.

    Args:
        epochs: The length of the run. With None, `steps` is.
    """

    def __init__(
        self,
        examples: Selection,
        order: Epochs,
        collator: Collator,
        epochs: float | None,
        steps: int,
    ) -> None:
        self._examples, self._order, self._collator = examples, order, collator
        self.count = math.ceil(round(epochs * order.steps_each, 6)) if epochs else steps

    def batch(self, step: int) -> Batch:
        return batch_of(self._examples, self._order.places(step), self._collator)

    def size(self, step: int) -> StepSize:
        places = self._order.places(step)
        tokens, counted = self._examples.lengths[places].sum(), self._examples.counted[places].sum()
        facts = {"epoch": step / self._order.steps_each, "counted_tokens": int(counted)}
        return StepSize(int(tokens), facts)

    def positions(self, step: int) -> int:
        """The tokens of a step, with its padding."""
        return self._collator.arrange(self._examples.lengths[self._order.places(step)]).positions

    @property
    def _first(self) -> range:
        return range(1, min(self.count, _STEPS_LOOKED_AT) + 1)

    @cached_property
    def mean_positions(self) -> float:
        return float(np.mean(list(map(self.positions, self._first))))

    @cached_property
    def mean_tokens(self) -> float:
        return float(np.mean([self.size(step).tokens for step in self._first]))

    @cached_property
    def largest(self) -> int:
        """The step that the run is planned for, so that it does not run out of memory later."""
        tokens, images = self._examples.lengths.sum(1), self._examples.has_images
        weights: list[Indices] = [tokens, (tokens == tokens.max()).astype(int), tokens * images]
        steps = [*self._first, *(self._order.heaviest(each, self.count) for each in weights)]
        return max(steps, key=lambda s: (images[self._order.places(s)].any(), self.positions(s)))

    def summary(self, decode: Callable[[list[int]], str]) -> str:
        examples, order = self._examples, self._order
        tokens, counted = examples.lengths.sum(), examples.counted.sum()
        sides = examples.sequences(order.places(1)[0])
        noun, names = ("pairs", ("chosen", "rejected")) if sides[1:] else ("examples", ("first",))
        form = "padded" if self._collator.packer.pieces is None else "packed"
        lines = [
            f"{len(examples):,} {noun} of {tokens:,} tokens, of which {counted:,} count in the "
            f"loss; the longest has {examples.lengths.max():,}",
            f"{self.count:,} steps of {min(order.batch_size, len(examples)):,} {noun}, "
            f"{order.steps_each:,} to an epoch; {form}, with "
            f"{1 - self.mean_tokens / self.mean_positions:.1%} padding",
            "the tokens between [[ and ]] count:",
        ]
        for name, (ids, counts, *_) in zip(names, sides):
            runs = groupby(zip(ids.tolist(), counts), lambda pair: pair[1])
            texts = [(is_counted, decode([id for id, _ in run])) for is_counted, run in runs]
            shown = [f"[[{_line(text)}]]" if on else _line(text) for on, text in texts]
            lines.append(f"{name}: {''.join(shown[:7])}{' ...' * (len(shown) > 7)}")
        return "\n".join(lines)


def _line(text: str) -> str:
    """A user's text, shortened, and with nothing in it that a terminal would act on."""
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
