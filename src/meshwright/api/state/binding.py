"""Moving a model's weights into a run's sharded store, and lending the model back whole.

The model keeps its parameter objects, which then stand for the shards. Hooks stop it from being
called, saved or loaded by itself, except inside `run.gathered()`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from meshwright.api.batch import Part
from meshwright.api.specification import Specification
from meshwright.capture.marks import capturing
from meshwright.checkpoint.adapters import export_adapter, is_adapted
from meshwright.checkpoint.export import export
from meshwright.dynamic.gathered_weights import GatheredShards
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor
from meshwright.errors import InputError, MeshwrightError
from meshwright.introspection.python_state import leaving_no_trace
from meshwright.introspection.tensor_swap import standing_in
from meshwright.ir.call import TensorType
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, whole
from meshwright.runtime.earlier_views import VIEW_OF, earlier_views
from meshwright.runtime.optimizer import Updater
from meshwright.runtime.parameters import as_plain, bind, bind_view
from meshwright.runtime.store import Source
from meshwright.runtime.stored_tensors import StoredParameter, StoredTensor, memory_of
from meshwright.runtime.whole_tensors import Access, TensorMemory
from meshwright.semi_auto.local_layer import in_local_layer

_GUARD = "_meshwright_guard"


class _Guard:
    """A hook that stops a model whose parameters are shards from being called, saved or loaded.

    A copy of the model has whole parameters, and a guard with no `access`, which stops nothing.
    """

    def __init__(self, access: Access | None = None) -> None:
        self.access = access

    def __call__(self, *_: Any) -> None:
        if (
            self.access is not None
            and not self.access.in_step
            and not (capturing() or in_local_layer())
        ):
            raise MeshwrightError(
                "this model belongs to a run, and holds only this rank's shards. Call the run, "
                "or use the model inside `with run.gathered() as model:`."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Guard, ()


def check_free(model: nn.Module) -> None:
    if any(vars(module).get(_GUARD, _Guard()).access for module in model.modules()):
        raise InputError(
            "this model already belongs to a run. Build it again, and load run.full_state_dict()."
        )


class StoredMeshTensor(StoredTensor, MeshTensor):
    """A marked parameter that belongs to a run: a stored tensor that still has placements."""

    @classmethod
    def _class_of_aliases(cls) -> type[StoredTensor]:
        return cls

    @property
    def _shards(self) -> Shards:  # type: ignore[override]
        """For `placements`, `to_local`, `reshard` and the like."""
        memory = memory_of(self)
        plan = memory.access.store.plans[memory.name]
        blank = Piece(memory.share.new_empty(0), plan.stored)
        return GatheredShards(partial(_local, memory), blank, plan.shape, memory.access.transport)


def _local(memory: TensorMemory) -> Tensor:
    access = memory.access
    if not access.store.sharding.stage:
        return access.lend(memory.name) if memory.is_weight else memory.share
    access.agree(f"read {memory.label}")
    local = access.store.local(memory.name, memory.share).clone()
    access.note_copy(memory.label, local)
    return local


def _bind(parameter: Tensor, name: str, access: Access) -> None:
    if Part.of(parameter).layout is None:
        bind(parameter, name, access, None)
        return
    bind(parameter, name, access, StoredMeshTensor)
    del vars(parameter)["_shards"]


class ModelBinding:
    """Fills the store from rank 0's weights, the marked tensors, or the given sources."""

    def __init__(
        self, spec: Specification, updater: Updater, sources: Mapping[str, Source]
    ) -> None:
        self._spec, self._updater, self._store = spec, updater, updater.store
        self._transport = self._store.transport
        self._everywhere = Layout.replicated(Mesh.of({"all": self._transport.world_size}))
        views = list(earlier_views({name: spec.parameters[name] for name in spec.trained()}))
        buffers = {id(spec.tensor(name)): name for name in spec.buffers}
        for name in spec.buffers:
            buffer = spec.tensor(name)
            if name in sources:
                buffer = sources[name](whole(tuple(buffer.shape))).clone()
            self._take_buffer(name, buffer)
        for name, parameter in spec.parameters.items():
            if name in sources:
                self._store.fill(name, self._store.share(name), sources[name])
            else:
                self._take(name, parameter)
        states = spec.optimizer.state if spec.optimizer is not None else {}
        for state in (states[p] for p in spec.parameters.values() if p in states):
            for key, entry in state.items():
                if isinstance(entry, Tensor) and entry.ndim and not entry.is_meta:
                    state[key] = self._from_rank_0(entry, entry.dtype)
        updater.adopt(spec.parameters)
        for name, parameter in spec.parameters.items():
            _bind(parameter, name, updater.access)
        for view in views:
            if id(view.tensor) in buffers:
                vars(spec.tensor(buffers[id(view.tensor)]))[VIEW_OF] = view.name
            else:
                bind_view(view, cast(StoredParameter, spec.parameters[view.name]))
        self._guard = _Guard(updater.access)
        self._hooks = self._hook()

    def _hook(self) -> list[Any]:
        hooks = []
        modules = list(self._spec.model.modules())
        # Reading a weight that has a parametrization calls these.
        readers = {
            m for each in modules if type(each) is ParametrizationList for m in each.modules()
        }
        for module in modules:
            if any(True for _ in module.parameters()):
                vars(module)[_GUARD] = self._guard
                if module not in readers:
                    hooks.append(module.register_forward_pre_hook(self._guard, prepend=True))
                hooks.append(module.register_state_dict_pre_hook(self._guard))
                hooks.append(module.register_load_state_dict_pre_hook(self._guard))
        return hooks

    def _from_rank_0(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        part, transport = Part.of(tensor), self._transport
        if part.layout is not None:
            return part.in_layout(self._everywhere, transport).to(dtype, copy=True)
        copy = part.local.to(transport.device, dtype, copy=transport.rank != 0).contiguous()
        transport.broadcast(copy)
        return copy

    def _take_buffer(self, name: str, values: Tensor) -> None:
        """It stays the same object, and in the same memory, where it can."""
        buffer = self._spec.tensor(name)
        new = self._from_rank_0(values, self._spec.buffer_type(name).dtype)
        is_plain = type(buffer) is Tensor and buffer.layout == torch.strided
        if not is_plain or buffer.is_meta or buffer.requires_grad or buffer.is_inference():
            self._spec.put(name, new)
        elif (buffer.dtype, buffer.device) == (new.dtype, new.device) and buffer.is_contiguous():
            buffer.data.copy_(new)
        else:
            buffer.data = new

    def _take(self, name: str, parameter: Tensor) -> None:
        store, part = self._store, Part.of(parameter)
        share = store.share(name)
        if part.layout is None:
            store.fill_from_whole(name, share, self._from_rank_0(parameter, share.dtype))
        else:
            local = part.in_layout(store.plans[name].stored, self._transport)
            share.view(-1).copy_(store.own_stretch(name, local))

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """Without the hooks, so that a copy made of the model is a plain model."""
        for hook in self._hooks:
            hook.remove()
        for module in self._spec.model.modules():
            vars(module).pop(_GUARD, None)
        try:
            yield
        finally:
            self._hooks = self._hook()

    def _whole(self, name: str) -> Tensor:
        return self._store.whole(name, self._store.share(name))

    def full_state_dict(self, keep: bool) -> dict[str, Any]:
        with self.on_host(keep) as model:
            return dict(model.state_dict()) if keep else {}

    @contextmanager
    def on_host(self, keep: bool) -> Iterator[nn.Module]:
        """The model with CPU copies of its tensors, which are empty on a rank that keeps none."""

        def kept(tensor: Tensor) -> Tensor:
            return tensor.cpu() if keep else tensor.new_empty(0)

        def copied(name: str, tensor: Tensor) -> Tensor:
            return wholes[name] if name in wholes else kept(tensor.detach().clone())

        model = self._spec.model
        self._updater.access.agree("gather the weights")
        wholes = {name: kept(self._whole(name)) for name in self._spec.shapes}
        with self.unguarded(), standing_in(model, copied), leaving_no_trace(model):
            yield model

    def export(self, folder: Path) -> None:
        """A tied weight is written once."""
        spec = self._spec
        self._updater.access.agree("export the weights")
        with self.unguarded(), leaving_no_trace(spec.model):
            saved = spec.model.state_dict(keep_vars=True)
        types = {
            name: TensorType(shape, spec.types[name].master) for name, shape in spec.shapes.items()
        }
        types |= {name: spec.buffer_type(name) for name in spec.buffers if name in saved}

        def dense(name: str) -> Tensor:
            return self._whole(name) if name in spec.shapes else spec.tensor(name).contiguous()

        if is_adapted(spec.model):
            with self.unguarded():  # PEFT asks some modules for the keys of their state
                export_adapter(folder, spec.model, types, spec.trained(), dense, self._transport)
        else:
            export(folder, spec.model, types, dense, self._transport)

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        """Rank 0's weights at the end are kept. A call of `eval`, made to generate, is not."""
        spec = self._spec
        self._updater.access.agree("gather the model")
        wholes = {
            name: nn.Parameter(self._whole(name), parameter.requires_grad)
            for name, parameter in spec.parameters.items()
        }
        unmarked = {
            p: wholes[n] for n, p in spec.parameters.items() if isinstance(p, StoredParameter)
        }
        for name, parameter in spec.parameters.items():
            spec.put(name, parameter if parameter in unmarked else wholes[name])
        try:
            with as_plain(unmarked):
                with self.unguarded(), spec.keeping_modes():
                    yield spec.model
                self._take_back()
        finally:
            for name, parameter in spec.parameters.items():
                spec.put(name, parameter)

    def _take_back(self) -> None:
        spec = self._spec
        with self._transport.failing_together():
            shapes = {name: tuple(p.shape) for name, p in spec.model.named_parameters()}
            for name in (*shapes, *spec.shapes):
                if shapes.get(name) != spec.shapes.get(name):
                    raise InputError(
                        f"inside run.gathered(), the shape of {name} went from "
                        f"{spec.shapes.get(name)} to {shapes.get(name)}, so the run keeps its old "
                        "weights. Change the model's structure before `distribute`."
                    )
        for name in spec.shapes:
            self._take(name, spec.tensor(name))
            spec.parameters[name].requires_grad_(spec.tensor(name).requires_grad)
        for name in spec.buffers:
            self._take_buffer(name, spec.tensor(name))
        self._updater.reload()
