"""Well-known architectures by name. They need no download, and start from fresh weights."""

from typing import Any


def _llama(layers: int, hidden: int, mlp: int, kv_heads: int, **changes: Any) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": kv_heads,
        "vocab_size": 32000,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        **changes,
    }


SIZES = {
    "llama-7b": _llama(32, 4096, 11008, 32, rms_norm_eps=1e-6, max_position_embeddings=2048),
    "llama2-7b": _llama(32, 4096, 11008, 32),
    "llama2-13b": _llama(40, 5120, 13824, 40),
    "llama2-70b": _llama(80, 8192, 28672, 8),
}
"""For each name, the arguments of `AutoConfig.for_model`."""
