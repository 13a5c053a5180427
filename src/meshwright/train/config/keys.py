"""How a key of a run config is declared: as a typed field of a `Section`, with marks.

    class OptimizerConfig(Section):
        lr: Annotated[Real, DECIDES, Flag("X", "AdamW's learning rate.")] = 1e-4

That line gives the key `lr` to files and to `--set`, the flag `--lr` to the commands, and stops a
run from resuming with another learning rate. Each key must carry exactly one `Effect`, so none
can be left out of that check by mistake.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from meshwright.errors import InputError
from meshwright.limits import check_limit

T = TypeVar("T")


class Effect(Enum):
    """Whether a key decides the numbers of a run, and so whether a run may resume with another.

    Attributes:
        DECIDES: It does. Its value is recorded in run.json, and compared when the run resumes.
        INDIRECT: It does, through something that is recorded and compared in its place: the
            model's config, a checksum of the data or the weights, or the learning-rate schedule.
        NEUTRAL: It does not, or only by rounding.
    """

    DECIDES = auto()
    INDIRECT = auto()
    NEUTRAL = auto()


class Trait(Enum):
    """What else the trainer must know about a key.

    Attributes:
        ARCHITECTURE: It overrides an entry of the model's config.
        PER_HOST: The hosts of a job may have different values, such as paths to their own copies.
        NAME_OR_PATH: If it names a file or a folder, it is made absolute when it is written down.
        BETWEEN_STEPS: It asks for work between the steps, which `verify` and `bench` leave out.
    """

    ARCHITECTURE = auto()
    PER_HOST = auto()
    NAME_OR_PATH = auto()
    BETWEEN_STEPS = auto()


DECIDES, INDIRECT, NEUTRAL = Effect
ARCHITECTURE, PER_HOST, NAME_OR_PATH, BETWEEN_STEPS = Trait


@dataclass(frozen=True)
class Flag:
    """The key has a flag of its own. With an empty `metavar`, that is an on/off switch."""

    metavar: str
    help: str


@dataclass(frozen=True)
class Limit:
    """The key's value is at most the entry `kind` of `limits.MOST`."""

    kind: str


def marks_of(field: FieldInfo, kind: type[T]) -> list[T]:
    return [mark for mark in field.metadata if isinstance(mark, kind)]


class Section(BaseModel):
    """A group of keys. It is validated when it is made, and cannot be changed afterwards."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        for key, field in cls.declared().items():
            if len(marks_of(field, Effect)) != 1:
                raise TypeError(f"mark the key {key} as one of DECIDES, INDIRECT and NEUTRAL.")

    @classmethod
    def declared(cls) -> dict[str, FieldInfo]:
        """The fields, by the keys that users write."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    def values(self, mark: Effect | Trait | None = None) -> dict[str, Any]:
        """The value of each key, or of each that has `mark`."""
        pairs = zip(self.declared().items(), (getattr(self, n) for n in type(self).model_fields))
        return {key: value for (key, field), value in pairs if mark in (None, *field.metadata)}

    def model_copy(self, **options: Any) -> Self:
        raise TypeError("model_copy would skip validation. Use RunConfig.replace.")

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        for key, field in self.declared().items():
            for limit in marks_of(field, Limit):
                check_limit(key, getattr(self, key), limit.kind)
        return self


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


_adapter: Any = cache(TypeAdapter)


def validated(kind: type[T], values: Mapping[str, Any], origins: Mapping[str, str] = {}) -> T:
    """Make a `kind` from `values`, or raise an `InputError` that names the first wrong key.

    For a key that was translated from one of PaddleNLP's, `origins` has the key that was written.
    """
    try:
        return _adapter(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
        raise cause
    key = ".".join(part for part in first["loc"] if isinstance(part, str))
    if first["type"] == "missing":
        raise InputError(f'no {key} is given. Add {flag_of(key)}, or "{key}" to the config.')
    if key == "recompute":
        raise InputError(f"recompute is {first['input']!r}. Give none, selective or full.")
    raise InputError(f"{origins.get(key, key)} is {first['input']!r}. {cause or first['msg']}.")


# The types of values, which are read as people write them.


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _not_blank(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("Input should not be empty")
    return value


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def listed(value: Any) -> Any:
    """In one string, the items of a list have commas or spaces between them."""
    if isinstance(value, str):
        text = value.strip()
        text = text.strip("[]") if text.startswith("[") else text  # A pattern may end with "]".
        return [item.strip("\"'") for item in text.replace(",", " ").split()]
    return value


Whole = Annotated[int, BeforeValidator(_not_bool)]
Count = Annotated[Whole, Field(ge=1)]
Real = Annotated[float, BeforeValidator(_not_bool), Field(allow_inf_nan=False)]
Name = Annotated[str, BeforeValidator(_not_blank)]
Names = Annotated[tuple[Name, ...], BeforeValidator(listed)]
Location = Annotated[
    Path, BeforeValidator(_not_blank), AfterValidator(lambda path: Path(os.path.expanduser(path)))
]
AnyCase = BeforeValidator(lowered)
