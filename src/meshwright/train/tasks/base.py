"""What a task gives the trainer: a model, its loss and its data. The loop knows nothing more.

A task is one module with two classes: a `TaskConfig` that declares its keys, and a `TrainingTask`.
The command reads the keys before it has loaded torch, so a task's module imports torch, and our
modules that load it, inside the functions that need them.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshwright.errors import InputError
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.local_rows import ALL_ROWS, LocalRows

if TYPE_CHECKING:
    from torch import nn

    from meshwright.api.dist_model import DistModel
    from meshwright.api.specification import ForwardFunction, LossFunction
    from meshwright.api.state.initialization import StartingWeights
    from meshwright.job.process_mesh import ProcessMesh

Batch = Mapping[str, Any]
"""Tensors, or a `Part` of each where a rank has read only its own rows."""
DrawPreview = Callable[["DistModel", Path], None]
"""Writes a picture of what the run's model makes. Every rank calls it."""


@dataclass(frozen=True)
class HeldOut:
    """A validation or test split. `samples` reads a range of its `count` samples.

    Attributes:
        weights: For each sample, how many terms it adds to the mean that the loss is, such as its
            labels that are not masked. Every rank has all of them. None weighs all samples alike.
        tokens: How many count in the loss, where that is not `sample_tokens` for each sample.
    """

    count: int
    samples: Callable[[slice], Batch]
    own: LocalRows = ALL_ROWS
    weights: Sequence[int] | NDArray[np.integer] | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        assert self.weights is None or len(self.weights) == self.count
        if not self.weight(slice(None)):
            raise InputError("nothing in the held-out samples counts in the loss. Hold out more.")

    def weight(self, at: slice) -> int:
        """What the batch of these samples weighs in the loss of the split."""
        return len(range(self.count)[at]) if self.weights is None else int(np.sum(self.weights[at]))

    def read(self, at: slice) -> Batch:
        """The batch of these samples, of which this rank reads its own rows."""
        chosen = range(self.count)[at]

        def rows(own: slice) -> Batch:
            return self.samples(slice(chosen[own].start, chosen[own].stop))

        return self.own.of(len(chosen), rows)


class StepSize(NamedTuple):
    """The tokens of one step without its padding, and other numbers to log about its data."""

    tokens: int
    facts: Mapping[str, float]


class Workload(NamedTuple):
    """What `plan` predicts for: the run's largest batch, and its number of steps.

    Attributes:
        step_tokens: The mean over the steps, without padding.
        share: The size of the mean batch, over that of the largest.
    """

    batch: Batch
    steps: int
    step_tokens: float
    share: float = 1.0


@dataclass(frozen=True)
class TaskData:
    """The batches of a run.

    Attributes:
        batch: Gives the batch of a step, which counts from 1. It depends on the step alone.
        identity: Checksums and counts that tell this data from other data, when a run resumes.
        by_steps: What follows from the number of steps. A change in it is only warned of.
        steps: The length of the run, where the data decides it.
        size, example: Where steps differ in size: that of any step, and the batch to plan for.
    """

    summary: str
    batch: Callable[[int], Batch]
    identity: dict[str, Any]
    by_steps: dict[str, Any] = field(default_factory=dict)
    validation: HeldOut | None = None
    test: HeldOut | None = None
    steps: int | None = None
    size: Callable[[int], StepSize] | None = None
    example: Batch | None = None


class TrainingTask(ABC):
    """A kind of training. Making one reads the model's config, and no weights or data.

    Attributes:
        weights: Where the starting weights are. None for fresh ones.
        sample_tokens: The positions in one sample.
        forward_fn, loss_fn: As for `distribute`.
        has_perplexity: Whether the loss is a cross-entropy.
        has_manual_run: Whether the runs in `manual/` can take the batches of its data.
        random_inputs: For a task with no demo data, what `verify` says that it has made up.
        preview_every: The steps between the pictures that `open_preview` makes, if any.
    """

    weights: str | None
    sample_tokens: int
    forward_fn: ForwardFunction
    loss_fn: LossFunction | None = None
    has_perplexity = False
    has_manual_run = True
    random_inputs = ""
    preview_every: int | None = None

    def __init__(self, config: RunConfig) -> None:
        self._config = config

    @abstractmethod
    def meta_model(self) -> nn.Module:
        """The model on the meta device, in training mode."""

    @abstractmethod
    def whole_model(self) -> nn.Module:
        """The model with its starting weights. Fresh ones are drawn from torch's generator."""

    def starting_weights(self) -> StartingWeights:
        """What `distribute` fills the meta model from."""
        return self.weights

    def from_starting_files(self) -> list[str]:
        """The parameters that start as `weights` has them. Checkpoints omit the frozen ones."""
        return []

    @abstractmethod
    def blank_batch(self, rows: int) -> Batch:
        """A batch of the right shapes, for a plan."""

    def workload(self) -> Workload:
        rows, steps = self._config.training.batch_size, self._config.training.steps
        return Workload(self.blank_batch(rows), steps, rows * self.sample_tokens)

    @abstractmethod
    def random_batch(self, rows: int, seed: int) -> Batch:
        """A batch of made-up samples, for `bench` and `verify`."""

    @abstractmethod
    def read_data(self, own: LocalRows = ALL_ROWS) -> TaskData:
        """Open the run's data, of whose batches this rank will read its `own` rows."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The entries of the model's config that decide the numbers. A resumed run must match."""

    @abstractmethod
    def write_model_files(self, folder: Path) -> None:
        """Write what an export needs beside the weights."""

    @abstractmethod
    def smaller(self, layers: int, tp: int) -> tuple[dict[str, Any], dict[str, int]]:
        """For `verify`: keys for about `layers` layers, and keys for less width."""

    def shorter(self, tp: int) -> dict[str, int]:
        """Config keys that make the samples short, for `verify`."""
        return {}

    @abstractmethod
    def for_comparison(self, batch: Batch, seed: int) -> Batch:
        """A batch that a smaller model takes too, and that stock PyTorch reads as we do."""

    def rows_of(self, batch: Batch, together: int = 1) -> list[tuple[int, Batch]]:
        """For `replay`: each row's number and a batch of it, if all tensors have those rows."""
        counts = {len(tensor) for tensor in batch.values()}
        firsts = range(0, counts.pop(), together) if len(counts) == 1 else ()
        return [(n, {key: t[n : n + together] for key, t in batch.items()}) for n in firsts]

    def describe(self, row: Batch) -> str:
        """A few words by which a user knows a row."""
        return ", ".join(f"{key} {t.item()}" for key, t in row.items() if t.numel() == 1)

    def open_preview(self, mesh: ProcessMesh) -> DrawPreview | None:
        """The function that draws previews, or None if the config asks for none."""
        return None


def count_parameters(model: nn.Module) -> int:
    """The number of weights, with tied ones counted once, and a reference model's not at all."""
    from meshwright.models.reference import policy_of

    return sum(parameter.numel() for parameter in policy_of(model).parameters())


def quiet_libraries() -> None:
    """Keep the libraries from repeating their notes on every rank. A download still shows a bar."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    huggingface_hub.utils.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()
