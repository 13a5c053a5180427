"""Weights in safetensors files, of which a rank reads only the rows and columns that it stores."""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from meshwright.errors import CheckpointError
from meshwright.layout import pieces
from meshwright.layout.placement import Region, Shape

_INDEX = "model.safetensors.index.json"


def pretrained_sources(
    location: str | os.PathLike[str],
    model: nn.Module,
    shapes: Mapping[str, Shape],
    aliases: Mapping[str, Sequence[str]],
) -> dict[str, Callable[[Region], Tensor]]:
    """A reader for each of the tensors in `shapes`. A tied one may be saved under any alias."""
    try:
        stored = _stored(_files(location))
    except (OSError, SafetensorError, ValueError, LookupError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"cannot read the weights {location}: {cause}. "
            "Give a hub name, or a folder of whole safetensors files."
        ) from None
    keys = _keys_by_name(stored, model, {alias for names in aliases.values() for alias in names})
    remedy = "Give the weights of this model, or load them into it before `distribute`."
    sources = {}
    for name, shape in shapes.items():
        key = next((keys[alias] for alias in aliases[name] if alias in keys), None)
        if key is None:
            raise CheckpointError(f"the weights {location} have no tensor for {name}. {remedy}")
        file, found = stored[key]
        if found != shape:
            raise CheckpointError(
                f"{name} has the shape {list(shape)}, and {list(found)} in {file}. {remedy}"
            )
        sources[name] = partial(_read, file, key)
    return dict(sources)


def _files(location: str | os.PathLike[str]) -> list[Path]:
    folder = Path(location).expanduser()
    if not folder.exists():
        from huggingface_hub import snapshot_download

        folder = Path(
            snapshot_download(str(location), allow_patterns=["model*.safetensors", _INDEX])
        )
    if folder.is_file():
        return [folder]
    if (folder / _INDEX).exists():
        names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    if files := sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors")):
        return files
    raise FileNotFoundError("it holds no safetensors file")


def _stored(files: Sequence[Path]) -> dict[str, tuple[Path, Shape]]:
    found = {}
    for file in files:
        with safe_open(file, "pt") as content:
            for key in content.keys():  # noqa: SIM118 - it is no mapping
                part = content.get_slice(key)
                if key in found or part.get_dtype().startswith(("F8", "F4")):
                    raise ValueError(f"{key} is {'in two files' if key in found else 'quantized'}")
                found[key] = (file, tuple(part.get_shape()))
    return found


def _keys_by_name(stored: Collection[str], model: nn.Module, names: set[str]) -> dict[str, str]:
    """transformers renames keys as it loads them. Those whose values it converts are left out."""
    if not hasattr(model, "base_model_prefix"):
        return {key: key for key in stored}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms: list[Any] = get_model_conversion_mapping(model)  # type: ignore[arg-type]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    prefix, known = str(model.base_model_prefix), dict.fromkeys(names, True)
    found = {}
    for key in stored:
        name, converted_by = rename_source_key(key, renamings, converters, prefix, known)
        if converted_by is None:
            found[name if name in names else key] = key
    return found


def _read(file: Path, key: str, region: Region) -> Tensor:
    with safe_open(file, "pt") as content:
        if not region or not all(region):
            return pieces.take(content.get_tensor(key), region)
        first, last = region[0][0][0], region[0][-1][1]
        rows = tuple((start - first, stop - first) for start, stop in region[0])
        return pieces.take(content.get_slice(key)[first:last], (rows, *region[1:]))
