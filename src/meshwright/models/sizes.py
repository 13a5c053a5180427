"""The built-in configs, such as `llama2-7b`, which need no download. This does not load torch."""

from typing import Any, NamedTuple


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


def _qwen(layers: int, hidden: int, mlp: int, length: int, **changes: Any) -> dict[str, Any]:
    return {
        "model_type": "qwen",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": 2 * mlp,
        "num_attention_heads": hidden // 128,
        "vocab_size": 152064,
        "max_position_embeddings": length,
        **changes,
    }


SIZES = {
    "llama-7b": _llama(32, 4096, 11008, 32, rms_norm_eps=1e-6, max_position_embeddings=2048),
    "llama2-7b": _llama(32, 4096, 11008, 32),
    "llama2-13b": _llama(40, 5120, 13824, 40),
    "llama2-70b": _llama(80, 8192, 28672, 8),
    "qwen-7b": _qwen(32, 4096, 11008, 8192, vocab_size=151936),
    "qwen-14b": _qwen(40, 5120, 13696, 2048),
    "qwen-72b": _qwen(80, 8192, 24576, 32768, rotary_emb_base=1_000_000),
}
"""For each name, the content of its config.json."""


class Size(NamedTuple):
    """`hub_name` is the repository of its trained weights, if there is one."""

    config: dict[str, Any]
    hub_name: str | None


_PUBLISHED = {
    "llama-7b": ("facebook/llama-7b", None),
    **{
        f"llama2-{n}b": (f"meta-llama/Llama-2-{n}b", f"meta-llama/Llama-2-{n}b-hf")
        for n in (7, 13, 70)
    },
    **{f"qwen-{n}b": (f"qwen/qwen-{n}b", f"Qwen/Qwen-{n}B") for n in (7, 14, 72)},
}
"""The names in PaddleNLP's configs, and on the hub."""


def find_size(name: str) -> Size | None:
    for own, (paddle, hub) in _PUBLISHED.items():
        if name.lower() in (own, paddle.lower(), (hub or own).lower()):
            return Size(SIZES[own], hub)
    return None
