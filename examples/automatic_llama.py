"""The Llama of marked_llama.py with no marks, in both modes: the planner finds the layout.

torchrun --nproc-per-node 4 examples/automatic_llama.py [--no-compile]
"""

import sys

import torch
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
tokens = torch.randint(257, (4, 16), generator=torch.Generator().manual_seed(1))
batch = {"input_ids": tokens, "labels": tokens}


def train(mode):
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    strategy = mw.Strategy(compile="--no-compile" not in sys.argv)
    run = mw.distribute(model, optimizer, batch, mesh, strategy=strategy, mode=mode)
    return run, [run(batch).item() for _ in range(5)]


_, dynamic = train("dynamic")
run, static = train("static")

if mesh.is_main:
    print(run.plan)
    print("dynamic", dynamic)
    print("static ", static)
