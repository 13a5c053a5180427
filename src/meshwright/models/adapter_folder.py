"""Reads the folder of a LoRA adapter, as PEFT writes it, and refuses what we do not carry out."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, PositiveInt, TypeAdapter, ValidationError
from transformers.utils import cached_file, find_adapter_config_file

from meshwright.checkpoint.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from meshwright.checkpoint.pretrained import weight_files
from meshwright.errors import InputError
from meshwright.extras import import_extra
from meshwright.models.reading import as_input_error

_CARRIED_OUT = (
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "lora_bias", "fan_in_fan_out"),
)
_TYPES: dict[str, Any] = {
    "r": PositiveInt,
    "lora_alpha": int | FiniteFloat,
    "lora_dropout": Annotated[float, Field(ge=0, lt=1)],
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out"), bool),
}
_NOTES = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "eva_config"),
    *("base_model_name_or_path", "megatron_core", "qalora_group_size"),
)
"""They say how the adapter was made, and change nothing in what it computes."""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The others, such as PiSSA, change the base's weights each time that the adapter is loaded."""
_MERGE = "Merge it into its base with PEFT's merge_and_unload, and give that model."


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter.

    Attributes:
        options: The arguments of PEFT's `LoraConfig`.
        base: The model that it says it is for.
        file: Its weights. With None, they are fresh.
    """

    options: dict[str, Any]
    base: str | None
    file: Path | None


def import_peft() -> Any:
    return import_extra("peft", "LoRA", "lora")


def find_adapter(location: str, remedy: str) -> Adapter | None:
    """The adapter in a folder or under a hub name, or None if that holds none."""
    with as_input_error(f"cannot load the model {location}", remedy):
        if (config := find_adapter_config_file(location)) is None:
            return None
    with as_input_error(f"cannot read the adapter {location}", "Give a folder that PEFT saved."):
        values = dict(json.loads(Path(config).read_bytes()))
        _check_carried_out(location, values)
        options = {key: values[key] for key in _CARRIED_OUT if values.get(key) is not None}
        options |= _numbers(location, values)
        return Adapter(options, values.get("base_model_name_or_path"), _weights(location))


def _check_carried_out(location: str, values: dict[str, Any]) -> None:
    import_peft()
    if (kind := values.get("peft_type")) != "LORA":
        raise InputError(f"the adapter {location} has the peft_type {kind}, not LORA. {_MERGE}")
    if values.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(
            f"the adapter {location} has the task_type {values['task_type']}. Give one that is "
            "for CAUSAL_LM."
        )
    for key, value in values.items():
        is_plain = value in _PLAIN_STARTS if key == "init_lora_weights" else not value
        if not (is_plain or key in _CARRIED_OUT or key in _NOTES):
            raise InputError(
                f"the adapter {location} has {key}={value!r}, which the command does not carry "
                f"out. {_MERGE}"
            )


def _numbers(location: str, values: dict[str, Any]) -> dict[str, Any]:
    """PEFT checks none of these, and takes the text "false" for true."""
    found = {}
    for key in values.keys() & _TYPES.keys():
        try:
            found[key] = TypeAdapter(_TYPES[key]).validate_python(values[key])
        except ValidationError as error:
            raise InputError(
                f"the adapter {location} has {key}={values[key]!r}. {error.errors()[0]['msg']}. "
                f"Correct its {ADAPTER_CONFIG}."
            ) from None
    return found


def _weights(location: str) -> Path | None:
    if not os.path.isdir(location):
        return Path(str(cached_file(location, ADAPTER_WEIGHTS)))
    if (file := Path(location, ADAPTER_WEIGHTS)).exists():
        return file
    for other in (f for f in weight_files(Path(location)) if f.name.startswith("adapter_")):
        raise InputError(
            f"the adapter's weights are in {other}, which is not safetensors. Open it with PEFT, "
            "and save it again with save_pretrained."
        )
    return None
