"""`MeshTrainer`, which lets `transformers.Trainer` and its subclasses train on a mesh.

The stock loop runs on every rank as it does on one device. Its `training_step` and its
`prediction_step` are the one-device program that a run captures, so a subclass's loss is kept.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, __version__
from transformers.trainer import SCALER_NAME, SCHEDULER_NAME

from meshwright._torch import tree_leaves
from meshwright.api.dist_model import DistModel
from meshwright.api.distribute import distribute
from meshwright.api.trees import map_leaves
from meshwright.capture.precision import widened
from meshwright.errors import InputError, MeshError, UnsupportedError
from meshwright.hf_trainer.accelerator import MeshAccelerator, collecting_losses, unwrapped
from meshwright.hf_trainer.arguments import as_one_device, refuse_arguments, strategy_for
from meshwright.hf_trainer.later_numbers import TrainersCode, fill_in
from meshwright.hf_trainer.log_probabilities import without_tiles
from meshwright.job.process_mesh import ProcessMesh
from meshwright.strategy import Strategy

RUN_FOLDER = "meshwright"
"""In a checkpoint, what `run.save` writes. It takes the place of the stock `optimizer.pt`."""
_GROUPS_FILE = "optimizer_groups.pt"
_STOCK_METHODS = (
    *("_build_accelerator_args", "_move_model_to_device", "_prepare_for_training", "_save"),
    *("_save_checkpoint", "_save_rng_state", "_save_optimizer_and_scheduler", "_load_scaler"),
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_best_model"),
)
"""Private methods that are overridden here. If one were gone, its override would never run."""


class MeshTrainer(Trainer):
    """Use it as `Trainer`, or name it first among the bases: `class Mine(MeshTrainer, SFTTrainer)`.

    The arguments mean what they mean on one device, so a batch size is that of the global batch.

    Args:
        mesh: From `init_mesh`.
        strategy: As `distribute` takes it, like `mode` and `weights`. The training arguments decide
            its precision and its clipping.
    """

    accelerator: MeshAccelerator
    model: nn.Module

    def __init__(
        self,
        *args: Any,
        mesh: ProcessMesh,
        strategy: Strategy | None = None,
        mode: str = "static",
        weights: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(mesh, ProcessMesh):
            raise MeshError(f"the mesh is {mesh!r}. Give what meshwright.init_mesh returns.")
        if lost := [name for name in _STOCK_METHODS if not hasattr(Trainer, name)]:
            raise UnsupportedError(
                f"MeshTrainer needs Trainer.{lost[0]}, which transformers {__version__} lacks. "
                'In a clone of meshwright, run: pip install ".[trainer]"'
            )
        self._mesh, self._strategy, self._mode, self._weights = mesh, strategy, mode, weights
        self._run_model: nn.Module | None = None
        self._run_optimizer: Any = None
        self._resumed: Path | None = None
        self._first_loss_scale: float | None = None
        self._in_step = False
        self._logs: list[list[Any]] = []
        super().__init__(*args, **kwargs)

    @property
    def run(self) -> DistModel | None:
        """The run that holds the model, from the first batch on."""
        return self.accelerator.run if self._run_model is self.model else None

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        refuse_arguments(self.args)
        strategy_for(self.args, self._strategy)
        as_one_device(self.args, self._mesh)
        super().create_accelerator_and_postprocess()
        self.accelerator = MeshAccelerator(self._mesh, **self._accelerator_options)
        self.gather_function = self.accelerator.gather_for_metrics

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_options = super()._build_accelerator_args(**kwargs)
        return self._accelerator_options

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only the shards go there."""

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.batches = 0
        if self.run is not None:
            self.run.drop_gradients()
            self._give_optimizer_to_run()
        return super()._prepare_for_training(*args, **kwargs)

    def _give_optimizer_to_run(self) -> None:
        """An evaluation or an earlier training has made the run. It takes over the new groups."""
        self.create_optimizer()
        old, new = self._run_optimizer, unwrapped(self.optimizer)
        if new is old:
            return
        has_own_scheduler = self.lr_scheduler is not None and not self._created_lr_scheduler
        if type(new) is not type(old) or new.state or has_own_scheduler:
            raise InputError(
                "the trainer has got a training set, an optimizer or a scheduler after its model "
                "was distributed. Give them when you make the trainer."
            )
        old.state.clear()
        old.param_groups, old.defaults, self.optimizer = new.param_groups, new.defaults, old

    def _started(self, inputs: Any, count: Any) -> DistModel:
        """The run, which is planned for this batch if it is the first."""
        if (run := self.run) is None:
            run = self.accelerator.run = self._new_run(inputs, count)
            self._run_model = self.model
        if (folder := self._resumed) is not None:
            self._resumed, settings = None, self._group_settings()
            run.load(folder)
            self._set_group_settings(settings)  # A callback may have changed them since.
        return run

    def _new_run(self, inputs: Any, count: Any) -> DistModel:
        refuse_arguments(self.args)
        if getattr(self.model, "hf_quantizer", None) or self.is_model_parallel:
            raise UnsupportedError(
                "the model is quantized, or has a device_map. Load it without either."
            )
        strategy = strategy_for(self.args, self._strategy)
        if self._first_loss_scale is not None and strategy.precision == "fp16":
            strategy = replace(strategy, loss_scale=self._first_loss_scale)
        example, given = {"inputs": inputs, "count": count}, self.optimizer
        if self.train_dataset is None:
            example, self._run_optimizer = {"inputs": inputs, "options": (False, None)}, None
        else:
            self.create_optimizer()
            self._run_optimizer, self.optimizer = unwrapped(self.optimizer), given
        vars(self).setdefault("current_gradient_accumulation_steps", 1)
        return distribute(
            self.model,
            self._run_optimizer,
            example,
            self._mesh,
            # With the attributes, whose changes by the example are then undone.
            forward_fn=partial(_step, self, vars(self)),
            loss_fn=_loss_of,
            strategy=strategy,
            mode=self._mode,
            weights=self._weights,
        )

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(
            "hyperparameter_search is not carried out on a mesh. Start a job for each trial."
        )

    # Steps

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        if batches:
            self.current_gradient_accumulation_steps = len(batches)
            self._started(batches[0], count)
        return batches, count

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        run, accelerator = self._started(inputs, num_items_in_batch), self.accelerator
        model.train()
        batch = {"inputs": inputs, "count": num_items_in_batch}
        with self._stepping():
            results = run.train().backward(batch, accelerator.batches, accelerator.sync_gradients)
        accelerator.batches += 1
        return results["reported"]

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        example = inputs if self.run is not None else self._example_for(inputs)
        count = None if self.run else self._get_num_items_in_batch([example], self.args.device)
        run = self._started(example, count).predict()
        self.accelerator.note_rows(inputs)
        with self._stepping():
            return run({"inputs": inputs, "options": (prediction_loss_only, ignore_keys)})

    def _example_for(self, inputs: Any) -> Any:
        """A run that is going to train is planned for a batch with labels."""
        if self.train_dataset is None or all(name in inputs for name in self.label_names):
            return inputs
        loader: Any = self.get_train_dataloader()
        with torch.random.fork_rng(devices=[]):
            first = next(iter(loader))
        getattr(loader, "end", lambda: None)()
        return first

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """What the step has logged, or has read with `.item()`, gets its numbers afterwards."""
        self._logs = []
        yield
        fill_in(vars(self))
        while self._logs:
            self.log(*self._logs.pop(0))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._in_step:
            self._logs.append([logs, start_time])
        else:
            super().log(logs, start_time)

    # Checkpoints

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        whole = nullcontext() if self.run is None else self.run.on_host_of_rank_0()
        with whole, self._mesh.transport.failing_together():
            if self._mesh.is_main:
                super()._save(output_dir, state_dict)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()

    def _save_rng_state(self, output_dir: str) -> None:
        if self._mesh.is_main:
            super()._save_rng_state(output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.run is None:
            return super()._save_optimizer_and_scheduler(output_dir)
        assert self.lr_scheduler is not None
        self.run.save(Path(output_dir, RUN_FOLDER))
        with self._mesh.transport.failing_together():
            if self._mesh.is_main:
                torch.save(self._group_settings(), Path(output_dir, _GROUPS_FILE))
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _group_settings(self) -> list[dict[str, Any]]:
        groups = self.optimizer.param_groups if self.optimizer is not None else ()
        return [{key: item for key, item in group.items() if key != "params"} for group in groups]

    def _set_group_settings(self, settings: list[dict[str, Any]]) -> None:
        assert self.optimizer is not None
        for group, saved in zip(self.optimizer.param_groups, settings):
            group.update(saved)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        is_whole = self.run is None and not any(p.is_meta for p in self.model.parameters())
        if not is_whole and Path(resume_from_checkpoint, RUN_FOLDER).is_dir():
            return  # The weights come with the optimizer's state, shard by shard.
        if not is_whole and self.run is None:
            raise UnsupportedError(
                f"{resume_from_checkpoint} has no folder {RUN_FOLDER}, so it cannot be resumed "
                "with a model on the meta device. Build the model with real weights."
            )
        with nullcontext() if self.run is None else self.run.gathered():
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, RUN_FOLDER).is_dir():
            return super()._load_optimizer_and_scheduler(checkpoint)
        assert self.lr_scheduler is not None
        load = partial(torch.load, weights_only=True)
        self._set_group_settings(load(Path(checkpoint, _GROUPS_FILE)))
        self.lr_scheduler.load_state_dict(load(Path(checkpoint, SCHEDULER_NAME)))
        self._resumed = Path(checkpoint, RUN_FOLDER)
        if self.run is not None:
            self._started(None, None)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """Only the stock class writes that file."""
        if checkpoint is not None and (file := Path(checkpoint, SCALER_NAME)).is_file():
            self._first_loss_scale = torch.load(file, weights_only=True)["scale"]

    def _load_best_model(self) -> None:
        folder = Path(str(self.state.best_model_checkpoint), RUN_FOLDER)
        if self.run is not None and folder.is_dir():
            return self.run.load(folder, weights_only=True)
        with nullcontext() if self.run is None else self.run.gathered():
            super()._load_best_model()


