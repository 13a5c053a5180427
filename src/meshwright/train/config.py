"""Everything that decides a run, as one validated value."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from meshwright.errors import MeshError, UnsupportedError
from meshwright.strategy import Strategy


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _not_blank(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("Input should not be empty")
    return value


Whole = Annotated[int, BeforeValidator(_not_bool)]
Real = Annotated[float, BeforeValidator(_not_bool), Field(allow_inf_nan=False)]
Name = Annotated[str, BeforeValidator(_not_blank)]
Location = Annotated[
    Path, BeforeValidator(_not_blank), AfterValidator(lambda path: Path(os.path.expanduser(path)))
]


class RunConfig(BaseModel):
    """The keys of a run. Users write the fields of `strategy` beside the others, not nested."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Name = Field(description="A hub name, a folder, or a built-in size such as llama2-7b.")
    tokenizer: Name | None = Field(
        None, description='A hub name, a folder, or "bytes". Default: that of the model.'
    )
    data: Location | None = Field(
        None, description="Text, JSON Lines or a folder. Default: Python's language reference."
    )
    text_key: Name = Field("text", description="The key of JSON Lines that holds the text.")
    mesh: dict[str, Whole] = Field(
        {}, description="Such as dp=2,tp=2. Default: dp over every GPU, or two CPU processes."
    )
    mode: Literal["static", "dynamic"] = Field("static", description="How the model is run.")
    steps: Whole = Field(100, ge=1, description="Optimizer steps.")
    batch_size: Whole = Field(8, ge=1, description="Samples in a step, over all ranks.")
    seq_len: Whole = Field(128, ge=2, description="Tokens in a sample.")
    lr: Real = Field(1e-4, ge=0, description="AdamW's learning rate.")
    weight_decay: Real = Field(0.01, ge=0, description="AdamW's weight decay.")
    seed: Whole = Field(0, ge=0, lt=2**32, description="Of fresh weights and the sample order.")
    held_out: Real = Field(0.05, ge=0, lt=1, description="The share that is not trained on.")
    eval_tokens: Whole = Field(1024, ge=1, description="Held-out tokens that are evaluated.")
    out: Location | None = Field(
        None, description="The folder for the run's files. Default: a new one under runs/."
    )
    save_every: Annotated[Whole, Field(ge=1)] | None = Field(
        None, description="Save a checkpoint every N steps, and after the last. Default: never."
    )
    keep_checkpoints: Whole = Field(2, ge=1, description="How many checkpoints are kept.")
    strategy: Strategy = Strategy()

    @field_validator("mesh", mode="before")
    @classmethod
    def _parse_mesh(cls, value: Any) -> Any:
        return parse_mesh(value) if isinstance(value, str) else value


def parse_mesh(text: str) -> dict[str, int]:
    """`"dp=2,tp=2"` as a mapping. The names and sizes are checked against the job later."""
    remedy = "Write sizes such as dp=2,tp=2."
    if text.strip() == "auto":
        raise UnsupportedError(f'this version does not search for a mesh ("auto"). {remedy}')
    sizes = {}
    for part in text.split(","):
        name, _, size = (word.strip() for word in part.partition("="))
        if name in sizes:
            raise MeshError(f'the mesh {text} names "{name}" twice. Give each axis once.')
        try:
            sizes[name] = int(size)
        except ValueError:
            raise MeshError(f'cannot read "{part}" in the mesh "{text}". {remedy}') from None
    return sizes
