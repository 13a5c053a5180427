"""Maps between the tensors of a transformers model in memory and those in its files.

transformers renames keys as it loads them, and stacks, joins, splits or transposes some tensors.
Here its own converters run on meta tensors, which tells where each element lies without reading
any.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint.lazy import Lazy, Stored, trace
from meshwright.errors import CheckpointError, ShardLoadError, warn
from meshwright.introspection.tensor_swap import standing_in
from meshwright.ir.call import TensorType
from meshwright.layout.placement import Shape


def from_hub_format(
    model: Any, stored: Mapping[str, Shape], types: Mapping[str, TensorType]
) -> tuple[dict[str, Lazy], dict[str, CheckpointError]]:
    """The model's tensors that the stored ones make, and for those that fail to convert, why."""
    if not hasattr(model, "base_model_prefix"):
        return {key: Stored(key, shape) for key, shape in stored.items()}, {}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms: list[Any] = get_model_conversion_mapping(model)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    prefix, known = str(model.base_model_prefix), dict.fromkeys(types, True)
    found: dict[str, Lazy] = {}
    patterns: dict[str, dict[str, str]] = {}
    for key in sorted(stored, key=dot_natural_key):  # expert 2 comes before expert 10
        name, pattern = rename_source_key(key, renamings, converters, prefix, known)
        if name not in known or pattern is None:
            found[name if name in known else key] = Stored(key, stored[key])
        else:
            patterns.setdefault(name, {})[key] = pattern

    def convert(name: str, blanks: dict[str, Tensor]) -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(converter_of[next(iter(patterns[name].values()))])
        for key, blank in blanks.items():
            converter.add_tensor(name, key, patterns[name][key], blank)
        made = converter.convert(name, model=model, config=model.config)
        made = made[0] if isinstance(made, tuple) else made  # as in the first releases of version 5
        return {key: item[0] if isinstance(item, list) else item for key, item in made.items()}

    failures: dict[str, CheckpointError] = {}
    for name, keys in patterns.items():
        inputs = {key: TensorType(stored[key], types[name].dtype) for key in keys}
        try:
            found |= trace(partial(convert, name), inputs)
        except Exception as error:
            kind = ShardLoadError if isinstance(error, NotImplementedError) else CheckpointError
            more = f" and {len(keys) - 1} more tensors" if len(keys) > 1 else ""
            failures[name] = kind(f"{name} cannot be made of {min(keys)}{more}: {_brief(error)}")
    return found, failures


def to_hub_format(model: Any, types: Mapping[str, TensorType]) -> dict[str, Lazy]:
    """What `save_pretrained` would write, made of the tensors in `types` and in their order.

    `types` has a tied tensor once, and global shapes, though the model may hold shards.
    """
    plain: dict[str, Lazy] = {name: Stored(name, type.shape) for name, type in types.items()}
    if not hasattr(model, "base_model_prefix"):
        return plain
    from transformers.core_model_loading import revert_weight_conversion

    names = _saved_names(model, types)

    def revert(blanks: dict[str, Tensor]) -> Mapping[str, Tensor]:
        return revert_weight_conversion(model, {saved: blanks[n] for n, saved in names.items()})

    def global_blank(name: str, tensor: Tensor) -> Tensor:
        if name not in types or not isinstance(tensor, nn.Parameter):
            return tensor
        blank = torch.empty(types[name].shape, dtype=types[name].dtype, device="meta")
        return nn.Parameter(blank, requires_grad=False)

    try:
        with standing_in(model, global_blank):  # some converters ask for a parameter's shape
            found = trace(revert, types)
    except Exception as error:
        warn(
            f"transformers cannot give the hub's layout of this model ({_brief(error)}), so the "
            "export has the names that the model has in memory."
        )
        return plain
    order = {name: position for position, name in enumerate(types)}
    return dict(
        sorted(
            found.items(), key=lambda item: sorted(map(order.__getitem__, item[1].stored_keys()))
        )
    )


def _saved_names(model: Any, types: Mapping[str, TensorType]) -> dict[str, str]:
    """Of a tied weight's names, transformers keeps the one that the others are tied to."""
    followers = getattr(model, "all_tied_weights_keys", None) or {}
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    aliases: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(id(parameter), []).append(name)
    kept = {
        own[0]: next((n for n in own if n not in followers), own[0]) for own in aliases.values()
    }
    return {name: kept.get(name, name) for name in types if name not in ignored}


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
