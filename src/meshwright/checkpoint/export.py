"""Exports a model's weights as a folder of safetensors that `from_pretrained` opens."""

import copy
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from meshwright.checkpoint.conversions import to_hub_format
from meshwright.checkpoint.lazy import Lazy, Stored, TensorSource
from meshwright.checkpoint.pretrained import weight_files
from meshwright.comm.transport import Transport
from meshwright.errors import CheckpointError
from meshwright.files import explaining_write_errors, replace_file
from meshwright.ir.call import TensorType

FILE_BYTES = 2 << 30


def export(
    folder: Path,
    model: nn.Module,
    types: Mapping[str, TensorType],
    whole: Callable[[str], Tensor],
    transport: Transport,
) -> None:
    """Every rank calls `whole` for each tensor, and rank 0 holds one file's worth at a time."""
    writes = transport.rank == 0
    with transport.failing_together(), explaining_write_errors(folder):
        made = to_hub_format(model, types)
        dtype = next((t.dtype for t in types.values() if t.dtype.is_floating_point), torch.float32)
        types = {
            name: TensorType(
                lazy.shape, next((types[key].dtype for key in lazy.stored_keys()), dtype)
            )
            for name, lazy in made.items()
        }
        files = _in_files(types)
        if writes:
            check_holds_no_model(folder)
            folder.mkdir(parents=True, exist_ok=True)
    partials = {name: folder / f"{name}.partial" for name in files}
    held: dict[str, Tensor] = {}
    for file, names in files.items():
        tensors = {}
        for name in names:  # Those that are cut from one of the model's tensors follow each other.
            keys = made[name].stored_keys()
            held = {key: tensor for key, tensor in held.items() if key in keys}
            for key in (key for key in keys if key not in held):
                held[key] = whole(key).cpu() if writes else whole(key).new_empty(0)
            if writes:
                tensors[name] = _made(made[name], held).to(types[name].dtype)
        with transport.failing_together(), explaining_write_errors(folder):
            if writes:
                save_tensors(tensors, partials[file])
    with transport.failing_together(), explaining_write_errors(folder):
        if writes:
            _describe(folder, model, types, files, dtype)
            for file, partial in partials.items():
                os.replace(partial, folder / file)


def check_holds_no_model(folder: Path, names: Iterable[str] = ()) -> None:
    """`names` are the further files that are about to be written."""
    present = (folder / name for name in ("config.json", "generation_config.json", *names))
    for taken in (*weight_files(folder), *filter(os.path.lexists, present)):
        raise CheckpointError(f"{taken} exists already. Export to a new or an empty folder.")


def _made(lazy: Lazy, inputs: Mapping[str, Tensor]) -> Tensor:
    if isinstance(lazy, Stored):
        return inputs[lazy.key]
    found = lazy.read(TensorSource(lambda key, box: inputs[key][box]))
    return found.clone(memory_format=torch.contiguous_format)  # a view would keep its input alive


def _in_files(types: Mapping[str, TensorType]) -> dict[str, list[str]]:
    groups: list[list[str]] = [[]]
    size = 0
    for name, type in types.items():
        if size and size + type.bytes > FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += type.bytes
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    numbered = enumerate(groups, 1)
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": names for i, names in numbered}


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """The file gets the rights of any new one. safetensors lets only its owner read it."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        path.unlink(missing_ok=True)
        raise OSError(str(error)) from error
    with suppress(PermissionError):  # Some mounts have no rights to set.
        path.chmod(mode)


def _describe(
    folder: Path,
    model: Any,
    types: Mapping[str, TensorType],
    files: Mapping[str, list[str]],
    dtype: torch.dtype,
) -> None:
    """The index of several files, and the config that is needed beside the weights."""
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(t.bytes for t in types.values())},
            "weight_map": {name: file for file, names in files.items() for name in names},
        }
        replace_file(folder / "model.safetensors.index.json", json.dumps(index, indent=2).encode())
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.dtype = dtype
        config.save_pretrained(folder)
        if hasattr(getattr(model, "generation_config", None), "to_json_file"):
            model.generation_config.to_json_file(folder / "generation_config.json")
    elif hasattr(getattr(model, "config", None), "to_json"):
        replace_file(folder / "config.json", model.config.to_json().encode())
