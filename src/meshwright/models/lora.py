"""Adds a LoRA adapter to a model through PEFT, and says what the adapter's tensors start as.

The adapter is put inside the model, which keeps its class and the paths of its modules.
"""

import hashlib
import math
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from meshwright.checkpoint.adapters import adapter_keys
from meshwright.errors import InputError, warn
from meshwright.ir.call import TensorType
from meshwright.models import patterns
from meshwright.models.adapter_folder import Adapter, import_peft
from meshwright.models.reading import as_input_error

NAME = "default"
PREFIX = "base_model.model."
"""Of the keys in an adapter's file."""
ALL_LINEAR = "all-linear"
_WRAPPERS = re.compile(rf"\.(base_layer|original_module|modules_to_save\.{NAME})(?=\.)")


@dataclass(frozen=True)
class NewAdapter:
    """What a user asks for. `targets` are patterns, and none is every linear layer but the head."""

    rank: int
    alpha: float
    dropout: float
    targets: Sequence[str]

    def for_model(self, model: nn.Module, frozen: Sequence[str]) -> Adapter:
        """A module that one of the patterns `frozen` matches gets no adapter."""
        found = (name for each in self.targets or [ALL_LINEAR] for name in targets_of(model, each))
        names = sorted({name for name in found if not patterns.matches_any(name, frozen)})
        if not names:
            raise InputError("freeze leaves no layer for LoRA to adapt. Freeze fewer modules.")
        has_experts = any(p.ndim == 3 and "expert" in n for n, p in model.named_parameters())
        if has_experts and not self.targets:
            warn(
                "the weights of the experts are fused, and no linear layers, so they stay frozen "
                "and get no adapter."
            )
        # PEFT takes a short name such as gate_proj for the fused weights of experts too.
        short = {name.rpartition(".")[2] for name in names}
        alike = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in short]
        options = {
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "lora_dropout": self.dropout,
            "target_modules": names if has_experts or len(alike) > len(names) else sorted(short),
            "fan_in_fan_out": any(isinstance(model.get_submodule(n), Conv1D) for n in names),
        }
        return Adapter(options, None, None)


def targets_of(model: Any, pattern: str) -> list[str]:
    """The modules that a pattern selects. It selects an embedding or the head only by its name."""
    head, modules = model.get_output_embeddings(), dict(model.named_modules())
    linear = [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not head
        and "Router" not in type(module).__name__  # It gives more than a product.
    ]
    if pattern == ALL_LINEAR:
        has_tower = getattr(model.config, "vision_config", None) is not None
        language = set((model.get_decoder() if has_tower else model).modules())
        return [name for name in linear if modules[name] in language]
    ends = [name for name, m in modules.items() if m is head or isinstance(m, nn.Embedding)]
    found = [name for name in linear if patterns.is_inside(name, pattern)]
    found += [
        name
        for name in ends
        if name.rpartition(".")[2] == pattern.rpartition(".")[2]
        and patterns.ends_with(name, pattern)
    ]
    if not found:
        raise patterns.unmatched("lora_targets", pattern, linear + ends, "linear layer")
    return found


def peft_config(adapter: Adapter, base: str | None = None) -> Any:
    return import_peft().LoraConfig(
        **adapter.options, task_type="CAUSAL_LM", base_model_name_or_path=base
    )


def add_adapter(model: Any, adapter: Adapter) -> None:
    """The rest of the model is frozen. `adapter_values` gives the values of the new tensors."""
    peft, remedy = import_peft(), "Give other lora_targets, or another adapter."
    with (
        as_input_error("PEFT cannot add the adapter", remedy),
        warnings.catch_warnings(action="ignore"),  # They are about merging and tying.
        torch.device(model.device),
    ):
        peft.inject_adapter_in_model(peft_config(adapter), model, NAME)
    if fused := model.peft_config[NAME].target_parameters:
        raise InputError(
            f"the adapter is for the experts' fused weights {', '.join(sorted(fused))}, which the "
            "command does not adapt. Train it from Python, in dynamic mode."
        )


def plain_name(name: str) -> str:
    """What a tensor was called before PEFT wrapped or copied its module."""
    return _WRAPPERS.sub("", name)


def first_names(model: nn.Module) -> dict[str, str]:
    """For each key of the state dict, the first key of its tensor. Tied ones have several."""
    first: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    return {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}


def file_keys(model: nn.Module) -> dict[str, str]:
    """The name in the model of each tensor that its adapter's file must have, by its key there."""
    types = {name: TensorType.of(tensor) for name, tensor in model.state_dict().items()}
    first = first_names(model)
    return {PREFIX + key: first[name] for key, name in adapter_keys(model, NAME, types).items()}


def adapter_values(
    model: nn.Module, file: Path | None, seed: int
) -> dict[str, Callable[[], Tensor]]:
    """The tensors that do not start as those of the plain model. Each is made when it is called."""
    keys, shapes = file_keys(model), {n: t.shape for n, t in model.state_dict().items()}
    if file is None:
        own = (name for name in keys.values() if ".lora_" in name)
        return {name: partial(_fresh, name, shapes[name], seed) for name in own}
    remedy = "Give the base that it was trained on with --base-model."
    with as_input_error(f"cannot read {file}", "Restore it from a copy."):
        content = safe_open(file, "pt")
    stored = {key: content.get_slice(key).get_shape() for key in content.keys()}  # noqa: SIM118
    for key in keys.keys() - stored.keys():
        raise InputError(f"the adapter {file} has no tensor {key}. {remedy}")
    # PEFT also saves the embeddings that an adapter is on, and loads them over the base's.
    keys = {PREFIX + key: name for key, name in first_names(model).items()} | keys
    for key, shape in stored.items():
        if key not in keys:
            raise InputError(f"the adapter {file} has {key}, and the model does not. {remedy}")
        if shape != list(shapes[keys[key]]):
            raise InputError(
                f"{key} has the shape {shape} in {file}, and {list(shapes[keys[key]])} in the "
                f"model. {remedy}"
            )
    return {keys[key]: partial(content.get_tensor, key) for key in stored}


def _fresh(name: str, shape: torch.Size, seed: int) -> Tensor:
    """PEFT's default initialisation, from a generator that the seed and the name alone decide."""
    key = hashlib.sha256(f"{seed} {name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(key[:7]))
    values = torch.zeros(shape, device="cpu")
    if ".lora_A." in name:
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        return values.uniform_(-bound, bound, generator=generator)
    if ".lora_embedding_B." in name:
        return values.normal_(generator=generator)
    return values + (".lora_magnitude_vector." in name)
