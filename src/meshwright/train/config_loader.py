"""From a config file, flags and `--set` to a `RunConfig`, with errors in the user's terms."""

import dataclasses
import difflib
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from meshwright.errors import InputError
from meshwright.layout.mesh import AXES, format_sizes
from meshwright.models.dit.source import is_dit
from meshwright.strategy import SEARCHED, Strategy
from meshwright.train.config.files import TOML_VERSION, ConfigFile, read_config_file
from meshwright.train.config.keys import listed, lowered
from meshwright.train.config.paddle.keys import (
    DIFFUSION_DEFAULTS,
    LANGUAGE_DEFAULTS,
    SHARED_DEFAULTS,
    PaddleKeys,
)
from meshwright.train.config.paddle.no_effect import without_effect
from meshwright.train.config.paddle.translation import MESH_KEYS, refinements, translate
from meshwright.train.config.run_config import DIT_KEYS, SIZE_KEYS, Auto, RunConfig, fixed_axes
from meshwright.train.run_folder import MODEL_FOLDER, run_of, whole_checkpoints
from meshwright.train.task_keys import fitted_to_task

STRATEGY_KEYS = typing.get_type_hints(Strategy)
"""The fields of `Strategy`, with their types."""

_NO_KEYS = ("strategy", "no_effect", "auto", "text_version")
KEYS = (
    *(key for key in RunConfig.model_fields if key not in _NO_KEYS),
    *STRATEGY_KEYS,
)

_LAYOUT_KEYS = ("mesh", "device", "pipeline_cuts", "schedule", "virtual_stages", "sharding_degree")

_WITH_THE_MESH = (*SEARCHED, "sharding_degree", "pipeline_cuts")
"""A PaddleNLP config and an earlier run have these for their own mesh, so `auto` replaces them."""

_AROUND_THE_STEPS = (
    *("save_every", "resume_from", "profile", "eval_every", "preview_every", "test_batches"),
    *("overwrite", "tensorboard_dir"),
)

_RIVALS = (
    {"batch_size", "rank_batch_size"},
    {"eval_batch_size", "rank_eval_batch_size"},
    {"eval_tokens", "eval_batches"},
    {"held_out", "split"},
)
"""Two ways to say one thing. The later source's holds."""


def load_config(
    file: Path | ConfigFile | None, flags: Mapping[str, Any], assignments: Iterable[str] = ()
) -> RunConfig:
    """Merge the three sources. Flags win over the file, and `KEY=VALUE` assignments over both."""
    merger = _Merger()
    if file is not None:
        file = file if isinstance(file, ConfigFile) else read_config_file(file)
        if file.is_json and _is_paddle_file(file):
            named = file.values.keys() & {"config_file", "feature_path"}
            merger.take_paddle_defaults(bool(named) or is_dit(str(flags.get("model", ""))))
        merger.add(file.values, f" in {file.path}")
        if file.path.is_dir():
            merger.written.clear()
    merger.add(flags, "")
    merger.add(dict(map(_parse_assignment, assignments)), " in --set")
    return merger.config()


def load_evaluation_config(
    file: Path | None, flags: Mapping[str, Any], assignments: Iterable[str] = ()
) -> RunConfig:
    """A run's folder gives its model and data, and not its layout. New data is evaluated whole."""
    if file is not None and (run := run_of(file)) is not None:
        file, flags = run, {"resume_from": file, **flags}
    source = read_config_file(file) if file else ConfigFile(Path(), {})
    values, assignments = dict(source.values), list(assignments)
    if source.path.is_dir() and file is not None:
        if not whole_checkpoints(source.path):
            raise InputError(f"{source.path} holds no checkpoint. Give a run that has saved one.")
        of_model = (*SIZE_KEYS, *DIT_KEYS, "pretrained", "fit_vocabulary")
        dropped = (*_LAYOUT_KEYS, *of_model, "resume_from", "hardware")
        values = {key: value for key, value in values.items() if key not in dropped}
        values["model"] = str(source.path / MODEL_FOLDER)
        values["tokenizer"] = "bytes" if values.get("tokenizer") == "bytes" else None
    if "data" in flags:
        values.pop("data_format", None)
        flags = {"split": "0,1", "eval_tokens": 0, **flags}
    config = load_config(dataclasses.replace(source, values=values), flags, assignments)
    return config.model_copy(update={"do_train": False, "do_eval": True, "test_batches": 0})


