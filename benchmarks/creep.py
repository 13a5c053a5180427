"""Whether memory grows over 1,000 steps: a tiny Llama in each lane of `meshwright bench`.

    torchrun --nproc-per-node 2 benchmarks/creep.py [LANE ...]

It prints the growth of glibc's allocated bytes after step 100, on the rank where it is largest.
Torch's flight recorder is off: its ring of the last 2,000 collectives fills like a leak, and stops.
"""

import gc
import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw
from meshwright.bench.measuring import malloc_counter
from meshwright.bench.request import LANES

SIZES = {"hidden_size": 64, "intermediate_size": 176, "vocab_size": 256, "num_attention_heads": 4}
SETTLED, STEPS = 100, 1000


def batch():
    ids = torch.randint(SIZES["vocab_size"], (8, 16))
    return {"input_ids": ids, "labels": ids}


def growth(lane, mode):
    torch.manual_seed(0)
    axis, needs = LANES[lane]
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **SIZES))
    optimizer, mesh = torch.optim.AdamW(model.parameters()), mw.init_mesh(**{axis: 2})
    strategy = mw.Strategy(clip_grad_norm=1.0, **needs)
    run, seen = mw.distribute(model, optimizer, batch(), mesh, strategy=strategy, mode=mode), []
    for steps in SETTLED, STEPS - SETTLED:
        for _ in range(steps):
            run(batch())
        gc.collect()
        seen.append(malloc_counter()())
    most = torch.tensor(seen[1] - seen[0])
    torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
    if mesh.is_main:
        print(f"{lane}, {mode}: {int(most) / 2**10:+,.0f} KiB", flush=True)


os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
for mode in "static", "dynamic":
    for lane in sys.argv[1:] or LANES:
        growth(lane, mode)
