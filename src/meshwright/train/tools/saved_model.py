"""The model in a checkpoint of a run, read tensor by tensor in one process.

What the checkpoint omits is read from the files that the run began from.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.api.specification import Specification
from meshwright.api.state.initialization import starting_values
from meshwright.api.state.starting_weights import check_recoverable
from meshwright.checkpoint.reading import Reader
from meshwright.errors import CheckpointError, OmittedWeightsError, ShardLoadError, warn
from meshwright.ir.call import TensorType
from meshwright.layout.placement import whole
from meshwright.models.merging import merged
from meshwright.models.reference import POLICY, policy_of
from meshwright.strategy import Strategy
from meshwright.train.config.files import RunFile
from meshwright.train.config_loader import declared_keys, load_run_config
from meshwright.train.tasks.base import TrainingTask
from meshwright.train.tasks.language import LanguageTask
from meshwright.train.tasks.registry import open_task
from meshwright.train.trainer.ema import EMA
from meshwright.train.trainer.starting_model import origin_of, starting_checksum

Read = Callable[[str], Tensor]


class SavedModel:
    """`described` is the run's `model` folder. `base` has the frozen weights, if they have moved.

    Attributes:
        model: On the meta device, as the run's task builds it, and with no reference model.
        omitted: The names of its parameters that the checkpoint does not hold.
        base: The folder or the hub name that has those.
    """

    def __init__(
        self, reader: Reader, described: Path, run: RunFile | None, base: str | None = None
    ) -> None:
        recorded, self._reader = run.run if run else {}, reader
        self._keys = {key: recorded[key] for key in declared_keys() if key in recorded}
        self._keys |= {"model": str(described), "seq_len": 2}
        self.task = self._open()
        self.model = policy_of(trained := self.task.meta_model())
        self._prefix = "" if self.model is trained else f"{POLICY}."
        absent = set(reader.omitted.names if reader.omitted else ())
        self.omitted = {name for name in self.model.state_dict() if self._prefix + name in absent}
        if base and os.path.exists(path := os.path.expanduser(base)):
            base = os.path.abspath(path)
        self.base = (base or reader.omitted.model) if reader.omitted else None
        if base and not self.omitted:
            warn("--base-model has no effect: the checkpoint holds all of the model's weights.")

    def _open(self, **keys: Any) -> TrainingTask:
        return open_task(load_run_config(None, self._keys | keys))

    @property
    def has_adapter(self) -> bool:
        return hasattr(self.model, "peft_config")

    @property
    def has_ema(self) -> bool:
        return self.stored(ema=True) != self.stored(ema=False)

    def is_base_intact(self) -> bool:
        assert self._reader.omitted is not None and self.base is not None
        with suppress(CheckpointError):
            checksum = os.path.exists(self.base) and starting_checksum(self.base)
            return checksum == self._reader.omitted.checksum
        return False

    def stored(self, ema: bool) -> dict[str, str]:
        return stored_names(self._reader, self.model, ema, self._prefix)

    def reading(self, ema: bool) -> Read:
        """A function that gives each tensor of `model`."""
        names = self.stored(ema)

        def read(name: str) -> Tensor:
            if name in names:
                return self._reader.whole(names[name])
            return self._starting(self._prefix + name)

        return read

    def plain(self, ema: bool) -> tuple[Any, dict[str, TensorType], Read]:
        """The model with any adapter merged into it, its tensors' types, and their values."""
        model, read, stored = self.model, self.reading(ema), self.stored(ema)
        if self.omitted:
            _ = self._starting  # Refuse now, and not halfway.
        if self.has_adapter:
            assert isinstance(self.task, LanguageTask)
            model, read = merged(self.task.source, model, read)
        types = {name: self._reader.types[key] for name, key in stored.items()}
        for name, weight in model.named_parameters():
            if name in self.omitted or self.has_adapter:
                types[name] = TensorType.of(weight)
            elif name not in stored:
                raise CheckpointError(
                    f"the checkpoint {self._reader.folder} has no {name}. Keep it in the folder of "
                    "the run that saved it."
                )
        return model, {name: types[name] for name in model.state_dict() if name in types}, read

    @cached_property
    def _starting(self) -> Read:
        assert self._reader.omitted is not None
        task = self._open(base_model=self.base)
        try:
            check_recoverable(self._reader.folder, self._reader.omitted, origin_of(task))
        except OmittedWeightsError as error:
            remedy = "Give a copy of those weights with --base-model."
            raise CheckpointError(f"{error.cause} {remedy}") from error
        spec = Specification(task.meta_model(), None, None, None, Strategy())
        try:
            sources = starting_values(spec, task.starting_weights(), 0, torch.device("cpu"))
        except ShardLoadError:
            return task.whole_model().state_dict().__getitem__
        return lambda name: sources[name](whole(spec.shapes[name])).contiguous()


def stored_names(reader: Reader, model: nn.Module, ema: bool, prefix: str = "") -> dict[str, str]:
    """For each of the model's tensors, its name in the checkpoint, or with `ema` its EMA's."""
    found = {}
    for name in model.state_dict():
        wanted = [f"optimizer.{prefix}{name}.{EMA}"] * ema + [f"model.{prefix}{name}"]
        if stored := next(filter(reader.types.__contains__, wanted), None):
            found[name] = stored
    return found
