"""Exports the LoRA or other adapter of a PEFT model, as the folder that PEFT opens."""

import copy
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint.export import save_tensors
from meshwright.comm.transport import Transport
from meshwright.errors import CheckpointError
from meshwright.files import explaining_write_errors, replacing
from meshwright.ir.call import TensorType

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def is_adapted(model: nn.Module) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def adapter_keys(model: Any, adapter: str, types: Mapping[str, TensorType]) -> dict[str, str]:
    """PEFT's key for each tensor in `types` that belongs to the adapter, with its name.

    A key whose tensor PEFT has computed, and not just picked, has an empty name.
    """
    from peft import get_peft_model_state_dict

    blanks = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in types.items()}
    name_of = {id(blank): name for name, blank in blanks.items()}
    picked = get_peft_model_state_dict(model, blanks, adapter, save_embedding_layers=False)
    return {key: name_of.get(id(blank), "") for key, blank in picked.items()}


def write_adapter(folder: Path, config: Any, tensors: dict[str, Tensor]) -> None:
    config = copy.copy(config)
    config.inference_mode = True
    config.save_pretrained(str(folder))
    with replacing(folder / ADAPTER_WEIGHTS) as partial:
        save_tensors(tensors, partial)


def export_adapter(
    folder: Path,
    model: Any,
    types: Mapping[str, TensorType],
    trained: Collection[str],
    whole: Callable[[str], Tensor],
    transport: Transport,
) -> None:
    """Every rank calls this. The frozen weights are neither gathered nor written."""
    adapter = model.active_adapter
    with transport.failing_together(), explaining_write_errors(folder):
        names = adapter_keys(model, adapter, types)
        if lost := sorted({*trained} - {*names.values()}) + [k for k in names if not names[k]]:
            raise CheckpointError(
                f'{lost[0]} cannot be exported as part of the adapter "{adapter}". Save the model '
                "inside `with run.gathered() as model:`."
            )
        for taken in () if transport.rank else folder.glob("adapter_*"):
            raise CheckpointError(f"{taken} exists already. Export to another folder.")
    tensors = {key: whole(name).cpu() for key, name in names.items()}
    with transport.failing_together(), explaining_write_errors(folder):
        if not transport.rank:
            write_adapter(folder, model.peft_config[adapter], tensors)
