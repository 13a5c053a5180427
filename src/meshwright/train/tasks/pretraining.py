"""Pretraining: next-token prediction with a causal language model of transformers.

The data is text, which is tokenized once and cached, or Megatron's `.bin`/`.idx` token files.
Either way it is one stream of tokens, cut into samples of `seq_len`.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from meshwright.data import corpus
from meshwright.data.cache import cached_folder
from meshwright.data.chat.layouts import PREFERENCES, SUPERVISED
from meshwright.data.chat.reading import has_columns
from meshwright.data.features import is_feature_folder
from meshwright.data.samples import Items, Rows
from meshwright.data.text.demo import demo_documents
from meshwright.data.text.documents import TextFiles, TextPiece
from meshwright.data.text.folders import find_files
from meshwright.data.text.version_1 import Version1Files
from meshwright.data.tokens.sources import find_sources
from meshwright.data.tokens.stream import TokenStream, write_stream
from meshwright.data.tokens.tokenizing import encode_pieces
from meshwright.errors import InputError, warn
from meshwright.limits import check_limit
from meshwright.train.config.keys import (
    ARCHITECTURE,
    DECIDES,
    INDIRECT,
    Flag,
    Limit,
    Name,
    Whole,
)
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks import splits
from meshwright.train.tasks.base import Batch, HeldOut, TaskData
from meshwright.train.tasks.language import LanguageConfig, LanguageTask
from meshwright.train.tasks.local_rows import ALL_ROWS, LocalRows

if TYPE_CHECKING:
    from meshwright.models.source import ModelSource

_HELD_OUT, _SPLIT = 0.05, (949, 50, 1)
_EVAL_TOKENS, _VOCABULARY_MULTIPLE, _SHORT = 1024, 128, 32


class PretrainingConfig(LanguageConfig):
    seq_len: Annotated[
        Whole,
        Field(ge=2),
        DECIDES,
        Limit("seq_len"),
        Flag("N", "Tokens in a sample. Fine-tuning cuts its examples only if this is given."),
    ] = 128
    text_key: Annotated[
        Name, INDIRECT, Flag("KEY", "The key or the column that holds the text.")
    ] = "text"
    fit_vocabulary: Annotated[bool, INDIRECT, ARCHITECTURE] = False

    def recognises(self, model: str, data: Path | None) -> bool:
        return has_columns(data, self.data_format, [self.text_key])

    def check(self, config: RunConfig) -> None:
        batches = {
            "batch_size": config.training.batch_size,
            "eval_batch_size": config.eval_batch_size,
        }
        for key, rows in batches.items():
            check_limit(f"{key} times seq_len", rows * self.seq_len, "tokens in a step")

    def check_data(self, config: RunConfig) -> None:
        if (path := config.data.path) is None:
            return
        if is_feature_folder(path):
            raise InputError(
                f"{path} holds the features of images, and {config.model.name} is no DiT. Give "
                "text or token files, or a --model such as dit-s/2."
            )
        if not find_sources(path) and config.text_version > 1:
            self.text_files(path, config.text_version).pieces()
        others = (layout.columns for layout in (*SUPERVISED, *PREFERENCES))
        is_asked = config.typed & {"task", "text_key"} or self.text_key != "text"
        if not is_asked and has_columns(path, self.data_format, *others):
            warn(
                f'{path} has a column "text", so the run pretrains on that. To fine-tune on its '
                "other columns, give --task sft or --task dpo."
            )

    def text_files(self, path: Path, version: int) -> TextFiles:
        if version > 1:
            files = find_files(path, any_name=self.data_format is not None)
            return TextFiles(files, self.text_key, self.data_format)
        warn(
            "this run began under version 1 of the run folder, so it keeps the tokens that it had: "
            "with no blank lines, and with all but JSON Lines read as plain text."
        )
        return Version1Files.at(path, self.text_key)


class Pretraining(LanguageTask):
    has_perplexity = True

    def __init__(self, config: RunConfig) -> None:
        from meshwright.models.causal_lm import next_token_loss

        assert isinstance(config.task_config, PretrainingConfig)
        self._keys, self.forward_fn = config.task_config, next_token_loss
        self.sample_tokens = self._keys.seq_len
        super().__init__(config)

    def _fitted(self, source: ModelSource) -> ModelSource:
        """Apply the overridden sizes. A fresh model also grows to fit its tokenizer and samples."""
        from meshwright.models.tokenizer import tokenizer_if_any

        sizes = self._config.model.sizes
        if not source.has_weights:
            if self._keys.fit_vocabulary and "vocab_size" not in sizes:
                tokenizer = tokenizer_if_any(source, self._keys.tokenizer)
                wanted = math.ceil((tokenizer.size if tokenizer else 0) / _VOCABULARY_MULTIPLE)
                if wanted * _VOCABULARY_MULTIPLE > source.vocab_size:
                    sizes["vocab_size"] = wanted * _VOCABULARY_MULTIPLE
            trained_length = getattr(source.config, "max_position_embeddings", math.inf)
            if source.longest_sequence is None and 0 < trained_length < self._keys.seq_len:
                sizes["max_position_embeddings"] = self._keys.seq_len
        limit = source.longest_sequence
        if limit is not None and self._keys.seq_len > limit:
            raise InputError(
                f"seq_len is {self._keys.seq_len}, but the model {source.name} has positions "
                f"for only {limit} tokens. Give --seq-len {limit} or less."
            )
        return source.resized(sizes)

    def blank_batch(self, rows: int) -> Batch:
        try:
            shifted = self._config.data.path is not None and bool(
                find_sources(self._config.data.path)
            )
        except InputError:
            shifted = True
        return self._batch(np.zeros((rows, self._keys.seq_len + shifted), np.int64))

    def random_batch(self, rows: int, seed: int) -> Batch:
        shape = (rows, self._keys.seq_len)
        return self._batch(np.random.default_rng(seed).integers(self.source.vocab_size, size=shape))

    def shorter(self, tp: int) -> dict[str, int]:
        length = self._keys.seq_len
        return {"seq_len": min(length, math.ceil(_SHORT / tp) * tp + length % tp)}

    @cached_property
    def _tokenizer(self) -> Any:
        """Text needs a tokenizer. With token files, it is only kept for an export."""
        from meshwright.models.tokenizer import load_tokenizer, tokenizer_if_any

        is_text = self._config.data.path is None or not find_sources(self._config.data.path)
        return (load_tokenizer if is_text else tokenizer_if_any)(self.source, self._keys.tokenizer)

    def read_data(self, own: LocalRows = ALL_ROWS) -> TaskData:
        config, vocabulary = self._config, self.source.vocab_size
        _ = self._tokenizer  # A wrong one is refused before the data is read.
        if sources := find_sources(config.data.path) if config.data.path else []:
            spec = _corpus_spec(config, self._keys.seq_len, _SPLIT)
            found = corpus.from_token_files(sources, vocabulary, spec)
        else:
            spec = _corpus_spec(config, self._keys.seq_len, (1 - _HELD_OUT, _HELD_OUT, 0))
            tokens = self._tokenized_text()
            if tokens.largest >= vocabulary:
                raise InputError(
                    f"the tokenizer gave the id {tokens.largest}, but the model "
                    f"{config.model.name} has a vocabulary of {vocabulary}. Name one that fits it "
                    "with --tokenizer."
                )
            found = corpus.from_text(tokens, spec)
        for part in spec.held_out.keys() - found.held_out.keys():
            splits.explain_empty(config, part)
        data = TaskData(
            f"{found.tokens:,} tokens to train on",
            lambda step: own.of(
                config.training.batch_size, lambda at: self._batch(found.batch(step, at))
            ),
            {"checksum of the training tokens": found.checksum},
            {"order of the samples": found.order},
        )
        held_out = {part: self._held_out(items, own) for part, items in found.held_out.items()}
        validation, test = map(held_out.get, (corpus.VALIDATION, corpus.TEST))
        return replace(data, validation=validation, test=test)

    def _tokenized_text(self) -> TokenStream:
        """The first rank to come here tokenizes, on all cores. The others wait for it."""
        config, tokenizer, path = self._config, self._tokenizer, self._config.data.path
        text = self._keys.text_files(path, config.text_version) if path else TextFiles([])
        demo = [] if path else list(demo_documents())

        def write(folder: Path) -> None:
            reading = (
                nullcontext(map(TextPiece, demo)) if demo else text.with_progress("tokenizing")
            )
            with reading as pieces:
                encoded = (ids for ids, _ in encode_pieces(pieces, tokenizer))
                write_stream(folder, encoded, tokenizer.size)

        described = demo, config.text_version, text.key, text.format, tokenizer.fingerprint
        return cached_folder("text", described, write, TokenStream, text.files)

    def _batch(self, rows: Rows) -> Batch:
        import torch

        from meshwright.models.causal_lm import as_batch

        return as_batch(torch.tensor(rows, dtype=torch.int64), self._keys.seq_len)

    def _held_out(self, items: Items, own: LocalRows) -> HeldOut:
        return HeldOut(len(items), lambda at: self._batch(items[at]), own)


def _corpus_spec(
    config: RunConfig, seq_len: int, default: tuple[float, float, float]
) -> corpus.CorpusSpec:
    proportions = splits.proportions(config, default)
    return corpus.CorpusSpec(
        seq_len,
        config.training.batch_size,
        config.training.steps if config.training.do_train else 0,
        config.training.seed,
        proportions,
        splits.evaluated_samples(config, proportions, seq_len, _EVAL_TOKENS),
        config.training.steps // (config.evaluation.eval_every or config.training.steps) + 1,
    )
