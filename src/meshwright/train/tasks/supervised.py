"""Supervised fine-tuning (SFT). The loss is the mean over the assistant's tokens of a step."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from meshwright.data.chat.layouts import PREFERENCES, SUPERVISED, Layout
from meshwright.data.chat.reading import has_columns
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.finetuning import Finetuning
from meshwright.train.tasks.finetuning_config import FinetuningConfig


class SupervisedConfig(FinetuningConfig):
    layouts: ClassVar[Sequence[Layout]] = SUPERVISED

    def recognises(self, model: str, data: Path | None) -> bool:
        """Preference data often has the chosen conversation in `messages` too."""
        pairs = (layout.columns for layout in PREFERENCES)
        return super().recognises(model, data) and not has_columns(data, self.data_format, *pairs)


class Supervised(Finetuning):
    has_perplexity, sides = True, 1

    def __init__(self, config: RunConfig) -> None:
        from meshwright.models.causal_lm import next_token_loss

        super().__init__(config)
        self.forward_fn = next_token_loss
