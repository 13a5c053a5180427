"""Tiny transformers models, and batches for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config(architecture, **changes))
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
