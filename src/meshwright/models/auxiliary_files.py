"""Copies a model's licence, generation config and original tokenizer files, for an export."""

import json
import os
import shutil
from pathlib import Path

from transformers import GenerationConfig

from meshwright.errors import InputError, warn
from meshwright.models.reading import as_input_error

_OF_THE_MODEL = (
    *("*generation_config.json", "*processor_config.json"),
    *("LICEN[CS]E*", "NOTICE*", "Notice*", "USE_POLICY*"),
)
_OF_THE_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model"),
    "chat_template.*",
)
"""transformers leaves some out and rewrites the rules in others, which other programs read too."""
_GENERATION = "generation_config.json"


def copy_auxiliary_files(location: str, folder: Path, with_tokenizer: bool) -> None:
    """`location` is a folder or a hub name. Its files replace those that `folder` has."""
    patterns = [*_OF_THE_MODEL, *_OF_THE_TOKENIZER * with_tokenizer]
    try:
        with as_input_error(f"cannot read {location}", "Copy them into the export yourself."):
            source = Path(location if os.path.isabs(location) else _fetched(location, patterns))
            present = set(source.iterdir())
            # An older config has the settings itself. An adapter has no config.
            if source / _GENERATION not in present and source / "config.json" in present:
                values = json.loads((source / "config.json").read_bytes())
                GenerationConfig.from_model_config(values).to_json_file(folder / _GENERATION)
    except InputError as error:
        warn(f"an export will lack the model's generation_config.json and licence: {error}")
        return
    for file in (file for file in present if file.is_file() and any(map(file.match, patterns))):
        shutil.copyfile(file, folder / file.name)


def _fetched(name: str, patterns: list[str]) -> str:
    from huggingface_hub import snapshot_download

    wanted = [*patterns, "config.json"]
    return name if os.path.isdir(name) else str(snapshot_download(name, allow_patterns=wanted))
