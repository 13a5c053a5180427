"""A Llama as a Paddle user trains it: marks, a pipeline schedule and ZeRO in a loop of one's own.

torchrun --nproc-per-node 8 examples/pipeline_llama.py
python -c "import meshwright as mw; mw.simulate(8, 'examples/pipeline_llama.py')"
"""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw

config = LlamaConfig(
    vocab_size=257,
    hidden_size=64,
    intermediate_size=176,
    num_hidden_layers=2,
    num_attention_heads=4,
)


class Part(nn.Module):
    """Some of the model's layers. The first part also embeds, and the last has the head."""

    def __init__(self, llama, index, count):
        super().__init__()
        body, each = llama.model, config.num_hidden_layers // count
        self.embed_tokens = body.embed_tokens if index == 0 else nn.Identity()
        self.layers = body.layers[index * each : (index + 1) * each]
        self.norm = body.norm if index == count - 1 else nn.Identity()
        self.lm_head = llama.lm_head if index == count - 1 else nn.Identity()
        self.rotary_emb = type(body.rotary_emb)(config)

    def forward(self, x):
        hidden = self.embed_tokens(x)
        angles = self.rotary_emb(hidden, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)
        return self.lm_head(self.norm(hidden))


def mark(name, module, mesh):
    """Megatron's layout. A weight is [out, in], so Paddle's Shard(1) is Shard(0) here."""
    if isinstance(module, nn.Linear | nn.Embedding):
        dim = 1 if name.endswith(("o_proj", "down_proj")) else 0
        module.weight = mw.shard_tensor(module.weight, mesh, [mw.Replicate(), mw.Shard(dim)])


def share_of_loss(logits, target):
    """Divided by the labels of the whole batch, so that the micro-batches' losses add up to it."""
    labels, count = target
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / count


mesh = mw.init_mesh(pp=2, dp=2, tp=2)
meshes = [mesh.get_mesh_with_dim("pp", index) for index in range(2)]

torch.manual_seed(0)
llama = LlamaForCausalLM(config)
parts = nn.ModuleList(mw.shard_layer(Part(llama, i, 2), meshes[i], mark) for i in range(2))
optimizer = mw.shard_optimizer(torch.optim.AdamW(parts.parameters(), lr=1e-2), mw.ShardingStage1())
stages = [mw.PipelineStage(part, index, 2) for index, part in enumerate(parts)]
schedule = mw.Schedule1F1B(stages, n_microbatches=2, loss_fn=share_of_loss, scale_grads=False)

tokens = torch.randint(257, (8, 17), generator=torch.Generator().manual_seed(1))
next_tokens = tokens[:, 1:].clone()
next_tokens[0, :9] = -100  # a prompt, which the loss leaves out
loader = mw.shard_dataloader([(tokens[:, :-1], next_tokens)] * 4, meshes, shard_dims="dp")

losses = []
for inputs, labels in loader():
    optimizer.zero_grad()
    loss = schedule.step(inputs, target=(labels, (labels != -100).sum()))
    mw.clip_grad_norm_(parts.parameters(), 1.0)
    optimizer.step()
    losses.append(loss.item())  # on every rank
    if mesh.is_main:
        print(f"loss {losses[-1]:.4f}")
