"""Translates a config of Qwen 1 to transformers' Qwen2, which computes the same function."""

from collections.abc import Mapping
from typing import Any

from meshwright.errors import UnsupportedError

_FIRST_RELEASE = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "ffn_hidden_size": "intermediate_size",
}
_END_OF_TEXT = 151643


def as_qwen2(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    own = {_FIRST_RELEASE.get(key, key): item for key, item in config.items() if item is not None}
    hidden, heads = own.get("hidden_size", 4096), own.get("num_attention_heads", 32)
    needed = {
        "rotary_pct": 1.0,
        "no_bias": True,
        "scale_attn_weights": True,
        "emb_dropout_prob": 0,
        "kv_channels": hidden // heads,
    }
    for key, value in needed.items():
        if own.get(key, value) != value:
            raise UnsupportedError(
                f"{name} has {key} = {own[key]!r}, and Qwen2 can stand for it only with {value!r}. "
                "Correct its config.json."
            )
    vocabulary = own.get("vocab_size", 151936)
    return {
        "model_type": "qwen2",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "num_hidden_layers": own.get("num_hidden_layers", 32),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "intermediate_size": mlp_width(own.get("intermediate_size", 22016)),
        "rms_norm_eps": own.get("layer_norm_epsilon", 1e-6),
        "rope_theta": float(own.get("rotary_emb_base", 10000)),
        "max_position_embeddings": own.get("max_position_embeddings", 8192),
        "initializer_range": own.get("initializer_range", 0.02),
        "tie_word_embeddings": own.get("tie_word_embeddings", False),
        "attention_dropout": float(own.get("attn_dropout_prob", 0)),
        "eos_token_id": _END_OF_TEXT if vocabulary > _END_OF_TEXT else None,
        "hidden_act": "silu",
        "use_sliding_window": False,
        **{key: own[key] for key in own.keys() & {"quantization_config"}},
    }


def mlp_width(intermediate_size: int) -> int:
    """Qwen 1 counts the gate and the up projection together."""
    return intermediate_size // 2
