"""The layouts of columns that fine-tuning data comes in, and how each row becomes an example.

An example is one sequence for supervised fine-tuning, and two for preferences: the chosen one, and
the rejected one. A sequence is a `Conversation`, or a `Completion` of plain text.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshwright.data.chat.messages import (
    ASSISTANT,
    Message,
    RowError,
    holds_messages,
    messages_of,
    nested,
    text_of,
)

Row = Mapping[str, Any]
_PLACEHOLDER = "<image>"


@dataclass(frozen=True)
class Conversation:
    """The assistant's messages count in the loss, from the index `first` on.

    Attributes:
        options: Further variables of the chat template, among them `tools`.
        images: As the file has them, in the order of the messages' image parts.
    """

    messages: list[Message]
    first: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    images: list[Any] = field(default_factory=list)

    def counts(self, index: int) -> bool:
        message = self.messages[index]
        is_own = message["role"] == ASSISTANT and index >= self.first
        return is_own and bool(message.get("weight", 1))


class Completion(NamedTuple):
    prompt: str
    completion: str


Example = tuple[Conversation | Completion, ...]


class Layout(NamedTuple):
    """`read` takes a row, and whether to make turns of plain text."""

    columns: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[Row, bool], Example]

    def __str__(self) -> str:
        return " with ".join(f'"{column}"' for column in self.columns)


def _text(row: Row, column: str) -> str:
    if isinstance(value := row[column], int | float):  # as a spreadsheet saves an answer of "42"
        return str(value)
    if not isinstance(value, str):
        raise RowError(f'has no text in "{column}". Give a string, or remove the row.')
    return value


def _turns(row: Row, column: str, role: str) -> list[Message]:
    if holds_messages(row[column]):
        return messages_of(row[column], column)
    return [{"role": role, "content": _text(row, column)}]


def _conversation(row: Row, prompt: list[Message], answer: list[Message]) -> Conversation:
    if row["system"] and (prompt + answer)[0]["role"] != "system":
        prompt = [{"role": "system", "content": _text(row, "system")}, *prompt]
    options, tools = nested(row["chat_template_kwargs"] or {}), nested(row["tools"] or [])
    if not isinstance(options, dict):
        raise RowError('has "chat_template_kwargs" that are not an object. Give one.')
    tools = list(map(nested, tools if isinstance(tools, list) else [tools]))
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError('has "tools" that are not a list of JSON schemas. Give one.')
    messages, images = _with_images(prompt + answer, row["images"] or row["image"] or [])
    found = Conversation(messages, len(prompt), options | {"tools": tools or None}, images)
    if not any(map(found.counts, range(len(messages)))):
        raise RowError("has no answer of the assistant to learn from. Add one, or remove the row.")
    return found


def _with_images(messages: list[Message], column: Any) -> tuple[list[Message], list[Any]]:
    """The column's images go to the empty image parts, or where the text says `<image>`.

    With neither, they stand before the first words of the user.
    """
    given = found if isinstance(found := nested(column), list) else [found]
    if given and all(isinstance(message["content"], str) for message in messages):
        messages = [dict(message) for message in messages]
        if not any(_PLACEHOLDER in text_of(message) for message in messages):
            first = next((each for each in messages if each["role"] == "user"), messages[0])
            first["content"] = _PLACEHOLDER * len(given) + first["content"]
        for message in (each for each in messages if _PLACEHOLDER in each["content"]):
            message["content"] = [
                {"type": "image"} if piece == _PLACEHOLDER else {"type": "text", "text": piece}
                for piece in filter(None, re.split(f"({_PLACEHOLDER})", message["content"]))
            ]
    contents = (each["content"] for each in messages if isinstance(each["content"], list))
    images = [p.get("image") for content in contents for p in content if p["type"] == "image"]
    if (places := images.count(None)) != len(given):
        raise RowError(
            f'has places for {places} images in its messages, and {len(given)} in "images". Give '
            "as many images as places."
        )
    rest = iter(given)
    return messages, [next(rest) if image is None else image for image in images]


def _is_plain(row: Row, as_turns: bool, *columns: str) -> bool:
    needs_turns = as_turns or any(row[column] is not None for column in _BESIDE)
    return not needs_turns and not any(holds_messages(row[column]) for column in columns)


def _chat(column: str) -> Layout:
    def read(row: Row, as_turns: bool) -> Example:
        return (_conversation(row, [], messages_of(row[column], column)),)

    return Layout((column,), _BESIDE, read)


def _prompt_and_completion(row: Row, as_turns: bool) -> Example:
    if _is_plain(row, as_turns, "prompt", "completion"):
        return (Completion(_text(row, "prompt"), _text(row, "completion")),)
    prompt, answer = _turns(row, "prompt", "user"), _turns(row, "completion", ASSISTANT)
    return (_conversation(row, prompt, answer),)


def _request(row: Row) -> list[Message]:
    """Alpaca's earlier rounds, and its instruction with the input."""
    parts = [_text(row, "instruction"), "" if row["input"] is None else _text(row, "input")]
    pairs = nested(row["history"] or [])
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise RowError('has a "history" that is not a list of [instruction, output]. Give one.')
    texts = [*(text for pair in pairs for text in pair), "\n\n".join(filter(str.strip, parts))]
    turns = [{"role": ("user", ASSISTANT)[i % 2], "content": text} for i, text in enumerate(texts)]
    return messages_of(turns, "history")


