"""Causal language models of transformers, unmodified, in fp32 and in training mode."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from meshwright.errors import InputError
from meshwright.models.reading import as_input_error
from meshwright.models.source import ModelSource


def load_model(source: ModelSource) -> nn.Module:
    """The model on the CPU. Fresh weights are drawn from torch's global generator."""
    return (_pretrained(source) if source.has_weights else _fresh(source)).train()


def meta_model(source: ModelSource) -> nn.Module:
    """The model with shapes and no storage. No weights are read or downloaded."""
    with torch.device("meta"):
        return _fresh(source).train()


def count_parameters(model: nn.Module) -> int:
    """The number of weights, with tied ones counted once."""
    return sum(parameter.numel() for parameter in model.parameters())


def as_batch(ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """The arguments that make the model return its next-token loss. It shifts the labels itself."""
    return {"input_ids": ids, "labels": ids}


def _fresh(source: ModelSource) -> nn.Module:
    with as_input_error(f"cannot build the model {source.name}", "Correct its config.json."):
        return AutoModelForCausalLM.from_config(
            source.config, dtype=torch.float32, trust_remote_code=False
        )


def _pretrained(source: ModelSource) -> nn.Module:
    assert source.location is not None
    remedy = "Give whole safetensors weights, or a folder with config.json alone for fresh ones."
    with as_input_error(f"cannot load the weights of {source.name}", remedy):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source.location,
            config=source.config,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            # transformers would fill these at random, or raise without their names.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, report = loaded
    faults = [f"{name} is missing" for name in sorted(report["missing_keys"])] + [
        f"{name} has shape {list(found)}, not {list(wanted)}"
        for name, found, wanted in sorted(report["mismatched_keys"])
    ]
    if faults:
        more = f", and {len(faults) - 1} more tensors are wrong" if len(faults) > 1 else ""
        raise InputError(
            f"the weights of {source.name} do not fit its config.json: {faults[0]}{more}. {remedy}"
        )
    return model
