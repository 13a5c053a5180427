"""The exponential moving average (EMA) of the weights.

The EMA of a weight is an entry of the optimizer's state, and so it is sharded, saved and resumed
with that state. A weight that has never been updated has no entry, and is its own EMA.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from meshwright.api.dist_model import DistModel
from meshwright.runtime.optimizer_kinds import EXTRA_STATES, Optimizers, each_of
from meshwright.runtime.step_hooks import on_shares

EMA = "ema"
DECAY = "ema_decay"
"""The key of a parameter group that says how much of the average the next update keeps."""


def attach_ema(optimizer: optim.Optimizer) -> None:
    """Have each `optimizer.step()` update the EMA."""
    # Torch's optimizers set up a state only while it is empty, so a first entry has to wait.
    waiting: dict[Tensor, Tensor] = {}

    @on_shares
    def before(*_: Any) -> None:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            # Muon's gradients go to the rank that updates the whole matrix, and are not shown.
            is_updated = (
                weight.numel() if isinstance(optimizer, optim.Muon) else weight.grad is not None
            )
            if is_updated and EMA not in optimizer.state.get(weight, ()):
                waiting[weight] = weight.detach().clone()

    @on_shares
    @torch.no_grad()
    def after(*_: Any) -> None:
        while waiting:
            weight, start = waiting.popitem()
            optimizer.state[weight][EMA] = start
        averages = _emas(optimizer)
        for group in optimizer.param_groups:
            for weight in filter(averages.__contains__, group["params"]):
                averages[weight].lerp_(weight, 1 - group[DECAY])

    setattr(optimizer, EXTRA_STATES, 1)
    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)


def drop_ema(optimizer: Optimizers, run: DistModel) -> None:
    """Remove an EMA that came with another run's checkpoint, and would go stale in this one."""
    with run.optimizer_shards():
        for state in (state for each in each_of(optimizer) for state in each.state.values()):
            state.pop(EMA, None)


@contextmanager
def using_ema(optimizer: Optimizers, run: DistModel) -> Iterator[None]:
    """Inside, the run computes with the EMA, if there is one. Every rank enters this."""

    @torch.no_grad()
    def swap() -> None:
        with run.optimizer_shards(edits_weights=True):
            for weight, average in _emas(optimizer).items():
                kept = weight.clone()
                weight.copy_(average)
                average.copy_(kept)

    swap()
    yield  # After an error the run is over, and a second swap would wait for ranks that have left.
    swap()


def _emas(optimizer: Optimizers) -> dict[Tensor, Tensor]:
    states = (pair for each in each_of(optimizer) for pair in each.state.items())
    return {weight: state[EMA] for weight, state in states if EMA in state}
