"""The `Accelerator` and the optimizer that the stock class sees. To it, a run is one device."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType, find_batch_size
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from meshwright.api.dist_model import DistModel
from meshwright.api.trees import map_leaves
from meshwright.errors import UnsupportedError
from meshwright.job.process_mesh import ProcessMesh

_step = threading.local()


@contextmanager
def collecting_losses() -> Iterator[list[Tensor]]:
    """Inside, `backward` puts its loss into this list. The run then makes the backward pass."""
    _step.losses = losses = list[Tensor]()
    try:
        yield losses
    finally:
        _step.losses = None


def _refuse_inside_step() -> None:
    if getattr(_step, "losses", None) is not None:
        raise UnsupportedError(
            "`training_step` clips or steps the optimizer, and on a mesh the backward pass comes "
            "after it. Leave that to the loop, or to a callback's `on_pre_optimizer_step`."
        )


class MeshAccelerator(Accelerator):
    """
    Attributes:
        run: None until the first batch is known.
        batches: How many have added their gradients since those were last completed.
    """

    num_processes, distributed_type, use_distributed = 1, DistributedType.NO, False

    def __init__(self, mesh: ProcessMesh, **options: Any) -> None:
        self.mesh, self.batches = mesh, 0
        self.run: DistModel | None = None
        super().__init__(**options)
        self.scaler, self.native_amp = None, False  # The run casts, and scales the loss.

    @property
    def device(self) -> torch.device:
        return self.mesh.device

    @property
    def is_main_process(self) -> bool:
        return self.mesh.is_main

    def wait_for_everyone(self) -> None:
        self.mesh.transport.largest(0)

    def prepare_model(self, model: nn.Module, *_: Any, **__: Any) -> nn.Module:
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any, **__: Any) -> Any:
        wrapped = MeshOptimizer(optimizer, self) if unwrapped(optimizer) is optimizer else optimizer
        self._optimizers.append(wrapped)
        return wrapped

    def prepare_data_loader(self, loader: DataLoader[Any], *_: Any, **__: Any) -> DataLoader[Any]:
        """Every rank loads the batches of one device, and leaves them on the host."""
        seeding = loader.worker_init_fn
        if isinstance(seeding, partial) and "rank" in seeding.keywords:
            loader.worker_init_fn = partial(seeding, rank=0)
        return prepare_data_loader(
            loader,
            num_processes=1,
            process_index=0,
            split_batches=self.split_batches,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
        )

    def _whole_already(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor

    gather = pad_across_processes = _whole_already

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return map_leaves(tensor, lambda _, leaf: leaf.clone())

    def note_rows(self, batch: Any) -> None:
        """On one device, a stream of examples is dispatched, which counts its last batch's rows."""
        loader = self.gradient_state.active_dataloader
        is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
        if is_stream and self.dispatch_batches is None and loader.end_of_dataloader:
            loader.remainder = find_batch_size(batch)

    def gather_for_metrics(self, data: Any, use_gather_object: bool = False) -> Any:
        """The stock loop repeats a loss for a full batch, and counts on this to cut the last."""
        state = self.gradient_state
        if not state.end_of_dataloader or state.remainder <= 0:
            return data

        def cut(_: str, leaf: Any) -> Any:
            return leaf[: state.remainder] if isinstance(leaf, Tensor) and leaf.ndim else leaf

        return map_leaves(data, cut)

    def backward(self, loss: Tensor, **options: Any) -> None:
        if getattr(_step, "losses", None) is None or options:
            raise UnsupportedError(
                "on a mesh, `accelerator.backward` takes just a loss, inside `training_step` of a "
                "class that comes after MeshTrainer among the bases. Move your override there."
            )
        _step.losses.append(loss.clone())  # The caller may go on to change it in place.

    def complete_gradients(self, limit: float = math.inf) -> None:
        _refuse_inside_step()
        assert self.run is not None
        if self.batches:
            self.batches = 0
            self.run.clip(limit)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor | None:
        """The usual call takes the run's own clipping, which needs one collective in all."""
        _refuse_inside_step()
        assert self.run is not None
        listed = list(parameters)
        held = (p for each in self._optimizers for g in each.param_groups for p in g["params"])
        if self.batches and norm_type == 2 and set(map(id, held)) <= set(map(id, listed)):
            self.complete_gradients(max_norm)
            return self.run.grad_norm
        self.complete_gradients()
        return nn.utils.clip_grad_norm_(listed, max_norm, norm_type)


class MeshOptimizer(AcceleratedOptimizer):
    """Its `step` is the run's update."""

    def __init__(self, optimizer: torch.optim.Optimizer, accelerator: MeshAccelerator) -> None:
        super().__init__(optimizer, device_placement=False)
        self._accelerator = accelerator

    def step(self, closure: None = None) -> None:
        self._accelerator.complete_gradients()
        run = self._accelerator.run
        assert run is not None
        before = run.steps
        run.update()
        self._is_overflow = run.steps == before


def unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, MeshOptimizer) else optimizer
