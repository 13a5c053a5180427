"""`meshwright sample` for language models: one device answers a prompt, or continues it."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from meshwright.checkpoint.reading import Reader
from meshwright.data.chat.images import open_image
from meshwright.data.chat.messages import RowError
from meshwright.data.chat.templates import ChatTemplate
from meshwright.data.tokens.sources import find_sources
from meshwright.errors import InputError, warn
from meshwright.models.causal_lm import model_of
from meshwright.models.reading import as_input_error
from meshwright.models.source import ModelSource, find_model
from meshwright.models.tokenizer import ByteTokenizer, load_processor, load_tokenizer
from meshwright.models.tuning import Tuning
from meshwright.train.config.files import RunFile, read_run_file
from meshwright.train.launch.devices import one_device
from meshwright.train.run_folder import MODEL_FOLDER, find_checkpoint, is_of_a_run
from meshwright.train.tasks.base import quiet_libraries
from meshwright.train.tasks.finetuning import IS_CHAT
from meshwright.train.tasks.language import LanguageTask
from meshwright.train.tools.saved_model import SavedModel
from meshwright.train.trainer.ema import EMA


@dataclass(frozen=True)
class Prompt:
    """With `chat` None, it is a user's turn if the model was trained on such turns."""

    text: str
    system: str | None = None
    image: Path | None = None
    chat: bool | None = None


@dataclass(frozen=True)
class Decoding:
    """What is None is as the model's generation config says. A temperature of 0 is greedy."""

    max_new_tokens: int = 256
    temperature: float | None = None
    top_p: float | None = None
    seed: int = 0


