"""What the tasks that train a language model of transformers share: the model and its tokenizer."""

from __future__ import annotations

import json
import math
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from meshwright.data.text.formats import FORMAT_HELP, TextFormat
from meshwright.errors import InputError
from meshwright.models.dit.source import is_dit
from meshwright.models.sizes import find_size
from meshwright.train.config.keys import (
    DECIDES,
    INDIRECT,
    NAME_OR_PATH,
    PER_HOST,
    AnyCase,
    Count,
    Flag,
    Limit,
    Name,
    Names,
    Real,
)
from meshwright.train.config.run_config import RunConfig, TaskConfig
from meshwright.train.tasks.base import Batch, TrainingTask, quiet_libraries

if TYPE_CHECKING:
    from torch import nn

    from meshwright.api.state.initialization import StartingWeights
    from meshwright.models.source import ModelSource
    from meshwright.models.tuning import Tuning

_HEAD, _SHOWN_TOKENS = 8, 24
_TOKEN_IDS = ("input_ids", "labels", "targets")
_TOKENIZER_HELP = 'A hub name, a folder, or "bytes". Default: that of the model.'
BASE_HELP = "Where the frozen weights of an adapter or of a run are, if not where it says."
_RANK_HELP = "Train a LoRA adapter of this rank, and freeze the model."
_FREEZE_HELP = "Modules that are not trained, such as embed_tokens,layers.[0-3]."
_OF_A_NEW_ADAPTER = ("lora_rank", "lora_alpha", "lora_targets")


class LanguageConfig(TaskConfig):
    tokenizer: Annotated[
        Name | None, INDIRECT, PER_HOST, NAME_OR_PATH, Flag("NAME_OR_DIR", _TOKENIZER_HELP)
    ] = None
    data_format: Annotated[TextFormat | None, AnyCase, INDIRECT, Flag("NAME", FORMAT_HELP)] = None
    base_model: Annotated[
        Name | None, INDIRECT, PER_HOST, NAME_OR_PATH, Flag("NAME_OR_DIR", BASE_HELP)
    ] = None
    lora_rank: Annotated[Count | None, DECIDES, Limit("width"), Flag("N", _RANK_HELP)] = None
    lora_alpha: Annotated[Annotated[Real, Field(gt=0)] | None, DECIDES] = None
    lora_dropout: Annotated[Annotated[Real, Field(ge=0, lt=1)] | None, DECIDES] = None
    lora_targets: Annotated[Names, DECIDES] = ()
    freeze: Annotated[Names, DECIDES, Flag("NAME,...", _FREEZE_HELP)] = ()

    @classmethod
    def accepts(cls, model: str) -> bool:
        return not is_dit(os.path.expanduser(model))

    def check_unused(self, model: str) -> None:
        for key in (key for key in ("lora_rank", "freeze") if getattr(self, key)):
            raise InputError(f"{key} is for language models, and {model} is none. Leave it out.")

    def uses_hub(self, config: RunConfig) -> bool:
        size = find_size(model := config.model.name)
        is_fresh = size is not None and not config.model.pretrained and model != size.hub_name
        names = [] if is_fresh else [model]
        names += [self.tokenizer] if self.tokenizer and self.tokenizer != "bytes" else []
        names += [self.base_model] if self.base_model else []
        if os.path.exists(Path(os.path.expanduser(model), "adapter_config.json")):
            return True  # Its base may be on the hub.
        return not all(os.path.exists(os.path.expanduser(name)) for name in names)


