"""The keys that the fine-tuning tasks share. docs/fine-tuning.md explains them."""

from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from meshwright.data.chat.layouts import Layout
from meshwright.data.chat.reading import has_columns, read_examples
from meshwright.data.text.folders import find_files
from meshwright.errors import InputError
from meshwright.train.config.keys import (
    DECIDES,
    INDIRECT,
    NAME_OR_PATH,
    NEUTRAL,
    PER_HOST,
    Flag,
    Limit,
    Location,
    Name,
    Real,
    Whole,
)
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.language import LanguageConfig

_EPOCHS = Flag("N", "For fine-tuning: passes over the data, in place of --steps. Default: 1.")
_TEMPLATE = Flag("FILE|chatml", "For fine-tuning: a Jinja template. Default: the tokenizer's.")
_EVAL_DATA = Flag("PATH", "For fine-tuning: examples to evaluate on, in the form of --data.")
_PACKING = Flag("", "For fine-tuning: put several examples into a row. Default: on.")


class FinetuningConfig(LanguageConfig):
    layouts: ClassVar[Sequence[Layout]]
    defaults: ClassVar[Mapping[str, Any]] = {"epochs": 1.0}
    has_fixed_rows: ClassVar[bool] = False

    seq_len: Annotated[Annotated[Whole, Field(ge=2)] | None, DECIDES, Limit("seq_len")] = None
    epochs: Annotated[Annotated[Real, Field(gt=0)] | None, INDIRECT, Limit("steps"), _EPOCHS] = None
    packing: Annotated[bool, DECIDES, _PACKING] = True
    chat_template: Annotated[Name | None, INDIRECT, PER_HOST, NAME_OR_PATH, _TEMPLATE] = None
    template_date: Annotated[date | None, INDIRECT, PER_HOST] = None
    eval_data: Annotated[Location | None, NEUTRAL, PER_HOST, _EVAL_DATA] = None

    def recognises(self, model: str, data: Path | None) -> bool:
        return has_columns(data, self.data_format, *(layout.columns for layout in self.layouts))

    def resolved(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Some templates print the date. A run that resumes on another day keeps its tokens."""
        return {"template_date": self.template_date or earlier.get("template_date") or date.today()}

    def check_unused(self, model: str) -> None:
        if self.epochs is not None:
            raise InputError(
                "epochs is for the tasks sft and dpo, and this run is of another. Give --steps, or "
                "--task sft or --task dpo with data that has their columns."
            )

    def check(self, config: RunConfig) -> None:
        if self.eval_data is not None and (config.data.held_out or config.data.split):
            raise InputError("eval_data is given, and so is held_out or split. Keep one.")

    def check_data(self, config: RunConfig) -> None:
        for path in filter(None, (config.data.path, self.eval_data)):
            next(read_examples(self.files(path), self.data_format, self.layouts, False), None)

    def files(self, path: Path) -> list[Path]:
        return find_files(path, any_name=self.data_format is not None)
