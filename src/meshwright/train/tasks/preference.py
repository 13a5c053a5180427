"""Direct preference optimisation (DPO): learning from pairs of a chosen and a rejected answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from meshwright.data.chat.layouts import PREFERENCES, Layout
from meshwright.train.config.keys import DECIDES, Flag, Real
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.finetuning import Finetuning
from meshwright.train.tasks.finetuning_config import FinetuningConfig

if TYPE_CHECKING:
    from torch import nn

_BETA = Flag("X", "For DPO: how closely the model keeps to its reference.")


class PreferenceConfig(FinetuningConfig):
    layouts: ClassVar[Sequence[Layout]] = PREFERENCES
    defaults: ClassVar[Mapping[str, Any]] = {**FinetuningConfig.defaults, "lr": 5e-6}

    beta: Annotated[Real, Field(gt=0), DECIDES, _BETA] = 0.1


class Preference(Finetuning):
    has_reference, sides = True, 2

    def __init__(self, config: RunConfig) -> None:
        from meshwright.models.preference import dpo_loss, log_ratios

        assert isinstance(config.task_config, PreferenceConfig)
        super().__init__(config)
        self.forward_fn = log_ratios  # type: ignore[assignment]
        self.loss_fn = partial(dpo_loss, config.task_config.beta)

    def meta_model(self) -> nn.Module:
        from meshwright.models.preference import without_own_dropout

        return without_own_dropout(super().meta_model())

    def whole_model(self) -> nn.Module:
        from meshwright.models.preference import without_own_dropout

        return without_own_dropout(super().whole_model())
