"""Stopping an `optimizer.step()` that a run does not account for.

A run steps its own optimizer, and computes no gradient for any other. So a `step()` left in the
loop would update the weights twice, and a second optimizer's would do nothing, both in silence.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from meshwright.errors import InputError
from meshwright.runtime.stored_tensors import StoredTensor

_TRAINED, _PASSED_OVER = WeakIdKeyDictionary(), WeakIdKeyDictionary()
_in_update = threading.local()


def note_parameters(trained: Iterable[Tensor], others: Iterable[Tensor]) -> None:
    """A run's steps compute with the `others`, and give a gradient to the `trained` alone."""
    _watch()
    _TRAINED.update(dict.fromkeys(trained))
    _PASSED_OVER.update(dict.fromkeys(tensor for tensor in others if tensor.requires_grad))


@contextmanager
def updating() -> Iterator[None]:
    """Inside, this thread's optimizers step for a run."""
    _in_update.is_on = True
    try:
        yield
    finally:
        _in_update.is_on = False


@cache
def _watch() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if getattr(_in_update, "is_on", False) or not (_TRAINED or _PASSED_OVER):
        return
    name = type(optimizer).__name__
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(isinstance(p, StoredTensor) and p in _TRAINED for p in held):
        raise InputError(
            f"this {name} holds parameters that a run trains, and each call of the run takes the "
            "step itself. Leave `step()` out of the loop. To change the optimizer, change its "
            "groups, or make a new run."
        )
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    is_passed_over = any(p in _PASSED_OVER for p in held) and not has_closure
    if is_passed_over and all(p.grad is None for p in held):
        raise InputError(
            f"this {name} has no gradient to step with, since a run computes only those of the "
            "optimizer that it was given. Make these tensors parameters of the model, and give "
            "the run a list of all the optimizers."
        )
