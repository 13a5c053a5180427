"""`verify`: is this parallel run the one-device run?"""

import dataclasses
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright.api.batch import Batch
from meshwright.api.specification import ForwardFunction, LossFunction
from meshwright.errors import BatchError, InputError, MeshError
from meshwright.introspection.python_state import rewindable
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.simulator import simulate
from meshwright.planner.plan import Plan
from meshwright.runtime.optimizer_kinds import Optimizers
from meshwright.strategy import Strategy, measuring_norm
from meshwright.verification.case import Case
from meshwright.verification.comparison import Progress, compare
from meshwright.verification.report import Report

_MOST_BATCHES = 1000


def verify(
    make_model: Callable[[], nn.Module],
    make_optimizer: Callable[[nn.Module], Optimizers],
    batches: Iterable[Any],
    mesh: ProcessMesh | Mapping[str, int],
    *,
    loss_fn: LossFunction | None = None,
    forward_fn: ForwardFunction | None = None,
    strategy: Strategy | None = None,
    mode: str | None = None,
    plan: Plan | None = None,
    weights: str | os.PathLike[str] | None = None,
    accumulate: Callable[[Any], Sequence[Any]] | None = None,
) -> Report:
    """Train on the mesh and on one device, and compare them step by step. Every rank calls this.

    The keywords are those of `distribute`. Every rank gets the same report.

    Args:
        make_model: Builds the model anew, with any marks. `get_mesh()` is the mesh in there. It
            is called several times from one seed, and for the reference with the marks turned off.
        make_optimizer: Takes that model.
        batches: A global batch for each step.
        mesh: From `init_mesh`. Or sizes such as `{"dp": 2, "tp": 8}`, whose ranks are then
            simulated in this process, uncompiled.
        mode: The default is both, or the one that can run the model.
        accumulate: Cuts a step's batch into several. The mesh gives those to `run.accumulate`,
            and one device computes the whole batch.
    """
    if not isinstance(mesh, ProcessMesh | Mapping):
        raise MeshError(f'the mesh is {mesh!r}. Give what init_mesh returns, or {{"tp": 2}}.')
    seed = torch.initial_seed()

    def checked() -> tuple[Case, dict[str, bool]]:
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise InputError("make_model is no function. Give one that builds the model anew.")
        if not callable(make_optimizer):
            raise InputError("make_optimizer is no function. Give one that takes the model.")
        if mode not in (None, "static", "dynamic"):
            raise InputError(f'mode is {mode!r}. Give "static" or "dynamic", or None for both.')
        if not isinstance(strategy, Strategy | None):
            raise InputError(f"the strategy is {strategy!r}. Give a meshwright.Strategy.")
        if accumulate is not None and not callable(accumulate):
            raise InputError("accumulate is no function. Give one that cuts a batch into several.")
        options = (measuring_norm(strategy or Strategy()), seed, loss_fn, forward_fn, plan, weights)
        runs = {mode: True} if mode else {"dynamic": False, "static": False}
        return Case(
            make_model, make_optimizer, _listed(batches), *options, accumulate=accumulate
        ), runs

    with _without_tf32(), _own_generators():
        if not isinstance(mesh, ProcessMesh):
            return simulated(*checked(), mesh, lambda *_: None)
        with mesh.transport.failing_together():
            case, runs = checked()
        seen = mesh.transport.all_gather_object((seed, len(case.batches)))
        if len({count for _, count in seen}) > 1:
            raise BatchError("the ranks have different numbers of batches. Give all the same ones.")
        with rewindable(*case.functions):
            return compare(dataclasses.replace(case, seed=seen[0][0]), mesh, runs, lambda *_: None)


def simulated(
    case: Case, runs: Mapping[str, bool], sizes: Mapping[str, int], progress: Progress
) -> Report:
    def script(mesh: ProcessMesh) -> Report:
        return compare(case, mesh, runs, progress if mesh.is_main else lambda *_: None)

    with rewindable(*case.functions) as state:
        reports = simulate(sizes, script, compiles=False, unshared=state.with_numbers())
    return reports[0].noting(
        f"The {len(reports)} ranks were simulated in one process, with real numbers. So neither "
        "Inductor's kernels nor a real network were part of this."
    )


def _listed(batches: Iterable[Any]) -> list[Any]:
    if isinstance(batches, Mapping | Tensor) or not isinstance(batches, Iterable):
        raise BatchError(f"batches is a {type(batches).__name__}. Give a list, one for each step.")
    listed = list(itertools.islice(batches, _MOST_BATCHES + 1))
    if not 0 < len(listed) <= _MOST_BATCHES:
        raise BatchError(f"give 1 to {_MOST_BATCHES} batches, one for each step. Ten are plenty.")
    if any(part.layout for batch in listed for part in Batch.of(batch).parts.values()):
        raise BatchError("one device needs the whole of a batch. Give plain, global batches.")
    return listed


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN's default rounds fp32 operands to 10 bits, in those kernels that it picks by shape."""
    allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def _own_generators() -> Iterator[None]:
    """The caller's random numbers go on afterwards as if nothing had been drawn."""
    host, gpus = (random.getstate(), np.random.get_state()), torch.cuda.is_available()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if gpus else []):
            yield
    finally:
        random.setstate(host[0])
        np.random.set_state(host[1])
