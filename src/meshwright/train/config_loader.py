"""From a config file, flags and `--set` to a `RunConfig`, with errors in the user's terms.

The sources are merged in that order, as flat keys, and PaddleNLP's keys are translated into ours
on the way. The task is then chosen, and the keys are sorted into their sections.
"""

import dataclasses
import difflib
import typing
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from meshwright.errors import InputError
from meshwright.layout.mesh import AXES, format_sizes
from meshwright.models.dit.source import is_dit
from meshwright.strategy import SEARCHED, Strategy, fields_where
from meshwright.train.config.files import TOML_VERSION, ConfigFile, read_config_file
from meshwright.train.config.keys import (
    ARCHITECTURE,
    BETWEEN_STEPS,
    Flag,
    Section,
    listed,
    lowered,
    marks_of,
    validated,
)
from meshwright.train.config.paddle.keys import (
    DIFFUSION_DEFAULTS,
    LANGUAGE_DEFAULTS,
    SHARED_DEFAULTS,
    PaddleKeys,
)
from meshwright.train.config.paddle.no_effect import without_effect
from meshwright.train.config.paddle.translation import MESH_KEYS, refinements, translate
from meshwright.train.config.run_config import (
    SECTIONS,
    MeshSearch,
    RunConfig,
    fixed_axes,
)
from meshwright.train.run_folder import (
    MODEL_FOLDER,
    complete_checkpoints,
    frozen_weights_of,
    run_of,
)
from meshwright.train.tasks.registry import TASKS, choose_task

STRATEGY_KEYS = typing.get_type_hints(Strategy)
"""The fields of `Strategy`, with their types."""

_RIVALS = (
    {"batch_size", "rank_batch_size"},
    {"eval_batch_size", "rank_eval_batch_size"},
    {"eval_tokens", "eval_batches"},
    {"held_out", "split"},
    {"steps", "epochs"},
)
"""Pairs of keys that say one thing in two ways. The one from the later source holds."""

_SWITCHED = {
    "ema_decay": "use_ema",
    **dict.fromkeys(("save_minutes", "keep_checkpoints", "save_optimizer"), "save"),
    "tensorboard_dir": "tensorboard",
}
"""Keys that have no effect while another key is false."""


def declared_keys() -> dict[str, FieldInfo]:
    """The keys of every section and of every task. `STRATEGY_KEYS` are keys too.

    A key that several tasks declare has a flag if any of them gives it one.
    """
    sections = (*SECTIONS.values(), *(TASKS[name].config for name in sorted(TASKS)))
    pairs = (pair for section in sections for pair in section.declared().items())
    return dict(sorted(pairs, key=lambda pair: bool(marks_of(pair[1], Flag))))


