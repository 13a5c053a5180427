"""Turns examples into token ids, and says for each id whether the loss counts it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshwright.data.chat import images
from meshwright.data.chat.layouts import Completion, Conversation, Example
from meshwright.data.chat.messages import RowError
from meshwright.data.chat.reading import Place
from meshwright.data.chat.templates import ChatTemplate, Rendered
from meshwright.errors import InputError

_AT_ONCE = 256


class Tokens(NamedTuple):
    """One sequence. The model learns to predict the ids that are `counted`.

    Attributes:
        text, images: For a sequence with images, what the model's processor takes.
    """

    ids: NDArray[np.int64]
    counted: NDArray[np.bool_]
    text: str = ""
    images: Sequence[str] = ()


class Encoder:
    """`template` gives None for a tokenizer with none. Only a model that sees has a `processor`."""

    def __init__(
        self, tokenizer: Any, template: Callable[[], ChatTemplate | None], processor: Any
    ) -> None:
        if not tokenizer.is_fast:
            raise InputError(
                f"{type(tokenizer).__name__} does not say where each token is in the text, which "
                "fine-tuning needs. Give a --tokenizer that has a tokenizer.json."
            )
        self._tokenizer, self._template, self._processor = tokenizer, template, processor
        self._shortened: list[Place] = []

    def notes(self) -> list[str]:
        """What to warn of, once all examples are encoded."""
        return [
            f"in {len(self._shortened):,} examples, the first at {place} the chat template leaves "
            "out words or reasoning of an earlier answer, or of one with tool calls. Those are not "
            "trained on. To keep them, give another --chat-template."
            for place in self._shortened[:1]
        ]

    def encode(
        self, examples: Iterable[tuple[Place, Example]]
    ) -> Iterator[tuple[Place, Example, list[Tokens]]]:
        """The tokenizer gets many texts at once, so that it uses all cores."""
        rendered = ((place, each, self._rendered(place, each)) for place, each in examples)
        while chunk := list(islice(rendered, _AT_ONCE)):
            texts = [side.text for *_, sides in chunk for side in sides]
            options = {"add_special_tokens": False, "return_attention_mask": False}
            found = self._tokenizer(texts, return_offsets_mapping=True, verbose=False, **options)
            encoded = zip(found["input_ids"], found["offset_mapping"])
            for place, example, sides in chunk:
                with place.naming_faults():
                    tokens = [
                        _counting(side, self._opening(example, side), *next(encoded))
                        for side in sides
                    ]
                    yield place, example, self._completed(place, example, sides, tokens)

    def _rendered(self, place: Place, example: Example) -> list[Rendered]:
        with place.naming_faults():
            sides = list(map(self._render, example))
            try:
                "".join(side.text for side in sides).encode()
            except UnicodeEncodeError as error:
                half = ascii(error.object[error.start])
                raise RowError(f"holds half of a surrogate pair, {half}. Remove it.") from None
        self._shortened += [place] * any(side.is_shortened for side in sides)
        return sides

    def _render(self, sequence: Conversation | Completion) -> Rendered:
        if isinstance(sequence, Completion):
            prompt, end = sequence.prompt, self._tokenizer.eos_token or ""
            text = prompt + sequence.completion.removesuffix(end) + end
            return Rendered(text, [(len(prompt), len(text))])
        if (template := self._template()) is None:
            raise RowError(
                "is a conversation, and the tokenizer has no chat template. Give --chat-template "
                "with a Jinja file, or with chatml."
            )
        if sequence.images and self._processor is None:
            raise RowError("has an image, and the model reads only text. Give one that sees.")
        found = template.render(sequence)
        token = str(getattr(self._processor, "image_token", None) or "")
        if token and token in found.text and not sequence.images:
            raise RowError(f"has the placeholder {token}, and no image. Add one, or remove it.")
        return found

    def _opening(self, example: Example, rendered: Rendered) -> list[int]:
        """Plain text begins as the tokenizer begins any text. A template has its own beginning."""
        ids, text = self._added_first
        return (
            ids if isinstance(example[0], Completion) and not rendered.text.startswith(text) else []
        )

    @cached_property
    def _added_first(self) -> tuple[list[int], str]:
        ids = added_first(self._tokenizer)
        return ids, "".join(self._tokenizer.convert_ids_to_tokens(ids))

    def _completed(
        self, place: Place, example: Example, sides: list[Rendered], tokens: list[Tokens]
    ) -> list[Tokens]:
        if isinstance(example[0], Completion):
            # The prompt's last token may merge with one answer. Both then count from there.
            first = min(each.counted.argmax() for each in tokens)
            for each in tokens:
                each.counted[first:] = True
        for index, sequence in enumerate(example):
            if isinstance(sequence, Conversation) and sequence.images:
                located = [images.locate(image, place.file.parent) for image in sequence.images]
                tokens[index] = self._with_images(tokens[index], sides[index].text, located)
        return tokens

    def _with_images(self, plain: Tokens, text: str, located: list[str]) -> Tokens:
        """The processor puts many tokens for each image, so the counted ones are found again."""
        ids = _processed(self._processor, text, located)["input_ids"][0].numpy()
        counted = np.zeros(len(ids), bool)
        matcher = SequenceMatcher(None, plain.ids.tolist(), ids.tolist(), autojunk=False)
        for old, new, size in matcher.get_matching_blocks():
            counted[new : new + size] = plain.counted[old : old + size]
        if counted.sum() != plain.counted.sum():
            raise RowError("has an image in an answer. Put images in the user's messages.")
        return Tokens(ids, counted, text, located)


def added_first(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text, such as its `bos_token`."""
    found = tokenizer("a", return_special_tokens_mask=True)
    pairs = zip(found.input_ids, found.special_tokens_mask)
    return [id for id, _ in takewhile(lambda pair: pair[1], pairs)]


def _processed(processor: Any, text: str, located: Sequence[str]) -> Any:
    """The model's inputs for one sequence with images."""
    opened = [list(map(images.open_image, located))]
    try:
        return processor(text=[text], images=opened, add_special_tokens=False, return_tensors="pt")
    except (ValueError, IndexError, StopIteration) as error:
        raise RowError(
            f"is refused by the model's processor ({str(error).rstrip('.')}). Give a chat template "
            "that has a place for each image."
        ) from error


def _counting(
    rendered: Rendered, opening: list[int], ids: list[int], offsets: list[tuple[int, int]]
) -> Tokens:
    """A token counts if any of it is in a counted span. Nothing predicts the first."""
    ids, offsets = opening + ids, [(0, 0)] * len(opening) + offsets
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    counted = np.zeros(len(ids), bool)
    for start, end in rendered.counted:
        counted[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
    counted[:1] = False
    if not counted.any():
        raise RowError("has no token to learn from. Give a prompt and an answer, or remove it.")
    return Tokens(np.array(ids, np.int64), counted)
