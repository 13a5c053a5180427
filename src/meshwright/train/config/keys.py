"""The kinds of value that a config holds, read as people write them."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field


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
        return [item.strip("\"'") for item in value.strip("[] ").replace(",", " ").split()]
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
