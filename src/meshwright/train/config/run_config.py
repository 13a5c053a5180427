"""`RunConfig`: everything that decides a run, as one frozen and validated value.

Users write flat keys, and code reads them by section. docs/configs.md explains each key.

    config = load_run_config(None, {"model": "llama2-7b", "lr": "3e-4", "micro_batches": "4"})
    config.optimizer.lr, config.strategy.micro_batches  # 0.0003, 4
    config.replace(lr=-1)                               # InputError, as from a file
"""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from meshwright.data.text.formats import KINDS_OF_FILE
from meshwright.data.tokens.sources import absolute
from meshwright.errors import InputError, MeshError
from meshwright.layout.mesh import searchable
from meshwright.predict.hardware import LOCAL, is_name
from meshwright.strategy import Strategy, fields_where
from meshwright.train.config.files import RUN_VERSION
from meshwright.train.config.keys import (
    ARCHITECTURE,
    BETWEEN_STEPS,
    DECIDES,
    INDIRECT,
    NAME_OR_PATH,
    NEUTRAL,
    PER_HOST,
    AnyCase,
    Count,
    Effect,
    Flag,
    Limit,
    Location,
    Name,
    Names,
    Real,
    Section,
    Trait,
    Whole,
    listed,
    lowered,
    validated,
)

_NotNegative = Annotated[Real, Field(ge=0)]
Size = Annotated[Count | None, INDIRECT, ARCHITECTURE]
"""A size of the model. None keeps the model's own."""


class ModelConfig(Section):
    name: Annotated[
        Name,
        Field(alias="model"),
        INDIRECT,
        PER_HOST,
        NAME_OR_PATH,
        Flag(
            "NAME_OR_DIR",
            "A hub name, a folder, a DiT's JSON, or a size such as llama2-7b or dit-xl/2.",
        ),
    ]
    pretrained: Annotated[bool | None, INDIRECT] = None
    vocab_size: Annotated[Size, Limit("vocabulary")] = None
    hidden_size: Annotated[Size, Limit("width")] = None
    intermediate_size: Annotated[Size, Limit("width")] = None
    num_hidden_layers: Annotated[Size, Limit("layers")] = None
    num_vision_layers: Annotated[Size, Limit("layers")] = None
    num_attention_heads: Annotated[Size, Limit("heads")] = None
    num_key_value_heads: Annotated[Size, Limit("heads")] = None

    @property
    def sizes(self) -> dict[str, int]:
        """The model's sizes that are overridden."""
        return {key: size for key, size in self.values(ARCHITECTURE).items() if size}


def _parse_split(value: Any) -> Any:
    if value is None:
        return None
    words = value if isinstance(value, list | tuple) else str(value).replace("/", ",").split(",")
    try:
        shares = [float(word) for word in words]
    except (TypeError, ValueError):
        shares = []
    if not (len(shares) <= 3 and 0 < sum(shares) < math.inf and min(shares) >= 0):
        raise ValueError('Give up to three proportions, such as "949,50,1"')
    return (*shares, 0, 0)[:3]


_DATA_HELP = (
    f"A file ({KINDS_OF_FILE}), token files, a folder of them, or a dataset on the hub; a "
    "DiT's feature folder. "
    "Default: Python's language reference."
)


class DataConfig(Section):
    path: Annotated[
        Location | None, Field(alias="data"), INDIRECT, PER_HOST, Flag("PATH", _DATA_HELP)
    ] = None
    held_out: Annotated[Annotated[Real, Field(ge=0, lt=1)] | None, INDIRECT] = None
    split: Annotated[tuple[Real, Real, Real] | None, BeforeValidator(_parse_split), INDIRECT] = None


_TASK_HELP = "One of pretraining, sft, dpo and diffusion. Default: as the model and the data say."


