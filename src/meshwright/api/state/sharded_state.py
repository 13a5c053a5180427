"""`run.state_dict()` and `run.set_state_dict()`: one rank's shards, for the same layout alone."""

import copy
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import tree_map_only
from meshwright.api.specification import Specification
from meshwright.errors import InputError
from meshwright.layout import pieces
from meshwright.runtime.optimizer import Updater
from meshwright.runtime.optimizer_kinds import UNSHARDED_STATES, parameters_of
from meshwright.runtime.store import Store

VERSION = 2
"""In version 1, ZeRO did not shard over `ep` and `cp`."""
COUNTERS = ("updates", "attempts", "good_steps", "loss_scale", "seed")


def _where(spec: Specification, updater: Updater) -> dict[str, Any]:
    """Which elements of each parameter this rank's tensors stand for."""
    store, rank = updater.store, updater.store.transport.rank
    return {
        name: {
            "shape": list(plan.shape),
            "indices": [list(map(list, runs)) for runs in plan.stored.region(plan.shape, rank)],
            "range": list(store.storage_of[name].bucket.owned_range(name)),
        }
        for name, plan in store.plans.items()
    }


def _tensors(spec: Specification, updater: Updater) -> dict[str, Any]:
    shares = {name: updater.store.share(name) for name in spec.shapes}
    return shares | {name: spec.tensor(name) for name in spec.buffers}


def sharded_state(spec: Specification, updater: Updater) -> dict[str, Any]:
    with updater.on_shares():
        optimizer = None if spec.optimizer is None else spec.optimizer.state_dict()
    return {
        "version": VERSION,
        "model": _tensors(spec, updater),
        "optimizer": optimizer,
        "where": _where(spec, updater),
        "whole": sorted(updater.whole),
        **{name: getattr(updater, name) for name in COUNTERS},
        **({"exponent": updater.store.scale.exponent} if spec.strategy.bitwise else {}),
    }


def _may_recut(spec: Specification, updater: Updater, old: Mapping[str, Any]) -> bool:
    """Whether it differs from this run in ZeRO's stretches, or in the stages that have a weight.

    The former goes for version 1 alone. The cuts of a pipeline may change from start to start.
    """
    where, transport = _where(spec, updater), updater.store.transport
    pairs = [(at, old["where"].get(name)) for name, at in where.items()]
    is_other = len(where) != len(old["where"]) or any(
        b is None or a["shape"] != b["shape"] for a, b in pairs
    )
    held = (
        []
        if is_other
        else [[at["range"][1] > 0 or all(at["indices"]) for at in pair] for pair in pairs]
    )
    moves = [a["indices"] != b["indices"] for a, b in pairs] if held else []
    is_other = is_other or any(differs and all(both) for differs, both in zip(moves, held))
    is_foreign, has_moved, is_old = transport.largest(is_other, any(moves), old["version"] == 1)
    has_stages = any(
        len(p.stored.mesh.ranks) < transport.world_size for p in updater.store.plans.values()
    )
    return not is_foreign and bool(has_stages if has_moved else is_old)


