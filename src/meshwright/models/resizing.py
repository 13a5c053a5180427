"""Changes sizes in a transformers config, and keys that follow from them, such as `head_dim`."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from meshwright.errors import InputError
from meshwright.models.reading import as_input_error

VISION_LAYERS = "num_vision_layers"
_FREE_IN_A_PART = ("num_hidden_layers", "intermediate_size", VISION_LAYERS)
"""Sizes on which neither the projector, the image tokens nor the position scheme depends."""


def vision_depth_key(config: PreTrainedConfig) -> str | None:
    """What the config of the vision tower calls its number of layers."""
    tower = getattr(config, "vision_config", None)
    return next((key for key in ("depth", "num_hidden_layers") if hasattr(tower, key)), None)


def _with_resized_parts(name: str, config: Any, sizes: Mapping[str, int]) -> PreTrainedConfig:
    for key in (key for key in sizes if key not in _FREE_IN_A_PART):
        raise InputError(
            f"{key} cannot be changed in {name}, whose other parts must fit its language model. "
            "Leave that key out, or edit a copy of its config.json."
        )
    config, text = copy.deepcopy(config), dict(sizes)
    if depth := vision_depth_key(config):
        tower = config.vision_config
        setattr(tower, depth, text.pop(VISION_LAYERS, getattr(tower, depth)))
    config.text_config = resized(name, config.text_config, text)
    return config


def resized(name: str, config: PreTrainedConfig, sizes: Mapping[str, int]) -> PreTrainedConfig:
    """`sizes` has transformers' common names, such as `hidden_size`."""
    if not sizes:
        return config
    if isinstance(getattr(config, "text_config", None), PreTrainedConfig):
        return _with_resized_parts(name, config, sizes)
    values = config.to_dict()

    def own(key: str) -> str:
        return config.attribute_map.get(key, key)

    for key, size in sizes.items():
        if own(key) not in values:
            raise InputError(f"the config of {name} has no {key}. Leave that key out.")
        values[own(key)] = size
    hidden, heads = (values.get(own(key)) for key in ("hidden_size", "num_attention_heads"))
    if hidden and heads and {"hidden_size", "num_attention_heads"} & sizes.keys():
        was_derived = config.hidden_size // config.num_attention_heads
        if values.get("head_dim") in (None, was_derived):
            if hidden % heads:
                raise InputError(
                    f"hidden_size is {hidden}, which the {heads} heads of {name} do not divide. "
                    "Give num_attention_heads too."
                )
            if "head_dim" in values:
                values["head_dim"] = hidden // heads
    if heads and (kv_heads := values.get("num_key_value_heads")):
        if "num_key_value_heads" not in sizes:
            is_grouped = kv_heads != config.num_attention_heads
            values["num_key_value_heads"] = math.gcd(kv_heads, heads) if is_grouped else heads
        elif heads % kv_heads:
            raise InputError(
                f"num_key_value_heads is {kv_heads}. Give a divisor of the {heads} heads."
            )
    layers = sizes.get("num_hidden_layers")
    for key, value in values.items():
        if layers and isinstance(value, list) and "layer" in key:
            if len(value) == config.num_hidden_layers:
                values[key] = (value * layers)[:layers]
        elif key.endswith("_token_id") and isinstance(value, int):
            values[key] = value if value < sizes.get("vocab_size", math.inf) else None
    with as_input_error(f"cannot give {name} these sizes", "Give others."):
        return type(config).from_dict(values)
