"""A narrow copy of any transformers config: the same layers, with a few thousandths of the weights.

It stands in for a large model where only the behaviour of its architecture matters.
"""

from collections.abc import Mapping
from typing import Any

VOCABULARY = 257
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    176: "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "d_inner d_ff dff dim_ff intermediate_size_mlp dense_intermediate_size feed_forward_size "
    "prefix_dense_intermediate_size first_dense_intermediate_size",
    128: "mamba_d_ssm",
    64: "hidden_size n_embd d_model word_embed_proj_dim emb_dim embed_dim embedding_size "
    "embedding_dim n_embed attention_hidden_size lru_width input_embedding_size "
    "output_embedding_size hidden_size_global",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size",
    16: "head_dim q_lora_rank kv_lora_rank v_head_dim d_head dim_head kv_channels global_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim "
    "hidden_size_per_layer_input attention_head_size qk_head_dim swa_head_dim linear_head_dim",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim num_experts num_local_experts "
    "n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size",
    4: "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads "
    "attention_heads num_heads index_n_heads num_decoder_attention_heads "
    "num_encoder_attention_heads linear_num_key_heads linear_num_value_heads zero_expert_num "
    "swa_num_attention_heads linear_num_heads",
    2: "num_key_value_heads n_group num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts "
    "swa_num_key_value_heads eos_token_id",
    1: "topk_group n_groups mamba_n_groups n_shared_experts bos_token_id",
    0: "pad_token_id",
}
NARROW = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_WHEN_NONE = ("num_key_value_heads", "head_dim", "n_inner", "intermediate_size", "ffn_hidden_size")


def narrow_sizes(values: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to one config, as `to_dict` gives it, but not to the configs inside it."""
    found: dict[str, Any] = {
        key: size
        for key, size in NARROW.items()
        if key in values
        and (values[key] is not None or key in _WHEN_NONE or "exp" in key or "token" in key)
    }
    if "qk_rope_head_dim" in values:  # Latent attention has as many KV heads as heads.
        found |= {k: v for k, v in {"num_key_value_heads": 4, "head_dim": 8}.items() if k in values}
    return found