def as_toml(config: RunConfig) -> str:
    """A file that `load_config` reads as this config. It leaves out the defaults."""
    values = config.model_dump(
        mode="json", exclude_defaults=True, exclude={"no_effect", "strategy"}
    )
    values["mesh"] = format_sizes(config.mesh)
    for key, value in vars(config.strategy).items():
        if key in SEARCHED or value != getattr(Strategy, key):
            values[key] = value
    return tomli_w.dumps({"version": TOML_VERSION, **values})


def typed_keys(flags: Mapping[str, Any], assignments: Iterable[str]) -> frozenset[str]:
    """Those on the command line, and not in a file."""
    assigned = (key.lower().replace("-", "_") for key, _ in map(_parse_assignment, assignments))
    return frozenset((*flags, *assigned))


def only_steps(config: RunConfig, command: str) -> RunConfig:
    """For a command that neither saves nor evaluates. The keys for those are listed."""
    defaults = {key: RunConfig.model_fields[key].default for key in _AROUND_THE_STEPS}
    asked = (key for key in (*defaults, "do_eval", "use_ema") if getattr(config, key))
    idle = dict.fromkeys(asked, f"{command} only takes steps")
    unused = {"do_train": True, "do_eval": False, "use_ema": False, "out": None}
    return config.model_copy(update={**defaults, **unused, "no_effect": config.no_effect | idle})


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


