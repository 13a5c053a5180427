"""Datasets on the Hugging Face Hub, named as `owner/name[/subset][:split]`.

The `datasets` package downloads one into its own cache, as Arrow files that we then read.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.data.text.formats import named_format
from meshwright.errors import InputError
from meshwright.extras import import_extra

_WORD = r"\w[\w.-]*"
_NAME = re.compile(rf"(({_WORD})/{_WORD})(?:/({_WORD}))?(?::({_WORD}))?")


class HubDataset(NamedTuple):
    name: str
    subset: str | None
    split: str

    @cache  # noqa: B019 - it holds three strings
    def columns(self) -> list[str]:
        """This does not download the data."""
        with self._datasets() as datasets:
            if features := datasets.load_dataset_builder(self.name, self.subset).info.features:
                return list(features)
            rows = datasets.load_dataset(self.name, self.subset, split=self.split, streaming=True)
            return list(next(iter(rows)))

    def files(self) -> list[Path]:
        with self._datasets() as datasets:
            rows = datasets.load_dataset(self.name, self.subset, split=self.split)
            return [Path(file["filename"]) for file in rows.cache_files]

    @contextmanager
    def _datasets(self) -> Iterator[Any]:
        purpose = f"the data at {self.name} does not exist. Loading a dataset of that name"
        datasets = import_extra("datasets", purpose, "datasets")
        try:
            yield datasets
        except Exception as error:  # The hub's client and the builders share no base of errors.
            raise InputError(
                f"the data at {self.name} does not exist here, and cannot be loaded from the hub "
                f"({' '.join(str(error).split()).rstrip('.')}). Give a file, a folder, or a "
                "dataset as owner/name, owner/name:split or owner/name/subset:split."
            ) from error


def hub_dataset(path: Path) -> HubDataset | None:
    """A path that ends like a file, or begins with a folder that exists, is no dataset's name."""
    found = _NAME.fullmatch(path.as_posix())
    if not found or os.path.lexists(found[2]) or named_format(path):
        return None
    return HubDataset(found[1], found[3], found[4] or "train")
