"""Chooses the chat template of a run, and saves it beside the model's tokenizer."""

import json
from datetime import date
from importlib.resources import files
from pathlib import Path
from typing import Any

from meshwright.data.chat.encoding import added_first
from meshwright.data.chat.templates import ChatTemplate
from meshwright.data.text.decoding import read_text
from meshwright.errors import InputError

_BUILT_IN, _END = "chatml", "<|im_end|>"


def template_source(tokenizer: Any, processor: Any, given: str | None) -> str | None:
    """The Jinja text that `--chat-template` gives, or else the model's own, if it has one."""
    own = getattr(processor, "chat_template", None) or tokenizer.chat_template
    named = own if isinstance(own, dict) else {"default": own}
    if given is None or given in named:
        return named.get(given or "default")
    if "{{" in given:
        return given
    if (path := Path(given).expanduser()).is_file():
        return _in_file(path)
    if given.lower() != _BUILT_IN:
        choices = ", ".join([_BUILT_IN, *filter(named.get, named)])
        raise InputError(f"the chat template {given} is no file. Give one, or one of {choices}.")
    source = files("meshwright.data.chat").joinpath("chatml.jinja").read_text("utf-8")
    if added_first(tokenizer) == [tokenizer.bos_token_id]:
        source = "{{- bos_token -}}\n" + source
    # A model cannot learn to stop at an end that is several tokens.
    knows_end = _END in tokenizer.get_added_vocab()
    return source if knows_end else source.replace(_END, tokenizer.eos_token or _END)


def _in_file(path: Path) -> str:
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return text
    try:
        return json.loads(text)["chat_template"] + ""
    except (ValueError, LookupError, TypeError):
        raise InputError(f'{path} has no string for "chat_template". Give a Jinja file.') from None


def chat_template(
    source: str, tokenizer: Any, stops: list[int], today: date | None
) -> ChatTemplate:
    """`stops` are the ids at which the model ends a generation."""
    added = tokenizer.get_added_vocab()
    ends = [token for token, id in added.items() if id in stops]
    return ChatTemplate(source, tokenizer.special_tokens_map, added, ends, today)


def listed_ids(ids: int | list[int] | None) -> list[int]:
    """An `eos_token_id` may be one id, several or none."""
    return [ids] if isinstance(ids, int) else list(ids or ())


def save_template(source: str, folder: Path) -> None:
    """Other programs look for a template in other files, so none may keep the old one."""
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    (folder / "chat_template.json").unlink(missing_ok=True)
    for file in (folder / f"{part}_config.json" for part in ("tokenizer", "processor")):
        if file.exists() and "chat_template" in (values := json.loads(file.read_bytes())):
            file.write_text(json.dumps(values | {"chat_template": source}, indent=2), "utf-8")


def stop_also_at(token: int, config: Any, folder: Path) -> None:
    """Make the generation config in `folder` end an answer at `token`."""
    from transformers import GenerationConfig

    file = folder / "generation_config.json"
    if not file.exists():
        GenerationConfig.from_model_config(config).to_json_file(file)
    values = json.loads(file.read_bytes())
    ids = listed_ids(values.get("eos_token_id"))
    if token not in ids:
        file.write_text(json.dumps(values | {"eos_token_id": [*ids, token]}, indent=2), "utf-8")
