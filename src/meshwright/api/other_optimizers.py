"""Stopping a second optimizer that waits for gradients which a run does not compute.

On one device, `backward` gives a gradient to every tensor that requires one. A run computes those
of its own optimizer alone, so another's `step()` would do nothing, and say nothing.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from meshwright.errors import InputError

_OF_RUNS: WeakSet[Optimizer] = WeakSet()
_PASSED_OVER = WeakIdKeyDictionary()


def note_run(optimizer: Optimizer) -> None:
    _OF_RUNS.add(optimizer)


def note_passed_over(tensors: Iterable[Tensor]) -> None:
    """A step has computed with these, and given them no gradient."""
    for tensor in tensors:
        if tensor not in _PASSED_OVER and tensor.requires_grad:
            _PASSED_OVER[tensor] = True
            _watch()


@cache
def _watch() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    if optimizer in _OF_RUNS or has_closure:
        return
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(p in _PASSED_OVER for p in held) and all(p.grad is None for p in held):
        raise InputError(
            f"this {type(optimizer).__name__} has no gradient to step with, since a run computes "
            "only those of the optimizer that it was given. Make these tensors parameters of the "
            "model, and give the run one optimizer with a group for each kind."
        )
