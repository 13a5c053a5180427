"""The model and the samples that a config names, checked against each other."""

import sys

import huggingface_hub.utils
import torch
import transformers
from torch import nn

from meshwright.data.demo import demo_documents
from meshwright.data.samples import Rows, Samples, split_samples
from meshwright.data.text import read_documents
from meshwright.data.tokens import tokenize
from meshwright.errors import InputError
from meshwright.models.causal_lm import as_batch, count_parameters, load_model, meta_model
from meshwright.models.source import ModelSource, find_model
from meshwright.models.tokenizer import load_tokenizer
from meshwright.train.config import RunConfig
from meshwright.train.devices import memory_bytes


def quiet_libraries() -> None:
    """Keep the libraries from repeating their notes on every rank. A download still shows a bar."""
    transformers.logging.set_verbosity_error()
    huggingface_hub.utils.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()


def read_source(config: RunConfig) -> ModelSource:
    source = find_model(config.model)
    limit = source.longest_sequence
    if limit is not None and config.seq_len > limit:
        raise InputError(
            f"seq_len is {config.seq_len}, but the model {source.name} has positions for only "
            f"{limit} tokens. Give --seq-len {limit} or less."
        )
    return source


def read_samples(config: RunConfig, source: ModelSource) -> Samples:
    documents = read_documents(config.data, config.text_key) if config.data else demo_documents()
    tokens = tokenize(documents, load_tokenizer(source, config.tokenizer))
    if (largest := tokens.max(initial=0)) >= source.vocab_size:
        raise InputError(
            f"the tokenizer gave the id {largest}, but the model {source.name} has a vocabulary "
            f"of {source.vocab_size}. Name a tokenizer that fits it with --tokenizer."
        )
    return split_samples(tokens, config.seq_len, config.held_out)


def read_model(config: RunConfig, source: ModelSource, copies: int) -> nn.Module:
    """The whole model, of which this host is about to hold `copies`."""
    needed = count_parameters(meta_model(source)) * torch.float32.itemsize * copies
    if needed > memory_bytes():
        raise InputError(
            f"each rank first loads {source.name} whole, which takes {needed / 2**30:.0f} GiB on "
            f"this host, but it has {memory_bytes() / 2**30:.0f} GiB. Give a smaller model or "
            "fewer ranks. `meshwright plan` shows the layout without loading any weights."
        )
    torch.manual_seed(config.seed)
    return load_model(source)


def to_batch(rows: Rows, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
    return as_batch(torch.tensor(rows, dtype=torch.int64, device=device))
