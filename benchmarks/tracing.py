"""What it costs to run a static step's Python in every call, with all the other checks of a call.

    python benchmarks/tracing.py
    torchrun --nproc-per-node 2 benchmarks/tracing.py [LANE ...]

On one process it sets the checks beside plain PyTorch's forward and backward pass, on a Llama of 32
layers whose tensors are too small to matter. On several it gives their share of a step, for the
Llama of `meshwright bench` in bf16. Times are medians.
"""

import os
import sys
import time
from statistics import median

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw
from meshwright.bench.request import LANES

SETTLING, STEPS = 4, 30


def llama(layers, width, inner, heads, vocabulary, shape):
    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        vocab_size=vocabulary,
        use_cache=False,
    )
    ids = torch.randint(vocabulary, shape)
    return LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def timed(function, seconds):
    def call(*args):
        start = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - start)
        return result

    return call


def timed_run(model, batch, mesh, strategy):
    """What takes a step, and the seconds of each step's checks."""
    run = mw.distribute(
        model, torch.optim.AdamW(model.parameters()), batch, mesh, strategy=strategy
    )
    run._agreement = timed(run._agreement, seconds := [])
    return run, seconds


def against_plain_pytorch(layers=32):
    torch.set_num_threads(1)
    (model, batch), (plain, _) = (llama(layers, 16, 16, 2, 32, (2, 4)) for _ in range(2))
    run, ours = timed_run(model, batch, mw.init_mesh(), mw.Strategy(compile=False))
    passes = timed(lambda: plain(**batch).loss.backward(), theirs := [])
    for _ in range(SETTLING + STEPS):
        run(batch)
        plain.zero_grad()
        passes()
    ours, theirs = (median(each[SETTLING:]) * 1e3 / layers for each in (ours, theirs))
    print(f"ms a layer: checks {ours:.2f}, plain passes {theirs:.2f}, ratio {ours / theirs:.2f}")


def share_of_a_step(lane):
    axis, needs = LANES[lane]
    mesh, strategy = mw.init_mesh(**{axis: -1}), mw.Strategy(precision="bf16", **needs)
    model, batch = llama(4, 512, 1408, 8, 4096, (8, 128))
    run, checks = timed_run(model, batch, mesh, strategy)
    step = timed(run, steps := [])
    for _ in range(SETTLING + STEPS):
        step(batch)
    checks, steps = (median(each[SETTLING:]) * 1e3 for each in (checks, steps))
    if mesh.is_main:
        print(f"{lane}: checks {checks:.1f} ms of {steps:.0f}, {checks / steps:.1%}", flush=True)


if "WORLD_SIZE" in os.environ:
    for lane in sys.argv[1:] or LANES:
        share_of_a_step(lane)
else:
    against_plain_pytorch()
