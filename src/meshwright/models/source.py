"""Resolves `--model` (a built-in size, a folder or a hub name) to a config and its weights."""

import codecs
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    PreTrainedConfig,
)

from meshwright.checkpoint.pretrained import weight_files
from meshwright.errors import InputError, warn
from meshwright.limits import check_limit
from meshwright.models import qwen1
from meshwright.models.adapter_folder import Adapter, find_adapter
from meshwright.models.reading import as_input_error
from meshwright.models.resizing import resized
from meshwright.models.sizes import SIZES, find_size

_LIMITS = {
    r"(^|_)(n|num)_(\w+_)?layers?$|coder_layers$": "layers",
    r"(^|_)(n|num)_(\w+_)?heads?$": "heads",
    r"(^|_)(n|num)_(\w+_)?experts$": "experts",
    r"(hidden|intermediate)_size$|^(n_embd|d_model|head_dim)$": "width",
    r"^vocab_size$": "vocabulary",
}
_CHOICES = (
    f"Give a hub name, a folder that holds config.json, or a built-in size ({', '.join(SIZES)})."
)


@dataclass(frozen=True)
class ModelSource:
    """A model's architecture, and where its files are.

    Attributes:
        name: As the user wrote it.
        location: The folder or hub name with its other files. A built-in size has none.
        weights: The folder or hub name with its weights. None where it starts from fresh ones.
        is_qwen1: Its files and its sizes are those of Qwen 1, and `config` that of Qwen2.
        sees_images: It is built whole, as an image-text-to-text model.
        adapter: The LoRA adapter that `name` is. The other attributes are then its base's.
        adapter_location: That adapter's folder or hub name, which may have a tokenizer.
    """

    name: str
    config: PreTrainedConfig
    location: str | None
    weights: str | None
    is_qwen1: bool = False
    sees_images: bool = False
    adapter: Adapter | None = None
    adapter_location: str | None = None

    @property
    def has_weights(self) -> bool:
        return self.weights is not None

    def resized(self, sizes: Mapping[str, int]) -> "ModelSource":
        """`sizes` mean what they do in the model's own config.json."""
        if self.is_qwen1 and "intermediate_size" in sizes:
            sizes = {**sizes, "intermediate_size": qwen1.mlp_width(sizes["intermediate_size"])}
        return replace(self, config=resized(self.name, self.config, sizes))

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def longest_sequence(self) -> int | None:
        """The size of the position table. Rotary positions are computed, and have no limit."""
        config = self.config.get_text_config()
        if getattr(config, "rope_parameters", None):
            return None
        for key in ("max_position_embeddings", "max_seq_len"):
            if (limit := getattr(config, key, None) or 0) > 0:
                return limit
        return None


def find_model(
    name: str, pretrained: bool | None = None, images: bool = False, base: str | None = None
) -> ModelSource:
    """Read the config of `name`, and no weights. A folder wins over a built-in size.

    `pretrained` says whether to start from trained weights. None takes those that `name` has.
    With `images`, it may be a vision-language model. `base` has the weights, in place of `name`
    or of the base that an adapter names.
    """
    place = os.path.expanduser(name)
    is_hub_name = not (os.path.exists(place) or find_size(name) or _is_path(name))
    adapter = find_adapter(place, _CHOICES) if is_hub_name or os.path.isdir(place) else None
    if adapter is None or (adapter.file is None and os.path.isfile(Path(place, "config.json"))):
        source = _plain_model(name, None if base else pretrained, images)
        if base and pretrained is not False:
            source = replace(source, weights=_base_model(base, name, images).weights)
        return replace(source, adapter=adapter)
    if adapter.file is None:
        raise InputError(f"the adapter {name} has no weights. Give a folder that PEFT saved.")
    source = replace(_base_model(base or adapter.base, name, images), name=name)
    if pretrained is False:
        source, adapter = replace(source, weights=None), replace(adapter, file=None)
    return replace(source, adapter=adapter, adapter_location=place)


