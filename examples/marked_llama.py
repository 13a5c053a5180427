"""An unmodified transformers Llama, marked through `shard_layer`, in both modes.

torchrun --nproc-per-node 4 examples/marked_llama.py [--no-compile]
"""

import sys

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw

mesh = mw.init_mesh(dp=2, tp=2)
config = LlamaConfig(
    vocab_size=257,
    hidden_size=64,
    intermediate_size=176,
    num_hidden_layers=2,
    num_attention_heads=4,
)


def mark(name, module, mesh):
    """Megatron's layout. A weight is [out, in], so Shard(0) splits the output features."""
    if name.endswith(("o_proj", "down_proj")):
        module.weight = mw.shard_tensor(module.weight, mesh, [mw.Replicate(), mw.Shard(1)])
    elif name.endswith(("_proj", "embed_tokens", "lm_head")):
        module.weight = mw.shard_tensor(module.weight, mesh, [mw.Replicate(), mw.Shard(0)])


def build():
    torch.manual_seed(0)
    model = mw.shard_layer(LlamaForCausalLM(config), mesh, mark)
    return model, mw.shard_optimizer(torch.optim.AdamW(model.parameters(), lr=1e-2))


def next_token_loss(output, labels):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


tokens = torch.randint(257, (4, 16), generator=torch.Generator().manual_seed(1))
loader = mw.shard_dataloader([(tokens, tokens)] * 5, mesh, shard_dims="dp")

model, optimizer = build()
dynamic = []
for inputs, labels in loader:
    optimizer.zero_grad()
    loss = next_token_loss(model(inputs), labels)
    loss.backward()
    optimizer.step()
    dynamic.append(loss.item())

model, optimizer = build()
strategy = mw.Strategy(compile="--no-compile" not in sys.argv)
run = mw.to_static(model, loader, next_token_loss, optimizer, strategy)
static = [run(inputs, labels).item() for inputs, labels in loader]

if mesh.is_main:
    print("dynamic", dynamic)
    print("static ", static)
