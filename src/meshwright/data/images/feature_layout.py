"""The names of the files in a feature folder, and the manifest that says how it was made.

    imagenet<R>_features/<n>.npy    float32 [1, C, S, S]
    imagenet<R>_labels/<n>.npy      int64 [1]
    imagenet<R>.json                the manifest, which folders from fast-DiT's extractor lack

R is the side of the images. The prefix is "imagenet" whatever they show, as PaddleMIX reads it.
"""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from meshwright.data.text.decoding import read_chunks
from meshwright.errors import InputError
from meshwright.limits import check_nesting

FORMAT, VERSION = "meshwright-features", 1
_NAME = re.compile(r"imagenet([1-9][0-9]*)(?:_features|_labels|\.partial)")


@dataclass(frozen=True)
class FeaturePaths:
    root: Path
    resolution: int

    @classmethod
    def all_in(cls, root: Path) -> list["FeaturePaths"]:
        """One for each resolution that has a folder, whole or not."""
        found = (_NAME.fullmatch(path.name) for path in root.glob("imagenet*"))
        return [cls(root, side) for side in sorted({int(match[1]) for match in found if match})]

    @property
    def features(self) -> Path:
        return self.root / f"imagenet{self.resolution}_features"

    @property
    def labels(self) -> Path:
        return self.root / f"imagenet{self.resolution}_labels"

    @property
    def manifest(self) -> Path:
        return self.root / f"imagenet{self.resolution}.json"

    @property
    def unfinished(self) -> Path:
        """Where the writer works."""
        return self.root / f"imagenet{self.resolution}.partial"


@dataclass(frozen=True)
class Manifest:
    """`classes[label]` is the name of a label's class, and `shape` that of one sample."""

    space: Literal["latent", "pixel"]
    vae: str | None
    resolution: int
    shape: tuple[int, int, int]
    count: int
    classes: tuple[str, ...]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        check_nesting(text := "".join(read_chunks(path)), path)
        remedy = "Prepare the data again."
        try:
            keys = json.loads(text)
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}. {remedy}") from error
        if not isinstance(keys, dict) or keys.get("format") != FORMAT:
            raise InputError(f"{path} is not the manifest of a feature folder. Move it away.")
        if keys.get("version") != VERSION:
            raise InputError(
                f"{path} has version {keys.get('version')!r}, and this meshwright reads {VERSION}. "
                "Upgrade meshwright."
            )
        try:
            return TypeAdapter(cls).validate_python(keys)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{path}, key {first['loc'][0]}: {first['msg']}. {remedy}") from error
