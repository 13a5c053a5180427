"""A tiny transformers Llama, and two ways to mark it."""

import re

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw
from meshwright import Replicate, Shard

MEGATRON = {
    "model.embed_tokens": mw.RowWiseParallel(),
    r"model.layers.*.(q|k|v|gate|up)_proj": mw.ColWiseParallel(),
    r"model.layers.*.(o|down)_proj": mw.RowWiseParallel(),
    "lm_head": mw.ColWiseParallel(),
}


def llama(layers=2, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 44, "vocab_size": 67}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes, **heads, **options))


def batches(count, rows=5, length=7):
    """Ragged labels, and sizes that no mesh axis divides."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        ids = torch.randint(67, (rows, length), generator=generator)
        skipped = torch.rand(ids.shape, generator=generator) < 0.3
        yield {"input_ids": ids, "labels": ids.masked_fill(skipped, -100)}


def mark_llama(model, mesh):
    """Two stages of dp x tp, with the sequence split between the blocks."""
    stages = [mesh.get_mesh_with_dim("pp", stage) for stage in range(2)]

    def mark(name, module, _):
        stage = stages[bool(re.match(r"model\.(layers\.1|norm)|lm_head", name))]
        if re.fullmatch(r"model\.layers\.\d+", name):
            module.register_forward_pre_hook(
                lambda _, args: (mw.reshard(args[0], stage, [Shard(0), Shard(1)]), *args[1:])
            )
        elif isinstance(module, nn.Linear | nn.Embedding):
            dim = int(name.endswith(("o_proj", "down_proj")))
            module.weight = mw.shard_tensor(module.weight, stage, [Replicate(), Shard(dim)])
        elif name.endswith("layernorm"):  # the last norm is left to be replicated everywhere
            module.weight = mw.shard_tensor(module.weight, stage, [])

    return mw.shard_layer(model, mesh, mark), stages
