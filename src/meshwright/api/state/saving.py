"""A run's weights, optimizer and counters, to and from a checkpoint that any layout can load."""

import copy
import math
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from meshwright._torch import tree_map_only
from meshwright.api.batch import Part
from meshwright.api.bitwise import differences
from meshwright.api.specification import Specification
from meshwright.api.state.changed_buffers import changed_buffers, put_buffers
from meshwright.api.state.coalescing import coalesced_boxes, is_coalesced
from meshwright.api.state.replicas import find_drift
from meshwright.api.state.sharded_state import COUNTERS
from meshwright.api.state.starting_weights import StartingWeightsWatch, check_recoverable
from meshwright.backends.matmul import processor
from meshwright.checkpoint.boxes import Box, boxes_of, whole_box
from meshwright.checkpoint.index import Omitted
from meshwright.checkpoint.reading import Reader
from meshwright.checkpoint.writing import TENSOR, CheckpointWrite, TensorShards
from meshwright.dynamic.reshard import unshard_dtensor
from meshwright.errors import (
    CheckpointError,
    DriftError,
    NotFiniteError,
    OtherModelError,
    WeightsOnlyCheckpointError,
    warn,
)
from meshwright.ir.call import TensorType
from meshwright.runtime.optimizer import Updater
from meshwright.runtime.optimizer_kinds import UNSHARDED_STATES, optimizer_name
from meshwright.runtime.storage import Storage
from meshwright.runtime.store import Store
from meshwright.runtime.stored_tensors import StoredTensor


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def boxes_of_share(store: Store, name: str, share: Tensor) -> list[Box]:
    """`share` is this rank's, of the parameter or of a tensor that is laid out like it."""
    plan = store.plans[name]
    start, stop = store.storage_of[name].bucket.owned_range(name)
    region = plan.stored.region(plan.shape, store.transport.rank)
    return boxes_of(share, region, start) if start < stop else []


