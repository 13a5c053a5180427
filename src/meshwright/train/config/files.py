"""This module reads the files that hold a config: TOML, JSON, and the run.json of a run."""

import json
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.data.text.decoding import read_text
from meshwright.errors import InputError, warn
from meshwright.limits import check_nesting

TOML_VERSION = 1
RUN_FILE, RUN_VERSION = "run.json", 2
_TEMPLATE = "model/chat_template.jinja"


@dataclass(frozen=True)
class ConfigFile:
    """The keys of one file. `values` are flat, and have not been checked yet."""

    path: Path
    values: dict[str, Any]
    is_json: bool = False


@dataclass(frozen=True)
class RunFile:
    """What run.json holds.

    Attributes:
        run: What decides the numbers. A run with other values is another run.
        by_steps: What follows from the number of steps, which may change between starts.
        config: The resolved config of the latest start, flat.
        text_version: The version under which the run began. Version 1 read text by other rules.
        diverged_at: The step at which the latest start diverged.
    """

    run: dict[str, Any]
    by_steps: dict[str, Any]
    config: dict[str, Any]
    text_version: int = RUN_VERSION
    diverged_at: int | None = None


def read_config_file(path: Path) -> ConfigFile:
    """Read a config file, or the config of the run whose folder `path` is."""
    folder = path.parent if path.name == RUN_FILE and _is_run_file(path) else path
    if os.path.isdir(folder):
        if (saved := read_run_file(folder)) is None and (folder.parent / RUN_FILE).exists():
            raise InputError(
                f"{folder} is inside a run's folder. Give {folder.parent}, and for that checkpoint "
                f"add --set resume_from={folder}."
            )
        if saved is None:
            raise InputError(f"the folder {folder} holds no run. Give the --out of one, or a file.")
        values = saved.config | {"out": folder, "overwrite": False}
        if values.get("epochs"):  # Its steps followed from those.
            del values["steps"]
        if values.get("chat_template") and (kept := folder / _TEMPLATE).exists():
            values["chat_template"] = str(
                kept
            )  # The file that it was copied from may have changed.
        return ConfigFile(folder, values)
    text = read_text(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        values = {key: v for key, v in _parse_json(path, text).items() if v is not None}
        if "patch_size" in values and not values.keys() & {"model", "config_file"}:
            return ConfigFile(path, {"model": str(path)})  # a DiT's own JSON, and no run's
        _check_version(path, values.pop("version", TOML_VERSION), TOML_VERSION)
        return ConfigFile(path, values, is_json=True)
    check_nesting(text, path)
    try:
        values = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    version = values.pop("version", None)
    if version is None:
        raise InputError(f'{path} has no version. Begin it with "version = {TOML_VERSION}".')
    _check_version(path, version, TOML_VERSION)
    return ConfigFile(path, values)


def read_run_file(folder: Path) -> RunFile | None:
    path = folder / RUN_FILE
    if not os.path.exists(path):
        return None
    saved = _parse_json(path, read_text(path))
    if saved.get("version") == 1:
        saved |= {"version": 2, "text_version": 1}
    _check_version(path, saved.get("version"), RUN_VERSION)
    try:
        config = dict(saved["config"])
        config |= config.pop("strategy")
        config.pop("no_effect", None)
        run, by_steps = dict(saved["run"]), dict(saved.get("by_steps", {}))
        if "task" not in run:  # It was written when there were only these two.
            is_text = "checksum of the training tokens" in run
            run["task"] = config["task"] = "pretraining" if is_text else "diffusion"
        return RunFile(run, by_steps, config, saved["text_version"], saved.get("diverged_at"))
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Give another --out.") from None


def _is_run_file(path: Path) -> bool:
    return {"version", "config"} <= _parse_json(path, read_text(path)).keys()


def _check_version(path: Path, found: Any, wanted: int) -> None:
    if str(found) != str(wanted):
        raise InputError(
            f"{path} has version {found!r}, but this meshwright reads version {wanted}. "
            "Upgrade meshwright, or correct the version."
        )


def _parse_json(path: Path, text: str) -> dict[str, Any]:
    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        for key in {key for key, value in pairs if value != values[key]}:
            warn(f'{path} has "{key}" twice. The last value holds, as in PaddleNLP.')
        return values

    check_nesting(text, path)
    try:
        values = json.loads(text, object_pairs_hook=as_dict)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, is not valid JSON ({error.msg}). Correct that line."
        ) from None
    except ValueError:
        raise InputError(f"{path} has a number with thousands of digits. Correct it.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a JSON object. Give one flat object of keys.")
    return values