def _alpaca(row: Row, as_turns: bool) -> Example:
    answer = {"role": ASSISTANT, "content": _text(row, "output")}
    return (_conversation(row, [], [*_request(row), answer]),)


def _preference(row: Row, as_turns: bool) -> Example:
    """The prompt has a column, or is what both answers begin with."""
    column = next((name for name in _PROMPTS if row[name]), None)
    if column in ("prompt", None) and _is_plain(row, as_turns, *_SIDES, "prompt"):
        texts = [_text(row, side) for side in _SIDES]
        if column is not None:
            return tuple(Completion(_text(row, column), text) for text in texts)
        if not (prompt := os.path.commonprefix(texts).rstrip()):
            raise RowError(_NO_PROMPT)
        return tuple(Completion(prompt, text[len(prompt) :]) for text in texts)
    chosen, rejected = (_turns(row, side, ASSISTANT) for side in _SIDES)
    shared, most = 0, min(len(chosen), len(rejected)) - 1
    if chosen[0]["role"] != ASSISTANT:
        shared = next((i for i in range(most) if chosen[i] != rejected[i]), most)
    if any(side[shared]["role"] != ASSISTANT for side in (chosen, rejected)):
        raise RowError('has different prompts in "chosen" and "rejected". Give both the same.')
    if not (turns := _prompt_of_pair(row, column, chosen[:shared], chosen[shared:])):
        raise RowError(_NO_PROMPT)
    return tuple(_conversation(row, turns, side[shared:]) for side in (chosen, rejected))


def _prompt_of_pair(
    row: Row, column: str | None, shared: list[Message], answer: list[Message]
) -> list[Message]:
    """A column may repeat what the answers share, hold more before it, or end with the `answer`."""
    if column is None or (shared and not holds_messages(row[column])):
        return shared
    given = _request(row) if column == "instruction" else _turns(row, column, "user")
    if given[-len(answer) :] == answer:
        given = given[: -len(answer)]
    sizes = range(min(len(given), len(shared)), 0, -1)
    overlap = next((size for size in sizes if given[-size:] == shared[:size]), 0)
    is_within = any(shared[at : at + len(given)] == given for at in range(len(shared)))
    return shared if is_within else given + shared[overlap:]


_BESIDE = ("system", "tools", "images", "image", "chat_template_kwargs")
_SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "conversations", "messages", "question", "instruction", "input")
_NO_PROMPT = 'has no "prompt", and its answers do not begin with one. Add it.'

SUPERVISED = (
    _chat("messages"),
    _chat("conversations"),
    Layout(("prompt", "completion"), _BESIDE, _prompt_and_completion),
    Layout(("instruction", "output"), ("input", "history", *_BESIDE), _alpaca),
)
PREFERENCES = (Layout(_SIDES, (*_PROMPTS, "history", *_BESIDE), _preference),)
