"""Run the command as a user does, and train the same model in plain PyTorch to compare."""

import json
import math
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from support import forks
from transformers import AutoModelForCausalLM, AutoTokenizer

from meshwright.data.samples import Sampler, split_samples, spread
from meshwright.data.text.demo import demo_documents

MESHWRIGHT = [sys.executable, "-m", "meshwright"]
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
    *("-m", "meshwright"),
]


def environment(online=False, gpus=""):
    """`gpus` are the CUDA devices that the command sees."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    offline = {} if online else {"HF_HUB_OFFLINE": "1"}
    threads = {} if online else {"OMP_NUM_THREADS": "1"}  # more would spin, on tiny tensors
    return {
        **os.environ,
        **offline,
        **threads,
        "CUDA_VISIBLE_DEVICES": gpus,
        "GLOO_SOCKET_IFNAME": loopback,
    }


def run(*arguments, program=MESHWRIGHT, online=False, cwd=None, gpus="", fresh=False):
    """The command and its ranks are forks that have their imports done, unless it is `fresh`."""
    command = [*program, *map(str, arguments)]
    options = {"env": environment(online, gpus), "cwd": cwd, "timeout": 1800}
    start = partial(subprocess.run, command, capture_output=True, text=True, **options)
    return start() if fresh or gpus or program != MESHWRIGHT else forks.call(start)


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


class PlainRun:
    """The run of `arguments` on the demo text, on one device and with no meshwright in the loop."""

    def __init__(self, model, *, steps, batch_size, seq_len, lr, clip=None):
        self.arguments = [
            *("--model", model, "--steps", steps, "--batch-size", batch_size),
            *("--seq-len", seq_len, "--lr", lr, "--seed", 7, "--set", f"eval_tokens={3 * seq_len}"),
            *(("--clip-grad-norm", clip) if clip else ()),
        ]
        tokenizer = AutoTokenizer.from_pretrained(model)
        documents = tokenizer(list(demo_documents()), add_special_tokens=False)["input_ids"]
        tokens = torch.tensor([i for ids in documents for i in [*ids, tokenizer.eos_token_id]])
        train, kept = split_samples(tokens.numpy(), seq_len, (0.95, 0.05))
        sampler = Sampler(train, batch_size, seed=7)
        held_out = torch.tensor(spread(kept, 3))

        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
        optimizer = torch.optim.AdamW(network.parameters(), lr=lr)
        self.model = network
        self.lr, self.losses, self.norms = lr, [], []
        self.held_out = [network(input_ids=held_out, labels=held_out).loss.item()]
        for step in range(1, steps + 1):
            ids = torch.tensor(sampler.batch(step))
            loss = network(input_ids=ids, labels=ids).loss
            loss.backward()
            gradients = [parameter.grad for parameter in network.parameters()]
            # In fp32, the norm of a large embedding's gradient is itself off by more than 1e-4.
            norm = math.hypot(*(gradient.double().norm().item() for gradient in gradients))
            if clip:
                torch.nn.utils.clip_grads_with_norm_(network.parameters(), clip, torch.tensor(norm))
            optimizer.step()
            optimizer.zero_grad()
            self.losses.append(loss.item())
            self.norms.append(norm)
        self.held_out.append(network(input_ids=held_out, labels=held_out).loss.item())

    def assert_same(self, result, folder):
        assert result.returncode == 0, result.stderr
        metrics = read_metrics(folder)
        steps = [(line["step"], line["lr"]) for line in metrics]
        assert steps == [(step + 1, self.lr) for step in range(len(self.losses))]
        assert [line["loss"] for line in metrics] == pytest.approx(self.losses, rel=1e-4)
        assert [line["grad_norm"] for line in metrics] == pytest.approx(self.norms, rel=1e-4)
        lines = [line for line in result.stdout.splitlines() if line.startswith("held-out")]
        held_out = [float(line.split(": ")[1].split()[0]) for line in lines]
        assert held_out == pytest.approx(self.held_out, rel=1e-4)
