"""Reads and writes checkpoint.json, which says where each chunk lies (docs/checkpoints.md)."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from meshwright.errors import CheckpointError, DamagedCheckpointError
from meshwright.layout.placement import Shape

NAME = "checkpoint.json"
FORMAT, VERSION = "meshwright checkpoint", 2
"""Version 2 added `omitted`. A checkpoint that omits nothing is still written as version 1."""
DATA_FILE = re.compile(r"__\d+_[0-9a-f]{16}\.distcp")


class Record(NamedTuple):
    """The bytes of one `torch.save`, in a data file."""

    file: str
    offset: int
    length: int
    crc32: int


class Chunk(NamedTuple):
    corner: Shape
    shape: Shape
    record: Record


class Entry(NamedTuple):
    shape: Shape
    dtype: str
    chunks: tuple[Chunk, ...]


class Omitted(NamedTuple):
    """Parameters that still have the values of the starting model, and so are not stored.

    `model` is its folder or hub name, and `checksum` is that of its files of weights.
    """

    names: tuple[str, ...]
    model: str
    checksum: int


@dataclass(frozen=True)
class Index:
    """`rest` holds everything that is not a tensor of the model or the optimizer."""

    tensors: dict[str, Entry]
    rest: Record
    omitted: Omitted | None = None

    def files(self) -> set[str]:
        chunks = (chunk for entry in self.tensors.values() for chunk in entry.chunks)
        return {self.rest.file, *(chunk.record.file for chunk in chunks)}

    def to_json(self) -> str:
        tensors = {
            name: {
                "shape": shape,
                "dtype": dtype,
                "chunks": [{**c._asdict(), "record": c.record._asdict()} for c in chunks],
            }
            for name, (shape, dtype, chunks) in self.tensors.items()
        }
        content = {"tensors": tensors, "rest": self.rest._asdict()}
        if self.omitted is not None:
            content["omitted"] = self.omitted._asdict()
        version = 1 if self.omitted is None else VERSION
        header = {"format": FORMAT, "version": version, "sha256": _digest(content)}
        return json.dumps({**header, "content": content})


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def damaged(folder: Path, cause: str) -> CheckpointError:
    remedy = DamagedCheckpointError.remedy
    return DamagedCheckpointError(f"the checkpoint {folder} is damaged: {cause}. {remedy}")


def read_index(folder: Path) -> Index:
    try:
        data = json.loads((folder / NAME).read_bytes())
        if data["format"] != FORMAT or data["version"] not in (1, VERSION):
            raise CheckpointError(
                f"{folder} holds a {data['format']} of version {data['version']}, and this "
                f"meshwright reads up to version {VERSION}. Upgrade meshwright."
            )
        if data["sha256"] != _digest(data["content"]):
            raise ValueError("its checksum does not match")
        index = TypeAdapter(Index).validate_python(data["content"])
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"{folder} holds no whole checkpoint: {NAME}: {error.strerror}. "
            "Give the folder of a checkpoint."
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise damaged(folder, f"{NAME} cannot be read ({cause})") from None
    if strange := [name for name in index.files() if not DATA_FILE.fullmatch(name)]:
        raise damaged(folder, f"{strange[0]!r} is not the name of a data file")
    return index
