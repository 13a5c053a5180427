"""What is trained: a model, its loss and its data. The loop knows nothing more of them."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from meshwright.api.dist_model import DistModel
from meshwright.api.specification import ForwardFunction, LossFunction
from meshwright.job.process_mesh import ProcessMesh
from meshwright.models.sizes import find_size
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.local_rows import ALL_ROWS, LocalRows

Batch = Mapping[str, Any]
"""Tensors, or a `Part` of each where a rank has read only its own rows."""
Preview = Callable[[DistModel, Path], None]
"""Writes a picture of what the run's model makes. Every rank calls it."""


@dataclass(frozen=True)
class HeldOut:
    """`samples` gives a range of the `count` samples. Each weighs the same in the loss."""

    count: int
    samples: Callable[[slice], Batch]
    own: LocalRows = ALL_ROWS

    def read(self, at: slice) -> Batch:
        """The batch of these samples, of which this rank reads its own rows."""
        chosen = range(self.count)[at]

        def rows(own: slice) -> Batch:
            return self.samples(slice(chosen[own].start, chosen[own].stop))

        return self.own.of(len(chosen), rows)


@dataclass(frozen=True)
class Data:
    """The batches of a run.

    Attributes:
        batch: That of a step, which counts from 1. It depends on the step alone.
        identity: Other data has other values here.
        by_steps: What follows from the number of steps.
    """

    summary: str
    batch: Callable[[int], Batch]
    identity: dict[str, Any]
    by_steps: dict[str, Any] = field(default_factory=dict)
    validation: HeldOut | None = None
    test: HeldOut | None = None


class TrainingTask(ABC):
    """Making one reads the model's config, and no weights or data.

    Attributes:
        weights: Where the starting weights are. None for fresh ones.
        sample_tokens: The positions in one sample.
        has_perplexity: Whether the loss is a cross-entropy.
    """

    weights: str | None
    sample_tokens: int
    forward_fn: ForwardFunction
    loss_fn: LossFunction | None = None
    has_perplexity: bool

    @abstractmethod
    def meta_model(self) -> nn.Module:
        """With shapes and no storage, in training mode."""

    @abstractmethod
    def whole_model(self) -> nn.Module:
        """With its starting weights. Fresh ones are drawn from torch's generator."""

    @abstractmethod
    def blank_batch(self, rows: int) -> Batch:
        """A batch of the right shapes, for a plan."""

    @abstractmethod
    def random_batch(self, rows: int, seed: int) -> Batch: ...

    @abstractmethod
    def read_data(self, own: LocalRows = ALL_ROWS) -> Data: ...

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The model's config, less what changes no number."""

    @abstractmethod
    def describe(self, folder: Path) -> None:
        """Write what an export needs beside the weights."""

    @abstractmethod
    def smaller(self, layers: int, tp: int) -> tuple[dict[str, int], dict[str, int]]:
        """Config keys for about so many layers, and for less width. The heads stay as they are."""

    @abstractmethod
    def for_comparison(self, batch: Batch, seed: int) -> Batch:
        """A batch that a smaller model takes too, and that stock PyTorch reads as we do."""

    def open_preview(self, mesh: ProcessMesh) -> Preview | None:
        """None where the config asks for no previews."""
        return None


def open_task(config: RunConfig) -> TrainingTask:
    if config.is_diffusion:
        from meshwright.train.tasks.diffusion import Diffusion

        return Diffusion(config)
    from meshwright.train.tasks.pretraining import Pretraining

    quiet_libraries()
    return Pretraining(config)


def uses_hub(config: RunConfig) -> bool:
    """Whether the model or the tokenizer may be named by its repository on the hub."""
    if config.is_diffusion:  # Its VAE is for previews, which rank 0 alone decodes.
        return False
    size = find_size(config.model)
    is_fresh = size is not None and not config.pretrained and config.model != size.hub_name
    names = [] if is_fresh else [config.model]
    names += [config.tokenizer] if config.tokenizer and config.tokenizer != "bytes" else []
    return not all(os.path.exists(os.path.expanduser(name)) for name in names)


def count_parameters(model: nn.Module) -> int:
    """The number of weights, with tied ones counted once."""
    return sum(parameter.numel() for parameter in model.parameters())


def quiet_libraries() -> None:
    """Keep the libraries from repeating their notes on every rank. A download still shows a bar."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    huggingface_hub.utils.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()
