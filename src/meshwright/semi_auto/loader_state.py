"""Where a loader is in its epoch, in a form that does not depend on the mesh."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from meshwright.errors import InputError

T = TypeVar("T")


class Position:
    """An epoch's order is repeated from the state that the generators had at its start."""

    def __init__(self, loader: Any) -> None:
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        own = (getattr(owner, "generator", None) for owner in (loader, sampler))
        self._generators = [torch.default_generator]
        self._generators += [found for found in own if isinstance(found, torch.Generator)]
        self._start = self._states()
        self._batches = 0
        self._resuming = False
        self._afterwards: torch.Tensor | None = None

    def _states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def state_dict(self) -> dict[str, Any]:
        start = self._start if self._batches else self._states()
        return {"batches": self._batches, "start": start, "random": torch.get_rng_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.keys() != {"batches", "start", "random"} or len(state["start"]) != len(
            self._start
        ):
            raise InputError(
                "this is not the state of such a loader. Give what state_dict() gave for a loader "
                "with the same sampler and generator."
            )
        self._batches, self._start, self._resuming = state["batches"], list(state["start"]), True
        torch.set_rng_state(state["random"])

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        fields, states = dict(vars(self)), self._states()
        try:
            yield
        finally:
            vars(self).update(fields)
            for generator, state in zip(self._generators, states):
                generator.set_state(state)

    def begin(self) -> None:
        """Call this before the loader draws the order of an epoch."""
        if not self._resuming:
            self._batches, self._start, self._afterwards = 0, self._states(), None
            return
        self._resuming = False
        self._afterwards = torch.get_rng_state() if self._batches else None
        for generator, state in zip(self._generators, self._start):
            generator.set_state(state)

    def remaining(self, order: Iterable[T]) -> Iterator[T]:
        """The epoch's items, less those that were given before the position was saved."""
        items = iter(order)
        for _ in itertools.islice(items, self._batches):
            pass
        if self._afterwards is not None:
            torch.set_rng_state(self._afterwards)
        yield from items

    def advance(self) -> None:
        self._batches += 1

    def finish(self) -> None:
        self._batches = 0
