"""Loads pretrained safetensors so that each rank reads only the rows and columns that it stores."""

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from meshwright.checkpoint.conversions import from_hub_format
from meshwright.checkpoint.foreign_names import from_foreign_format
from meshwright.checkpoint.hub import once_a_host
from meshwright.checkpoint.lazy import Lazy, TensorSource
from meshwright.comm.transport import Transport
from meshwright.errors import CheckpointError, ShardLoadError
from meshwright.ir.call import TensorType
from meshwright.layout.placement import Region

Location = str | os.PathLike[str]
_INDEX = "model.safetensors.index.json"
_WEIGHTS = (
    *(".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".pdparams"),
    *(".h5", ".msgpack", ".onnx"),
)
_CHECKED_BYTES, _BLOCK = 1 << 30, 1 << 18
_OTHER_MODEL = "Give the weights of this model, or load them into it before `distribute`."


def locate_weights(location: Location | None, transport: Transport) -> Path | None:
    """The folder or file on this host, downloaded if need be. Every rank calls this."""
    is_remote = location is not None and not Path(location).expanduser().exists()
    path = once_a_host(lambda: None if location is None else _local(location), is_remote, transport)
    if transport.largest(is_remote)[0] and (
        found := transport.disagreement(path.name if path and is_remote else "a local folder")
    ):
        raise CheckpointError(
            f"rank 0 has the weights {location} from {found[0]}, and rank {found[1]} from "
            f"{found[2]}. Let every host reach the hub, or give all a copy of one folder."
        )
    return path


def pretrained_sources(
    location: Location,
    model: nn.Module,
    types: Mapping[str, TensorType],
    aliases: Mapping[str, Sequence[str]],
) -> dict[str, Callable[[Region], Tensor]]:
    """A reader for each of the tensors in `types`. A tied one may be saved under any alias."""
    files = _Files(path := _local(location))
    found, failures = files.arranged(model, {a: types[n] for n in types for a in aliases[n]})
    sources: dict[str, Callable[[Region], Tensor]] = {}
    for name, (shape, _) in types.items():
        lazy = next((found[alias] for alias in aliases[name] if alias in found), None)
        if lazy is None and failures:
            cause = failures.get(name) or next(iter(failures.values()))
            raise type(cause)(f"in the weights {path}, {cause}. {_OTHER_MODEL}")
        if lazy is None:
            raise CheckpointError(f"the weights {path} have no tensor for {name}. {_OTHER_MODEL}")
        if lazy.shape != shape:
            key, *more = lazy.stored_keys() or [name]
            other = "" if key == name else f", from {key}"
            other += f" and {len(more)} more tensors" if more else ""
            raise CheckpointError(
                f"{name} has the shape {list(shape)}, and {list(lazy.shape)} in "
                f"{files.paths.get(key, path)}{other}. {_OTHER_MODEL}"
            )
        sources[name] = partial(files.read, lazy)
    return sources


def check_not_quantized(location: Location, model: nn.Module) -> None:
    """Check the files of a model that transformers loaded whole: it casts integers silently."""
    path = Path(location).expanduser()
    if not path.exists():
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(str(location), "config.json")
        path = Path(cached).parent if isinstance(cached, str) else path
    if any(path.glob("*.safetensors")):
        types = {name: TensorType.of(tensor) for name, tensor in model.state_dict().items()}
        _Files(path).arranged(model, types)


def find_weight_files(location: Location) -> list[Path]:
    """The files that hold a model's weights, in a folder or in the hub's cache."""
    path = _local(location)
    with _explaining(location):
        try:
            return _files(path)
        except _NoSafetensors:
            return weight_files(path)


def weights_checksum(location: Location) -> int:
    """A CRC-32 of up to 1 GiB from all over the files of weights, whatever their path."""
    files = find_weight_files(location)
    with _explaining(location):
        sizes, total = [file.stat().st_size for file in files], 0
        for file, size in zip(files, sizes):
            with file.open("rb") as data:
                for start in range(0, size, _BLOCK * -(-sum(sizes) // _CHECKED_BYTES) or 1):
                    data.seek(start)
                    total = zlib.crc32(data.read(_BLOCK), total)
    return total if files else zlib.crc32(str(location).encode())


def weight_files(folder: Path) -> list[Path]:
    """The folder's files of weights, also in formats that we cannot load, but no token files."""
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    tokens = {f"{file.stem}.bin".lower() for file in files if file.suffix.lower() == ".idx"}
    return [f for f in files if (name := f.name.lower()).endswith(_WEIGHTS) and name not in tokens]


class _Files:
    """The safetensors files of one model. Each is opened once, and mapped into memory."""

    def __init__(self, path: Path) -> None:
        self.paths: dict[str, Path] = {}
        self._tensors: dict[str, Any] = {}
        self._contents: dict[Path, Any] = {}
        self._computed: dict[Lazy, Tensor] = {}
        self._last: Lazy | None = None
        with _explaining(path):
            for file in _files(path):
                content = self._contents[file] = safe_open(file, "pt")
                for key in content.keys():  # noqa: SIM118 - it is no mapping
                    part = content.get_slice(key)
                    if key in self.paths or part.get_dtype().startswith(("F8", "F6", "F4")):
                        fault = "in two files" if key in self.paths else "quantized"
                        raise ValueError(f"{key} is {fault}")
                    self.paths[key], self._tensors[key] = file, part

    def arranged(
        self, model: nn.Module, types: Mapping[str, TensorType]
    ) -> tuple[dict[str, Lazy], dict[str, CheckpointError]]:
        """Like `from_hub_format`, for any layout that we know. Quantized weights are refused."""
        shapes = {key: tuple(part.get_shape()) for key, part in self._tensors.items()}
        foreign = from_foreign_format(shapes, getattr(model, "config", None))
        found, failures = (foreign, {}) if foreign else from_hub_format(model, shapes, types)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            is_checked = name in found and parameter.is_floating_point()
            for key in found[name].stored_keys() if is_checked else ():
                if (dtype := self._tensors[key].get_dtype()).startswith(("I", "U", "BOOL")):
                    raise CheckpointError(
                        f"{key} in {self.paths[key]} has the type {dtype}, and the parameter "
                        f"{name} holds floating-point numbers. Such weights are quantized, and "
                        "mean nothing without their scales. Give the model's unquantized weights."
                    )
        return found, failures

    def read(self, lazy: Lazy, region: Region) -> Tensor:
        if lazy is not self._last:
            self._last, self._computed = lazy, {}
        return lazy.read(TensorSource(self._fetch, self._computed), region)

    def _fetch(self, key: str, box: tuple[slice, ...]) -> Tensor:
        return self._tensors[key][box] if box else self._contents[self.paths[key]].get_tensor(key)


class _NoSafetensors(FileNotFoundError):
    pass


@contextmanager
def _explaining(location: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, LookupError, RecursionError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise (ShardLoadError if isinstance(error, _NoSafetensors) else CheckpointError)(
            f"cannot read the weights {location}: {cause}. "
            "Give a hub name, or a folder of whole safetensors files."
        ) from None


def _local(location: Location) -> Path:
    if (path := Path(location).expanduser()).exists():
        return path
    from huggingface_hub import snapshot_download

    with _explaining(location):
        return Path(snapshot_download(str(location), allow_patterns=["model*.safetensors", _INDEX]))


def _files(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    if (folder / _INDEX).exists():
        names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    if files := sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors")):
        return files
    raise _NoSafetensors("it holds no safetensors file")
