"""The key of each random operation, which makes its numbers the same on every layout."""

import pickle
import random
import weakref
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.comm.transport import Transport
from meshwright.dynamic import lineage, lockstep
from meshwright.introspection import callsite
from meshwright.layout.random import draw_key

_KEYS_KEPT = 1 << 16
_recent: "weakref.WeakKeyDictionary[Transport, OrderedDict[int, int]]" = weakref.WeakKeyDictionary()


class RandomKeys:
    """Keys by seed, step, module and call number, as static mode makes them."""

    def __init__(self, seed: int, model: nn.Module | None = None) -> None:
        self.seed, self._paths = seed, None if model is None else callsite.Paths(model)
        self.begin(0)

    def begin(self, step: int) -> None:
        self.step = step
        self._calls: Counter[str] = Counter()
        self._paths_in: dict[nn.Module, callsite.Paths] = {}

    def next_key(self) -> int:
        paths = self._paths
        for model in () if paths else callsite.running_modules()[:1]:
            paths = self._paths_in.setdefault(model, callsite.Paths())  # Each lists a model once.
        module = paths.running() if paths else ""
        self._calls[module] += 1
        return draw_key(self.seed, self.step, f"{module}#{self._calls[module] - 1}")

    def serve(self, parameters: Iterable[Tensor]) -> None:
        """Give the keys of any model that has one of these parameters."""
        for parameter in parameters:
            vars(parameter)["_meshwright_draws"] = self


def next_key(transport: Transport, draws: RandomKeys | None) -> int:
    """The same key on every rank. With no `RandomKeys`, rank 0's torch generator decides it."""
    # A checkpointed module runs again in the backward pass, from the generator's saved state.
    # A token drawn from that generator is how its second run finds the keys of the first.
    token = int(torch.randint(1 << 62, (), device="cpu"))
    recent = _recent.setdefault(transport, OrderedDict())
    if _torch.in_backward() and token in recent:
        return recent[token]
    draws = draws or _of_running_model()
    if draws is None:
        lockstep.of(transport).meet(lineage.named("random key"))
    recent[token] = transport.broadcast_object(token) if draws is None else draws.next_key()
    recent.move_to_end(token)
    if len(recent) > _KEYS_KEPT:
        recent.popitem(last=False)
    return recent[token]


def host_generators() -> bytes:
    """The state of Python's and NumPy's generators."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextmanager
def rank_0s_host_generators(transport: Transport) -> Iterator[None]:
    """Inside, Python's and NumPy's generators give every rank the numbers that rank 0 gets."""
    own = (random.getstate(), np.random.get_state())
    if transport.same_everywhere(zlib.crc32(host_generators())):
        yield
        return

    def adopt(states: tuple[Any, Any]) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])

    adopt(transport.broadcast_object(own))
    try:
        yield
    finally:
        if transport.rank:
            adopt(own)


def _of_running_model() -> RandomKeys | None:
    return keys_serving(p for model in callsite.running_modules()[:1] for p in model.parameters())


def keys_serving(parameters: Iterable[Tensor]) -> RandomKeys | None:
    return next(filter(None, (vars(p).get("_meshwright_draws") for p in parameters)), None)
