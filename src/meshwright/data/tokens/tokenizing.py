"""Tokenizes pieces of documents, in batches that are large enough to keep all cores busy."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from meshwright.data.text.documents import TextPiece
from meshwright.host import count_cores

_CHARACTERS_FOR_A_CORE, _MOST_CORES = 1 << 17, 16
_LEAST_CHARACTERS = 64
"""What a piece counts as, since a short one costs more than its text."""


class Tokenizer(Protocol):
    @property
    def end_of_text(self) -> int | None:
        """The id that follows each document, if there is one."""

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with no special tokens added. It may use every core."""


def encode_pieces(
    pieces: Iterable[TextPiece], tokenizer: Tokenizer, append_end: bool = True
) -> Iterator[tuple[list[int], bool]]:
    """The ids of each piece, and whether it ends its document.

    Some tokenizers begin every text with a space. So a piece is encoded after its context, whose
    own ids are then dropped.
    """
    end = [tokenizer.end_of_text] if append_end and tokenizer.end_of_text is not None else []
    for batch in _batches(pieces):
        contexts = [piece.context for piece in batch if piece.context]
        encoded = tokenizer.encode([piece.context + piece.text for piece in batch] + contexts)
        of_contexts = iter(encoded[len(batch) :])
        for piece, ids in zip(batch, encoded):
            if piece.context:
                before = next(of_contexts)
                is_apart = ids[: len(before)] == before
                ids = ids[len(before) :] if is_apart else tokenizer.encode([piece.text])[0]
            yield ids + end if piece.is_last else ids, piece.is_last


def _batches(pieces: Iterable[TextPiece]) -> Iterator[list[TextPiece]]:
    batch: list[TextPiece] = []
    size, enough = 0, _CHARACTERS_FOR_A_CORE * min(count_cores(), _MOST_CORES)
    for piece in pieces:
        batch.append(piece)
        size += max(len(piece.text), _LEAST_CHARACTERS)
        if size >= enough:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
