"""Next-token prediction, with a causal language model of transformers."""

import json
import math
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from meshwright.data import corpus
from meshwright.data.cache import cached_folder
from meshwright.data.samples import Items, Rows
from meshwright.data.text.demo import demo_documents
from meshwright.data.text.documents import TextFiles, TextPiece
from meshwright.data.tokens.sources import find_sources
from meshwright.data.tokens.stream import TokenStream, write_stream
from meshwright.data.tokens.tokenizing import encode_pieces
from meshwright.errors import InputError
from meshwright.models.auxiliary_files import copy_auxiliary_files
from meshwright.models.causal_lm import as_batch, load_model, meta_model, next_token_loss
from meshwright.models.source import ModelSource, find_model
from meshwright.models.tokenizer import PretrainedTokenizer, load_tokenizer, tokenizer_if_any
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks import splits
from meshwright.train.tasks.base import Batch, Data, HeldOut, TrainingTask
from meshwright.train.tasks.local_rows import ALL_ROWS, LocalRows
from meshwright.train.text_files import text_files

_HELD_OUT, _SPLIT = 0.05, (949, 50, 1)
_EVAL_TOKENS, _VOCABULARY_MULTIPLE, _HEAD = 1024, 128, 8


class Pretraining(TrainingTask):
    forward_fn = staticmethod(next_token_loss)
    has_perplexity = True

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self.source = self._fitted(find_model(config.model, config.pretrained))
        self.weights = self.source.location if self.source.has_weights else None
        self.sample_tokens = config.seq_len

    def _fitted(self, source: ModelSource) -> ModelSource:
        config, sizes = self._config, self._config.sizes
        if not source.has_weights:
            if config.fit_vocabulary and "vocab_size" not in sizes:
                tokenizer = tokenizer_if_any(source, config.tokenizer)
                wanted = math.ceil((tokenizer.size if tokenizer else 0) / _VOCABULARY_MULTIPLE)
                if wanted * _VOCABULARY_MULTIPLE > source.vocab_size:
                    sizes["vocab_size"] = wanted * _VOCABULARY_MULTIPLE
            trained_length = getattr(source.config, "max_position_embeddings", math.inf)
            if source.longest_sequence is None and 0 < trained_length < config.seq_len:
                sizes["max_position_embeddings"] = config.seq_len
        limit = source.longest_sequence
        if limit is not None and config.seq_len > limit:
            raise InputError(
                f"seq_len is {config.seq_len}, but the model {source.name} has positions for only "
                f"{limit} tokens. Give --seq-len {limit} or less."
            )
        return source.resized(sizes)

    def meta_model(self) -> nn.Module:
        return meta_model(self.source)

    def whole_model(self) -> nn.Module:
        return load_model(self.source)

    def blank_batch(self, rows: int) -> Batch:
        length = self._config.seq_len
        try:
            shifted = self._config.data is not None and bool(find_sources(self._config.data))
        except InputError:
            shifted = True
        return as_batch(torch.zeros(rows, length + shifted, dtype=torch.int64), length)

    def random_batch(self, rows: int, seed: int) -> Batch:
        shape = (rows, self._config.seq_len)
        return self._batch(np.random.default_rng(seed).integers(self.source.vocab_size, size=shape))

    def smaller(self, layers: int, tp: int) -> tuple[dict[str, int], dict[str, int]]:
        config = self.source.config
        kinds = list(getattr(config, "layer_types", None) or ())
        layers = max([layers, *(kinds.index(kind) + 1 for kind in kinds)])
        width = min(config.hidden_size, _HEAD * config.num_attention_heads)

        def scaled(size: int, wanted: float) -> int:
            return min(size, math.ceil(wanted / tp / 2) * tp * 2 + size % tp)

        narrow = {"hidden_size": width, "vocab_size": scaled(config.vocab_size, max(width, 256))}
        if inner := getattr(config, "intermediate_size", None):
            inner = scaled(inner, inner * width / config.hidden_size)
            narrow["intermediate_size"] = inner * (2 if self.source.is_qwen1 else 1)
        return {"num_hidden_layers": min(layers, config.num_hidden_layers)}, narrow

    def for_comparison(self, batch: Batch, seed: int) -> Batch:
        return {name: ids % self.source.vocab_size for name, ids in batch.items()}

    def identity(self) -> dict[str, Any]:
        model = json.loads(self.source.config.to_json_string())
        ignored = ("transformers_version", "_name_or_path", "architectures", "dtype")
        own = {f"model's {key}": value for key, value in model.items() if key not in ignored}
        return {"seq_len": self._config.seq_len, **own}

    def describe(self, folder: Path) -> None:
        self.source.config.save_pretrained(folder)
        if has_tokenizer := isinstance(self._tokenizer, PretrainedTokenizer):
            self._tokenizer.tokenizer.save_pretrained(folder)
        if self.source.location is not None and not self._config.vocab_size:
            is_own = has_tokenizer and self._config.tokenizer is None
            copy_auxiliary_files(self.source.location, folder, is_own)

    @cached_property
    def _tokenizer(self) -> Any:
        """Token files need one only for an export."""
        is_text = self._config.data is None or not find_sources(self._config.data)
        return (load_tokenizer if is_text else tokenizer_if_any)(
            self.source, self._config.tokenizer
        )

    def read_data(self, own: LocalRows = ALL_ROWS) -> Data:
        config, vocabulary = self._config, self.source.vocab_size
        _ = self._tokenizer  # A wrong one is refused before the data is read.
        if sources := find_sources(config.data) if config.data else []:
            request = _request(config, _SPLIT)
            found = corpus.from_token_files(sources, vocabulary, request)
        else:
            request = _request(config, (1 - _HELD_OUT, _HELD_OUT, 0))
            tokens = self._tokenized_text()
            if tokens.largest >= vocabulary:
                raise InputError(
                    f"the tokenizer gave the id {tokens.largest}, but the model {config.model} "
                    f"has a vocabulary of {vocabulary}. Name one that fits it with --tokenizer."
                )
            found = corpus.from_text(tokens, request)
        for part in request.held_out.keys() - found.held_out.keys():
            splits.explain_empty(config, part)
        data = Data(
            f"{found.tokens:,} tokens to train on",
            lambda step: own.of(config.batch_size, lambda at: self._batch(found.batch(step, at))),
            {"checksum of the training tokens": found.checksum},
            {"order of the samples": found.order},
        )
        held_out = {part: self._held_out(items, own) for part, items in found.held_out.items()}
        validation, test = map(held_out.get, (corpus.VALIDATION, corpus.TEST))
        return replace(data, validation=validation, test=test)

    def _tokenized_text(self) -> TokenStream:
        """The first rank to come here tokenizes, on all cores. The others wait for it."""
        config, tokenizer = self._config, self._tokenizer
        text = text_files(config) if config.data else TextFiles([])
        demo = [] if config.data else list(demo_documents())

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
        return as_batch(torch.tensor(rows, dtype=torch.int64), self._config.seq_len)

    def _held_out(self, items: Items, own: LocalRows) -> HeldOut:
        return HeldOut(len(items), lambda at: self._batch(items[at]), own)


def _request(config: RunConfig, default: tuple[float, float, float]) -> corpus.CorpusSpec:
    shares = splits.shares(config, default)
    return corpus.CorpusSpec(
        config.seq_len,
        config.batch_size,
        config.steps if config.do_train else 0,
        config.seed,
        shares,
        splits.evaluated_samples(config, shares, config.seq_len, _EVAL_TOKENS),
        config.steps // (config.eval_every or config.steps) + 1,
    )
