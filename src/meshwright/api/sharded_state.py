"""The state of a run as one rank holds it."""

import copy
from collections.abc import Mapping
from typing import Any

from meshwright.api.task import Task
from meshwright.errors import InputError
from meshwright.state.optimizer import Updater

VERSION = 1
COUNTERS = ("updates", "attempts", "good_steps", "loss_scale", "seed")


def _where(task: Task, updater: Updater) -> dict[str, Any]:
    """Which elements of each parameter this rank's tensors stand for."""
    store, rank = updater.store, updater.store.transport.rank
    return {
        name: {
            "shape": list(plan.shape),
            "indices": [list(map(list, runs)) for runs in plan.stored.region(plan.shape, rank)],
            "range": list(store.storage_of[name].owned_range(name)),
        }
        for name, plan in store.plans.items()
    }


def _tensors(task: Task, updater: Updater) -> dict[str, Any]:
    shares = {name: updater.store.share(name) for name in task.shapes}
    return shares | {name: task.tensor(name) for name in task.buffers}


def sharded_state(task: Task, updater: Updater) -> dict[str, Any]:
    return {
        "version": VERSION,
        "model": _tensors(task, updater),
        "optimizer": None if task.optimizer is None else task.optimizer.state_dict(),
        "where": _where(task, updater),
        "whole": sorted(updater.whole),
        **{name: getattr(updater, name) for name in COUNTERS},
    }


def restore(task: Task, updater: Updater, state: Mapping[str, Any]) -> None:
    """Nothing is changed unless the state fits on every rank."""
    transport, tensors = updater.store.transport, _tensors(task, updater)
    with transport.failing_together():
        if not isinstance(state, Mapping) or state.get("version") != VERSION:
            raise InputError(
                f"this is not a state of version {VERSION} from run.state_dict(). To load whole "
                "weights, call model.load_state_dict inside `with run.gathered() as model:`."
            )
        where = _where(task, updater)
        for name in (*tensors, *state["model"]):
            given, own = state["model"].get(name), tensors.get(name)
            fits = given is not None and own is not None and given.numel() == own.numel()
            if not fits or state["where"].get(name) != where.get(name):
                raise InputError(
                    f"the state holds another part of {name} than rank {transport.rank} does. "
                    "Give each rank its own state, from the same model, mesh and strategy."
                )
        if task.optimizer is not None and state["optimizer"] is not None:
            sizes = [
                [len(g["params"]) for g in groups]
                for groups in (state["optimizer"]["param_groups"], task.optimizer.param_groups)
            ]
            if sizes[0] != sizes[1]:
                raise InputError(
                    f"the state's optimizer has groups of {sizes[0]} parameters, and this one "
                    f"{sizes[1]}. Build the optimizer as it was built then."
                )
    if task.optimizer is not None and state["optimizer"] is not None:
        updater.make_ready(state.get("whole", ()))
        task.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
    for name, tensor in tensors.items():
        tensor.copy_(state["model"][name].reshape(tensor.shape))
    for name in COUNTERS:
        setattr(updater, name, state[name])
    updater.reload()
