"""Builds a DiT or a LargeDiT from its config, with fresh weights or with saved ones."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from meshwright.errors import InputError
from meshwright.models.dit.config import DiTConfig, LargeDiTConfig
from meshwright.models.dit.dit import DiT
from meshwright.models.dit.large import LargeDiT
from meshwright.models.dit.layers import DiffusionTransformer
from meshwright.models.reading import as_input_error


def build_model(config: DiTConfig) -> DiffusionTransformer:
    """A new model. Built under `torch.device("meta")`, `distribute` initialises it in shards."""
    return LargeDiT(config) if isinstance(config, LargeDiTConfig) else DiT(config)


def load_weights(config: DiTConfig, folder: str | os.PathLike[str]) -> DiffusionTransformer:
    """A model with the weights that an export wrote to `folder`."""
    tensors: dict[str, Tensor] = {}
    for file in sorted(Path(folder).glob("*.safetensors")):
        with as_input_error(f"cannot read {file}", "Export the run again."):
            tensors |= load_file(file)
    return filled(config, tensors, folder)


def filled(
    config: DiTConfig, tensors: Mapping[str, Tensor], origin: str | os.PathLike[str]
) -> DiffusionTransformer:
    """A model that takes `tensors` over as its weights, so that they are held only once."""
    with torch.device("meta"):
        model = build_model(config)
    for name, wanted in model.state_dict().items():
        if name not in tensors or tensors[name].shape != wanted.shape:
            raise InputError(
                f"{origin} has no tensor {name} of shape {list(wanted.shape)}. Give the weights "
                "of this model."
            )
        if wanted.is_floating_point() and not tensors[name].is_floating_point():
            raise InputError(
                f"{name} in {origin} has the type {tensors[name].dtype}, as quantized weights do. "
                "Give the model's unquantized weights."
            )
    model.load_state_dict({name: tensors[name].float() for name in model.state_dict()}, assign=True)
    return model
