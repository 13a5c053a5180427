"""The one-device program that a run must equal: a model, its call, its loss and its optimizer."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright._torch import without_torch_function
from meshwright.api.batch import Part
from meshwright.api.call import Mode, RunCall
from meshwright.api.trees import Named, filled, map_leaves
from meshwright.capture.captured import TensorSpec
from meshwright.capture.interpreter import Subject
from meshwright.capture.loss import default_loss, loss_and_metrics
from meshwright.capture.precision import (
    LOW_TYPES,
    backward_precision,
    casts,
    compute_type,
    mixed_precision,
    widened,
)
from meshwright.comm.transport import Transport
from meshwright.errors import InputError, ShardingError, warn
from meshwright.introspection.structure import Structure
from meshwright.introspection.tensor_swap import setting_slots, tensor_slots
from meshwright.ir.call import TensorType
from meshwright.layout.placement import REPLICATED, Layout
from meshwright.runtime.buckets import ParameterTypes
from meshwright.runtime.optimizer_kinds import Optimizers, as_one
from meshwright.strategy import Strategy

LossFunction = Callable[..., Any]
ForwardFunction = Callable[[nn.Module, Any], Any]


class Specification:
    """It notes the parameters' global shapes, which the model no longer shows once distributed.

    Attributes:
        parameters: The tensors that the optimizer may hold, by name.
        first_buffers: The shapes that the model's other tensors had at the start.
        loose: Marks that are replicated across the stages. They say how a parameter is placed on
            the stages that read it, and not which those are.
        trains_all: With no optimizer at hand, take every parameter that requires a gradient.
        data_axis: The mesh axis that shares out plain batches, and that ZeRO shards over.
        draws_on_host: The example drew from Python's or NumPy's generator.
        is_static: Only then may a pipeline stage begin inside a block, or a step take two passes.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers | None,
        loss_fn: LossFunction | None,
        forward_fn: ForwardFunction | None,
        strategy: Strategy,
        *,
        trains_all: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"the model is a {type(model).__name__}. Give a torch.nn.Module.")
        self.model, self.optimizer, self.strategy = model, as_one(optimizer), strategy
        self.loss_fn, self.forward_fn, self.trains_all = loss_fn, forward_fn, trains_all
        self.data_axis, self.is_static, self.draws_on_host = "dp", True, False
        self.slots = tensor_slots(model)
        self.parameters: dict[str, nn.Parameter] = dict(model.named_parameters())
        self._buffers = [name for name in self.slots if name not in self.parameters]
        if lazy := [n for n in self.slots if nn.parameter.is_lazy(self.tensor(n))]:
            raise InputError(f"{lazy[0]} has no shape yet. Call the model once, to give it one.")
        self.first_buffers = {name: self.tensor(name).shape for name in self._buffers}
        parts = {name: Part.of(parameter) for name, parameter in self.parameters.items()}
        self.shapes = {name: part.shape for name, part in parts.items()}
        self.set_marks({name: part.layout for name, part in parts.items() if part.layout})
        dtypes = {part.type.dtype for part in parts.values()}
        self.real = torch.float64 if torch.float64 in dtypes else torch.float32
        self.widens = strategy.precision == "fp32" and not dtypes.isdisjoint(LOW_TYPES.values())
        trained = self.trained()
        low = LOW_TYPES.get(strategy.precision)
        self._without_master = [
            name
            for name, part in parts.items()
            if part.type.dtype == low and not self.parameters[name].requires_grad
        ]
        masters = {name: _master_type(part.type.dtype) for name, part in parts.items()}
        masters |= {name: parts[name].type.dtype for name in self._without_master}
        self.types = {
            name: ParameterTypes(master, compute_type(strategy, master), name in trained)
            for name, master in masters.items()
        }
        self._settings = setting_slots(model)
        self._changes: dict[int, int] = {}
        self.structure = Structure(model)
        self._has_cuda_regions = False
        if self.widens:
            warn(
                'the model has 16-bit weights, and precision is "fp32", so it is trained in fp32. '
                'For 16-bit compute, give Strategy(precision="bf16").'
            )

    def set_marks(self, marks: Mapping[str, Layout]) -> None:
        if terms := [name for name, mark in marks.items() if mark != mark.reduced()]:
            raise ShardingError(
                f"the parameter {terms[0]} is marked Partial, and an optimizer cannot update "
                "the terms of a sum. Mark it Replicate or Shard."
            )
        meshes = {frozenset(mark.mesh.ranks) for mark in marks.values()}

        def binds_no_mesh(mark: Layout) -> bool:
            mesh = mark.mesh
            if mesh.names[:1] == ("pp",) and mark.placements[0] == REPLICATED:
                return True
            return mark == Layout.replicated(mesh) and any(m < {*mesh.ranks} for m in meshes)

        self.loose = {name: mark for name, mark in marks.items() if binds_no_mesh(mark)}
        self.marks = {name: mark for name, mark in marks.items() if name not in self.loose}

    def with_strategy(self, strategy: Strategy, is_dynamic: bool) -> "Specification":
        """A copy to plan another layout with."""
        other = copy.copy(self)
        other.strategy, other.is_static = strategy, not is_dynamic
        return other

    def take_order_of_rank_0(self, transport: Transport) -> None:
        """Modules that were registered in a loop over a set have another order on each rank."""
        parameters, self._buffers = transport.broadcast_object(
            (list(self.parameters), self._buffers)
        )
        self.parameters = {name: self.parameters[name] for name in parameters}
        self.shapes = {name: self.shapes[name] for name in parameters}
        self.types = {name: self.types[name] for name in parameters}

    @property
    def buffers(self) -> list[str]:
        """The model's other tensors, less those that have been deleted or set to None."""
        return [name for name in self._buffers if isinstance(self.tensor(name), Tensor)]

    def tensor(self, name: str) -> Tensor:
        return self.slots[name][0].tensor

    def put(self, name: str, tensor: Tensor) -> None:
        for slot in self.slots[name]:
            slot.put(tensor)

    def buffer_type(self, name: str) -> TensorType:
        shape, dtype = TensorType.of(self.tensor(name))
        return TensorType(shape, _master_type(dtype) if self.widens else dtype)

    def trained(self) -> frozenset[str]:
        """The parameters that the optimizer holds now, less the frozen ones."""
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        held = set(self.parameters) if self.trains_all else set()
        for group in self.optimizer.param_groups if self.optimizer is not None else ():
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise InputError(
                        f"the optimizer holds a tensor of shape {list(parameter.shape)} that is "
                        "not a parameter of the model. Make it one, and build the optimizer after "
                        "the model has its final parameters and marks."
                    )
                held.add(names[id(parameter)])
        with without_torch_function():
            return frozenset(name for name in held if self.parameters[name].requires_grad)

    def refuse_unfrozen(self, names: Collection[str]) -> None:
        """`names` were not among those trained when the call began."""
        if late := names and self.trained().intersection(names):
            raise InputError(
                f"{min(late)} began to require a gradient in the middle of a call, so its gradient "
                "would be missed. Make this call again, and unfreeze parameters between calls."
            )

    def refuse_training_without_master(self) -> None:
        """A frozen weight in the type of the computation is stored once, in those 16 bits."""
        if late := self._without_master and self.trained().intersection(self._without_master):
            raise InputError(
                f"{min(late)} was frozen and in 16 bits when the run was made, so it has no fp32 "
                "master copy to train. Before `distribute`, call `.float()` on the modules that "
                "you will unfreeze, or freeze them only after it."
            )

    def follow_structure(self) -> None:
        """Modules may come and go between calls, but the parameters are those of the run."""
        if self.structure.is_current():
            return
        slots = tensor_slots(self.model)
        parameters = dict(self.model.named_parameters())
        for name in sorted({*parameters, *self.shapes}):
            if name not in parameters:
                cause = f"the model has lost its parameter {name}"
            elif name not in self.shapes:
                cause = f"the model has a new parameter {name}"
            elif parameters[name] is not self.parameters[name]:
                cause = f"the parameter {name} has been replaced"
            else:
                continue
            raise InputError(
                f"{cause}, and a run's parameters are fixed when it is made. Put back what was "
                "there, and copy any new values into it. For another structure, load "
                "run.full_state_dict() into a new model, and distribute that."
            )
        self.slots = {name: slots.get(name, old) for name, old in self.slots.items()}
        self.structure = Structure(self.model)

    def setting(self) -> str:
        """Stands for the state of the model, for ranks that have no graph to compare.

        Attributes such as a path may differ between ranks, so only their changes are counted.
        """
        values = hash(repr([table.get(key) for table, key in self._settings]))
        change = self._changes.setdefault(values, len(self._changes))
        modes = sorted((path, module.training) for path, module in self.structure.named)
        buffers = [(name, self.buffer_type(name)) for name in sorted(self.buffers)]
        return repr((change, modes, buffers, sorted(self.trained())))

    def subject(self, call: RunCall) -> Subject:
        """What a capture needs to know of the model's tensors, and of the call's."""
        trained, batch = self.trained(), call.batch
        state = {
            name: TensorSpec(
                "parameter", TensorType(shape, self.types[name].compute), name in trained
            )
            for name, shape in self.shapes.items()
        }
        state.update({name: state[name]._replace(mark=mark) for name, mark in self.marks.items()})
        state |= {name: TensorSpec("buffer", self.buffer_type(name)) for name in self.buffers}
        arguments = {
            name: TensorSpec(
                "batch",
                part.type,
                rows=batch.has_rows(name),
                ones=name in batch.unpadded,
                mark=part.mark,
                is_callers=part.layout is None,
            )
            for name, part in batch.parts.items()
        }
        arguments |= {
            name: TensorSpec("scalar", TensorType.of(t)) for name, t in call.scalars.items()
        }
        state = {name: state[name] for name in self.slots if name in state}
        around = partial(casts, self.strategy, "cpu")
        return Subject(state, arguments, call.mode == "train", around, numbers_of=call.numbers_of)

    def _keywords(self) -> list[inspect.Parameter]:
        """The arguments of `loss_fn` after the output and the batch."""
        try:
            return list(inspect.signature(self.loss_fn or (lambda: None)).parameters.values())[2:]
        except (TypeError, ValueError):
            return []

    def required_keywords(self) -> list[str]:
        named = (a for a in self._keywords() if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD))
        return [argument.name for argument in named if argument.default is argument.empty]

    def takes_any_keyword(self) -> bool:
        return any(argument.kind == argument.VAR_KEYWORD for argument in self._keywords())

    @contextmanager
    def in_mode(self, mode: Mode) -> Iterator[None]:
        """`run.eval()` and `run.predict()` turn dropout off for a while."""
        if mode not in ("eval", "predict"):
            yield
            return
        with self.keeping_modes():
            self.model.eval()
            yield

    @contextmanager
    def keeping_modes(self) -> Iterator[None]:
        modes = {module: module.training for module in self.structure.modules}
        try:
            yield
        finally:
            for module, training in modes.items():
                vars(module)["training"] = training

    def _note_region(self) -> None:
        self._has_cuda_regions = True

    def in_backward(self, device_type: str) -> AbstractContextManager[None]:
        """The precision of the backward pass that follows `run`."""
        return backward_precision(self.strategy, device_type, self._has_cuda_regions)

    def run(
        self, call: RunCall, tensors: Mapping[str, Tensor], device_type: str
    ) -> tuple[dict[str, Tensor], Any]:
        """Call the model and the loss on `tensors`, which stand for those of the call.

        Gives the results by name: the loss and the metrics, or in predict mode the outputs. There
        it also gives their nesting, with None for what is not a tensor or a plain value (a cache).
        """
        if call.mode != "predict" and self.loss_fn is None and (call.scalars or call.flags):
            raise InputError(
                f"the call has the keywords {[*call.scalars, *call.flags]}, which are for loss_fn, "
                "and there is none. Pass loss_fn to distribute, or put them in the batch."
            )
        given = {name: widened(t) if self.widens else t for name, t in tensors.items()}
        batch = filled(call.batch.tree, given)
        precision = mixed_precision(self.strategy, device_type, self._note_region)
        with self.in_mode(call.mode), precision:
            output = (self.forward_fn or call_model)(self.model, batch)
            if call.mode == "predict":
                return _named_outputs(output)
            if self.loss_fn is None:
                results = loss_and_metrics(default_loss(output))
            else:
                if self.strategy.precision != "fp32":
                    output = map_leaves(
                        output, lambda _, x: widened(x) if isinstance(x, Tensor) else x
                    )
                keywords = {name: given[name] for name in call.scalars} | dict(call.flags)
                results = loss_and_metrics(self.loss_fn(output, batch, **keywords))
        return {name: widened(result) for name, result in results.items()}, None


def call_model(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, list | tuple) else model(batch)


def _master_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in LOW_TYPES.values() else dtype


def _named_outputs(output: Any) -> tuple[dict[str, Tensor], Any]:
    tensors: dict[str, Tensor] = {}

    def enter(path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, bool | int | float | str) else None
        name = f"output {path}".strip()
        while name in tensors:
            name += "'"
        tensors[name] = leaf
        return Named(name)

    return tensors, map_leaves(output, enter)
