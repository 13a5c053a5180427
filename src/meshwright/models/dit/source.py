"""Loads a DiT's config from what the user names: a size, PaddleMIX's JSON, or our own JSON."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.files import explaining_read_errors
from meshwright.models.dit.config import FORMAT, VERSION, DiTConfig, LargeDiTConfig

_DIT_SIZES = {"s": (12, 6, 64), "b": (12, 12, 64), "l": (24, 16, 64), "xl": (28, 16, 72)}

SIZES: Mapping[str, DiTConfig] = {
    **{
        f"dit-{name}/{patch}": DiTConfig(
            patch_size=patch, num_layers=layers, num_attention_heads=heads, attention_head_dim=dim
        )
        for name, (layers, heads, dim) in _DIT_SIZES.items()
        for patch in (2, 4, 8)
    },
    "largedit-3b": LargeDiTConfig(num_attention_heads=32, attention_head_dim=96, qk_norm=False),
    "largedit-7b": LargeDiTConfig(num_attention_heads=32, attention_head_dim=128),
}


def is_dit(source: str | os.PathLike[str]) -> bool:
    """Whether `source` is meant for `load_config`, which may still find fault with it."""
    path, name = Path(source), os.fspath(source).lower()
    if path.is_dir():
        return FORMAT.encode() in _head(path / "config.json")
    if name.endswith(".json"):
        return b'"model_type"' not in _head(path)
    return bool(re.fullmatch(r"(dit-|largedit)[^/]*(/\d+)?", name))


def load_config(
    source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> DiTConfig:
    """`source` is a name in `SIZES`, a JSON file, or a folder that holds `config.json`."""
    path, name = Path(source), os.fspath(source).lower()
    if name in SIZES and not path.exists():
        return SIZES[name].changed(overrides or {})
    if not path.exists() and not name.endswith(".json"):
        (near,) = difflib.get_close_matches(name, list(SIZES), 1, 0)
        raise InputError(f'"{source}" is no file and no size of DiT. The nearest size is "{near}".')
    path = path / "config.json" if path.is_dir() else path
    with explaining_read_errors(path):
        content = path.read_bytes()
    return parse(content, path, overrides)


def parse(
    content: str | bytes,
    path: str | os.PathLike[str] = "config.json",
    overrides: Mapping[str, Any] | None = None,
) -> DiTConfig:
    """PaddleMIX's JSON does not say which model it is, so the name of its `path` decides."""
    try:
        text = content.lstrip("\ufeff") if isinstance(content, str) else content
        keys = json.loads(text, object_pairs_hook=_each_key_once)
        if not isinstance(keys, dict):
            raise InputError("it holds no JSON object. Give one, with the model's keys.")
        if "format" in keys:
            kind = _from_header(*(keys.pop(k, None) for k in ("format", "version", "architecture")))
        else:
            kind = LargeDiTConfig if Path(path).name.startswith("LargeDiT") else DiTConfig
        return kind.from_keys({**keys, **(overrides or {})})
    except InputError as error:
        changed = " with its overrides" if overrides else ""
        raise InputError(f"{path}{changed}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def _from_header(format: Any, version: Any, architecture: Any) -> type[DiTConfig]:
    if format != FORMAT:
        raise InputError(f'format is {format!r}. The config of a DiT has "{FORMAT}".')
    if version != VERSION:
        raise InputError(
            f"version is {version!r}, and this meshwright reads {VERSION}. Upgrade meshwright."
        )
    for kind in (DiTConfig, LargeDiTConfig):
        if kind.architecture == architecture:
            return kind
    raise InputError(f'architecture is {architecture!r}. Give "DiT" or "LargeDiT".')


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in pairs:
        if keys.setdefault(key, value) is not value and keys[key] != value:
            raise InputError(f"{key} is given as {keys[key]!r} and as {value!r}. Keep one.")
    return keys


def _head(path: Path) -> bytes:
    """Without the zero bytes of UTF-16, so that ASCII words can be looked for."""
    try:
        with path.open("rb") as file:
            return file.read(1 << 20).replace(b"\0", b"")
    except OSError:
        return b""
