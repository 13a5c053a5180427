"""Reads messages as OpenAI's format, ShareGPT or a table has them, into transformers' format."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
"""Its `content` is a string, or, if it has images, a list of text and image parts."""

ASSISTANT = "assistant"
_CALL = "function_call"
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "bot", "model", _CALL), ASSISTANT),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
_FORM = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'

_STRING_OR_GAP = re.compile(r"""("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')|\}\s+\{""")
_WEIGHTS = ("weight", "train", "loss")


class RowError(Exception):
    """A fault of one row, as the rest of a sentence that begins with its file and line."""


def nested(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or as Python or NumPy prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in json.loads, _printed:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _printed(text: str) -> Any:
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, {", text))


def holds_messages(value: Any) -> bool:
    """False for text, also for text that is JSON of another kind, or of one message of ours."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    is_list = isinstance(found := nested(value), list)
    forms = (("from", "value"), ("role", "content"))[: 1 + is_list]
    return any(
        isinstance(item, dict) and text in item and str(item.get(role)).lower() in _ROLES
        for item in (found if is_list else [found])
        for role, text in forms
    )


def messages_of(value: Any, column: str) -> list[Message]:
    items = [found] if isinstance(found := nested(value), dict) else found
    if not isinstance(items, list) or not items:
        raise RowError(f'has no list of messages in "{column}". Give one such as {_FORM}.')
    messages = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_message(nested(item)))
        except RowError as error:
            raise RowError(f'has a fault in message {number} of "{column}": {error}') from None
    return messages


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise RowError(f"it is not an object. Give messages such as {_FORM}.")
    message = {key: value for key, value in item.items() if value is not None}
    written = str(message.pop("role" if "role" in message else "from", "")).strip().lower()
    if written not in _ROLES:
        raise RowError(f'its role is "{written}". Give system, user, assistant or tool.')
    content = message.pop("content" if "content" in message else "value", None)
    calls = nested(message.pop("tool_calls", None) or message.pop(_CALL, None))
    if written == _CALL:
        calls, content = nested(content), None
    if calls and _ROLES[written] == ASSISTANT:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    elif calls:
        raise RowError(f"it has tool calls, and its role is {written}. Give the role assistant.")
    elif content is None:
        raise RowError('it has no "content". Give one, or remove the message.')
    for key in (key for key in _WEIGHTS if key in message):
        if message[key] not in (0, 1):
            raise RowError(f"its {key} is {message[key]!r}. Give 1, or 0 for no loss.")
        message["weight"] = message.get("weight", 1) and message[key]
    if _ROLES[written] == "tool" and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {**message, "role": _ROLES[written], "content": _content(content)}


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


def _content(content: Any) -> str | list[dict[str, Any]]:
    if content is None or isinstance(content, str):
        return content or ""
    if not _are_parts(content := list(map(nested, content)) if isinstance(content, list) else None):
        raise RowError("its content is neither a string nor a list of parts. Give a string.")
    parts = list(map(_part, content or ()))
    return parts if any("image" in part for part in parts) else text_of({"content": parts})


def _part(part: dict[str, Any]) -> dict[str, Any]:
    """An image part has None for an image that is in a column of its own."""
    if part["type"] == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if part["type"] not in ("image", "image_url"):
        raise RowError(f'it has a part of type "{part["type"]}" with no text. Give text or images.')
    keys = ("image", "image_url", "path", "url")
    source = next(filter(None, map(part.get, keys)), None)
    is_linked = isinstance(source, dict) and "url" in source
    return {"type": "image", "image": source["url"] if source and is_linked else source}


def _call(call: Any) -> dict[str, Any]:
    call = nested(call)
    function = nested(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError('a tool call has no name. Give {"name": "...", "arguments": {...}}.')
    if not isinstance(arguments := nested(function.get("arguments") or {}), dict):
        raise RowError(f"the arguments of {function['name']} are not a JSON object. Give one.")
    found = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return found | ({"id": call["id"]} if call.get("id") else {})
