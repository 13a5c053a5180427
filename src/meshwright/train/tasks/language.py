"""What the tasks that train a language model of transformers share: the model and its tokenizer."""

from __future__ import annotations

import json
import math
import os
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from meshwright.data.text.formats import FORMAT_HELP, TextFormat
from meshwright.models.dit.source import is_dit
from meshwright.models.sizes import find_size
from meshwright.train.config.keys import INDIRECT, NAME_OR_PATH, PER_HOST, AnyCase, Flag, Name
from meshwright.train.config.run_config import RunConfig, TaskConfig
from meshwright.train.tasks.base import Batch, TrainingTask, quiet_libraries

if TYPE_CHECKING:
    from torch import nn

    from meshwright.api.state.initialization import StartingWeights
    from meshwright.models.source import ModelSource

_HEAD = 8
_TOKEN_IDS = ("input_ids", "labels", "targets")
_TOKENIZER_HELP = 'A hub name, a folder, or "bytes". Default: that of the model.'


class LanguageConfig(TaskConfig):
    tokenizer: Annotated[
        Name | None, INDIRECT, PER_HOST, NAME_OR_PATH, Flag("NAME_OR_DIR", _TOKENIZER_HELP)
    ] = None
    data_format: Annotated[TextFormat | None, AnyCase, INDIRECT, Flag("NAME", FORMAT_HELP)] = None

    @classmethod
    def accepts(cls, model: str) -> bool:
        return not is_dit(os.path.expanduser(model))

    def uses_hub(self, config: RunConfig) -> bool:
        size = find_size(model := config.model.name)
        is_fresh = size is not None and not config.model.pretrained and model != size.hub_name
        names = [] if is_fresh else [model]
        names += [self.tokenizer] if self.tokenizer and self.tokenizer != "bytes" else []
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
        found = find_model(config.model.name, config.model.pretrained, self.takes_images)
        self.source = self._fitted(found)
        self.weights = self.source.location if self.source.has_weights else None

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

    def meta_model(self) -> nn.Module:
        from meshwright.models.causal_lm import meta_model

        return self._derived(meta_model(self.source))

    def whole_model(self) -> nn.Module:
        from meshwright.models.causal_lm import load_model

        return self._derived(load_model(self.source))

    def _derived(self, plain: nn.Module) -> nn.Module:
        from meshwright.models.reference import WithReference, frozen_copy

        return WithReference(plain, frozen_copy(plain)) if self.has_reference else plain

    def starting_weights(self) -> StartingWeights:
        from meshwright.api.state.initialization import DerivedWeights
        from meshwright.introspection.tensor_swap import tensor_slots
        from meshwright.models.causal_lm import meta_model

        if not self.has_reference:
            return self.weights
        origins = {name: name.partition(".")[2] for name in tensor_slots(self.meta_model())}
        return DerivedWeights(partial(meta_model, self.source), self.weights, origins)

    def smaller(self, layers: int, tp: int) -> tuple[dict[str, int], dict[str, int]]:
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

    def identity(self) -> dict[str, Any]:
        model = json.loads(self.source.config.to_json_string())
        ignored = ("transformers_version", "_name_or_path", "architectures", "dtype")
        return {f"model's {key}": value for key, value in model.items() if key not in ignored}

    def write_model_files(self, folder: Path) -> None:
        from meshwright.models.auxiliary_files import copy_auxiliary_files
        from meshwright.models.tokenizer import PretrainedTokenizer

        self.source.config.save_pretrained(folder)
        if self._processor is not None:
            self._processor.save_pretrained(folder)
        if has_tokenizer := isinstance(self._tokenizer, PretrainedTokenizer):
            self._tokenizer.tokenizer.save_pretrained(folder)
        if self.source.location is not None and not self._config.model.vocab_size:
            is_own = has_tokenizer and self._language_keys.tokenizer is None
            copy_auxiliary_files(self.source.location, folder, is_own)
