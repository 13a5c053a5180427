"""A run's weights, optimizer and counters, to and from a checkpoint that any layout can load."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from meshwright.api.sharded_state import COUNTERS
from meshwright.api.task import Task
from meshwright.checkpoint.boxes import Box, boxes_of, whole_box
from meshwright.checkpoint.reading import Reader
from meshwright.checkpoint.writing import TENSOR, CheckpointWrite, Written
from meshwright.errors import CheckpointError
from meshwright.ir.call import TensorType
from meshwright.ir.products import processor
from meshwright.state.optimizer import Updater
from meshwright.state.store import Store


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def boxes_of_share(store: Store, name: str, share: Tensor) -> list[Box]:
    """`share` is this rank's, of the parameter or of a tensor that is laid out like it."""
    plan = store.plans[name]
    start, stop = store.storage_of[name].owned_range(name)
    region = plan.stored.region(plan.shape, store.transport.rank)
    return boxes_of(share, region, start) if start < stop else []


class Saver:
    """With `weights_only` it reads no state of the optimizer, and writes only the keys `kept`."""

    def __init__(
        self, task: Task, updater: Updater, weights_only: bool = False, kept: Collection[str] = ()
    ) -> None:
        self._task, self._updater, self._store = task, updater, updater.store
        self._optimizer = None if weights_only else task.optimizer
        self._weights_only, self._kept = weights_only, kept
        self._transport = updater.store.transport
        self._boxes = partial(boxes_of_share, updater.store)

    def _shared_out(self, name: str, share: Tensor) -> Written:
        """Of the ranks that hold the same share, one writes it."""
        writes = self._store.storage_of[name].bucket.counts
        type = TensorType(self._task.shapes[name], share.dtype)
        return Written(type, self._boxes(name, share.contiguous()) if writes else [])

    def _groups(self) -> list[dict[str, Any]] | None:
        """The optimizer's groups, with the names of their parameters."""
        if self._optimizer is None:
            return None
        names = {id(handle): name for name, handle in self._updater.handles.items()}
        groups = self._optimizer.param_groups
        return [{**group, "params": [names[id(p)] for p in group["params"]]} for group in groups]

    def begin(
        self, folder: Path, extra: Mapping[str, Stateful], background: bool = False
    ) -> CheckpointWrite:
        task, transport, updater = self._task, self._transport, self._updater
        tensors = {f"model.{n}": self._shared_out(n, self._store.share(n)) for n in task.shapes}
        for name in task.buffers:
            buffer = task.tensor(name)
            boxes = whole_box(buffer) if transport.rank == 0 else []
            tensors[f"model.{name}"] = Written(TensorType.of(buffer), boxes)

        states = task.optimizer.state if task.optimizer is not None else {}
        if self._weights_only:
            states = {h: {k: s[k] for k in self._kept if k in s} for h, s in states.items()}
        own = {name: states[h] for name, h in updater.handles.items() if states.get(h)}
        outlines = {
            name: {key: TENSOR if isinstance(v, Tensor) else v for key, v in state.items()}
            for name, state in own.items()
        }
        with transport.failing_together():
            _check_extra(extra)
            extra_states = {name: item.state_dict() for name, item in extra.items()}
        seen = transport.share(outlines)
        for name, state in own.items():
            is_first = not any(name in earlier for earlier in seen[: transport.rank])
            for key, entry in state.items():
                if not isinstance(entry, Tensor):
                    continue
                if self._follows_share(name, key, entry.shape == updater.handles[name].shape):
                    written = self._shared_out(name, entry)
                else:
                    written = Written(TensorType.of(entry), whole_box(entry) if is_first else [])
                tensors[f"optimizer.{name}.{key}"] = written
        rest = {
            "counters": {name: getattr(updater, name) for name in COUNTERS},
            "kernel": [*self._machine(), updater.kernel],
            "optimizer": type(self._optimizer).__name__,
            "groups": self._groups(),
            "state": {name: outline for each in seen for name, outline in each.items()},
            "extra": extra_states,
        }
        return CheckpointWrite(folder, tensors, rest, transport, background)

    def _follows_share(self, name: str, key: str, is_shaped_like_parameter: bool) -> bool:
        return is_shaped_like_parameter and key != "step" and name not in self._updater.whole

    def load(self, folder: Path, extra: Mapping[str, Stateful]) -> None:
        """Nothing is changed until every rank has found all that it needs, intact."""
        task = self._task
        with self._transport.failing_together():
            _check_extra(extra)
            reader = Reader(folder)
            rest = reader.rest()
            self._check_fit(reader, rest, extra)
        self._updater.make_ready(() if self._weights_only else rest["state"])
        with self._transport.failing_together():
            targets = {f"model.{n}": self._boxes(n, self._store.share(n)) for n in task.shapes}
            targets |= {f"model.{name}": whole_box(task.tensor(name)) for name in task.buffers}
            optimizer_state = self._blank_optimizer_state(reader, rest, targets)
            for name, boxes in targets.items():
                reader.check(name, boxes)
        with self._transport.failing_together():
            for name, boxes in targets.items():
                reader.fill(name, boxes)
            if self._optimizer is not None and optimizer_state is not None:
                self._optimizer.load_state_dict(optimizer_state)
            for name, item in extra.items():
                item.load_state_dict(rest["extra"][name])
        for name in () if self._weights_only else COUNTERS:
            setattr(self._updater, name, rest["counters"][name])
        if rest.get("kernel", [])[:-1] == self._machine():  # only then can the bits be the same
            self._updater.kernel = rest["kernel"][-1]
        self._updater.reload()

    def _machine(self) -> list[str]:
        """Rank 0's, on every rank."""
        own = [processor(), self._transport.device.type, self._task.strategy.precision]
        return self._transport.share(own)[0]

    def _check_fit(self, reader: Reader, rest: Any, extra: Mapping[str, Stateful]) -> None:
        task, where = self._task, f"the checkpoint {reader.folder}"
        if "counters" not in rest:
            raise CheckpointError(f"{where} is from save_state_dict. Read it with load_state_dict.")
        ours = {**task.shapes, **{name: tuple(task.tensor(name).shape) for name in task.buffers}}
        saved = {n[6:]: t.shape for n, t in reader.types.items() if n.startswith("model.")}
        for name in (*ours, *saved):
            if ours.get(name) != saved.get(name):
                raise CheckpointError(
                    f"{where} is of another model: the shape of {name} is {saved.get(name)} there "
                    f"and {ours.get(name)} here. Build the model as it was built then."
                )
        if missing := [name for name in extra if name not in rest["extra"]]:
            raise CheckpointError(
                f'{where} has no extra state "{missing[0]}". It has {list(rest["extra"])}.'
            )
        groups = self._groups()
        if groups is not None and rest["groups"] is None:
            raise CheckpointError(
                f"{where} holds weights alone, and no optimizer's state. Start a new run from it."
            )
        if groups is not None and (
            rest["optimizer"] != type(self._optimizer).__name__
            or [g["params"] for g in groups] != [g["params"] for g in rest["groups"]]
        ):
            raise CheckpointError(
                f"{where} is of another optimizer ({rest['optimizer']}), or of other parameter "
                "groups. Build the optimizer as it was built then."
            )

    def _blank_optimizer_state(
        self, reader: Reader, rest: Any, targets: dict[str, list[Box]]
    ) -> dict[str, Any] | None:
        """The optimizer's state for this rank, with its tensors entered in `targets`."""
        if self._optimizer is None:
            return None
        numbers = {name: i for i, name in enumerate(n for g in rest["groups"] for n in g["params"])}
        states = {}
        for name, outline in rest["state"].items():
            handle = self._updater.handles[name]
            if not handle.numel():
                continue
            state = states[numbers[name]] = dict(outline)
            for key in (key for key, item in outline.items() if item == TENSOR):
                shape, dtype = reader.types[stored := f"optimizer.{name}.{key}"]
                if self._follows_share(name, key, shape == self._task.shapes[name]):
                    state[key] = torch.empty_like(handle, dtype=dtype)
                    targets[stored] = self._boxes(name, state[key])
                else:
                    state[key] = torch.empty(shape, dtype=dtype, device="cpu")
                    targets[stored] = whole_box(state[key])
        groups = [{**g, "params": [numbers[name] for name in g["params"]]} for g in rest["groups"]]
        return {"state": states, "param_groups": groups}


def _check_extra(extra: Mapping[str, Stateful]) -> None:
    for name, item in extra.items():
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise CheckpointError(
                f'extra["{name}"] is a {type(item).__name__}. Give an object with state_dict and '
                "load_state_dict, such as a scheduler."
            )
