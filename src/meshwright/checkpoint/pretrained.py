"""Weights in safetensors files, of which a rank reads only the rows and columns that it stores."""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from meshwright.checkpoint.foreign_names import Place, foreign_places
from meshwright.errors import CheckpointError, ShardLoadError
from meshwright.layout import pieces
from meshwright.layout.placement import Region, Shape, extent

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
        raise (ShardLoadError if isinstance(error, _NoSafetensors) else CheckpointError)(
            f"cannot read the weights {location}: {cause}. "
            "Give a hub name, or a folder of whole safetensors files."
        ) from None
    stored_shapes = {key: shape for key, (_, shape) in stored.items()}
    places = foreign_places(stored_shapes, getattr(model, "config", None))
    converts = False
    if places is None:
        known = {alias for names in aliases.values() for alias in names}
        places, converts = _places_by_name(stored, model, known)
    remedy = "Give the weights of this model, or load them into it before `distribute`."
    sources = {}
    for name, shape in shapes.items():
        place = next((places[alias] for alias in aliases[name] if alias in places), None)
        if place is None:
            raise (ShardLoadError if converts else CheckpointError)(
                f"the weights {location} have no tensor for {name}. {remedy}"
            )
        file, found = stored[place.key]
        taken = found[::-1] if place.transposed else found
        if shape != (taken if place.rows is None else (len(place.rows), *taken[1:])):
            other = "" if place.key == name else f", as {place.key}"
            raise CheckpointError(
                f"{name} has the shape {list(shape)}, and {list(found)} in {file}{other}. {remedy}"
            )
        sources[name] = partial(_read, file, place)
    return dict(sources)


class _NoSafetensors(FileNotFoundError):
    pass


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
    raise _NoSafetensors("it holds no safetensors file")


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


def _places_by_name(
    stored: Collection[str], model: nn.Module, names: set[str]
) -> tuple[dict[str, Place], bool]:
    """transformers renames keys as it loads them. Those whose values it converts are left out.

    Also gives whether any were.
    """
    if not hasattr(model, "base_model_prefix"):
        return {key: Place(key) for key in stored}, False
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms: list[Any] = get_model_conversion_mapping(model)  # type: ignore[arg-type]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    prefix, known = str(model.base_model_prefix), dict.fromkeys(names, True)
    found, converts = {}, False
    for key in stored:
        name, converted_by = rename_source_key(key, renamings, converters, prefix, known)
        converts |= converted_by is not None
        if converted_by is None:
            found[name if name in names else key] = Place(key)
    return found, converts


def _read(file: Path, place: Place, region: Region) -> Tensor:
    with safe_open(file, "pt") as content:
        if not region:
            return content.get_tensor(place.key)
        if not all(region):
            return torch.empty(extent(region), device="cpu")
        rows = torch.cat([torch.arange(*run, device="cpu") for run in region[0]])
        rows = rows if place.rows is None else place.rows[rows]
        span, stored = slice(int(rows.min()), int(rows.max()) + 1), content.get_slice(place.key)
        slab = stored[:, span].T if place.transposed else stored[span]
        return pieces.take(slab[rows - span.start], (((0, len(rows)),), *region[1:]))
