"""Everything that decides a run, as one validated value."""

import math
import os
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from meshwright.data.text.formats import TextFormat
from meshwright.errors import InputError, MeshError
from meshwright.layout.mesh import searchable
from meshwright.limits import check_limit
from meshwright.models.dit.source import is_dit
from meshwright.predict.hardware import LOCAL
from meshwright.strategy import Strategy
from meshwright.train.config.files import RUN_VERSION
from meshwright.train.config.keys import AnyCase, Count, Location, Name, Names, Real, Whole, lowered

SIZE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)
DIT_KEYS = (
    *("sample_size", "patch_size", "in_channels", "num_layers", "attention_head_dim", "mlp_ratio"),
    *("num_classes", "class_dropout_prob", "learn_sigma", "n_kv_heads", "multiple_of"),
    *("ffn_dim_multiplier", "norm_eps", "qk_norm"),
)
_LIMITED = {
    "layers": ("num_hidden_layers", "num_layers"),
    "heads": ("num_attention_heads", "num_key_value_heads"),
    "width": ("hidden_size", "intermediate_size"),
    "vocabulary": ("vocab_size",),
    "rows": ("batch_size", "rank_batch_size", "eval_batch_size", "rank_eval_batch_size"),
    "seq_len": ("seq_len",),
    "steps": ("steps", "eval_batches", "test_batches"),
    "pixels": ("resolution",),
    "seconds": ("timeout",),
}


class Auto(NamedTuple):
    """What a search must keep: sizes of mesh axes, and fields of the strategy."""

    axes: dict[str, int]
    fields: frozenset[str]


