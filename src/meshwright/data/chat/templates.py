"""Renders a conversation with a chat template, and finds the spans that the assistant says.

Few templates mark those with `{% generation %}`, and many render a turn differently once another
follows it, so prefixes of the conversation do not line up with the whole. Instead, the whole is
rendered again with a marker (•) in each message that is not the assistant's:

    <user>•Hi<end> <assistant>Hello<end> <user>•Bye<end>
                              ^^^^^^^^^^

An answer lies between two markers. It begins where the generation prompt ends, and ends with the
last token before the next marker that can end a turn. The markers also show whether the template
has left out a message.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import date
from itertools import groupby, product
from os.path import commonprefix
from typing import Any, NamedTuple

from meshwright.data.chat.layouts import Conversation
from meshwright.data.chat.messages import ASSISTANT, Message, RowError, text_of
from meshwright.errors import InputError

Span = tuple[int, int]
_MARKER = "\U0010fffd"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_REMEDY = "Change the row, or give --chat-template with a Jinja file, or with chatml."

_FOR_IMAGES = "Change the row, or use the template of a vision-language model."
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": "Q2"}}}


class Rendered(NamedTuple):
    """`is_shortened` says that some words or reasoning of an answer that counts are left out."""

    text: str
    counted: list[Span]
    is_shortened: bool = False


def reads_the_date(template: str) -> bool:
    return bool(_TODAY.search(template))


class ChatTemplate:
    """A Jinja template, and how it opens and closes the assistant's turns.

    Args:
        variables: The tokenizer's named tokens, such as `eos_token`.
        special: All of its added tokens.
        stops: Tokens that end a generation, beside `eos_token`.
        today: For a template that prints the date.

    Attributes:
        end_of_turn: The token with which the template ends a last answer.
        takes_parts: Whether a message's content must be a list of parts, even for text alone.
    """

    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        special: Collection[str],
        stops: Collection[str] = (),
        today: date | None = None,
    ) -> None:
        self._source = _TODAY.sub(lambda m: repr(today.strftime(m[2])) if today else m[0], source)
        self._variables = variables
        self._has_marks = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        self.takes_parts, sample = self._sample()
        _, before, between, after_question, after = re.split("[QA][12]", sample)[-5:]
        any_special = _any_of(special)
        closing = commonprefix([between, after])
        self._between, self._user_header = between, between.removeprefix(closing)
        self._header = any_special.split(before, 1)[-1] if any_special.match(before) else before
        ends = [found[0] for text in (after, between) if (found := any_special.search(text))]
        ends += any_special.findall(closing)
        with suppress(RowError):
            call = {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]}
            text = self._text(self._in_form([{"role": "user", "content": "Q1"}, call]), {}).text
            ends += any_special.findall(text.partition("Q2")[2])[-1:]
        opening = {*any_special.findall(self._header), *any_special.findall(after_question)[1:]}
        ends = [token for token in ends if token not in opening or after.startswith(token)]
        ends += filter(None, [variables.get("eos_token")])
        last = [token for token in any_special.findall(closing) if token in ends][-1:]
        self.end_of_turn: str = next(iter(last + ends), "")
        self._stop = _any_of({*ends, *stops})

    def _sample(self) -> tuple[bool, str]:
        """Whether contents must be lists of parts, and a conversation of two rounds."""
        texts, cause = ("Q1", "A1", "Q2", "A2"), "it leaves out their text"
        turns = [{"role": ("user", ASSISTANT)[i % 2], "content": t} for i, t in enumerate(texts)]
        for parts in False, True:
            try:
                text = self._text([_with_parts(turn) if parts else turn for turn in turns], {}).text
            except RowError as error:
                cause = str(error.__cause__)
                continue
            if re.findall("[QA][12]", text)[-4:] == list(texts):
                return parts, text
        raise InputError(
            f"the chat template cannot render four plain messages ({cause}). Give --chat-template "
            "with another Jinja file, or with chatml."
        )

    def render(self, conversation: Conversation) -> Rendered:
        """Raises `RowError` if the template refuses the conversation, or leaves out some of it."""
        has_calls = any("tool_calls" in message for message in conversation.messages)
        faults = []
        for as_json, marks_late in product((False, True)[: 1 + has_calls], (False, True)):
            try:
                messages = self._in_form(conversation.messages, as_json)
                return self._rendered(conversation, messages, marks_late)
            except RowError as error:
                faults.append(error)
        fault = next((fault for fault in faults if not fault.__cause__), faults[0])
        raise RowError(str(fault).replace(_REMEDY, _FOR_IMAGES)) if conversation.images else fault

    def _in_form(self, messages: list[Message], as_json: bool = False) -> list[Message]:
        """Some templates take the arguments of a call as JSON, and no content beside it."""
        found = list(map(_with_parts, messages)) if self.takes_parts else messages
        return list(map(_with_json_calls, found)) if as_json else found

    def _text(self, messages: list[Message], options: Mapping[str, Any], **more: Any) -> Rendered:
        from transformers.utils.chat_template_utils import render_jinja_template

        arguments = {**self._variables, **options, **more, "chat_template": self._source}
        try:
            found: Any = render_jinja_template(
                [messages], return_assistant_tokens_mask=self._has_marks, **arguments
            )
        except Exception as error:  # A template can raise whatever Python's operators do.
            cause = str(error).rstrip(".")
            raise RowError(f"is refused by the chat template ({cause}). {_REMEDY}") from error
        (text,), spans = found
        return Rendered(text, spans[0] if self._has_marks else [])

    def _rendered(
        self, conversation: Conversation, messages: list[Message], marks_late: bool
    ) -> Rendered:
        options = conversation.options
        text, marks, is_shortened = self._text(messages, options)
        if conversation.images and "{'type': 'image'" in text:
            raise RowError(f"has an image, for which the chat template has no place. {_REMEDY}")
        if options.get("tools") and text == self._text(messages, options, tools=None).text:
            raise RowError(f'has "tools", which the chat template leaves out. {_REMEDY}')
        marked = [_marked(message, index, marks_late) for index, message in enumerate(messages)]
        plain, places = _without_markers(self._text(marked, options).text)
        for index, message in enumerate(messages):
            if marked[index] is not message and index not in places:
                role = message["role"]
                raise RowError(f"has a {role} message that the chat template leaves out. {_REMEDY}")
        if plain != text:
            raise RowError(
                "cannot be told into turns, since the chat template changes their text. Give "
                "--chat-template with a file that has {% generation %} marks, or with chatml."
            )
        counted: list[Span] = []
        for turns in _runs_of_answers(messages):
            after, until = places.get(turns[0] - 1, 0), places.get(turns[-1] + 1, len(text))
            if not any(map(conversation.counts, turns)):
                continue
            if self._has_marks:
                spans = [(a, b) for a, b in marks if after <= a < max(until, after + 1)]
            else:
                start = self._start(text, after, marked[: turns[0]], options)
                is_last = turns[-1] + 1 == len(messages)
                if is_last and not self._stop.search(text, start):
                    text = text + self.end_of_turn
                spans = self._spans(text, start, len(text) if is_last else until, len(turns))
            counted += _chosen(conversation, turns, text, spans)
            is_shortened |= not _has_all_words(conversation, turns, text, spans)
        return Rendered(text, counted, is_shortened)

    def _start(
        self, text: str, after: int, history: list[Message], options: Mapping[str, Any]
    ) -> int:
        """Where an answer begins. `after` is the place of the last marker in its `history`."""
        if not history:
            return text.find(header := self._header.lstrip()) + len(header)
        prompt, places = _without_markers(
            self._text(history, options, add_generation_prompt=True).text
        )
        tail = prompt[places.get(len(history) - 1, 0) :]
        start = after + len(commonprefix([tail, text[after : after + len(tail)]]))
        if start == after + len(tail) and self._header in tail:
            return start
        # Some templates have no generation prompt, or another than the header of an answer.
        found = text.rfind(self._header, after, start + len(self._header))
        return start if found < 0 else found + len(self._header)

    def _spans(self, text: str, start: int, until: int, answers: int) -> list[Span]:
        """Several `answers` in a row are split at the headers between them."""
        stops = [found.span() for found in self._stop.finditer(text, start, until)]
        if len(stops) > 1 and not text[stops[-2][1] : stops[-1][0]].strip():
            is_end_of_text = text[slice(*stops[-1])] not in self._between
            stops = stops[: len(stops) - (is_end_of_text and until == len(text))]
        header = commonprefix([text[start:until][::-1], self._user_header[::-1]])
        end = stops[-1][1] if stops else until - len(header) * (until < len(text))
        spans = []
        for _, stop in stops[:-1] if answers > 1 else ():
            if text.startswith(self._header, stop):
                spans.append((start, stop))
                start = stop + len(self._header)
        return [*spans, (start, end)]


def _chosen(
    conversation: Conversation, turns: list[int], text: str, spans: list[Span]
) -> list[Span]:
    """Of the spans of some answers in a row, those that count."""
    said = "".join(text[start:end] for start, end in spans)
    if not said:
        raise RowError(f"has an answer that the chat template leaves out. {_REMEDY}")
    for index in turns:
        for call in conversation.messages[index].get("tool_calls", ()):
            if (name := call["function"]["name"]) not in said:
                raise RowError(
                    f"calls the tool {name}, which the chat template leaves out. {_REMEDY}"
                )
    if all(map(conversation.counts, turns)):
        return spans
    if len(spans) != len(turns):
        raise RowError(
            "has answers in a row of which only some count, and the chat template joins them. Put "
            "a message of the user between them."
        )
    return [span for span, index in zip(spans, turns) if conversation.counts(index)]


def _has_all_words(
    conversation: Conversation, turns: list[int], text: str, spans: list[Span]
) -> bool:
    """Many templates shorten earlier answers, or those with calls. A last one must stay whole."""
    said = "".join("".join(text[start:end].split()) for start, end in spans)
    for index in filter(conversation.counts, reversed(turns)):
        message = conversation.messages[index]
        pieces = [*re.split("</?think>", text_of(message)), *map(message.get, _REASONING)]
        if any(isinstance(each, str) and "".join(each.split()) not in said for each in pieces):
            if index + 1 < len(conversation.messages) or "tool_calls" in message:
                return False
            raise RowError(
                "has words or reasoning in its last answer that the chat template leaves out. "
                + _REMEDY
            )
    return True


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _runs_of_answers(messages: list[Message]) -> Iterator[list[int]]:
    runs = groupby(range(len(messages)), lambda index: messages[index]["role"] == ASSISTANT)
    return (list(indices) for is_answer, indices in runs if is_answer)


def _with_parts(message: Message) -> Message:
    if isinstance(text := message["content"], str):
        return message | {"content": [{"type": "text", "text": text}]}
    return message


def _with_json_calls(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [call | {"function": dict(call["function"])} for call in message["tool_calls"]]
    for function in (call["function"] for call in calls):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message | {"tool_calls": calls, "content": message["content"] or None}


def _marked(message: Message, index: int, is_late: bool) -> Message:
    """The marker stands before the first word, or after it for a template that reads that word."""
    if message["role"] == ASSISTANT or (message["role"] == "system" and not text_of(message)):
        return message

    def with_marker(text: str) -> str:
        found = re.match(r"\s*\S+" if is_late else r"\s*(?=\S)", text)
        at = found.end() if found else 0
        return f"{text[:at]}{_MARKER}{index}{_MARKER}{text[at:]}"

    if isinstance(content := message["content"], str):
        return message | {"content": with_marker(content)}
    parts = list(content)
    if (first := next((i for i, p in enumerate(parts) if p["type"] == "text"), None)) is None:
        parts.append({"type": "text", "text": with_marker("")})
    else:
        parts[first] = parts[first] | {"text": with_marker(parts[first]["text"])}
    return message | {"content": parts}


def _without_markers(text: str) -> tuple[str, dict[int, int]]:
    """The text, and for each message's index where in it the marker stood."""
    plain, *rest = re.split(rf"{_MARKER}(\d+){_MARKER}", text)
    places = {}
    for index, piece in zip(rest[::2], rest[1::2]):
        places[int(index)] = len(plain)
        plain += piece
    return plain, places
