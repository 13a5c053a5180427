"""From a config file, flags and `--set` to a `RunConfig`, with errors in the user's terms."""

import difflib
import tomllib
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from meshwright.data.lines import read_lines
from meshwright.errors import InputError, UnsupportedError
from meshwright.strategy import Strategy
from meshwright.train.config import RunConfig

FORMAT_VERSION = 1

STRATEGY_KEYS = typing.get_type_hints(Strategy)
"""The fields of `Strategy`, with their types."""

KEYS = (*(key for key in RunConfig.model_fields if key != "strategy"), *STRATEGY_KEYS)

UNSUPPORTED_KEYS = ("hardware",)
"""Names that are set aside, and refused as such until a field carries them out."""


def load_config(
    file: Path | None, flags: Mapping[str, Any], assignments: Iterable[str] = ()
) -> RunConfig:
    """Merge the three sources. Flags win over the file, and `KEY=VALUE` assignments over both."""
    values: dict[str, Any] = {}
    if file is not None:
        values |= _checked(_read_file(file), f" in {file}")
    values |= _checked(flags, "")
    values |= _checked(dict(map(_parse_assignment, assignments)), " in --set")
    strategy = {key: _listed(key, values.pop(key)) for key in STRATEGY_KEYS if key in values}
    try:
        return RunConfig.model_validate({**values, "strategy": strategy})
    except ValidationError as error:
        raise _explain(error) from None


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def _read_file(file: Path) -> dict[str, Any]:
    if file.suffix.lower() == ".json":
        raise UnsupportedError(
            f"{file} is JSON, and this version does not read PaddleNLP run configs. "
            "Give a TOML config, or flags."
        )
    try:
        values = tomllib.loads("".join(f"{line}\n" for _, line in read_lines(file)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML: {error}. Correct that line.") from None
    version = values.pop("version", None)
    if version is None:
        raise InputError(f'{file} has no version. Begin it with "version = {FORMAT_VERSION}".')
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"{file} has version {version!r}, but this meshwright reads version {FORMAT_VERSION}. "
            "Upgrade meshwright, or correct the version."
        )
    return values


def _parse_assignment(text: str) -> tuple[str, str | None]:
    key, equals, value = (word.strip() for word in text.partition("="))
    if not equals or not key:
        raise InputError(f'cannot read --set "{text}". Write KEY=VALUE, such as --set lr=3e-4.')
    return key, None if value.lower() == "null" else value


def _checked(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    checked = {}
    for written, value in values.items():
        key = written.replace("-", "_")
        if key in UNSUPPORTED_KEYS:
            raise UnsupportedError(
                f"{key} ({flag_of(key)}) is not supported by this version. Leave it out."
            )
        if key not in KEYS:
            nearest = difflib.get_close_matches(key.lower(), KEYS, n=1)
            hint = f'Did you mean "{nearest[0]}"?' if nearest else f"Use {', '.join(KEYS)}."
            raise InputError(f'unknown key "{written}"{where}. {hint}')
        if key in checked:
            raise InputError(f'the key "{key}" is given twice{where}. Keep one.')
        checked[key] = value
    return checked


def _listed(key: str, value: Any) -> Any:
    """On the command line, a list is written with commas."""
    if isinstance(value, str) and typing.get_origin(STRATEGY_KEYS[key]) is tuple:
        return value.replace(",", " ").split()
    return value


def _explain(error: ValidationError) -> InputError:
    first = error.errors()[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    key = ".".join(str(part) for part in first["loc"] if part != "strategy")
    if first["type"] == "missing":
        return InputError(f'no {key} is given. Add {flag_of(key)}, or "{key}" to the config.')
    return InputError(f"{key} is {first['input']!r}. {cause or first['msg']}.")
