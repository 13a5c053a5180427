"""Makes the tensors of a step from its examples.

| Tensor | Shape | Holds |
|---|---|---|
| `input_ids` | rows, length | The tokens, and padding at the end of each row |
| `targets` | rows, length | The next token where that counts, and elsewhere -100 |
| `position_ids` | rows, length | If packed: from 0 in each sequence, and 0 for padding |
| `attention_mask` | rows, length | If not packed: 0 for padding |
| `answers` | rows, length | For pairs: which of its row's sequences a token belongs to |
| `is_answer` | rows, slots | For pairs: which of those numbers are in use |

The chosen sequence of a pair comes right before the rejected one, in one row if they are packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from meshwright.data.chat.encoding import Tokens
from meshwright.data.chat.images import open_image
from meshwright.data.chat.messages import RowError
from meshwright.data.chat.packing import Arrangement, Packer
from meshwright.data.chat.selection import Indices
from meshwright.errors import InputError

IGNORED = -100


@dataclass(frozen=True)
class Collator:
    """`processor` is that of a vision-language model, for data with images."""

    packer: Packer
    padding: int = 0
    processor: Any = None

    def arrange(self, lengths: Indices) -> Arrangement:
        """`lengths` has a row for each example. The items of the result are their sequences."""
        if self.packer.pieces is None:
            return self.packer.arrange(lengths.ravel().tolist())
        sides = lengths.shape[1]
        rows, length = self.packer.arrange(lengths.sum(1).tolist())
        sequences = [[sides * item + side for item in row for side in range(sides)] for row in rows]
        return Arrangement(sequences, length)

    def batch(self, examples: Sequence[Sequence[Tokens]]) -> dict[str, torch.Tensor]:
        rows, length = self.arrange(np.array([[len(s.ids) for s in each] for each in examples]))
        sequences, shape = [side for each in examples for side in each], (len(rows), length)
        ids, targets = np.full(shape, self.padding), np.full(shape, IGNORED)
        positions, mask, answers = np.zeros((3, *shape), np.int64)
        for row, items in enumerate(rows):
            end = 0
            for slot, (own, counted, *_) in enumerate(sequences[item] for item in items):
                at = row, slice(end, end := end + len(own))
                ids[at], positions[at], mask[at], answers[at] = own, np.arange(len(own)), 1, slot
                targets[at][:-1] = np.where(counted[1:], own[1:], IGNORED)
        is_packed = self.packer.pieces is not None
        found = {"input_ids": ids, "targets": targets}
        found |= {"position_ids": positions} if is_packed else {"attention_mask": mask}
        if len(examples[0]) > 1:
            counts = np.array(list(map(len, rows)))
            slots = len(sequences) if is_packed else 1  # as many in each step, for fewer shapes
            found |= {"answers": answers, "is_answer": np.arange(slots) < counts[:, None]}
        batch = {name: torch.from_numpy(array) for name, array in found.items()}
        has_images = any(each.images for each in sequences)
        return self._image_inputs(sequences, batch["input_ids"]) | batch if has_images else batch

    def _image_inputs(self, sequences: list[Tokens], ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """The processor knows how to join images of different sizes, so it gets the whole batch.

        A row with no image stands in as an empty text.
        """
        try:
            found = self.processor(
                text=[each.text for each in sequences],
                images=[list(map(open_image, each.images)) for each in sequences],
                add_special_tokens=False,
                padding="max_length",
                max_length=ids.shape[1],
                padding_side="right",
                return_tensors="pt",
            )
        except RowError as error:
            raise InputError(f"an example {error}") from None
        for each, row in zip(sequences, found["input_ids"]):
            if each.images and not np.array_equal(row[: len(each.ids)], each.ids):
                raise InputError(
                    "the model's processor gives an example other tokens in a batch than it did "
                    "alone. If an image has changed, start again. Or else give --batch-size 1."
                )
        return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}
