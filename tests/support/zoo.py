"""Tiny transformers models, and batches for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from meshwright.models.narrowing import narrow_sizes

ARCHITECTURES = (
    *(
        "llama",
        "qwen2",
        "qwen3",
        "mistral",
        "gemma",
        "gemma2",
        "gemma3_text",
        "phi",
        "phi3",
        "gpt2",
    ),
    *("gpt_neox", "gptj", "opt", "bloom", "falcon", "olmo2", "granite", "starcoder2", "stablelm"),
    *("cohere", "glm4", "smollm3", "gpt_bigcode", "mpt"),
)
VOCABULARY = 257

_SMALL = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"), 64),
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"), 176),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads"), 4),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), 64),
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rotary_dim": 8,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_config(architecture, **changes):
    defaults = AutoConfig.for_model(architecture).to_dict()
    options = {key: size for key, size in _SMALL.items() if key in defaults}
    options |= {
        key: 0.0
        for key, value in defaults.items()
        if ("dropout" in key or "pdrop" in key) and isinstance(value, float)
    }
    return AutoConfig.for_model(architecture, **options | changes)


def tiny_model(architecture="llama", seed=0, **changes):
    """In train mode, without dropout, and with no parameter left at a constant."""
    return built(tiny_config(architecture, **changes), seed)


def tiny_gpt_oss(**changes):
    """It has attention sinks, and a window in its first layer."""
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 16}
    return tiny_model("gpt_oss", sliding_window=7, use_cache=False, **sizes | changes)


_DEPTHS = {
    2: "decoder_layers encoder_layers num_layers num_decoder_layers num_encoder_layers "
    "attn_layer_period",
    1: "first_k_dense_replace num_dense_layers attn_layer_offset",
    0: "num_kv_shared_layers",
}
_GENERIC = _SMALL | {key: size for size, keys in _DEPTHS.items() for key in keys.split()}
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def shrunk(values):
    """A list with an entry for each layer keeps its first two kinds."""
    layers = next((values[key] for key in _LAYERS if key in values), None)
    found = {key: size for key, size in _GENERIC.items() if key in values}
    found = {k: n for k, n in found.items() if values[k] is not None or k in _SMALL}
    found |= narrow_sizes(values)
    for key, value in values.items():
        if key == "per_layer_config":
            found[key] = None
        elif isinstance(value, dict) and key.endswith("config"):
            found[key] = value | shrunk(value)
        elif isinstance(value, list) and len(value) == layers and "token" not in key:
            found[key] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif isinstance(value, float) and any(w in key for w in ("drop", "jitter", "noise")):
            found[key] = 0.0
    found |= {"use_cache": False} if "use_cache" in values else {}
    return found


def shrunk_model(architecture):
    """Of any architecture, by keys that many share."""
    changes = shrunk(AutoConfig.for_model(architecture).to_dict())
    return built(AutoConfig.for_model(architecture, **changes), 0)


def built(config, seed, auto=AutoModelForCausalLM):
    torch.manual_seed(seed)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.is_meta:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.train()


def token_batch(rows=4, length=12, seed=0, padded=False, ragged=False, vocabulary=VOCABULARY):
    """`padded` rows end early, with an attention mask. `ragged` rows only count fewer labels."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, vocabulary, (rows, length), generator=generator)
    ids[0, 1] = vocabulary - 1
    batch = {"input_ids": ids, "labels": ids.clone()}
    if padded or ragged:
        lengths = torch.randint(2, length, (rows, 1), generator=generator)
        lengths[0] = length - 1
        kept = torch.arange(length) < lengths
        batch["labels"][~kept] = -100
        if padded:
            batch["attention_mask"] = kept.long()
    return batch
