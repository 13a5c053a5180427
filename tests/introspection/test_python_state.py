"""The snapshot of the Python state that a step can reach."""

import itertools
import logging
import queue
import random
import time
import types
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from support.small import Mlp
from support.zoo import tiny_model, token_batch
from torch.utils.data import DataLoader

from meshwright.errors import UnsupportedError
from meshwright.introspection.python_state import leaving_no_trace

CALLS = 0


def count_in_a_global():
    global CALLS
    CALLS += 1
    return CALLS


def in_a_closure():
    calls = 0

    @torch.no_grad()
    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


def in_a_default():
    def count(calls=[]):  # noqa: B006
        calls.append(None)
        return len(calls)

    return count


def in_a_slot():
    @dataclass(slots=True)
    class Meter:
        calls: int = 0

        def count(self):
            self.calls += 1
            return self.calls

    return Meter().count


def in_a_class():
    class Meter:
        def __call__(self):
            Meter.calls = getattr(Meter, "calls", 0) + 1
            return Meter.calls

    return Meter()


def in_containers():
    def count(held):
        held.counter["calls"] += 1
        held.recent[0].append(held.counter["calls"])
        held.seen.add(len(held.recent[0]))
        held.array[0] += len(held.seen)
        return int(held.array[0])

    held = {"counter": Counter(), "recent": (deque(),), "seen": set(), "array": np.zeros(1)}
    return partial(count, types.SimpleNamespace(**held))


def drawing_from(iterator):
    return lambda: int(next(iterator))


def drawing_with(draw):
    return lambda: draw()


COUNTERS = {
    "closure": in_a_closure,
    "default": in_a_default,
    "slot": in_a_slot,
    "class": in_a_class,
    "containers": in_containers,
    "count": lambda: drawing_from(itertools.count()),
    "generator": lambda: drawing_from(random.randrange(99) for _ in range(9)),
    "loader": lambda: drawing_from(iter(DataLoader(range(9), shuffle=True))),
    "own Random": lambda: drawing_with(random.Random(0).random),
    "NumPy's": lambda: drawing_with(np.random.default_rng(0).random),
    "the host's": lambda: lambda: random.random() + np.random.rand(),
}


@pytest.mark.parametrize("make", COUNTERS.values(), ids=COUNTERS)
def test_an_extra_run_leaves_no_trace(make):
    def numbers(extra_runs):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        count = make()
        for _ in range(extra_runs):
            with leaving_no_trace(count, None):
                count(), count()
        return [count() for _ in range(4)]

    assert numbers(2) == numbers(0)


def test_globals_configs_and_lazy_hooks_are_put_back():
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda *_: count_in_a_global() and None)
    with leaving_no_trace(model):
        model.config.rms_norm_eps, before = 7.0, CALLS
        model(**token_batch(), output_hidden_states=True)
    assert (CALLS, model.config.rms_norm_eps) == (before, tiny_model().config.rms_norm_eps)
    states = model(**token_batch(), output_hidden_states=True).hidden_states
    assert len(states) == model.config.num_hidden_layers + 1


def test_what_others_own_is_left_alone():
    logger, jobs = logging.getLogger("test_python_state"), queue.Queue()
    with leaving_no_trace(lambda: (logger, jobs, random)):
        logger.setLevel(logging.ERROR)
        jobs.put(1)
    assert (logger.level, jobs.get_nowait()) == (logging.ERROR, 1)


def test_a_large_dataset_is_not_searched_and_a_long_history_is_put_back():
    model, rows = Mlp(), [{"ids": [row]} for row in range(100_000)]
    start = time.process_time()
    with leaving_no_trace(model, lambda: rows):
        rows.append(None)
    assert time.process_time() - start < 0.2
    assert len(rows) == 100_000


def test_a_write_to_an_array_that_is_too_large_to_copy_is_refused():
    counts = np.zeros(1 << 20)
    with pytest.raises(UnsupportedError, match="as a tensor"), leaving_no_trace(lambda: counts):
        counts[0] += 1
    counts[0] += 1
