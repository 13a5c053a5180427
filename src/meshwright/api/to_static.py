"""`to_static`: a marked model, as a compiled Program."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from meshwright.api.batch import Batch
from meshwright.api.call import MODES, Mode
from meshwright.api.dist_model import DistModel
from meshwright.api.distribute import start_run
from meshwright.api.specification import Specification
from meshwright.dynamic.tensors import MeshTensor, mesh_of
from meshwright.errors import InputError
from meshwright.job.current import current_transport
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED
from meshwright.planner import parameter_meshes
from meshwright.planner.planning import row_axes
from meshwright.runtime.buckets import Sharding
from meshwright.runtime.optimizer_kinds import Optimizers, each_of
from meshwright.semi_auto.default_mesh import get_mesh
from meshwright.semi_auto.loader import first_batch
from meshwright.semi_auto.optimizer import release, sharding_of
from meshwright.strategy import Strategy


def to_static(
    layer: nn.Module,
    loader: Iterable[Any] | None = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Optimizers | None = None,
    strategy: Strategy | None = None,
    input_spec: Sequence[Any] | None = None,
) -> DistModel:
    """Compile a marked model. Each call, `run(*inputs, *labels)`, is one whole update.

    Marks and `reshard` calls pin their tensors, and the planner completes the rest.

    Args:
        layer: The model. Afterwards it belongs to the run.
        loader: Its first batch is the example, and is not used up. A batch's last item is the
            labels, and the others are the inputs. An item may be a list.
        loss: `loss(output, *labels)`. With none, every item is an input, and an optimizer trains
            on `output.loss`, or on the output itself.
        optimizer: With none, the run evaluates, or with no loss either it predicts.
        strategy: The options. A stage given to `shard_optimizer` counts as `sharding_stage`.
        input_spec: An example batch, `[inputs, labels]`, in place of a loader.
    """
    strategy = Strategy() if strategy is None else strategy
    if not isinstance(strategy, Strategy):
        raise InputError(f"the strategy is {strategy!r}. Give a meshwright.Strategy.")
    if (loader is None and input_spec is None) or isinstance(loader, Iterator):
        raise InputError(
            "to_static needs an example batch. Give a loader that can be read more than once, "
            "or input_spec=[inputs, labels]."
        )
    example = input_spec if input_spec is not None or loader is None else first_batch(loader)
    form = _Form.of(example, loss is not None, optimizer is not None)
    modes = MODES[0 if optimizer is not None else 1 if loss is not None else 2 :]
    batch = form.batch((example,), modes[0])

    parameters = layer.parameters() if isinstance(layer, nn.Module) else ()
    known = next((mesh_of(p) for p in parameters if isinstance(p, MeshTensor)), get_mesh())
    transport = current_transport() if known is None else known.transport
    with transport.failing_together():
        spec = Specification(layer, optimizer, loss and _with_labels(loss), _with_inputs, strategy)
        marks = [part.mark for part in Batch.of(batch).parts.values() if part.mark is not None]
        meshes = [layout.mesh for layout in (*spec.marks.values(), *spec.loose.values(), *marks)]
        mesh = _job_mesh(meshes or ([] if known is None else [known.grid]), transport.world_size)
        axes = row_axes(marks)  # whatever they are called
        data_axis = axes[0] if axes and "dp" not in axes else "dp"
        sharding = _sharding(spec, meshes[0] if meshes else mesh, data_axis)
        spec.data_axis = sharding.axis
    run = start_run(spec, batch, mesh, transport, sharding, modes, form.batch)
    for each in each_of(spec.optimizer):
        release(each)
    return run


@dataclass(frozen=True)
class _Form:
    """How many of a call's arguments are inputs, and how many are labels."""

    inputs: int
    labels: int

    @classmethod
    def of(cls, example: Any, has_loss: bool, trains: bool) -> "_Form":
        if isinstance(example, Mapping) and not has_loss:
            return cls(1, 0)
        items = _items(example)
        count = len(_flat(items))
        has_labels = len(items) > 1 and (has_loss or not trains)
        labels = len(_flat(items[-1:])) if has_labels else 0
        return cls(count - labels, labels)

    def batch(self, arguments: tuple[Any, ...], mode: Mode) -> dict[str, Any]:
        is_whole_batch = len(arguments) == 1 and (
            self.labels or not isinstance(arguments[0], Mapping)
        )
        flat = _flat(_items(arguments[0]) if is_whole_batch else arguments)
        if len(flat) != self.inputs + self.labels and (mode, len(flat)) != ("predict", self.inputs):
            raise InputError(
                f"the run got {len(flat)} arguments. Give it {self.inputs} inputs and then "
                f"{self.labels} labels, as in the example batch."
            )
        return {
            "inputs": flat[: self.inputs],
            "labels": [] if mode == "predict" else flat[self.inputs :],
        }


def _items(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    return list(batch) if isinstance(batch, list | tuple) else [batch]


def _flat(items: Sequence[Any]) -> list[Any]:
    return [x for item in items for x in (item if isinstance(item, list | tuple) else [item])]


def _with_inputs(model: nn.Module, batch: dict[str, Any]) -> Any:
    inputs = batch["inputs"]
    by_name = len(inputs) == 1 and isinstance(inputs[0], Mapping)
    return model(**inputs[0]) if by_name else model(*inputs)


def _with_labels(loss: Callable[..., Any]) -> Callable[..., Any]:
    """A loss that has an argument for each of several outputs gets them one by one."""

    def loss_fn(output: Any, batch: dict[str, Any], **scalars: Any) -> Any:
        outputs = [output]
        if type(output) in (list, tuple):
            signature = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)
            try:
                signature.bind(output, *batch["labels"], **scalars)
            except TypeError:
                outputs = list(output)
        return loss(*outputs, *batch["labels"], **scalars)

    return loss_fn


def _job_mesh(meshes: list[Mesh], world_size: int) -> Mesh:
    """A mesh of every rank, on which results are delivered."""
    distinct = list(dict.fromkeys(meshes))
    options = [*distinct, parameter_meshes.stacked(distinct)] if distinct else []
    whole = (mesh for mesh in options if mesh is not None and len(mesh.ranks) == world_size)
    return next(whole, Mesh.of({"all" if distinct else "dp": world_size}))


def _sharding(spec: Specification, mesh: Mesh, data_axis: str) -> Sharding:
    strategy = spec.strategy
    sharding = Sharding.of(strategy, data_axis)
    asked = sharding_of(spec.optimizer)
    if asked is None:
        return sharding
    if sharding.stage not in (0, asked.stage):
        raise InputError(
            f"the optimizer has {type(asked).__name__}, and the strategy has "
            f"sharding_stage={sharding.stage}. Give only one of them."
        )
    axis = asked.sharding_mesh_dim
    if not isinstance(axis, str):
        named = asked.mesh or get_mesh()
        axis = (mesh if named is None else named.grid).names[axis]
    if asked.stage == 3:
        # It has cut the tensors for the eager loop. The run shards flat buffers instead.
        marks = {**spec.marks, **spec.loose}.items()
        spec.set_marks({n: at.along(at.mesh.names.index(axis), REPLICATED) for n, at in marks})
    return replace(sharding, stage=asked.stage, axis=axis)