class TrainedLanguageModel:
    """A run, a checkpoint, a model or an adapter. Making one reads no weights.

    With `ema` None, the moving average is used if there is one.
    """

    def __init__(
        self, name: str, base: str | None, tokenizer: str | None, ema: bool | None
    ) -> None:
        quiet_libraries()
        self._saved: SavedModel | None = None
        self._run: RunFile | None = None
        if is_of_a_run(path := Path(os.path.expanduser(name))):
            checkpoint, folder = find_checkpoint(path)
            self._run = read_run_file(folder)
            self._saved = SavedModel(Reader(checkpoint), folder / MODEL_FOLDER, self._run, base)
            assert isinstance(self._saved.task, LanguageTask)
            self._source, has_ema = self._saved.task.source, self._saved.has_ema
            tokenizer = tokenizer or self._bytes_if_untokenized(folder / MODEL_FOLDER)
        else:
            has_ema = (path / EMA).is_dir()
            name = str(path / EMA) if has_ema and ema is not False else name
            self._source = find_model(name, images=True, base=base)
            if not self._source.has_weights:
                raise InputError(f"the model {name} has no weights. Give a trained one, or a run.")
        if ema and not has_ema:
            raise InputError("--ema is given, but the run kept no moving average. Leave it out.")
        self._is_ema = has_ema and ema is not False
        self._tokenizer = load_tokenizer(self._source, tokenizer)

    def _bytes_if_untokenized(self, described: Path) -> str | None:
        if any(described.glob("tokenizer*")):
            return None
        config = self._run.config if self._run else {}
        with suppress(InputError):
            is_text = not config.get("data") or not find_sources(Path(config["data"]))
            if config.get("tokenizer") == "bytes" or is_text:
                return "bytes"
        raise InputError("the run has no tokenizer. Name that of its data with --tokenizer.")

    def write(
        self, prompt: Prompt, decoding: Decoding, device: str, show: Callable[[str], None]
    ) -> None:
        """Give `show` the text piece by piece. A prompt that is continued comes first."""
        where, (inputs, is_chat) = one_device(device), self._inputs(prompt)
        length, limit = inputs["input_ids"].shape[1], self._source.longest_sequence
        if not length:
            raise InputError("the prompt is empty. Give --prompt some text.")
        if limit is not None and length >= limit:
            raise InputError(
                f"the prompt has {length} tokens, and the model has positions for {limit}. Give a "
                "shorter one."
            )
        if (largest := int(inputs["input_ids"].max())) >= self._source.vocab_size:
            raise InputError(
                f"the tokenizer gave the id {largest}, but the model has a vocabulary of "
                f"{self._source.vocab_size}. Name one that fits it with --tokenizer."
            )
        most = min(decoding.max_new_tokens, limit - length) if limit else decoding.max_new_tokens
        has_bf16 = where == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        model = self._model(torch.bfloat16 if has_bf16 else torch.float32).to(where).eval()
        options = self._options(model.generation_config, decoding)
        torch.manual_seed(decoding.seed)
        decoder = getattr(self._tokenizer, "tokenizer", self._tokenizer)
        ids = model.generate(
            **{name: tensor.to(where) for name, tensor in inputs.items()},
            **options,
            max_new_tokens=most,
            streamer=_Streamer(decoder, show, with_prompt=not is_chat),
        )
        if is_chat and ids[0, -1].item() not in options["eos_token_id"]:
            remedy = " For more, raise --max-new-tokens." * (most == decoding.max_new_tokens)
            warn(f"the answer was cut after {most} tokens.{remedy}")

    def _options(self, own: GenerationConfig, decoding: Decoding) -> dict[str, Any]:
        """The end of a text is the tokenizer's, or any that the generation config names."""
        ends = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
        options: dict[str, Any] = {"num_beams": 1, "use_cache": True}
        if isinstance(self._tokenizer, ByteTokenizer):
            ends = []
            options["suppress_tokens"] = [
                *range(ByteTokenizer.size, self._source.vocab_size)
            ] or None
        ends = [end for end in (*ends, self._tokenizer.end_of_text) if end is not None]
        given = {"temperature": decoding.temperature, "top_p": decoding.top_p}
        if decoding.temperature == 0:
            options["do_sample"] = False
        elif asked := {key: value for key, value in given.items() if value is not None}:
            options |= {"do_sample": True, **asked}
        return options | {"eos_token_id": ends, "pad_token_id": next(iter(ends), 0)}

    def _inputs(self, prompt: Prompt) -> tuple[dict[str, torch.Tensor], bool]:
        """The model's arguments, and whether they are a conversation."""
        source, tokenizer = self._source, getattr(self._tokenizer, "tokenizer", None)
        is_pretrained = self._run is not None and self._run.run["task"] == "pretraining"
        writer: Any = tokenizer
        template = getattr(tokenizer, "chat_template", None)
        if source.sees_images and (prompt.image or not template):
            writer = load_processor(source)
            if template and (self._run or not writer.chat_template):
                writer.chat_template = template
        has_template = bool(getattr(writer, "chat_template", None))
        if prompt.image is not None and not source.sees_images:
            raise InputError("--image is given, and the model sees no images. Leave it out.")
        if prompt.chat and not has_template:
            raise InputError("--chat is given, and the model has no chat template. Leave it out.")
        is_chat = self._run is None or self._run.run.get(IS_CHAT, False)
        if prompt.chat or (prompt.chat is None and has_template and is_chat):
            return _conversation(writer, prompt, source), True
        for flag in ("--system",) * (prompt.system is not None) + ("--image",) * bool(prompt.image):
            remedy = "Add --chat, or leave it out." if has_template else "Leave it out."
            raise InputError(
                f"{flag} is for a chat, and this prompt is continued as text. {remedy}"
            )
        if tokenizer is None or is_pretrained:  # as its training data was
            ids = self._tokenizer.encode([prompt.text])
        else:
            ids = tokenizer([prompt.text])["input_ids"]
        tokens = torch.tensor(ids, dtype=torch.int64)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, False

    def _model(self, dtype: torch.dtype) -> Any:
        if self._saved is None:
            model: Any = Tuning(self._source).whole_model(dtype)
        else:
            plain, types, read = self._saved.plain(self._is_ema)
            source = replace(self._source, config=plain.config)
            model = model_of(source, {name: read(name) for name in types}, dtype)
        for folder in filter(None, (self._source.location, self._source.adapter_location)):
            if Path(folder, "generation_config.json").exists():
                model.generation_config = GenerationConfig.from_pretrained(folder)
        return model


def _conversation(writer: Any, prompt: Prompt, source: ModelSource) -> dict[str, torch.Tensor]:
    def turn(role: str, text: str, *images: Any) -> dict[str, Any]:
        parts = [
            *({"type": "image", "image": each} for each in images),
            {"type": "text", "text": text},
        ]
        return {"role": role, "content": parts if images or takes_parts else text}

    named = getattr(writer, "tokenizer", writer).special_tokens_map
    takes_parts = source.sees_images and ChatTemplate(writer.chat_template, named, ()).takes_parts

    images = []
    if prompt.image is not None:
        try:
            images.append(open_image(str(prompt.image.expanduser())))
        except RowError as error:
            raise InputError(f"the prompt {error}") from None
    turns = [] if prompt.system is None else [turn("system", prompt.system)]
    turns.append(turn("user", prompt.text, *images))
    remedy = "Leave out --system, or give --no-chat." if prompt.system else "Give --no-chat."
    with as_input_error("the model's chat template refuses the prompt", remedy):
        return dict(
            writer.apply_chat_template(
                turns,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        )


class _Streamer(TextStreamer):
    def __init__(self, decoder: Any, show: Callable[[str], None], with_prompt: bool) -> None:
        super().__init__(decoder, skip_prompt=not with_prompt, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text + "\n" * stream_end)
