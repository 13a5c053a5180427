"""Right runs, over models, seeds, meshes, strategies and precisions, are all called the same."""

import random

import pytest
import torch
from support.diffusion import DIFFUSION, latent_batch, tiny_dit
from support.zoo import tiny_model, token_batch

import meshwright as mw

MESHES = (
    *({"dp": 2}, {"tp": 2}, {"pp": 2}, {"dp": 3}, {"tp": 4}),
    *({"dp": 2, "tp": 2}, {"tp": 2, "pp": 2}, {"dp": 2, "pp": 2}),
)
MODELS = ("llama", "qwen2", "gpt2", "opt", "gemma2", "phi3", "DiT", "LargeDiT")
OPTIMIZERS = (
    lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3),
    lambda model: torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.1),
    lambda model: torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.sweep] * (seed > 0)) for seed in range(50)]
)
def test_a_right_run_raises_no_alarm(seed, record_property):
    assert_no_alarm(seed, ("fp32", "bf16", "fp32", "bf16", "fp16")[seed % 5], record_property)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:on CPUs, the copies")
@pytest.mark.parametrize("seed", range(8))
def test_nor_does_one_in_fp8_that_offloads(seed, record_property):
    assert_no_alarm(seed, "fp8", record_property)


def assert_no_alarm(seed, precision, record_property):
    rng, kind = random.Random(seed), MODELS[seed % len(MODELS)]
    sizes, in_fp8 = rng.choice(MESHES), precision == "fp8"
    strategy = mw.Strategy(
        precision=precision,
        offload_optimizer=in_fp8,
        offload_activations=in_fp8,
        autocast=precision != "fp32" and rng.random() < 0.3,
        micro_batches=rng.choice((1, 1, 2)),
        sharding_stage=rng.randrange(4),
        sequence_parallel=rng.choice((None, None, True)) if "tp" in sizes else None,
        recompute=rng.choice(("none", "none", "full")),
        clip_grad_norm=rng.choice((None, 0.3)),
        **{"loss_scale": 1024.0} if precision == "fp16" else {},
    )
    rows, seeds = rng.randint(3, 8), range(100 * seed, 100 * seed + 5)
    if kind.endswith("DiT"):
        batches = [latent_batch(each, rows, draws=False) for each in seeds]
        make_model, options = lambda: tiny_dit(kind), DIFFUSION
    else:
        batches = [token_batch(rows, 12, each, ragged=True) for each in seeds]
        make_model, options = lambda: tiny_model(kind, seed), {}
    torch.manual_seed(seed)
    optimizer = rng.choice(OPTIMIZERS)
    report = mw.verify(make_model, optimizer, batches, sizes, strategy=strategy, **options)
    assert report.same and len(report.runs) == 2 - in_fp8, report
    closest = max((c for run in report.runs for c in run.worst.values()), key=lambda c: c.ratio)
    record_property("closest", f"{precision} {kind} {closest.ratio:.2f} {closest}")
