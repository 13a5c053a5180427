"""Loads the tokenizer of a run: the model's own, another by name, or plain bytes."""

import hashlib
import importlib.metadata
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import cached_file

from meshwright.errors import InputError, warn
from meshwright.models.reading import as_input_error
from meshwright.models.source import ModelSource

_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")
_PLACE = re.compile("file|path|local|commit")
_REMEDY = "Name one with --tokenizer NAME_OR_DIR, or give --tokenizer bytes."


class ByteTokenizer:
    """One token for each byte of UTF-8, so any vocabulary of 256 or more will do."""

    end_of_text = 0
    size = 256
    fingerprint = "bytes"

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def decode(self, ids: list[int] | int, skip_special_tokens: bool = False) -> str:
        ids = [ids] if isinstance(ids, int) else ids
        kept = (id for id in ids if id != self.end_of_text or not skip_special_tokens)
        return bytes(kept).decode(errors="replace")


@dataclass(frozen=True)
class PretrainedTokenizer:
    tokenizer: PreTrainedTokenizerBase

    @property
    def end_of_text(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def size(self) -> int:
        return len(self.tokenizer)

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides the ids, and not of where the tokenizer was loaded from."""
        tokenizer: Any = self.tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            rules = backend.to_str()
        else:
            files = (tokenizer.init_kwargs.get(key) for key in tokenizer.vocab_files_names)
            contents = [Path(file).read_bytes() for file in files if file and os.path.isfile(file)]
            rules = sorted(tokenizer.get_vocab().items()), contents
        options = sorted(
            (key, value)
            for key, value in tokenizer.init_kwargs.items()
            if isinstance(value, bool | int | float | str) and not _PLACE.search(key)
        )
        versions = transformers.__version__, importlib.metadata.version("tokenizers")
        described = (type(tokenizer).__name__, rules, options, self.end_of_text, versions)
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]


def load_tokenizer(source: ModelSource, name: str | None) -> ByteTokenizer | PretrainedTokenizer:
    """The tokenizer called `name`, or else the model's own.

    Fresh weights with no tokenizer fall back to bytes. Trained weights never do: their ids
    already have a meaning.
    """
    if name is not None:
        return named_tokenizer(name)
    if location := _own_tokenizer(source):
        return _load(location, source)
    if source.has_weights:
        raise InputError(f"the model {source.name} has weights but no tokenizer. {_REMEDY}")
    warn(
        f"the model {source.name} has no tokenizer, so each byte of the text is one token. "
        "Name a tokenizer with --tokenizer NAME_OR_DIR."
    )
    return ByteTokenizer()


def named_tokenizer(name: str) -> ByteTokenizer | PretrainedTokenizer:
    return ByteTokenizer() if name == "bytes" else _load(os.path.expanduser(name))


def tokenizer_if_any(source: ModelSource, name: str | None) -> PretrainedTokenizer | None:
    """For a run on token files, which can do without. Only a named tokenizer has to load."""
    if name is not None:
        return None if name == "bytes" else _load(os.path.expanduser(name))
    if not (location := _own_tokenizer(source)):
        return None
    try:
        return _load(location, source)
    except InputError as error:
        warn(f"an export will have no tokenizer: {error}")
        return None


def load_processor(source: ModelSource) -> Any:
    """What turns images and text into the inputs of a vision-language model."""
    location = source.location
    if adapter_has(source, ("processor_config.json", "preprocessor_config.json")):
        location = source.adapter_location
    remedy = "Install what it asks for, or give a model that has its processor's files."
    with as_input_error(f"cannot load the processor of {source.name}", remedy):
        processor = AutoProcessor.from_pretrained(str(location), trust_remote_code=False)
    if not hasattr(processor, "image_processor"):
        raise InputError(f"{source.name} has no image processor. Give a folder that has one.")
    return processor


def adapter_has(source: ModelSource, names: Iterable[str] = _FILES) -> bool:
    """Whether the model is an adapter that has one of these files: by default, a tokenizer."""
    if (location := source.adapter_location) is None:
        return False
    with as_input_error(f"cannot read {location}", "Give a folder that holds the adapter."):
        found = (
            cached_file(
                location,
                name,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
            for name in names
        )
        return any(found)


def _own_tokenizer(source: ModelSource) -> str | None:
    """Where the model's tokenizer is. An adapter's own comes before that of its base."""
    if adapter_has(source):
        return source.adapter_location
    location = source.location
    is_lacking = location and os.path.isdir(location) and not {*_FILES} & {*os.listdir(location)}
    return None if is_lacking else location


def _load(location: str, source: ModelSource | None = None) -> PretrainedTokenizer:
    # The model's type has a say in the tokenizer's class, and an adapter's folder has no config.
    config = source.config if source and location == source.adapter_location else None
    with as_input_error(f"cannot load the tokenizer of {location}", _REMEDY):
        tokenizer = AutoTokenizer.from_pretrained(location, config=config, trust_remote_code=False)
    # Given a config and no vocabulary, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{location} holds no tokenizer vocabulary. {_REMEDY}")
    return PretrainedTokenizer(tokenizer)
