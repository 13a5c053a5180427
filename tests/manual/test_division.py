"""The manual run divides the work and the weights, and communicates no more than Megatron."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
from support.diffusion import TINY, latent_batch, tiny_dit
from support.zoo import tiny_model, token_batch
from torch.distributed.tensor import DTensor

from meshwright._torch import FakeTensor, TorchDispatchMode
from meshwright.manual.run import ManualRun
from meshwright.models.causal_lm import next_token_loss
from meshwright.models.dit.loss import diffusion_forward, diffusion_loss
from meshwright.strategy import Strategy


class Tally(TorchDispatchMode):
    """Of the operations on plain tensors: calls by name, and the size of products and attention."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = func.overloadpacket.__name__
        if FakeTensor not in types:
            self.counts[name] += 1
            if name in ("mm", "addmm"):
                self.counts["products"] += args[-2].numel() * args[-1].shape[1]
            elif name == "_scaled_dot_product_flash_attention_for_cpu":
                self.counts["attention"] += args[0].numel()
        return func(*args, **(kwargs or {}))


def build(kind):
    if kind in TINY:
        return tiny_dit(kind), latent_batch()
    return tiny_model(kind, vocab_size=64), token_batch(8, vocabulary=64)


def on_one_device(kind):
    model, batch = build(kind)
    with Tally() as tally:
        if kind in TINY:
            diffusion_loss(diffusion_forward(model, batch), batch)["loss"].backward()
        else:
            next_token_loss(model, batch).backward()
    tally.counts["bytes"] = sum(p.nbytes for p in model.parameters())
    return tally.counts


def on_rank(kind, sizes, **options):
    def sgd(module):
        return torch.optim.SGD(module.parameters(), lr=0.1)

    model, batch = build(kind)
    run = ManualRun(model, sgd, batch, sizes, Strategy(compile=False, **options), "cpu")
    with Tally() as tally:
        run(batch)
    held = [p for group in run.optimizer.param_groups for p in group["params"]]
    own = [p.to_local() if isinstance(p, DTensor) else p for p in held]
    tally.counts["bytes"] = sum(p.untyped_storage().nbytes() for p in own)
    return tally.counts


@pytest.mark.parametrize(
    ("kind", "axis", "options", "weights"),
    [
        ("llama", "dp", {}, 1),
        ("llama", "dp", {"sharding_stage": 3}, 0.5),
        ("llama", "tp", {}, 0.51),
        ("llama", "pp", {"micro_batches": 4}, 0.51),
        ("DiT", "tp", {}, 0.65),  # the embedders and the last layer stay whole
        ("LargeDiT", "tp", {}, 0.65),
    ],
)
def test_each_rank_does_half(workers, kind, axis, options, weights):
    whole = on_one_device(kind)
    for own in workers(2).run(on_rank, kind, {axis: 2}, **options):
        assert own["attention"] == whole["attention"] / 2 > 0
        assert 0.45 < own["products"] / whole["products"] < 0.55
        assert own["bytes"] <= weights * whole["bytes"]


def test_tensor_parallelism_reduces_four_times_a_layer(workers):
    for own in workers(2).run(on_rank, "llama", {"tp": 2}):
        layers, embedding, head, loss = 2, 1, 1, 3
        assert own["all_reduce"] == 4 * layers + embedding + head + loss
        assert not own["all_gather_into_tensor"]


def test_sequence_parallelism_scatters_and_gathers(workers):
    for own in workers(2).run(on_rank, "llama", {"tp": 2}, sequence_parallel=True):
        assert own["reduce_scatter_tensor"] == own["all_gather_into_tensor"] == 4 * 2 + 2


def test_recomputation_repeats_what_it_says(workers):
    none, selective, full = (
        workers(2).run(on_rank, "llama", {"tp": 2}, recompute=recompute)[0]
        for recompute in ("none", "selective", "full")
    )
    assert none["products"] == selective["products"] < full["products"]
    assert 2 * none["silu"] == selective["silu"] == full["silu"]


@pytest.mark.slow
def test_it_uses_none_of_our_parallelism():
    code = "import sys, meshwright.manual.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("meshwright.")}
    assert ours <= {"manual", "models", "strategy", "errors", "_torch"}
