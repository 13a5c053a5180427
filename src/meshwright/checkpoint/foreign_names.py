"""Where the tensors of transformers' Llama and Qwen2 lie in Qwen 1's and PaddleNLP's files."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.layout.placement import Shape


class Place(NamedTuple):
    """A stored tensor, or some `rows` of it, counted after any transposition."""

    key: str
    rows: Tensor | None = None
    transposed: bool = False


_QWEN_NAMES = {
    "wte": "embed_tokens",
    "ln_f": "norm",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_attn": "self_attn.c_attn",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.up_proj",
    "mlp.w2": "mlp.gate_proj",
    "mlp.c_proj": "mlp.down_proj",
}
_QKV = ("q_proj", "k_proj", "v_proj")
_FUSED = {"c_attn": _QKV, "qkv_proj": _QKV, "gate_up_fused_proj": ("gate_proj", "up_proj")}


def foreign_places(stored: Mapping[str, Shape], config: Any) -> dict[str, Place] | None:
    """None unless the files are of one of these kinds, and the model is the one they map onto."""
    prefixes = {"llama": ("llama",), "qwen2": ("transformer", "qwen")}
    known = prefixes.get(getattr(config, "model_type", ""), ())
    prefix = next((p for p in known if any(key.startswith(f"{p}.") for key in stored)), None)
    if prefix is None:
        return None
    names = {key: _renamed(key, prefix) for key in stored}
    # Paddle stores linear weights transposed, but its names also survive in converted files.
    wanted = (config.hidden_size, config.intermediate_size)
    upright = any(stored[key] == wanted for key in stored if ".down_proj." in names[key])
    is_paddle = prefix != "transformer" and not (upright and wanted[0] != wanted[1])
    places = {}
    for key, name in names.items():
        transposed = is_paddle and len(stored[key]) == 2 and "embed_tokens" not in name
        fused = next((part for part in _FUSED if f".{part}." in name), None)
        if fused is None:
            places[name] = Place(key, None, transposed)
            continue
        parts = _rows_of_parts(fused, config)
        if sum(map(len, parts)) == stored[key][transposed]:
            found = [Place(key, rows, transposed) for rows in parts]
        else:  # Its own shape is then reported as the wrong one.
            found = [Place(key, None, transposed)] * len(parts)
        places |= {name.replace(fused, part): place for part, place in zip(_FUSED[fused], found)}
    return places


def _renamed(key: str, prefix: str) -> str:
    name = re.sub(rf"^{prefix}\.", "model.", key).replace("model.h.", "model.layers.")
    for old, new in _QWEN_NAMES.items():
        name = name.replace(f".{old}.", f".{new}.")
    return name


def _rows_of_parts(fused: str, config: Any) -> list[Tensor]:
    if fused == "gate_up_fused_proj":
        return list(torch.arange(2 * config.intermediate_size, device="cpu").chunk(2))
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    sizes = [heads * width, kv_heads * width, kv_heads * width]
    # Llama's lies by KV head: its queries, its key, its value. Qwen's has all queries first.
    groups = kv_heads if fused == "qkv_proj" else 1
    rows = torch.arange(sum(sizes), device="cpu").view(groups, -1)
    return [part.flatten() for part in rows.split([size // groups for size in sizes], dim=1)]