@dataclasses.dataclass
class _Merger:
    """Each source may hold keys of ours and of PaddleNLP's.

    Attributes:
        paddle_keys: Those of PaddleNLP's that have a value, be it only their default.
        origins: For each key of ours that was translated, the key that it came from.
        written: The keys of ours that the user wrote.
        auto_axes: Where the last mesh was `auto`, the sizes beside it.
    """

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    paddle: dict[str, Any] = dataclasses.field(default_factory=dict)
    paddle_keys: set[str] = dataclasses.field(default_factory=set)
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    written: set[str] = dataclasses.field(default_factory=set)
    auto_axes: dict[str, int] | None = None

    def take_paddle_defaults(self, diffusion: bool) -> None:
        self.paddle_keys = set(PaddleKeys.model_fields)
        self._translate(self.paddle_keys)
        self.add(SHARED_DEFAULTS | (DIFFUSION_DEFAULTS if diffusion else LANGUAGE_DEFAULTS), "")

    def add(self, source: Mapping[str, Any], where: str) -> None:
        ours = _checked(source, where)
        theirs = {key: ours.pop(key) for key, value in list(ours.items()) if _is_paddle(key, value)}
        self.paddle = {k: v for k, v in (self.paddle | theirs).items() if v is not None}
        self.paddle_keys |= theirs.keys()
        for rivals in _RIVALS:
            if all(ours.get(key) is not None for key in rivals):
                raise InputError(f"{' and '.join(sorted(rivals))} are both given{where}. Keep one.")
        for key in self._translate(theirs.keys()).keys() & ours.keys():
            if self.origins[key] in theirs:
                raise InputError(f"{key} and {self.origins[key]} are both given{where}. Keep one.")
        if lowered(ours.get("save")) in (False, "false") and "save_every" not in ours | theirs:
            self.values.pop("save_every", None)
        if ours.get("save_every") and "save" not in ours:
            self.values.pop("save", None)
        if "mesh" in ours:
            self.auto_axes = fixed_axes(ours["mesh"])
            if self.auto_axes is not None:
                del ours["mesh"]
        self.written |= ours.keys()
        self._set(ours)
        self.origins = {key: origin for key, origin in self.origins.items() if key not in ours}

    def _translate(self, changed: Iterable[str]) -> dict[str, Any]:
        found = list(translate(self._paddle(), set(changed)))
        self.origins |= {key: origin for key, _, origin in found}
        values = {key: value for key, value, _ in found}
        self._set(values)
        return values

    def _set(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            for rivals in (rivals for rivals in _RIVALS if key in rivals and value is not None):
                self.values = {k: v for k, v in self.values.items() if k not in rivals}
            self.values[key] = _strategy_value(key, value) if key in STRATEGY_KEYS else value

    def _paddle(self) -> PaddleKeys:
        try:
            return PaddleKeys.model_validate(self.paddle)
        except ValidationError as error:
            raise _explain(error, {}) from None

    def config(self) -> RunConfig:
        paddle = self._paddle()
        values = refinements(paddle, self.paddle_keys, self.values) | self.values
        strategy = {key: values.pop(key) for key in STRATEGY_KEYS if key in values}
        replaced = self._leave_to_search(values, strategy) if self.auto_axes is not None else {}
        try:
            config = RunConfig.model_validate({**values, "strategy": strategy})
        except ValidationError as error:
            raise _explain(error, self.origins) from None
        config = fitted_to_task(config, self.origins)
        no_effect = without_effect(paddle, config) | config.no_effect | replaced
        return config.model_copy(update={"no_effect": no_effect})

    def _leave_to_search(self, values: dict[str, Any], strategy: dict[str, Any]) -> dict[str, str]:
        """Changes both. Gives the reason for each key that then has no effect."""
        assert self.auto_axes is not None
        values["auto"] = Auto(self.auto_axes, frozenset(self.written.intersection(SEARCHED)))
        if not (values.get("rank_batch_size") or values.get("rank_eval_batch_size")):
            free = [axis for axis in ("dp", *AXES) if axis not in self.auto_axes]
            values["mesh"] = dict.fromkeys(free[:1], -1) | self.auto_axes
        dropped = {k: strategy.pop(k, None) for k in _WITH_THE_MESH if k not in self.written}
        keys = (k for k, value in dropped.items() if value not in (None, [], getattr(Strategy, k)))
        degrees = (key for key in MESH_KEYS if getattr(self._paddle(), key) > 1)
        return {
            **dict.fromkeys(degrees, "--mesh auto chooses the sizes. To keep one: auto,tp=N"),
            **dict.fromkeys(keys, "--mesh auto chooses the layout. Give it as a flag to keep it"),
        }


def _is_paddle(key: str, value: Any) -> bool:
    if key == "recompute":  # Ours is a word, and PaddleNLP's a boolean.
        return lowered(value) not in typing.get_args(STRATEGY_KEYS[key])
    return key in PaddleKeys.model_fields


def _is_paddle_file(file: ConfigFile) -> bool:
    """One that names its model by our key is ours, and may hold keys of theirs, as TOML may."""
    keys = _checked(file.values, f" in {file.path}")
    return "model" not in keys and any(_is_paddle(key, value) for key, value in keys.items())


def _parse_assignment(text: str) -> tuple[str, str | None]:
    key, equals, value = (word.strip() for word in text.partition("="))
    if not equals or not key:
        raise InputError(f'cannot read --set "{text}". Write KEY=VALUE, such as --set lr=3e-4.')
    return key, None if value.lower() == "null" else value


def _checked(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    checked, known = {}, (*KEYS, *PaddleKeys.model_fields)
    for written, value in values.items():
        key = written.strip().lower().replace("-", "_")
        if key not in known:
            (nearest,) = difflib.get_close_matches(key, known, 1, 0)
            raise InputError(f'unknown key "{written}"{where}. Did you mean "{nearest}"?')
        if key in checked:
            raise InputError(f'the key "{key}" is given twice{where}. Keep one.')
        checked[key] = value
    return checked


def _strategy_value(key: str, value: Any) -> Any:
    return listed(value) if typing.get_origin(STRATEGY_KEYS[key]) is tuple else lowered(value)


def _explain(error: ValidationError, origins: Mapping[str, str]) -> InputError:
    first = error.errors()[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    key = ".".join(part for part in first["loc"] if isinstance(part, str) and part != "strategy")
    if first["type"] == "missing":
        return InputError(f'no {key} is given. Add {flag_of(key)}, or "{key}" to the config.')
    if key == "recompute":
        return InputError(f"recompute is {first['input']!r}. Give none, selective or full.")
    return InputError(f"{origins.get(key, key)} is {first['input']!r}. {cause or first['msg']}.")