def load_run_config(
    file: Path | ConfigFile | None, flags: Mapping[str, Any], assignments: Sequence[str] = ()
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
    return merger.config().replace(typed=typed_keys(flags, assignments))


def load_evaluation_config(
    file: Path | None, flags: Mapping[str, Any], assignments: Sequence[str] = ()
) -> RunConfig:
    """A run's folder gives its model and data, and not its layout. New data is evaluated whole."""
    if file is not None and (run := run_of(file)) is not None:
        file, flags = run, {"resume_from": file, **flags}
    source = read_config_file(file) if file else ConfigFile(Path(), {})
    values = dict(source.values)
    if source.path.is_dir() and file is not None:
        if not complete_checkpoints(source.path):
            raise InputError(f"{source.path} holds no checkpoint. Give a run that has saved one.")
        task = values.get("task", "pretraining")
        if (task == "dpo") != (lowered(flags.get("task", task)) == "dpo"):
            raise InputError(
                f"{source.path} is a run of the task {task}, whose checkpoints hold another model. "
                f"Run `meshwright export {source.path} DIR`, and evaluate with --model DIR."
            )
        # The run's `model` folder has the overridden sizes already.
        dropped = [key for key, field in declared_keys().items() if ARCHITECTURE in field.metadata]
        dropped += ["pretrained", "resume_from", "mesh", "device", "hardware"]
        dropped += fields_where("per_mesh")
        values = {key: value for key, value in values.items() if key not in dropped}
        values["model"] = str(source.path / MODEL_FOLDER)
        values["tokenizer"] = "bytes" if values.get("tokenizer") == "bytes" else None
        values["base_model"] = frozen_weights_of(Path(flags.get("resume_from", source.path)))
    if "data" in flags:
        if "eval_data" in flags:
            raise InputError("eval evaluates the examples of --data. Leave out --eval-data.")
        values = {k: v for k, v in values.items() if k not in ("data_format", "eval_data")}
        flags = {"split": "0,1", "eval_tokens": 0, **flags}
    config = load_run_config(dataclasses.replace(source, values=values), flags, assignments)
    return config.replace(do_train=False, do_eval=True, test_batches=0)


def load_replay_config(
    folder: Path | None, flags: Mapping[str, Any], assignments: Sequence[str] = ()
) -> RunConfig:
    """The run in a folder, on the devices that are here. It keeps the axes that decide its bits."""
    if folder is None or not folder.is_dir():
        raise InputError("replay needs the folder of a run. Give the --out of one.")
    source = read_config_file(folder)
    if not source.values.get("bitwise"):
        raise InputError(
            f"the run in {folder} is not bitwise, so no other run has its bits. Go on with it by "
            f"`meshwright train {folder} --bitwise`, and then its later steps can be replayed."
        )
    dropped = {"device", "hardware", *fields_where("per_mesh")} - {"context_exchange"}
    values = {key: value for key, value in source.values.items() if key not in dropped}
    kept = {axis: size for axis, size in values["mesh"].items() if axis not in ("pp", "dp")}
    values["mesh"] = {"dp": -1, **kept}
    config = load_run_config(dataclasses.replace(source, values=values), flags, assignments)
    for key in sorted(config.typed & {"out", "overwrite", "resume_from", "bitwise", "steps"}):
        raise InputError(f"replay takes {key} from the run in {folder}. Leave it out.")
    if config.auto is not None:
        raise InputError(
            "replay keeps the run's micro-batch, so it does not search. Give a --mesh."
        )
    return config


def as_toml(config: RunConfig) -> str:
    """A file that `load_run_config` reads as this config. It leaves out the defaults."""
    values = {
        key: value
        for key, value in config.values().items()
        if value != config.default(key) or (key in SEARCHED and value is not None)
    }
    values["mesh"] = format_sizes(config.parallel.mesh)
    if values.get("epochs", 1) is None:  # Without its steps, the task would take one epoch.
        values["steps"] = config.training.steps
        del values["epochs"]
    values.pop("template_date", None)  # It is that of the day on which the run begins.
    return tomli_w.dumps({"version": TOML_VERSION, **to_jsonable_python(values)})


def typed_keys(flags: Mapping[str, Any], assignments: Sequence[str]) -> frozenset[str]:
    """The keys that are given on the command line, and not in a file."""
    return frozenset((*flags, *_checked(dict(map(_parse_assignment, assignments)), " in --set")))


def only_steps(config: RunConfig, command: str) -> RunConfig:
    """The config for a command that neither saves nor evaluates. It lists the keys it ignores."""
    reason = f"{command} only takes steps"
    config = config.without(dict.fromkeys(config.values(BETWEEN_STEPS), reason))
    idle = {key: reason for key in ("do_eval", "use_ema") if config.values()[key]}
    return config.replace(
        do_train=True, do_eval=False, use_ema=False, out=None, no_effect=config.no_effect | idle
    )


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
        return validated(PaddleKeys, self.paddle)

    def config(self) -> RunConfig:
        paddle = self._paddle()
        values = refinements(paddle, self.paddle_keys, self.values) | self.values
        strategy = {key: values.pop(key) for key in STRATEGY_KEYS if key in values}
        auto, replaced = None, {}
        if self.auto_axes is not None:
            auto = MeshSearch(self.auto_axes, frozenset(self.written.intersection(SEARCHED)))
            replaced = self._leave_to_search(values, strategy)
        config = _in_sections(values, strategy, self.origins)
        idle = {self.origins.get(key, key): reason for key, reason in config.no_effect.items()}
        return config.replace(auto=auto, no_effect=without_effect(paddle, config) | idle | replaced)

    def _leave_to_search(self, values: dict[str, Any], strategy: dict[str, Any]) -> dict[str, str]:
        """Changes both. Gives the reason for each key that then has no effect."""
        assert self.auto_axes is not None
        if not (values.get("rank_batch_size") or values.get("rank_eval_batch_size")):
            free = [axis for axis in ("dp", *AXES) if axis not in self.auto_axes]
            values["mesh"] = dict.fromkeys(free[:1], -1) | self.auto_axes
        # A PaddleNLP config and an earlier run have these fields for their own mesh.
        of_mesh = dict.fromkeys((*SEARCHED, *fields_where("per_mesh")))
        dropped = {k: strategy.pop(k, None) for k in of_mesh if k not in self.written}
        plain = vars(Strategy(schedule="1f1b", virtual_stages=1))
        keys = (
            k for k, v in dropped.items() if v not in (None, [], getattr(Strategy, k), plain[k])
        )
        degrees = (key for key in MESH_KEYS if getattr(self._paddle(), key) > 1)
        return {
            **dict.fromkeys(degrees, "--mesh auto chooses the sizes. To keep one: auto,tp=N"),
            **dict.fromkeys(keys, "--mesh auto chooses the layout. Give it as a flag to keep it"),
        }


def _in_sections(
    values: dict[str, Any], strategy: dict[str, Any], origins: Mapping[str, str]
) -> RunConfig:
    """Validate flat keys, and choose the task. The keys that do nothing in this run are listed."""

    def section(kind: type[Section], without: Container[str] = ()) -> Any:
        given = {k: values[k] for k in kind.declared() if k in values and k not in without}
        return validated(kind, given, origins)

    sections = {name: section(kind) for name, kind in SECTIONS.items()}
    named, model, data = sections["training"].task, sections["model"].name, sections["data"].path
    nulls = [key for key, value in values.items() if value is None]  # Some tasks take none.
    task = choose_task(named, model, data, lambda name: section(TASKS[name].config, nulls))
    given = values.keys() - nulls
    given = given.union(*(rivals for rivals in _RIVALS if rivals & given))
    values = values | {k: v for k, v in TASKS[task].config.defaults.items() if k not in given}
    values |= {"task": task}
    own = section(TASKS[task].config)
    sections = {name: section(kind) for name, kind in SECTIONS.items()} | {"task_config": own}
    unused: dict[str, str] = {}
    for other in (section(each.config, without=own.declared()) for each in TASKS.values()):
        other.check_unused(model)
        keys = (k for k, value in other.values().items() if value != other.declared()[k].default)
        unused |= dict.fromkeys(keys, f"not used by the task {task}")
    if idle := {"visualdl", "all"}.intersection(sections["logging"].report_to):
        unused["report_to"] = f'"{min(idle)}" sends nothing. Name wandb or mlflow for those'
    config = RunConfig(
        **sections, strategy=validated(Strategy, strategy, origins), no_effect=unused
    )
    if config.optimizer.use_ema is None:
        config = config.replace(use_ema=own.ema_by_default)
    on = config.values()
    return config.without(
        {k: f"{switch} is false" for k, switch in _SWITCHED.items() if not on[switch]}
    )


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
    checked, known = {}, (*declared_keys(), *STRATEGY_KEYS, *PaddleKeys.model_fields)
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