class LanguageTask(TrainingTask):
    """Builds the model that `--model` names. A subclass adds the data and the loss.

    Attributes:
        has_reference: The model is a `WithReference`, whose parts are `policy` and `reference`.
        takes_images: `--model` may be a vision-language model.
    """

    has_reference = False
    takes_images = False

    def __init__(self, config: RunConfig) -> None:
        from meshwright.models.source import find_model

        assert isinstance(config.task_config, LanguageConfig)
        quiet_libraries()
        super().__init__(config)
        self._language_keys = config.task_config
        base = self._language_keys.base_model
        found = find_model(config.model.name, config.model.pretrained, self.takes_images, base)
        self.source = self._fitted(self._with_adapter_keys(found))
        self.weights = self.source.weights

    def _with_adapter_keys(self, source: ModelSource) -> ModelSource:
        """Refuse the keys of LoRA that would do nothing. An adapter may get another dropout."""
        keys = self._language_keys
        given = [key for key in _OF_A_NEW_ADAPTER if getattr(keys, key)]
        if source.adapter is None:
            given += ["lora_dropout"] * (keys.lora_dropout is not None)
            if given and not keys.lora_rank:
                raise InputError(f"{given[0]} is given, and no lora_rank. Add --lora-rank N.")
            return source
        if given:
            raise InputError(
                f"{given[0]} is given, but {source.name} is an adapter, which has its own. Leave "
                "it out. For a new adapter on top, first merge this one into its base."
            )
        if keys.lora_dropout is None:
            return source
        options = source.adapter.options | {"lora_dropout": keys.lora_dropout}
        return replace(source, adapter=replace(source.adapter, options=options))

    def _fitted(self, source: ModelSource) -> ModelSource:
        """Apply the overridden sizes."""
        return source.resized(self._config.model.sizes)

    @cached_property
    def _tokenizer(self) -> Any:
        from meshwright.models.tokenizer import load_tokenizer

        return load_tokenizer(self.source, self._language_keys.tokenizer)

    @cached_property
    def _processor(self) -> Any:
        """None unless the model sees images."""
        from meshwright.models.tokenizer import load_processor

        return load_processor(self.source) if self.source.sees_images else None

    @cached_property
    def tuning(self) -> Tuning:
        from meshwright.capture.precision import LOW_TYPES
        from meshwright.models.lora import NewAdapter
        from meshwright.models.tuning import Tuning

        keys, strategy, new = self._language_keys, self._config.strategy, None
        if rank := keys.lora_rank:
            alpha = keys.lora_alpha or 2 * rank
            new = NewAdapter(rank, alpha, keys.lora_dropout or 0.0, keys.lora_targets)
        read_as = None if strategy.autocast else LOW_TYPES.get(strategy.precision)
        seed = self._config.training.seed
        return Tuning(self.source, new, keys.freeze, read_as, self.has_reference, seed)

    def meta_model(self) -> nn.Module:
        return self.tuning.meta_model()

    def whole_model(self) -> nn.Module:
        return self.tuning.whole_model()

    def starting_weights(self) -> StartingWeights:
        return self.tuning.starting_weights()

    def from_starting_files(self) -> list[str]:
        return self.tuning.from_starting_files()

    def smaller(self, layers: int, tp: int) -> tuple[dict[str, Any], dict[str, int]]:
        """A pattern for layers that the smaller model lacks is left out."""
        from meshwright.models.causal_lm import meta_model
        from meshwright.models.patterns import is_inside

        shallow, narrow = self._smaller_sizes(layers, tp)
        kept = {}
        for key in "freeze", "lora_targets":
            if given := getattr(self._language_keys, key):
                names = meta_model(self.source.resized(shallow)).state_dict()
                own = (p for p in given if p == "all-linear" or any(is_inside(n, p) for n in names))
                kept[key] = tuple(own)
        changed = {k: own for k, own in kept.items() if own != getattr(self._language_keys, k)}
        return {**shallow, **changed}, narrow

    def _smaller_sizes(self, layers: int, tp: int) -> tuple[dict[str, int], dict[str, int]]:
        from meshwright.models.resizing import VISION_LAYERS, vision_depth_key

        config = self.source.config.get_text_config()
        kinds = list(getattr(config, "layer_types", None) or ())
        layers = max([layers, *(kinds.index(kind) + 1 for kind in kinds)])
        shallow = {"num_hidden_layers": min(layers, config.num_hidden_layers)}
        if config is not self.source.config:  # Its other parts must fit its width and its ids.
            return shallow | {VISION_LAYERS: 1} if vision_depth_key(
                self.source.config
            ) else shallow, {}
        width = min(config.hidden_size, _HEAD * config.num_attention_heads)

        def scaled(size: int, wanted: float) -> int:
            return min(size, math.ceil(wanted / tp / 2) * tp * 2 + size % tp)

        narrow = {"hidden_size": width, "vocab_size": scaled(config.vocab_size, max(width, 256))}
        if inner := getattr(config, "intermediate_size", None):
            inner = scaled(inner, inner * width / config.hidden_size)
            narrow["intermediate_size"] = inner * (2 if self.source.is_qwen1 else 1)
        return shallow, narrow

    def for_comparison(self, batch: Batch, seed: int) -> Batch:
        """Token ids wrap around the vocabulary. A negative label is no id, but a mask."""
        tokens = {name: batch[name] for name in _TOKEN_IDS if name in batch}
        size = self.source.vocab_size
        return {**batch, **{name: ids.where(ids < 0, ids % size) for name, ids in tokens.items()}}

    def describe(self, row: Batch) -> str:
        from meshwright.models.tokenizer import PretrainedTokenizer

        is_trained = isinstance(self._tokenizer, PretrainedTokenizer)
        tokenizer = self._tokenizer.tokenizer if is_trained else self._tokenizer
        return repr(tokenizer.decode(row["input_ids"][0, :_SHOWN_TOKENS].tolist()))

    def identity(self) -> dict[str, Any]:
        from meshwright.checkpoint.pretrained import weights_checksum

        model, adapter = json.loads(self.source.config.to_json_string()), self.source.adapter
        model["adapter"] = adapter and adapter.options
        model["adapter's checksum"] = adapter and adapter.file and weights_checksum(adapter.file)
        ignored = ("transformers_version", "_name_or_path", "architectures", "dtype")
        return {f"model's {key}": value for key, value in model.items() if key not in ignored}

    def write_model_files(self, folder: Path) -> None:
        from meshwright.models.auxiliary_files import copy_auxiliary_files
        from meshwright.models.lora import peft_config
        from meshwright.models.tokenizer import PretrainedTokenizer, adapter_has

        self.source.config.save_pretrained(folder)
        if self._processor is not None:
            self._processor.save_pretrained(folder)
        if has_tokenizer := isinstance(self._tokenizer, PretrainedTokenizer):
            self._tokenizer.tokenizer.save_pretrained(folder)
        source, is_own = self.source, has_tokenizer and self._language_keys.tokenizer is None
        if source.location is not None and not self._config.model.vocab_size:
            copy_auxiliary_files(source.location, folder, is_own and not adapter_has(source))
            if source.adapter_location is not None:
                copy_auxiliary_files(source.adapter_location, folder, is_own)
        if source.adapter is not None:
            peft_config(source.adapter).save_pretrained(str(folder))
