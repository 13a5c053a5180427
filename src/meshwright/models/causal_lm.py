"""Builds transformers' causal language models, unmodified and in fp32, and computes their loss."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from meshwright.checkpoint.pretrained import check_not_quantized
from meshwright.errors import InputError
from meshwright.models.reading import as_input_error
from meshwright.models.source import ModelSource


def load_model(source: ModelSource, dtype: torch.dtype = torch.float32) -> nn.Module:
    """The model on the CPU. Fresh weights are drawn from torch's global generator."""
    return (_pretrained(source, dtype) if source.has_weights else _fresh(source, dtype)).train()


def model_of(source: ModelSource, tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> Any:
    """The model on the CPU, with these tensors for its state dict. A tied one is given once."""
    with torch.device("meta"):
        kind: Any = type(_fresh(source))
    model, report = kind.from_pretrained(
        None, config=source.config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    for name in sorted(report["missing_keys"]):
        raise InputError(f"transformers did not take the checkpoint's {name}. Give its export.")
    return model


def meta_model(source: ModelSource) -> nn.Module:
    """The model with shapes and no storage. No weights are read or downloaded."""
    with torch.device("meta"):
        model: Any = _fresh(source)
    model.tie_weights()  # On the meta device, the first releases of version 5 leave that out.
    return model.train()


def as_batch(rows: torch.Tensor, seq_len: int) -> dict[str, torch.Tensor]:
    """Rows with a token more than `seq_len` have a target for every position."""
    if rows.shape[1] == seq_len:
        return {"input_ids": rows, "labels": rows}
    return {"input_ids": rows[:, :-1].contiguous(), "targets": rows[:, 1:].contiguous()}


def next_token_loss(model: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The model shifts `labels` itself. `targets` are shifted already."""
    if "labels" in batch:
        return model(**batch).loss
    loss, balance = token_losses(model, batch, "mean")
    return loss if balance is None else loss + balance


def token_losses(
    model: Any, batch: Mapping[str, torch.Tensor], reduction: str
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The cross-entropy of the batch's `targets`, and the experts' balance loss if it is on.

    The batch's other tensors are the model's inputs.
    """
    inputs = dict(batch)
    targets = inputs.pop("targets")
    output = model(**inputs, use_cache=False)
    logits = output.logits.flatten(0, 1).float()
    losses = F.cross_entropy(logits, targets.flatten(), reduction=reduction)
    if (balance := getattr(output, "aux_loss", None)) is not None:
        balance = model.config.get_text_config().router_aux_loss_coef * balance
    return losses, balance


def auto_class(source: ModelSource) -> Any:
    return AutoModelForImageTextToText if source.sees_images else AutoModelForCausalLM


def _fresh(source: ModelSource, dtype: torch.dtype = torch.float32) -> nn.Module:
    with as_input_error(f"cannot build the model {source.name}", "Correct its config.json."):
        return auto_class(source).from_config(source.config, dtype=dtype, trust_remote_code=False)


def _pretrained(source: ModelSource, dtype: torch.dtype) -> nn.Module:
    assert source.weights is not None
    remedy = "Give whole safetensors weights, or a folder with config.json alone for fresh ones."
    with as_input_error(f"cannot load the weights of {source.name}", remedy):
        loaded: Any = auto_class(source).from_pretrained(
            source.weights,
            config=source.config,
            dtype=dtype,
            trust_remote_code=False,
            weights_only=True,
            # transformers would fill these at random, or raise without their names.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, report = loaded
    check_not_quantized(source.weights, model)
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
