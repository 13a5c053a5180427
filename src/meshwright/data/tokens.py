"""Text to token ids."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from meshwright.data.text import PIECE_CHARACTERS, Piece


class Tokenizer(Protocol):
    @property
    def end_of_text(self) -> int | None:
        """The id that follows each document, if there is one."""

    def encode(self, texts: list[str]) -> Sequence[Sequence[int]]:
        """The ids of each text, with no special tokens added."""


def encode_pieces(
    pieces: Iterable[Piece], tokenizer: Tokenizer, append_end: bool = True
) -> Iterator[tuple[Sequence[int], bool]]:
    """The ids of each piece, and whether it ends its document."""
    end = [tokenizer.end_of_text] if append_end and tokenizer.end_of_text is not None else []
    for batch in _batches(pieces):
        for ids, piece in zip(tokenizer.encode([piece.text for piece in batch]), batch):
            yield [*ids, *end] if piece.is_last else ids, piece.is_last


def tokenize(pieces: Iterable[Piece], tokenizer: Tokenizer) -> NDArray[np.int32]:
    """The documents end to end, each followed by the end-of-text token."""
    parts = [np.array(ids, np.int32) for ids, _ in encode_pieces(pieces, tokenizer)]
    return np.concatenate([np.empty(0, np.int32), *parts])


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= PIECE_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