class TrainingConfig(Section):
    task: Annotated[Name | None, AnyCase, DECIDES, Flag("NAME", _TASK_HELP)] = None
    do_train: Annotated[bool, NEUTRAL] = True
    steps: Annotated[Count, INDIRECT, Limit("steps"), Flag("N", "Optimizer steps.")] = 100
    batch_size: Annotated[
        Count, DECIDES, Limit("rows"), Flag("N", "Samples or examples in a step, over all ranks.")
    ] = 8
    rank_batch_size: Annotated[Count | None, INDIRECT, Limit("rows")] = None
    seed: Annotated[
        Whole, Field(ge=0, lt=2**32), DECIDES, Flag("N", "Of fresh weights and the sample order.")
    ] = 0


_OPTIMIZER_HELP = "With muon, hidden matrices get Muon, and the other weights AdamW."


class OptimizerConfig(Section):
    optimizer: Annotated[
        Literal["adamw", "muon"], AnyCase, DECIDES, Flag("adamw|muon", _OPTIMIZER_HELP)
    ] = "adamw"
    lr: Annotated[_NotNegative, DECIDES, Flag("X", "The learning rate, at its peak.")] = 1e-4
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase, DECIDES] = "constant"
    min_lr: Annotated[_NotNegative, DECIDES] = 0.0
    warmup_steps: Annotated[Whole, Field(ge=0), DECIDES] = 0
    warmup_ratio: Annotated[Real, Field(ge=0, le=1), DECIDES] = 0.0
    decay_steps: Annotated[Count | None, DECIDES] = None
    weight_decay: Annotated[_NotNegative, DECIDES] = 0.01
    no_decay: Annotated[Names, DECIDES] = ()
    adam_beta1: Annotated[Real, Field(ge=0, lt=1), DECIDES] = 0.9
    adam_beta2: Annotated[Real, Field(ge=0, lt=1), DECIDES] = 0.999
    adam_epsilon: Annotated[_NotNegative, DECIDES] = 1e-8
    use_ema: Annotated[bool | None, DECIDES] = None
    ema_decay: Annotated[Real, Field(ge=0, lt=1), DECIDES] = 0.9999


def parse_mesh(text: Any) -> Any:
    """`"dp=2,tp=2"` as a mapping. The names and sizes are checked against the job later."""
    if not isinstance(text := lowered(text), str):
        return text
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


def fixed_axes(mesh: Any) -> dict[str, int] | None:
    """For `auto`, or `auto,tp=8`, the sizes that the search must keep. None for any other mesh."""
    parts = [part.strip() for part in mesh.lower().split(",")] if isinstance(mesh, str) else []
    if "auto" not in parts:
        return None
    sizes = ",".join(part for part in parts if part != "auto")
    return searchable(parse_mesh(sizes) if sizes else {})


_MESH_HELP = (
    'Such as dp=2,tp=2, or "auto" to search for the fastest layout that fits. '
    "Default: dp over every GPU, or two CPU processes."
)
_HARDWARE_HELP = "For predictions: a100-80gb, h100-80gb, h200-141gb, or a TOML file."
_Mode = Annotated[Literal["static", "dynamic"], AnyCase]
_Device = Annotated[
    Literal["auto", "cuda", "cpu"],
    BeforeValidator(lambda word: "cuda" if lowered(word) == "gpu" else lowered(word)),
]


class ParallelConfig(Section):
    mesh: Annotated[
        dict[str, Whole], BeforeValidator(parse_mesh), NEUTRAL, Flag("AXIS=N,...|auto", _MESH_HELP)
    ] = {}  # noqa: RUF012
    hardware: Annotated[
        Name, NEUTRAL, PER_HOST, NAME_OR_PATH, Flag("NAME_OR_FILE", _HARDWARE_HELP)
    ] = LOCAL
    mode: Annotated[_Mode, NEUTRAL, Flag("static|dynamic", "How the model is run.")] = "static"
    device: Annotated[_Device, NEUTRAL, Flag("cuda|cpu", "What the ranks run on.")] = "auto"
    timeout: Annotated[Real, Field(gt=0), NEUTRAL, Limit("seconds")] = 600.0

    @property
    def world_size(self) -> int:
        return math.prod(self.mesh.values())


