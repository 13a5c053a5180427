"""Documents to one stream of token ids."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# Characters given to the tokenizer at once. Its working memory is many times its input.
_BATCH_CHARACTERS = 1 << 20


class Tokenizer(Protocol):
    @property
    def end_of_text(self) -> int | None:
        """The id that follows each document, if there is one."""

    def encode(self, texts: list[str]) -> Sequence[Sequence[int]]:
        """The ids of each text, with no special tokens added."""


def tokenize(documents: Iterable[str], tokenizer: Tokenizer) -> NDArray[np.int32]:
    """The documents end to end, each followed by the end-of-text token."""
    end = [] if tokenizer.end_of_text is None else [tokenizer.end_of_text]
    parts = [np.empty(0, np.int32)]
    for batch in _batches(documents):
        encoded = tokenizer.encode([text for text, _ in batch])
        for ids, (_, is_last) in zip(encoded, batch):
            parts.append(np.array([*ids, *end] if is_last else ids, np.int32))
    return np.concatenate(parts)


def _batches(documents: Iterable[str]) -> Iterator[list[tuple[str, bool]]]:
    batch: list[tuple[str, bool]] = []
    size = 0
    for document in documents:
        for text, is_last in _pieces(document):
            batch.append((text, is_last))
            size += len(text)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _pieces(document: str) -> Iterator[tuple[str, bool]]:
    """Cut a long document at line ends. Each piece comes with whether it is the last."""
    start = 0
    while start < len(document):
        stop = document.find("\n", start + _BATCH_CHARACTERS) + 1 or len(document)
        yield document[start:stop], stop == len(document)
        start = stop