class Saver:
    """With `weights_only` it reads no state of the optimizer, and writes only the keys `kept`.

    With a `start`, it omits the frozen weights that have not changed since.
    """

    def __init__(
        self,
        spec: Specification,
        updater: Updater,
        weights_only: bool = False,
        kept: Collection[str] = (),
        start: StartingWeightsWatch | None = None,
    ) -> None:
        self._spec, self._updater, self._store = spec, updater, updater.store
        self._optimizer = None if weights_only else spec.optimizer
        self._weights_only, self._kept, self._start = weights_only, kept, start
        self._transport = updater.store.transport
        self._boxes = partial(boxes_of_share, updater.store)

    def _shared_out(
        self, kinds: Iterable[tuple[tuple[str, str | None], torch.dtype]], states: Mapping[str, Any]
    ) -> dict[str, TensorShards]:
        """Weights (with the key None) and the states that are laid out like them.

        Of the ranks that hold the same share, the first writes it.
        """
        store, shapes = self._store, self._spec.shapes
        groups: dict[tuple[Storage, str | None, torch.dtype], dict[str, Tensor | None]] = {}
        with self._transport.failing_together():
            for (name, key), dtype in kinds:
                storage, share = store.storage_of[name], None
                if storage.bucket.counts and store.share(name).numel():
                    share = store.share(name) if key is None else states.get(name, {}).get(key)
                    if share is None:
                        raise CheckpointError(
                            f'the optimizer has no "{key}" for {name} on rank '
                            f"{self._transport.rank}, though others have. Change its state alike "
                            "on every rank."
                        )
                groups.setdefault((storage, key, dtype), {})[name] = share
        written = {}
        for (storage, key, dtype), shares in groups.items():
            if is_coalesced(storage.bucket):
                boxes = coalesced_boxes(store, storage, shares, dtype)
            else:
                held = ((name, share) for name, share in shares.items() if share is not None)
                boxes = {name: self._boxes(name, share.contiguous()) for name, share in held}
            for name in shares:
                stored = f"model.{name}" if key is None else f"optimizer.{name}.{key}"
                written[stored] = TensorShards(TensorType(shapes[name], dtype), boxes.get(name, []))
        return written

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
        """Where replicas differ, the checkpoint is finished at once, and then every rank raises."""
        self._updater.access.agree("save a checkpoint")
        with self._transport.failing_together():
            _check_extra(extra)
            extra_states = {name: item.state_dict() for name, item in extra.items()}
        # Rank 0 alone writes them, and could not gather the run's tensors among them.
        extra_states = tree_map_only(StoredTensor, copy.deepcopy, extra_states)
        with self._updater.on_shares():
            return self._begin(folder, extra_states, background)

    def _begin(self, folder: Path, extra_states: Any, background: bool) -> CheckpointWrite:
        spec, transport, updater = self._spec, self._transport, self._updater
        held = spec.optimizer.state if spec.optimizer is not None else {}
        if self._weights_only:
            held = {h: {k: s[k] for k in self._kept if k in s} for h, s in held.items()}
        states = {name: held[h] for name, h in updater.handles.items() if held.get(h)}
        self._refuse_divergence(folder, states)
        drift = find_drift(self._store, states, updater.whole)

        tensors, outlines, following = {}, {}, {}
        for name in filter(self._store.speaks_for, states):
            outlines[name] = dict(states[name])
            for key, entry in states[name].items():
                if not isinstance(entry, Tensor):
                    continue
                outlines[name][key] = TENSOR
                if self._follows_share(name, key, entry.shape == updater.handles[name].shape):
                    following[name, key] = entry.dtype
                else:
                    written = TensorShards(TensorType.of(entry), whole_box(entry))
                    tensors[f"optimizer.{name}.{key}"] = written
        reports = transport.gather_object((outlines, following))
        outlines = {name: outline for each, _ in reports for name, outline in each.items()}
        following = transport.broadcast_object(
            {k: v for _, each in reports for k, v in each.items()}
        )
        omitted = self._start.unchanged() if self._start else None
        weights = [((name, None), self._store.share(name).dtype) for name in self._stored(omitted)]
        tensors = self._shared_out([*weights, *following.items()], states) | tensors
        changed = changed_buffers(spec)
        for name, buffer in ({name: spec.tensor(name) for name in spec.buffers} | changed).items():
            if buffer is None:
                continue
            buffer = buffer if Part.of(buffer).layout is None else unshard_dtensor(buffer)
            boxes = whole_box(buffer) if transport.rank == 0 else []
            tensors[f"model.{name}"] = TensorShards(TensorType.of(buffer), boxes)
        rest = {
            "counters": {name: getattr(updater, name) for name in COUNTERS},
            "kernel": [*self._machine(), updater.kernel],
            "optimizer": optimizer_name(self._optimizer),
            "groups": self._groups(),
            "state": outlines,
            "extra": extra_states,
            "changed buffers": list(changed),
        }
        if spec.strategy.bitwise:
            rest["bitwise"] = {"exponent": self._store.scale.exponent, "facts": updater.decide_bits}
        background = background and drift is None
        write = CheckpointWrite(folder, tensors, rest, transport, background, omitted)
        if drift is not None:
            write.finish()
            raise DriftError(
                f"{drift}, so the ranks no longer train one model. The checkpoint {folder} is "
                "whole, with the first replica's values, and loading it makes them equal again. "
                "Look for a change made on some ranks only, a kernel that is not deterministic, "
                "or a faulty device."
            )
        return write

    def _stored(self, omitted: Omitted | None) -> list[str]:
        """The parameters that a checkpoint holds."""
        absent = set(omitted.names if omitted else ())
        return [name for name in self._spec.shapes if name not in absent]

    def _refuse_divergence(self, folder: Path, states: Mapping[str, Mapping[str, Any]]) -> None:
        """A weight of minus infinity may be a mask, and is saved."""
        names = list(self._spec.shapes)
        flags = []
        for name in names:
            share, state = self._store.share(name), states.get(name, {}).values()
            bad = ~(share.abs() if share.is_complex() else share).less(math.inf).all()
            for entry in filter(torch.is_tensor, state):
                bad = bad | entry.isnan().any().to(bad.device, non_blocking=True)
            flags.append(bad)
        found = torch.stack(flags).tolist() if flags else []
        own = len(names) - found.index(True) if any(found) else 0
        if first := self._transport.largest(own)[0]:
            raise NotFiniteError(
                f"{names[-first]}, or its optimizer state, is not finite, so the run has diverged. "
                f"Nothing is saved, and {folder} is as it was. Load a checkpoint, and go on with a "
                "lower learning rate. To look at the weights, use run.full_state_dict()."
            )

    def _follows_share(self, name: str, key: str, is_shaped_like_parameter: bool) -> bool:
        is_whole = key in UNSHARDED_STATES or name in self._updater.whole
        return is_shaped_like_parameter and not is_whole

    def load(self, folder: Path, extra: Mapping[str, Stateful]) -> None:
        """Nothing is changed until every rank has read all that it needs, intact.

        Until then the weights wait in the host's memory.
        """
        self._updater.access.agree("load a checkpoint")
        with self._updater.on_shares():
            rest = self._load(folder, extra)
        with self._transport.failing_together():
            for name, item in extra.items():
                item.load_state_dict(rest["extra"][name])

    def _load(self, folder: Path, extra: Mapping[str, Stateful]) -> Any:
        spec = self._spec
        with self._transport.failing_together():
            _check_extra(extra)
            reader = Reader(folder)
            rest = reader.rest()
            changed = {*changed_buffers(spec), *rest.get("changed buffers", ())}
            self._check_fit(reader, rest, extra, changed)
        buffers = [name for name in spec.buffers if name not in changed]
        self._updater.make_ready(() if self._weights_only else rest["state"])
        parameters = self._stored(reader.omitted)
        ours = {name: self._store.share(name) for name in parameters}
        ours |= {name: spec.tensor(name).detach() for name in buffers}
        with self._transport.failing_together():
            read = {
                name: torch.empty(t.shape, dtype=t.dtype, device="cpu") for name, t in ours.items()
            }
            targets = {f"model.{name}": self._boxes(name, read[name]) for name in parameters}
            targets |= {f"model.{name}": whole_box(read[name]) for name in buffers}
            optimizer_state = self._blank_optimizer_state(reader, rest, targets)
            for name, boxes in targets.items():
                reader.fill(name, boxes)
            saved = (name for name in changed if f"model.{name}" in reader.types)
            others = {n: reader.whole(f"model.{n}").to(self._transport.device) for n in saved}
        del targets
        with self._transport.failing_together():
            for name, tensor in ours.items():
                tensor.detach().copy_(read.pop(name))
            put_buffers(spec, sorted(changed), others)
            if self._optimizer is not None and optimizer_state is not None:
                self._updater.load_state(optimizer_state)
        for name in () if self._weights_only else COUNTERS:
            setattr(self._updater, name, rest["counters"][name])
        if spec.strategy.bitwise:
            if "bitwise" in rest and not self._weights_only:
                self._go_on_bitwise(rest["bitwise"], folder)
        elif rest.get("kernel", [])[:-1] == self._machine():  # only then can the bits be the same
            self._updater.kernel = rest["kernel"][-1]
        self._updater.reload()
        return rest

    def _go_on_bitwise(self, saved: Mapping[str, Any], folder: Path) -> None:
        self._store.scale.exponent = saved["exponent"]
        if found := differences(self._updater.decide_bits, saved["facts"]):
            warn(
                f"from {folder} on, this run has other bits than the one that saved it would have "
                f"had, since {found}."
            )

    def _machine(self) -> list[str]:
        """Rank 0's, on every rank."""
        own = [processor(), self._transport.device.type, self._spec.strategy.precision]
        return self._transport.broadcast_object(own)

    def _check_fit(
        self, reader: Reader, rest: Any, extra: Mapping[str, Stateful], changed: Collection[str]
    ) -> None:
        spec, where = self._spec, f"the checkpoint {reader.folder}"
        if "counters" not in rest:
            raise CheckpointError(f"{where} is from save_state_dict. Read it with load_state_dict.")
        ours = {**spec.shapes, **{name: tuple(spec.tensor(name).shape) for name in spec.buffers}}
        saved: dict[str, Any] = {
            n[6:]: t.shape for n, t in reader.types.items() if n.startswith("model.")
        }
        omitted = reader.omitted.names if reader.omitted else ()
        saved |= {name: ours.get(name, "that of the starting weights") for name in omitted}
        for name in (*ours, *saved):
            if ours.get(name) != saved.get(name) and name not in changed:
                raise OtherModelError(
                    f"{where} is of another model: the shape of {name} is {saved.get(name)} there "
                    f"and {ours.get(name)} here. {OtherModelError.remedy}"
                )
        if reader.omitted:
            origin = self._start.origin if self._start and not self._updater.attempts else None
            check_recoverable(reader.folder, reader.omitted, origin)
        if missing := [name for name in extra if name not in rest["extra"]]:
            raise CheckpointError(
                f'{where} has no extra state "{missing[0]}". It has {list(rest["extra"])}.'
            )
        groups = self._groups()
        if groups is not None and rest["groups"] is None:
            raise WeightsOnlyCheckpointError(
                f"{where} holds weights alone, and no optimizer's state. "
                + WeightsOnlyCheckpointError.remedy
            )
        if groups is not None and (
            rest["optimizer"] != optimizer_name(self._optimizer)
            or [{*g["params"]} for g in groups] != [{*g["params"]} for g in rest["groups"]]
        ):
            raise CheckpointError(
                f"{where} is of another optimizer ({rest['optimizer']}), or of other parameter "
                "groups. Build the optimizer as it was built then."
            )

    def _blank_optimizer_state(
        self, reader: Reader, rest: Any, targets: dict[str, list[Box]]
    ) -> dict[str, Any] | None:
        """The optimizer's state for this rank, with its tensors entered in `targets`."""
        if (own := self._groups()) is None:
            return None
        numbers = {name: i for i, name in enumerate(n for g in own for n in g["params"])}
        states, device = {}, "cpu" if self._updater.offloads else None
        for name, outline in rest["state"].items():
            handle = self._updater.handles[name]
            if not handle.numel():
                continue
            state = states[numbers[name]] = dict(outline)
            for key in (key for key, item in outline.items() if item == TENSOR):
                shape, dtype = reader.types[stored := f"optimizer.{name}.{key}"]
                if self._follows_share(name, key, shape == self._spec.shapes[name]):
                    state[key] = torch.empty_like(handle, dtype=dtype, device=device)
                    targets[stored] = self._boxes(name, state[key])
                else:
                    state[key] = torch.empty(shape, dtype=dtype, device="cpu")
                    targets[stored] = whole_box(state[key])
        groups = [
            {**saved, "params": [numbers[name] for name in group["params"]]}
            for saved, group in zip(rest["groups"], own)
        ]
        return {"state": states, "param_groups": groups}


def _check_extra(extra: Mapping[str, Stateful]) -> None:
    for name, item in extra.items():
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise CheckpointError(
                f'extra["{name}"] is a {type(item).__name__}. Give an object with state_dict and '
                "load_state_dict, such as a scheduler."
            )
