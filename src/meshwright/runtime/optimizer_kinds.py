"""What a run knows about the user's optimizer, which decides what that is given to update.

elementwise   SGD, AdamW and the like   this rank's shards
per tensor    Muon and Adafactor        each tensor whole, on one rank (`owned_updates`)
any other     a `step` of the user's    every tensor whole, on every rank
"""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from meshwright import _torch
from meshwright.errors import InputError, UnsupportedError, warn
from meshwright.introspection.python_state import leaving_no_trace

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
"""Optimizers that give the same result on any part of a tensor as on the whole."""
PER_TENSOR = (optim.Muon, optim.Adafactor)
"""Optimizers that look across the elements of a tensor, and at no other tensor."""
UNSHARDED_STATES = ("step", "row_var", "col_var")
"""Entries of their states that are not laid out like the parameter, even if they have its shape."""
EXTRA_STATES = "_meshwright_extra_states"
"""The attribute of an optimizer that counts the tensors which its hooks keep for each weight."""
_ADAMS_STATES = 2


class OptimizerList:
    """Several optimizers for different parameters, with the groups and the state of them all."""

    def __init__(self, optimizers: Sequence[optim.Optimizer]) -> None:
        self.optimizers = tuple(optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:
        return {key: state for each in self.optimizers for key, state in each.state.items()}

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the parameters numbered through all the groups."""
        states, groups, first = dict[int, Any](), list[Any](), 0
        for own in (each.state_dict() for each in self.optimizers):
            states |= {first + number: state for number, state in own["state"].items()}
            groups += [
                g | {"params": [first + n for n in g["params"]]} for g in own["param_groups"]
            ]
            first += sum(len(group["params"]) for group in own["param_groups"])
        return {"state": states, "param_groups": groups}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        remaining = iter(saved["param_groups"])
        for each in self.optimizers:
            groups = [next(remaining) for _ in each.param_groups]
            own = {number for group in groups for number in group["params"]}
            states = {number: state for number, state in saved["state"].items() if number in own}
            each.load_state_dict({"state": states, "param_groups": groups})


Optimizers = optim.Optimizer | Sequence[optim.Optimizer]
"""What a user gives."""
AnyOptimizer = optim.Optimizer | OptimizerList


def as_one(given: Optimizers | None) -> AnyOptimizer | None:
    """Check what a user gave, and make one optimizer of a list."""
    if given is None:
        return None
    listed = list(given) if isinstance(given, list | tuple) and given else [given]
    held: dict[int, Any] = {}
    for each in listed:
        if not isinstance(each, optim.Optimizer):
            raise InputError(
                f"the optimizer is a {type(each).__name__}. Give a torch.optim.Optimizer, or a "
                "list of one or more."
            )
        for parameter in (p for p in parameters_of(each) if id(p) in held):
            raise InputError(
                f"the {held[id(parameter)]} and the {type(each).__name__} both hold a parameter "
                f"of shape {list(parameter.shape)}. Give each parameter to one optimizer."
            )
        held |= dict.fromkeys(map(id, parameters_of(each)), type(each).__name__)
    return OptimizerList(listed) if len(listed) > 1 else listed[0]  # type: ignore[arg-type,return-value]


def each_of(optimizer: AnyOptimizer | Optimizers | None) -> tuple[optim.Optimizer, ...]:
    if isinstance(optimizer, OptimizerList):
        return optimizer.optimizers
    if isinstance(optimizer, Sequence):
        return tuple(optimizer)
    return () if optimizer is None else (optimizer,)


def optimizer_name(optimizer: AnyOptimizer | None) -> str:
    """Such as "Muon+AdamW". Checkpoints record it."""
    return "+".join(type(each).__name__ for each in each_of(optimizer)) or "NoneType"


def parameters_of(optimizer: AnyOptimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def steps_as(optimizer: optim.Optimizer, kinds: Iterable[type[optim.Optimizer]]) -> bool:
    """A subclass counts as long as it keeps torch's `step`."""
    return any(inspect.unwrap(type(optimizer).step) is inspect.unwrap(k.step) for k in kinds)


def takes_shards(optimizer: AnyOptimizer | None) -> bool:
    return all(steps_as(each, (*ELEMENTWISE, *PER_TENSOR)) for each in each_of(optimizer))


@torch.no_grad()
def step_alone(
    optimizer: optim.Optimizer, group: Mapping[str, Any], weight: Tensor, state: dict[str, Any]
) -> dict[str, Any]:
    """Update one tensor with a group's settings, and give its new state. No hook runs."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    twin.param_groups = [{**group, "params": [weight]}]
    twin.state = defaultdict(dict, {weight: state})
    inspect.unwrap(type(twin).step)(twin)
    return twin.state[weight]


def states_per_weight(optimizer: AnyOptimizer | None) -> float:
    """For predictions of memory: from a step of a copy of the optimizer, on one small matrix."""
    if optimizer is None:
        return _ADAMS_STATES
    if isinstance(optimizer, OptimizerList):
        sizes = [sum(p.numel() for p in parameters_of(each)) for each in optimizer.optimizers]
        return float(np.average(list(map(states_per_weight, optimizer.optimizers)), weights=sizes))
    extra, weight = (
        getattr(optimizer, EXTRA_STATES, 0),
        nn.Parameter(torch.ones(32, 32, device="cpu")),
    )
    weight.grad = torch.ones_like(weight)
    hooks = [hook for table in _torch.global_step_hooks() for hook in table.values()]
    try:
        with leaving_no_trace(type(optimizer), *hooks), torch.no_grad():
            group = optimizer.param_groups[0] | {"fused": None, "capturable": False}
            state = step_alone(optimizer, group, weight, {})
    except Exception as error:  # the user's own optimizer may need anything
        warn(
            f"the size of {type(optimizer).__name__}'s state is not known, since a trial step "
            f"raised {error!r}. The predicted memory counts it as Adam's."
        )
        return _ADAMS_STATES + extra
    states = filter(torch.is_tensor, state.values())
    return round(sum(state.nbytes for state in states) / weight.nbytes) + extra


def check_optimizer(optimizer: AnyOptimizer | None, sharding_stage: int, offloads: bool) -> None:
    for each in each_of(optimizer):
        name = type(each).__name__
        closure = inspect.signature(type(each).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise UnsupportedError(
                f"{name} needs a closure, to evaluate the loss again within a step. "
                "Use an optimizer that does not, such as AdamW."
            )
        if offloads and not steps_as(each, ELEMENTWISE):
            raise UnsupportedError(
                f"offload_optimizer updates a piece of a tensor at a time, which {name} cannot do. "
                f"Leave it out, or use one of {', '.join(kind.__name__ for kind in ELEMENTWISE)}."
            )
        if sharding_stage and not takes_shards(each):
            raise UnsupportedError(
                f"{name} is not known to treat each tensor by itself, so it cannot update the "
                f"shards of sharding_stage={sharding_stage}. Give sharding_stage=0, or use one of "
                f"{', '.join(kind.__name__ for kind in (*ELEMENTWISE, *PER_TENSOR))}. Code that a "
                "subclass runs around their `step` can go into the optimizer's step hooks."
            )