class RunConfig(BaseModel):
    """The keys of a run, which docs/configs.md explains. Those with a flag have a description.

    Users write the fields of `strategy` beside the others, not nested. `no_effect` is no key: it
    has the reason for each key that was written and does nothing. Nor is `auto`: while it is set,
    `mesh` only gives the job's size and the global batch. Nor is `text_version`: that of the run
    folder format under which the run began, by whose rules its text is read.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Name = Field(
        description="A hub name, a folder, a DiT's JSON, or a size such as llama2-7b or dit-xl/2."
    )
    pretrained: bool | None = None
    vocab_size: Count | None = None
    hidden_size: Count | None = None
    intermediate_size: Count | None = None
    num_hidden_layers: Count | None = None
    num_attention_heads: Count | None = None
    num_key_value_heads: Count | None = None
    sample_size: Count | None = None
    patch_size: Count | None = None
    in_channels: Count | None = None
    num_layers: Count | None = None
    attention_head_dim: Count | None = None
    mlp_ratio: Real | None = None
    num_classes: Count | None = None
    class_dropout_prob: Real | None = None
    learn_sigma: bool | None = None
    n_kv_heads: Count | None = None
    multiple_of: Count | None = None
    ffn_dim_multiplier: Real | None = None
    norm_eps: Real | None = None
    qk_norm: bool | None = None
    fit_vocabulary: bool = False
    tokenizer: Name | None = Field(
        None, description='A hub name, a folder, or "bytes". Default: that of the model.'
    )

    data: Location | None = Field(
        None,
        description="Text, JSON, CSV, Parquet, Arrow, token files or a folder of them; a DiT's "
        "feature folder. Default: Python's language reference.",
    )
    text_key: Name = Field("text", description="The key or the column that holds the text.")
    data_format: Annotated[TextFormat | None, AnyCase] = Field(
        None, description="text, json, csv, tsv or unquoted-tsv. Default: as each name says."
    )
    resolution: Count | None = None
    held_out: Annotated[Real, Field(ge=0, lt=1)] | None = None
    split: tuple[Real, Real, Real] | None = None
    steps: Whole = Field(100, ge=1, description="Optimizer steps.")
    batch_size: Whole = Field(8, ge=1, description="Samples in a step, over all ranks.")
    rank_batch_size: Count | None = None
    seq_len: Whole = Field(128, ge=2, description="Tokens in a sample.")
    seed: Whole = Field(0, ge=0, lt=2**32, description="Of fresh weights and the sample order.")

    lr: Real = Field(1e-4, ge=0, description="AdamW's learning rate, at its peak.")
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    min_lr: Real = Field(0.0, ge=0)
    warmup_steps: Whole = Field(0, ge=0)
    warmup_ratio: Real = Field(0.0, ge=0, le=1)
    decay_steps: Count | None = None
    weight_decay: Real = Field(0.01, ge=0)
    no_decay: Names = ()
    adam_beta1: Real = Field(0.9, ge=0, lt=1)
    adam_beta2: Real = Field(0.999, ge=0, lt=1)
    adam_epsilon: Real = Field(1e-8, ge=0)
    use_ema: bool | None = None
    ema_decay: Real = Field(0.9999, ge=0, lt=1)

    mesh: dict[str, Whole] = Field(
        {},
        description='Such as dp=2,tp=2, or "auto" to search for the fastest layout that fits. '
        "Default: dp over every GPU, or two CPU processes.",
    )
    hardware: Name = Field(
        LOCAL, description="For predictions: a100-80gb, h100-80gb, h200-141gb, or a TOML file."
    )
    mode: Annotated[Literal["static", "dynamic"], AnyCase] = Field(
        "static", description="How the model is run."
    )
    device: Literal["auto", "cuda", "cpu"] = Field("auto", description="What the ranks run on.")
    timeout: Real = Field(600, gt=0)
    strategy: Strategy = Strategy()

    do_train: bool = True
    do_eval: bool | None = None
    eval_every: Count | None = None
    eval_tokens: Annotated[Whole, Field(ge=0)] | None = None
    eval_batches: Count | None = None
    eval_batch_size: Count | None = None
    rank_eval_batch_size: Count | None = None
    test_batches: Whole = Field(0, ge=0)
    preview_every: Count | None = None
    preview_steps: Whole = Field(25, ge=1, le=1000)
    vae: Name | None = None

    out: Location | None = Field(
        None, description="The folder for the run's files. Default: a new one under runs/."
    )
    save: bool = Field(True, description="Save checkpoints: the last step, and by the clock.")
    save_every: Count | None = Field(None, description="Also save every N steps.")
    save_minutes: Real = Field(15, ge=0)
    keep_checkpoints: Whole = Field(2, ge=0)
    save_optimizer: bool = True
    resume_from: Location | None = None
    load_optimizer: bool = True
    overwrite: bool = False
    log_every: Count = 1
    progress_bar: bool = True
    tensorboard: bool = True
    tensorboard_dir: Location | None = None
    profile: bool = Field(False, description="Write a profiler trace of the third step.")
    peak_tflops: Annotated[Real, Field(gt=0)] | None = None

    no_effect: dict[str, str] = {}
    auto: Auto | None = Field(None, exclude=True)
    text_version: int = Field(RUN_VERSION, exclude=True)

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        for kind, keys in _LIMITED.items():
            for key in keys:
                check_limit(key, getattr(self, key), kind)
        if self.save_every and not self.save:
            raise InputError("save_every is given, and save is false. Keep one.")
        return self

    @field_validator("mesh", mode="before")
    @classmethod
    def _parse_mesh(cls, value: Any) -> Any:
        return parse_mesh(lowered(value)) if isinstance(value, str) else value

    @field_validator("device", mode="before")
    @classmethod
    def _parse_device(cls, value: Any) -> Any:
        return "cuda" if lowered(value) == "gpu" else lowered(value)

    @field_validator("split", mode="before")
    @classmethod
    def _parse_split(cls, value: Any) -> Any:
        if value is None:
            return None
        words = (
            value if isinstance(value, list | tuple) else str(value).replace("/", ",").split(",")
        )
        try:
            shares = [float(word) for word in words]
        except (TypeError, ValueError):
            shares = []
        if not (len(shares) <= 3 and 0 < sum(shares) < math.inf and min(shares) >= 0):
            raise ValueError('Give up to three proportions, such as "949,50,1"')
        return (*shares, 0, 0)[:3]

    @property
    def sizes(self) -> dict[str, int]:
        """The model's sizes that are overridden."""
        return {key: size for key in SIZE_KEYS if (size := getattr(self, key))}

    @property
    def dit_keys(self) -> dict[str, Any]:
        """Those of a DiT's config that are overridden."""
        return {key: value for key in DIT_KEYS if (value := getattr(self, key)) is not None}

    @property
    def is_diffusion(self) -> bool:
        return is_dit(os.path.expanduser(self.model))


def fixed_axes(mesh: Any) -> dict[str, int] | None:
    """For `auto`, or `auto,tp=8`: the sizes beside it. None for any other mesh."""
    parts = [part.strip() for part in mesh.lower().split(",")] if isinstance(mesh, str) else []
    if "auto" not in parts:
        return None
    sizes = ",".join(part for part in parts if part != "auto")
    return searchable(parse_mesh(sizes) if sizes else {})


def parse_mesh(text: str) -> dict[str, int]:
    """`"dp=2,tp=2"` as a mapping. The names and sizes are checked against the job later."""
    remedy = "Write sizes such as dp=2,tp=2, or auto."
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
