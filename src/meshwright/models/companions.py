"""The files that belong to a model, beside its config, its weights and its saved tokenizer."""

import os
import shutil
import warnings
from pathlib import Path

from meshwright.errors import InputError, MeshwrightWarning
from meshwright.models.reading import as_input_error

_OF_THE_MODEL = (
    *("*generation_config.json", "*processor_config.json"),
    *("LICEN[CS]E*", "NOTICE*", "Notice*", "USE_POLICY*"),
)
_OF_THE_TOKENIZER = ("tokenizer.model", "spiece.model", "chat_template.*")
"""transformers does not always write these again, and converters to other formats read them."""


def copy_companions(location: str, folder: Path, with_tokenizer: bool) -> None:
    """From a folder or a hub name. A file that `folder` has already is left as it is."""
    patterns = [*_OF_THE_MODEL, *_OF_THE_TOKENIZER * with_tokenizer]
    try:
        with as_input_error(f"cannot read {location}", "Copy them into the export yourself."):
            source = Path(location if os.path.isabs(location) else _fetched(location, patterns))
            present = set(source.iterdir())
    except InputError as error:
        message = f"an export will lack the model's generation_config.json and licence: {error}"
        warnings.warn(message, MeshwrightWarning, stacklevel=1)
        return
    for file in (file for file in present if file.is_file() and any(map(file.match, patterns))):
        if not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)


def _fetched(name: str, patterns: list[str]) -> str:
    from huggingface_hub import snapshot_download

    return name if os.path.isdir(name) else str(snapshot_download(name, allow_patterns=patterns))
