"""Tokenized examples in the cache, which all ranks map into memory.

The ids of all sequences lie in one `TokenStream`, each as `2 * id + counted`. Beside it are each
sequence's sizes, and for those with images a line of JSON with what the processor takes.
"""

import json
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.data.chat import images
from meshwright.data.chat.encoding import Encoder, Tokens
from meshwright.data.chat.layouts import Conversation, Example
from meshwright.data.chat.reading import Place
from meshwright.data.tokens.stream import TokenStream, write_stream
from meshwright.errors import InputError

_SIZES, _IMAGES, _FACTS = "sizes.npy", "images.jsonl", "examples.json"


def write_examples(
    folder: Path, examples: Iterable[tuple[Place, Example]], encoder: Encoder, vocabulary: int
) -> None:
    sizes, files = array("q"), dict[str, Any]()
    facts: dict[str, Any] = {"longest": 0, "images": 0, "is_chat": False}

    def pieces(lines: Any) -> Iterator[list[int]]:
        for place, example, sides in encoder.encode(examples):
            facts["sides"] = len(sides)
            facts["is_chat"] |= isinstance(example[0], Conversation)
            for ids, counted, text, located in sides:
                line = json.dumps([text, located]).encode() + b"\n" if located else b""
                sizes.extend((len(ids), counted.sum(), int(counted.argmax()), lines.write(line)))
                if len(ids) > facts["longest"]:
                    facts.update(longest=len(ids), place=str(place))
                for image in located:
                    content = Path(image).read_bytes() if images.is_file(image) else image.encode()
                    facts["images"] = zlib.crc32(content, facts["images"])
                files.update({file: _stamp(file) for file in filter(images.is_file, located)})
                yield (2 * ids + counted).tolist()
        if not sizes:
            raise InputError("the data has no rows. Give a file with examples.")

    with (folder / _IMAGES).open("wb") as lines:
        write_stream(folder, pieces(lines), 2 * vocabulary)
    np.save(folder / _SIZES, np.reshape(sizes, (-1, facts["sides"], 4)))
    facts |= {"files": files, "sizes": zlib.crc32(sizes), "notes": encoder.notes()}
    (folder / _FACTS).write_text(json.dumps(facts), encoding="utf-8")


def _stamp(file: str) -> list[int]:
    found = os.stat(file)
    return [found.st_size, found.st_ctime_ns]


class Examples:
    """What `write_examples` wrote. Each array has a row for each example, and a column for each of
    its sequences.

    Attributes:
        counted: How many tokens count.
        first_counted: The index of the first that does.
        longest_place: The file and the line of the longest sequence.
        is_chat: Whether any example went through a chat template.
        notes: What each run that reads them should warn of.
    """

    def __init__(self, folder: Path) -> None:
        facts, sizes = json.loads((folder / _FACTS).read_bytes()), np.load(folder / _SIZES)
        stamps = facts["files"].items()
        if zlib.crc32(sizes.data) != facts["sizes"] or any(_stamp(f) != was for f, was in stamps):
            raise OSError(f"{folder} is damaged, or an image has changed")
        self._stream = TokenStream(folder)
        self.lengths, self.counted, self.first_counted, self._line_sizes = np.moveaxis(sizes, 2, 0)
        self._ends = self.lengths.cumsum().reshape(self.lengths.shape)
        self._line_ends = self._line_sizes.cumsum().reshape(self.lengths.shape)
        self.has_images = self._line_sizes.any(1)
        self._lines = np.memmap(folder / _IMAGES, mode="r") if self.has_images.any() else b""
        self.longest_place, self.is_chat = facts["place"], facts["is_chat"]
        self.notes: list[str] = facts["notes"]
        self.largest_id = self._stream.largest // 2
        start = self._stream.checksum(len(self._stream)) ^ facts["images"]
        self.checksum = zlib.crc32(np.ascontiguousarray(self.lengths).data, start)

    def __len__(self) -> int:
        return len(self.lengths)

    def sequences(self, index: int, longest: int | None = None) -> list[Tokens]:
        """Those of one example, cut after `longest` tokens."""
        found = []
        for side, end in enumerate(self._ends[index]):
            both = self._stream[end - self.lengths[index, side] : end][:longest].astype(np.int64)
            line_end, size = self._line_ends[index, side], self._line_sizes[index, side]
            line = bytes(self._lines[line_end - size : line_end])
            found.append(Tokens(both >> 1, both & 1 == 1, *json.loads(line or "[]")))
        return found