def _base_model(base: str | None, of: str, images: bool) -> ModelSource:
    remedy = "Give their folder or their hub name with --base-model."
    if not base:
        raise InputError(f"the adapter {of} does not say which weights it is for. {remedy}")
    if _is_path(base) and not os.path.exists(os.path.expanduser(base)):
        raise InputError(f"the frozen weights were in {base}, which is gone. {remedy}")
    try:
        return _plain_model(base, True, images)
    except InputError as error:
        cause = (
            str(error).split(". ")[0].removeprefix("pretrained (continue_training) is true, but ")
        )
        raise InputError(
            f"the frozen weights are to come from {base}, but {cause}. {remedy}"
        ) from error


def _is_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1


def _plain_model(name: str, pretrained: bool | None, images: bool) -> ModelSource:
    path = Path(os.path.expanduser(name))
    known: Mapping[str, Any] | None = None
    location: str | None = name
    if os.path.isdir(path):
        if not os.path.isfile(path / "config.json"):
            is_run = any((path / file).exists() for file in ("run.json", "checkpoint.json"))
            remedy = f"Give what `meshwright export {name} DIR` writes." if is_run else _CHOICES
            raise InputError(f"the folder {name} holds no config.json. {remedy}")
        location = str(path)
        has_weights = bool(weight_files(path))  # One that cannot load must not start afresh.
    elif size := find_size(name):
        wanted = name == size.hub_name if pretrained is None else pretrained
        known, location = size.config, size.hub_name if wanted else None
        has_weights = location is not None
        if pretrained is None and "/" in name and not has_weights:
            warn(
                f"{name} is a built-in size, and starts from fresh weights. For trained ones, "
                f"give {size.hub_name or 'their folder'}."
            )
    elif os.path.exists(path):
        raise InputError(f"the model {name} is a file, and not that of a DiT. {_CHOICES}")
    elif _is_path(name):
        raise InputError(f"the model folder {name} does not exist. {_CHOICES}")
    else:
        has_weights = True
    if pretrained and not has_weights:
        raise InputError(
            f"pretrained (continue_training) is true, but the model {name} has no weights. Give a "
            "folder or a hub name that has them."
        )
    config, is_qwen1 = _read_config(name, str(location), known)
    sees_images = images and _is_vision_language(config)
    _check_trainable(name, config, sees_images)
    weights = location if has_weights and pretrained is not False else None
    return ModelSource(name, config, location, weights, is_qwen1, sees_images)


def _read_config(
    name: str, location: str, known: Mapping[str, Any] | None
) -> tuple[PreTrainedConfig, bool]:
    file = Path(location, "config.json")
    with as_input_error(f"cannot load the model {name}", _CHOICES):
        if known is None and file.is_file() and file.read_bytes().startswith(codecs.BOM_UTF8):
            known = json.loads(file.read_bytes())
        values = dict(known or PreTrainedConfig.get_config_dict(location)[0])
        _check_sizes(name, values)
        if is_qwen1 := values.get("model_type") == "qwen":
            values = qwen1.as_qwen2(name, values)
        if is_qwen1 or known:
            return CONFIG_MAPPING[values["model_type"]].from_dict(values), is_qwen1
        return AutoConfig.from_pretrained(location, trust_remote_code=False), False


def _check_sizes(name: str, values: Mapping[str, Any]) -> None:
    """Refuse absurd sizes before the config is built, which may make a list entry per layer."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            _check_sizes(name, value)
        elif kind := next((kind for words, kind in _LIMITS.items() if re.search(words, key)), None):
            check_limit(f"{key} in the config of {name}", value, kind)


def _is_vision_language(config: PreTrainedConfig) -> bool:
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        return False
    has_tower = getattr(config, "vision_config", None) is not None
    return has_tower or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING


def _check_trainable(name: str, config: PreTrainedConfig, sees_images: bool) -> None:
    if not sees_images and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(
            f"{name} is a {config.model_type} model, not a causal language model. "
            "Give one that is, or train this one from Python with meshwright.distribute."
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantized and cannot be trained. Give its unquantized form.")
