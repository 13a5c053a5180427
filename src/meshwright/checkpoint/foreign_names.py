"""Finds the tensors of transformers' Llama and Qwen2 in the files of Qwen 1 and of PaddleNLP."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshwright.checkpoint.lazy import Indices, Lazy, Permuted, Selected, Stored
from meshwright.layout.placement import Shape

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


def from_foreign_format(stored: Mapping[str, Shape], config: Any) -> dict[str, Lazy] | None:
    """The model's tensors by name, or None unless the files are of such a kind and suit it."""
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
    found: dict[str, Lazy] = {}
    for key, name in names.items():
        tensor: Lazy = Stored(key, stored[key])
        if is_paddle and len(stored[key]) == 2 and "embed_tokens" not in name:
            tensor = Permuted(tensor, (1, 0))
        if (fused := next((part for part in _FUSED if f".{part}." in name), None)) is None:
            found[name] = tensor
            continue
        parts = _rows_of_parts(fused, config)
        fits = sum(map(len, parts)) == tensor.shape[0]  # If not, its own shape is reported.
        for part, rows in zip(_FUSED[fused], parts):
            found[name.replace(fused, part)] = Selected(tensor, 0, rows) if fits else tensor
    return found


def _renamed(key: str, prefix: str) -> str:
    name = re.sub(rf"^{prefix}\.", "model.", key).replace("model.h.", "model.layers.")
    for old, new in _QWEN_NAMES.items():
        name = name.replace(f".{old}.", f".{new}.")
    return name


def _rows_of_parts(fused: str, config: Any) -> list[Indices]:
    if fused == "gate_up_fused_proj":
        return np.split(np.arange(2 * config.intermediate_size), 2)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    sizes = [heads * width, kv_heads * width, kv_heads * width]
    # Llama's lies by KV head: its queries, its key, its value. Qwen's has all queries first.
    groups = kv_heads if fused == "qkv_proj" else 1
    rows = np.arange(sum(sizes)).reshape(groups, -1)
    return [part.flatten() for part in np.split(rows, np.cumsum(sizes[:2]) // groups, axis=1)]