class EvaluationConfig(Section):
    do_eval: Annotated[bool | None, NEUTRAL] = None
    eval_every: Annotated[Count | None, NEUTRAL, BETWEEN_STEPS] = None
    eval_tokens: Annotated[Annotated[Whole, Field(ge=0)] | None, NEUTRAL] = None
    eval_batches: Annotated[Count | None, NEUTRAL, Limit("steps")] = None
    eval_batch_size: Annotated[Count | None, NEUTRAL, Limit("rows")] = None
    rank_eval_batch_size: Annotated[Count | None, NEUTRAL, Limit("rows")] = None
    test_batches: Annotated[Whole, Field(ge=0), NEUTRAL, BETWEEN_STEPS, Limit("steps")] = 0


class CheckpointConfig(Section):
    out: Annotated[
        Location | None,
        NEUTRAL,
        Flag("DIR", "The folder for the run's files. Default: a new one under runs/."),
    ] = None
    save: Annotated[
        bool, NEUTRAL, Flag("", "Save checkpoints: the last step, and by the clock.")
    ] = True
    save_every: Annotated[
        Count | None, NEUTRAL, BETWEEN_STEPS, Flag("N", "Also save every N steps.")
    ] = None
    save_minutes: Annotated[_NotNegative, NEUTRAL] = 15.0
    keep_checkpoints: Annotated[Whole, Field(ge=0), NEUTRAL] = 2
    save_optimizer: Annotated[bool, NEUTRAL] = True
    resume_from: Annotated[Location | None, INDIRECT, BETWEEN_STEPS] = None
    load_optimizer: Annotated[bool, INDIRECT] = True
    overwrite: Annotated[bool, NEUTRAL, BETWEEN_STEPS] = False

    @model_validator(mode="after")
    def _saves_if_asked_to(self) -> Self:
        if self.save_every and not self.save:
            raise InputError("save_every is given, and save is false. Keep one.")
        return self


TRACKERS = ("wandb", "mlflow")
_REPORT_HELP = "Also send the metrics to wandb, to mlflow, or to both."


def _parse_trackers(value: Any) -> Any:
    """The other words are those of transformers and PaddleNLP, and send nothing anywhere."""
    names = listed(() if value is None else value)
    names = tuple(map(lowered, names)) if isinstance(names, list | tuple) else (names,)
    if any(name not in (*TRACKERS, "none", "tensorboard", "visualdl", "all") for name in names):
        raise ValueError("Give wandb, mlflow, both with a comma between them, or none")
    return names


class LoggingConfig(Section):
    log_every: Annotated[Count, NEUTRAL] = 1
    progress_bar: Annotated[bool, NEUTRAL, PER_HOST] = True
    tensorboard: Annotated[bool, NEUTRAL] = True
    tensorboard_dir: Annotated[Location | None, NEUTRAL, BETWEEN_STEPS] = None
    report_to: Annotated[
        tuple[str, ...],
        BeforeValidator(_parse_trackers),
        NEUTRAL,
        BETWEEN_STEPS,
        Flag("NAME,...", _REPORT_HELP),
    ] = ()
    profile: Annotated[
        bool, NEUTRAL, BETWEEN_STEPS, Flag("", "Write a profiler trace of the third step.")
    ] = False
    peak_tflops: Annotated[Annotated[Real, Field(gt=0)] | None, NEUTRAL] = None


