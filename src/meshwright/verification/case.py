"""A `Case` is what is verified: everything that decides a run, but for its mesh and its mode."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from meshwright.api.specification import ForwardFunction, LossFunction
from meshwright.api.state.initialization import StartingWeights
from meshwright.api.trees import map_leaves
from meshwright.introspection.python_state import Branch, PythonState
from meshwright.planner.plan import Plan
from meshwright.runtime.optimizer_kinds import Optimizers
from meshwright.strategy import Strategy


@dataclass(frozen=True)
class Case:
    """Each run builds a model and an optimizer of its own.

    Attributes:
        strategy: Its `clip_grad_norm` is a number, be it infinity, so that the norm is measured.
        before_update: Sets the hyperparameters of an update, which counts from 1.
        make_whole: The model with its starting weights, where `make_model` is not to give them.
        accumulate: Cuts a step's batch into those that the parallel runs accumulate.
        as_asked: What `strategy` had, where it now has the schedule that static mode chose for a
            larger model. The `plan` is then for static mode alone.
    """

    make_model: Callable[[], nn.Module]
    make_optimizer: Callable[[nn.Module], Optimizers]
    batches: Sequence[Any]
    strategy: Strategy
    seed: int
    loss_fn: LossFunction | None = None
    forward_fn: ForwardFunction | None = None
    plan: Plan | None = None
    weights: StartingWeights = None
    before_update: Callable[[Any, int], object] = lambda optimizer, update: None
    make_whole: Callable[[], nn.Module] | None = None
    accumulate: Callable[[Any], Sequence[Any]] | None = None
    as_asked: Mapping[str, Any] | None = None

    def outside_static_mode(self) -> "Case":
        if self.as_asked is None:
            return self
        return replace(self, strategy=replace(self.strategy, **self.as_asked), plan=None)

    @property
    def functions(self) -> tuple[object, ...]:
        """The functions that all runs share, and with them whatever they count or remember."""
        return self.make_model, self.make_whole, self.loss_fn, self.forward_fn

    def batch(self, step: int) -> Any:
        """A copy of the step's batch, since a step may write to it. Steps count from 1."""
        return map_leaves(
            self.batches[step - 1], lambda _, x: x.clone() if isinstance(x, torch.Tensor) else x
        )

    def branch(self) -> Branch:
        """A history of the functions' state for one run alone."""
        return Branch(PythonState(*self.functions).with_numbers())

    def seed_generators(self, step: int = 0) -> None:
        """Seed Python and NumPy for a step. Step 0 builds the model, and seeds torch too."""
        if not step:
            torch.manual_seed(self.seed)
        random.seed(self.seed + step)
        np.random.seed((self.seed + step) % 2**32)

    def clip_factor(self, norm: float) -> float:
        assert self.strategy.clip_grad_norm is not None
        return min(1.0, self.strategy.clip_grad_norm / (norm + 1e-6)) if norm < np.inf else 1.0