def _step(trainer: MeshTrainer, attributes: dict[str, Any], model: nn.Module, batch: Any) -> Any:
    """The one-device program: the `training_step` or `prediction_step` of the later bases."""
    stock: Any = super(MeshTrainer, trainer)
    code, inputs = TrainersCode(), batch["inputs"]

    def enter_model(*_: Any) -> None:
        code.in_model += 1

    def leave_model(_: nn.Module, __: Any, outputs: Any) -> Any:
        """As in accelerate's mixed precision, the model's outputs come in fp32."""
        code.in_model -= 1
        return outputs if trainer.args.mixed_precision == "no" else _in_fp32(outputs)

    with ExitStack() as stack:
        attributes["_in_step"] = True
        stack.callback(attributes.__setitem__, "_in_step", False)
        stack.enter_context(model.register_forward_pre_hook(enter_model))
        stack.enter_context(model.register_forward_hook(leave_model, always_call=True))
        stack.enter_context(without_tiles())
        stack.enter_context(code)
        if "options" in batch:
            return stock.prediction_step(model, inputs, *batch["options"])
        with collecting_losses() as losses:
            reported = stock.training_step(model, inputs, batch["count"])
    if not losses:
        raise UnsupportedError(
            "`training_step` gives `self.accelerator.backward` no loss. Call it."
        )
    return {"loss": sum(losses[1:], losses[0]), "reported": reported}


def _in_fp32(outputs: Any) -> Any:
    return map_leaves(outputs, lambda _, leaf: widened(leaf) if isinstance(leaf, Tensor) else leaf)


def _loss_of(output: Any, batch: Any) -> Any:
    """A run that only predicts is planned for the sum of its outputs."""
    if "options" not in batch:
        return output
    return torch.stack([t.float().sum() for t in tree_leaves(output) if torch.is_tensor(t)]).sum()
