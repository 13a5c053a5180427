"""The flags that the commands share, made from the config's keys and the fields of `Strategy`."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from meshwright.cli.display import WarningLines
from meshwright.errors import InputError
from meshwright.strategy import Strategy
from meshwright.train.config.keys import Flag, flag_of, marks_of
from meshwright.train.config_loader import STRATEGY_KEYS, declared_keys, load_run_config
from meshwright.train.events import reporting_warnings

_ConfigFile = Annotated[
    Path | None,
    typer.Argument(
        metavar="CONFIG",
        help="TOML, JSON (ours or PaddleNLP's), or a run's folder. Flags win over it.",
    ),
]
Devices = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The job's size. Default: what this machine has."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
_Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set any config key.")
]


def with_run_options(
    command: Callable[..., None], load: Callable[..., Any] = load_run_config
) -> Callable[..., None]:
    """Give `command` the shared options. What `load` makes of them is its first argument."""
    own = list(inspect.signature(command).parameters.values())[1:]
    shared = dict(_flags())

    def with_config(config: Path | None, assignments: list[str] | None, **values: Any) -> None:
        flags = {key: value for key in shared if (value := values.pop(key)) is not None}
        with reporting_warnings(WarningLines()):
            loaded = load(config, flags, assignments or ())
        command(loaded, **values)

    annotations = {"config": _ConfigFile, **shared, "assignments": _Assignments}
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ] + [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own]
    with_config.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_config.__annotations__ = {p.name: p.annotation for p in parameters}
    with_config.__doc__ = command.__doc__
    return with_config


def parse_names(text: str, what: str, known: Iterable[str]) -> tuple[str, ...]:
    """The names in a list with commas, in the order of `known`."""
    names = {word.strip().lower() for word in text.split(",")}
    for name in names.difference(known):
        raise InputError(f'there is no {what} "{name}". Choose from {", ".join(known)}.')
    return tuple(name for name in known if name in names)


def _flags() -> Iterator[tuple[str, Any]]:
    """Values stay strings here: the config checks them, wherever they come from."""
    for key, field in declared_keys().items():
        shown = f" Default: {field.default}." if type(field.default) in (str, int, float) else ""
        for flag in marks_of(field, Flag):
            yield key, _option(key, flag.metavar, flag.help + shown)
    for option in dataclasses.fields(Strategy):
        metavar = _metavar(STRATEGY_KEYS[option.name])
        yield option.name, _option(option.name, metavar, option.metadata["help"])


def _option(key: str, metavar: str, help: str) -> Any:
    names = flag_of(key) if metavar else f"{flag_of(key)}/{flag_of('no_' + key)}"
    option = typer.Option(names, show_default=False, metavar=metavar or None, help=help)
    return Annotated[str | None, option] if metavar else Annotated[bool | None, option]


def _metavar(hint: Any) -> str:
    if hint in (bool, bool | None):
        return ""
    if typing.get_origin(hint) is tuple:
        return "NAME,..."
    if hint in (int, int | None):
        return "N"
    return "X" if hint in (float, float | None) else "NAME"