class TaskConfig(Section):
    """The keys of one task, and the checks that the command makes before it loads torch.

    Attributes:
        defaults: Values that keys of any section have in this task, unless they are given.
        has_fixed_rows: Whether every step's batch has `batch_size` rows.
    """

    ema_by_default: ClassVar[bool] = False
    has_fixed_rows: ClassVar[bool] = True
    defaults: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def accepts(cls, model: str) -> bool:
        """Whether the task can train that model."""
        raise NotImplementedError

    def recognises(self, model: str, data: Path | None) -> bool:
        """Whether a run that names no task is of this one, given a model that it accepts."""
        return False

    def resolved(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Values for keys that are settled when a run starts, given those of its earlier start."""
        return {}

    def check_unused(self, model: str) -> None:
        """In a run of another task, refuse the keys for which a warning would be too little."""

    def check(self, config: "RunConfig") -> None:
        """Refuse keys of the other sections that do not go with this task."""

    def check_data(self, config: "RunConfig") -> None:
        """Refuse wrong data, as far as that is quick, before any worker is started."""

    def uses_hub(self, config: "RunConfig") -> bool:
        """Whether the task may download files. Then one rank of each host goes first."""
        return False


class MeshSearch(NamedTuple):
    """What `--mesh auto` must keep: sizes of mesh axes, and fields of the strategy."""

    axes: dict[str, int]
    fields: frozenset[str]


@dataclass(frozen=True)
class RunConfig:
    """The sections of a run's keys, and what was found out while they were read.

    Attributes:
        task_config: The keys of the task that `training.task` names.
        no_effect: The reason, for each key that was written and does nothing.
        typed: The keys that were given on the command line, and not in a file.
        auto: Set until `--mesh auto` has chosen. Until then, the mesh only gives the job's size.
        text_version: The version of the run folder under which the run began, by whose rules its
            text is read.
    """

    model: ModelConfig
    data: DataConfig
    task_config: TaskConfig
    training: TrainingConfig
    optimizer: OptimizerConfig
    parallel: ParallelConfig
    evaluation: EvaluationConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    strategy: Strategy
    no_effect: dict[str, str] = field(default_factory=dict)
    typed: frozenset[str] = field(default=frozenset(), compare=False)
    auto: MeshSearch | None = None
    text_version: int = RUN_VERSION

    def __post_init__(self) -> None:
        self.task_config.check(self)

    @property
    def eval_batch_size(self) -> int:
        return self.evaluation.eval_batch_size or self.training.batch_size

    def values(self, mark: Effect | Trait | None = None) -> dict[str, Any]:
        """The flat keys of all sections and of the strategy, or those that have `mark`."""
        found = {k: v for name in SECTIONS for k, v in getattr(self, name).values(mark).items()}
        if mark is DECIDES:
            found |= {key: getattr(self.strategy, key) for key in fields_where("decides_numbers")}
        return found | vars(self.strategy) if mark is None else found

    def default(self, key: str) -> Any:
        if key in self.task_config.defaults:
            return self.task_config.defaults[key]
        for name in SECTIONS:
            if key in (declared := getattr(self, name).declared()):
                return declared[key].default
        return getattr(Strategy, key)

    def replace(self, **changes: Any) -> Self:
        """A validated copy. `changes` are flat keys, or attributes such as `strategy`."""
        if "task" in changes:
            raise TypeError("another task has other keys. Use load_run_config.")
        changed = {}
        for name in (*SECTIONS, "strategy"):
            section = getattr(self, name)
            values = vars(section) if name == "strategy" else section.values()
            if own := {key: changes.pop(key) for key in values if key in changes}:
                changed[name] = validated(type(section), values | own)
        return dataclasses.replace(self, **changed, **changes)

    def without(self, reasons: dict[str, str]) -> Self:
        """With these keys back at their defaults. Those that were set are listed in `no_effect`."""
        values, defaults = self.values(), {key: self.default(key) for key in reasons}
        idle = {key: reason for key, reason in reasons.items() if values[key] != defaults[key]}
        return self.replace(**defaults, no_effect=self.no_effect | idle)

    def with_absolute_paths(self) -> Self:
        """For a config that is written down, and may be read from another folder."""
        data, resume_from = self.data.path, self.checkpoint.resume_from
        paths: dict[str, Any] = {"data": data and absolute(data)}
        paths["resume_from"] = resume_from and resume_from.absolute()
        if evaluated := self.values().get("eval_data"):
            paths["eval_data"] = absolute(evaluated)
        for key, name in self.values(NAME_OR_PATH).items():
            is_built_in = key == "hardware" and is_name(name)
            if name and not is_built_in and os.path.exists(path := os.path.expanduser(name)):
                paths[key] = os.path.abspath(path)
        return self.replace(**paths)


SECTIONS: dict[str, type[Section]] = {
    each.name: each.type
    for each in dataclasses.fields(RunConfig)
    if isinstance(each.type, type) and issubclass(each.type, Section)
}
