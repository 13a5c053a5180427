"""The arguments of `accumulate`, and the plain weighting in which each batch stands by itself."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Protocol

import torch
from torch import Tensor

from meshwright.api.call import Mode, RunCall, Turn
from meshwright.errors import BatchError, InputError

Results = Mapping[str, Tensor]


class Weighting(Protocol):
    """How the batches of one update are computed, and how their results become one."""

    turns: Sequence[Turn]

    def combine(self, parts: Sequence[Results]) -> Results: ...


def listed_batches(batches: Iterable[Any], mode: Mode) -> list[Any]:
    if mode == "predict":
        raise InputError(
            "outputs cannot be accumulated. In predict mode, call run(batch) for each."
        )
    if isinstance(batches, Mapping | Tensor) or not isinstance(batches, Iterable):
        raise BatchError(f"`accumulate` got a {type(batches).__name__}. Give a list of batches.")
    if not (listed := list(batches)):
        raise BatchError("`accumulate` got no batch. Give at least one.")
    return listed


def turns_of(count: int, weights: Iterable[float] | None) -> list[Turn]:
    given: list[Any] = [1.0] * count
    if weights is not None:
        given = list(weights) if isinstance(weights, Iterable) else []
        given = [w.item() if isinstance(w, Tensor) and w.numel() == 1 else w for w in given]
    if len(given) != count or not all(isinstance(w, Real) and math.isfinite(w) for w in given):
        raise InputError(f"weights is {weights!r}. Give {count} numbers, one for each batch.")
    return [Turn(n, n == count - 1, float(weight)) for n, weight in enumerate(given)]


class GivenWeights:
    """The loss, the metrics and the gradients are sums over the batches, with their weights."""

    def __init__(self, calls: Sequence[RunCall]) -> None:
        self.turns: Sequence[Turn] = [call.turn for call in calls]

    def combine(self, parts: Sequence[Results]) -> Results:
        if len(parts) == 1 and self.turns[0].weight == 1:
            return parts[0]
        combined = {}
        for name in dict.fromkeys(name for part in parts for name in part):
            if not all(name in part and part[name].numel() == 1 for part in parts):
                raise InputError(
                    f'the metric "{name}" is not a single number in every batch, so it cannot be '
                    "weighted. Give its mean or its sum from loss_fn, or leave it out."
                )
            terms = [part[name].reshape(()) * turn.weight for part, turn in zip(parts, self.turns)]
            combined[name] = torch.stack(terms).sum()
        return combined
