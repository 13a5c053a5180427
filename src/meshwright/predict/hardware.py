"""Describes hardware: the built-in clusters, and TOML files. This module does not load torch."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from meshwright.errors import InputError
from meshwright.limits import MOST, check_nesting

LOCAL = "local"
VERSION = 1


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Give a number")
    return value


_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_boolean)]
_Positive = Annotated[_Number, Field(gt=0)]
_Share = Annotated[_Number, Field(gt=0, le=1)]
_Small = Annotated[_Number, Field(ge=0)]


class Hardware(BaseModel):
    """One device and its links. docs/planning.md explains each field, and cites the figures."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    device: Annotated[Literal["cuda", "cpu"], BeforeValidator(lambda x: str(x).lower())] = "cuda"
    devices_per_host: Annotated[
        int, Field(ge=1, le=MOST["ranks"]), BeforeValidator(_no_boolean)
    ] = 8

    memory_gib: _Positive
    usable_memory: _Share = 0.9
    memory_gb_per_second: _Positive
    memory_efficiency: _Share = 0.85

    tflops: _Positive
    fp32_tflops: _Positive
    fp8_tflops: _Positive | None = None
    matrix_efficiency: _Share = 0.8
    fp8_efficiency: _Share = 0.6
    attention_efficiency: _Share = 0.34
    fp32_attention_efficiency: _Share = 0.5
    kernel_microseconds: _Small = 4

    inside_host_gb_per_second: _Positive
    inside_host_microseconds: _Small = 3.4
    between_hosts_gb_per_second: _Positive
    between_hosts_microseconds: _Small = 9.6
    to_host_gb_per_second: _Positive = 32
    link_efficiency: _Share = 0.8

    @property
    def bandwidth(self) -> float:
        """Bytes a second that a kernel moves."""
        return self.memory_gb_per_second * 1e9 * self.memory_efficiency

    @property
    def usable_bytes(self) -> int:
        """For tensors. The rest is left to the driver, the communicators and the allocator."""
        return int(self.memory_gib * 2**30 * self.usable_memory)


_A100 = Hardware(
    name="a100-80gb",
    memory_gib=80,
    memory_gb_per_second=2039,
    tflops=312,
    fp32_tflops=19.5,
    matrix_efficiency=0.87,
    attention_efficiency=0.62,
    inside_host_gb_per_second=300,
    between_hosts_gb_per_second=25,
)
_H100 = Hardware(
    name="h100-80gb",
    memory_gib=80,
    memory_gb_per_second=3350,
    tflops=989,
    fp32_tflops=67,
    fp8_tflops=1979,
    inside_host_gb_per_second=450,
    between_hosts_gb_per_second=50,
    to_host_gb_per_second=64,
)
BUILT_IN = {
    hardware.name: hardware
    for hardware in (
        _A100.model_copy(
            update={"name": "a100-40gb", "memory_gib": 40, "memory_gb_per_second": 1555}
        ),
        _A100,
        _H100,
        _H100.model_copy(
            update={"name": "h200-141gb", "memory_gib": 140, "memory_gb_per_second": 4800}
        ),
    )
}
_SHORT_NAMES = {"a100": "a100-80gb", "h100": "h100-80gb", "h200": "h200-141gb"}


def is_name(hardware: str) -> bool:
    """Whether this names built-in hardware or `local`. Anything else is a path."""
    return hardware.strip().lower() in (LOCAL, *BUILT_IN, *_SHORT_NAMES)


def named(name: str | os.PathLike[str]) -> Hardware | None:
    """A built-in cluster, or that of a file. None for `local`, which has to be measured."""
    word = str(name).strip().lower()
    if word == LOCAL:
        return None
    if found := BUILT_IN.get(_SHORT_NAMES.get(word, word)):
        return found
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(
            f'the hardware "{name}" is no file, and not one of {", ".join(BUILT_IN)} or {LOCAL}. '
            "Give one of those, or a TOML file."
        )
    return _from_values(_read(path), path)


def _read(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
        check_nesting(text := data.decode("utf-16" if is_wide else "utf-8-sig"), path)
        written = tomllib.loads(text)
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"cannot read the hardware file {path}: {error}. Give TOML.") from None
    values: dict[str, Any] = {}
    for key, value in written.items():
        field = key.strip().lower().replace("-", "_")
        if field in values:
            raise InputError(f'the field "{field}" is given twice in {path}. Keep one.')
        values[field] = value
    version = values.pop("version", None)
    if version is None:
        raise InputError(f'{path} has no version. Begin it with "version = {VERSION}".')
    if str(version) != str(VERSION):
        raise InputError(
            f"{path} has version {version!r}, but this meshwright reads version {VERSION}. "
            "Upgrade meshwright, or correct the version."
        )
    return values


def _from_values(values: dict[str, Any], path: Path) -> Hardware:
    start: dict[str, Any] = {}
    if "base" in values:
        word = str(values.pop("base")).strip().lower()
        if (base := BUILT_IN.get(_SHORT_NAMES.get(word, word))) is None:
            raise InputError(f'base is "{word}" in {path}. Give one of {", ".join(BUILT_IN)}.')
        start = base.model_dump()
    for field in (field for field in values if field not in Hardware.model_fields):
        (nearest,) = difflib.get_close_matches(field, [*Hardware.model_fields, "base"], 1, 0)
        raise InputError(f'unknown field "{field}" in {path}. Did you mean "{nearest}"?')
    try:
        return Hardware.model_validate({**start, "name": path.stem, **values})
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0])
        if first["type"] == "missing":
            raise InputError(
                f'{path} has no {field}. Add it, or a line such as base = "h100-80gb".'
            ) from None
        cause = first.get("ctx", {}).get("error") or first["msg"]
        raise InputError(f"{field} is {first['input']!r} in {path}. {cause}.") from None