def _recut(spec: Specification, updater: Updater, old: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state, with the parts that this rank has now. All ranks call this."""
    store, transport, where = updater.store, updater.store.transport, _where(spec, updater)
    new = {**old, "model": dict(old["model"]), "optimizer": copy.copy(old["optimizer"])}
    states = dict(old["optimizer"]["state"]) if old["optimizer"] else {}
    groups = spec.optimizer.param_groups if spec.optimizer is not None else ()
    numbers = {id(p): n for n, p in enumerate(p for group in groups for p in group["params"])}
    for name in store.plans:
        if not transport.largest(old["where"][name] != where[name])[0]:
            continue
        number = None if name in old.get("whole", ()) else numbers.get(id(updater.handles[name]))
        own = {None: old["model"][name], **states.get(number, {})}
        # A stretch of no elements had no optimizer state, so ask what the others have.
        outline: dict[Any, Any] = {k: v if _is_scalar(k, v) else None for k, v in own.items()}
        outline = {k: v for each in transport.all_gather_object(outline) for k, v in each.items()}
        for key in (key for key, value in outline.items() if value is None):
            outline[key] = _share_of(store, name, own.get(key), old["where"][name])
        new["model"][name] = weights = outline.pop(None)
        states.pop(number, None)
        states |= {number: outline} if outline and weights.numel() else {}
    if new["optimizer"]:
        new["optimizer"]["state"] = states
    return new | {"where": where}


def _share_of(store: Store, name: str, part: Tensor | None, at: Mapping[str, Any]) -> Tensor:
    """This rank's share of a tensor, of which each rank has had a `part`."""
    transport, share = store.transport, torch.empty_like(store.share(name))
    whole, (start, stop) = share.new_full(at["shape"], -math.inf), at["range"]
    if part is not None and part.numel() == stop - start > 0:
        region = tuple(tuple(map(tuple, runs)) for runs in at["indices"])
        places = pieces.take(torch.arange(whole.numel()).view(whole.shape), region)
        whole.view(-1)[places.reshape(-1)[start:stop]] = part.reshape(-1).to(whole)
    whole = transport.all_reduce(whole, "max")
    if whole.isneginf().any():
        raise InputError(
            f"the ranks' states do not hold all of {name}. Give each rank its own state, and name "
            "the schedule and the pipeline_cuts that it had."
        )
    store.fill_from_whole(name, share, whole)
    return share


def _is_scalar(key: str | None, value: Any) -> bool:
    """Whether an entry of the optimizer's state is one for the whole parameter."""
    return key is not None and not (isinstance(value, Tensor) and value.ndim)


def restore(spec: Specification, updater: Updater, state: Mapping[str, Any]) -> None:
    """Nothing is changed unless the state fits on every rank."""
    with updater.on_shares():
        _restore(spec, updater, state)


def _restore(spec: Specification, updater: Updater, state: Mapping[str, Any]) -> None:
    transport, tensors = updater.store.transport, _tensors(spec, updater)
    with transport.failing_together():
        if not isinstance(state, Mapping) or state.get("version") not in (1, VERSION):
            raise InputError(
                f"this is not a state of version 1 or {VERSION} from run.state_dict(). To load "
                "whole weights, call model.load_state_dict inside `with run.gathered() as model:`."
            )
    if _may_recut(spec, updater, state):
        state = _recut(spec, updater, state)
    with transport.failing_together():
        where = _where(spec, updater)
        for name in (*tensors, *state["model"]):
            given, own = state["model"].get(name), tensors.get(name)
            fits = given is not None and own is not None and given.numel() == own.numel()
            if not fits or state["where"].get(name) != where.get(name):
                raise InputError(
                    f"the state holds another part of {name} than rank {transport.rank} does. "
                    "Give each rank its own state, from the same model, mesh and strategy."
                )
        if spec.optimizer is not None and state["optimizer"] is not None:
            sizes = [
                [len(g["params"]) for g in groups]
                for groups in (state["optimizer"]["param_groups"], spec.optimizer.param_groups)
            ]
            if sizes[0] != sizes[1]:
                raise InputError(
                    f"the state's optimizer has groups of {sizes[0]} parameters, and this one "
                    f"{sizes[1]}. Build the optimizer as it was built then."
                )
    if spec.optimizer is not None and state["optimizer"] is not None:
        updater.make_ready(state.get("whole", ()))
        saved = copy.deepcopy(state["optimizer"])
        _shard_whole_states(updater, saved["state"], set(state.get("whole", ())) - updater.whole)
        if updater.whole.difference(state.get("whole", ())):
            # Earlier versions kept a stage's state on that stage alone.
            for theirs in transport.all_gather_object(
                tree_map_only(Tensor, Tensor.cpu, saved["state"])
            ):
                saved["state"] = theirs | saved["state"]
        updater.load_state(saved)
    for name, tensor in tensors.items():
        tensor.copy_(state["model"][name].reshape(tensor.shape))
    updater.store.scale.exponent = state.get("exponent", updater.store.scale.exponent)
    for name in COUNTERS:
        setattr(updater, name, state[name])
    updater.reload()


def _shard_whole_states(updater: Updater, states: dict[int, Any], names: Collection[str]) -> None:
    """Earlier versions kept the state of Muon and Adafactor whole."""
    assert updater.optimizer is not None
    numbers = {id(handle): n for n, handle in enumerate(parameters_of(updater.optimizer))}
    for name in names:
        state = states.get(numbers.get(id(updater.handles[name]), -1), {})
        for key in state.keys() - UNSHARDED_STATES:
            whole, state[key] = state[key], torch.empty_like(updater.store.share(name))
            updater.store.fill_from_whole(name, state[key], whole)
