"""A hundred steps of four models on real processes, with the same bits on every layout."""

import math
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from support.bits import assert_same_bits, history
from support.diffusion import DIFFUSION, latent_batch, tiny_dit
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.slow
STEPS = 100
DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1)
MODELS = {
    "llama": tiny_model,
    "gpt2": partial(tiny_model, "gpt2", tie_word_embeddings=True, pad_token_id=None, **DROPOUT),
    "mixtral": partial(tiny_model, "mixtral", num_local_experts=4),
    "dit": lambda num_hidden_layers: tiny_dit(num_layers=num_hidden_layers),
}
LAYOUTS = {
    "dp=2": ({"dp": 2}, {}),
    "dp=3": ({"dp": 3}, {}),
    "dp=4, ZeRO-3": ({"dp": 4}, {"sharding_stage": 3}),
    **{name: ({"pp": 2}, {"schedule": name}) for name in ("1f1b", "gpipe", "zero_bubble", "zbv")},
    "interleaved": ({"pp": 2}, {"schedule": "interleaved", "virtual_stages": 2}),
    "dp2 x pp2": ({"pp": 2, "dp": 2}, {"sharding_stage": 1}),
}


def on_rank(sizes, model, layers, options):
    if model == "dit":
        batches, task = [latent_batch(rows=8, seed=seed) for seed in range(STEPS)], DIFFUSION
    else:
        batches, task = [token_batch(8, 8, seed, ragged=True) for seed in range(STEPS)], {}
    make_model = partial(MODELS[model], num_hidden_layers=layers)
    return history(mw.init_mesh(**sizes), make_model, batches, task=task, **options)


@cache
def alone(model, layers, precision, compile):
    return on_rank({"dp": 1}, model, layers, {"precision": precision, "compile": compile})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("compile", [False, True], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("model", MODELS)
def test_a_layout_ends_with_the_bits_of_one_device(workers, model, precision, compile, layout):
    sizes, options = LAYOUTS[layout]
    options = options | {"precision": precision, "compile": compile}
    layers = 2 * mw.Strategy(**options).stages_per_rank
    found = workers(math.prod(sizes.values())).run(on_rank, sizes, model, layers, options)
    assert_same_bits(found, alone(model, layers, precision, compile))


def paired(output, batch):
    chosen, rejected = output.logits.mean((1, 2)).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def with_muon(model):
    matrices = [p for name, p in model.named_parameters() if p.ndim == 2 and "layers" in name]
    rest = [p for p in model.parameters() if all(p is not each for each in matrices)]
    return [torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(rest)]


def on_meta():
    torch.manual_seed(0)
    with torch.device("meta"):
        return tiny_model()


BALANCED = partial(tiny_model, "mixtral", num_local_experts=4, output_router_logits=True)
OTHERS = {
    "tp": ({"tp": 2}, {}),
    "tp=3, sequence parallel": ({"tp": 3}, {"sequence_parallel": True}),
    "cp": ({"cp": 2}, {}),
    "ep and the balance loss": ({"ep": 2}, {"make_model": BALANCED}),
    "recomputation": ({}, {"recompute": "full"}),
    "fp8": ({}, {"precision": "fp8"}),
    "pairs": ({}, {"task": {"loss_fn": paired}}),
    "Muon": ({}, {"optimizer": with_muon}),
    "fresh weights": ({}, {"make_model": on_meta}),
    "chunks of logits": ({}, {"make_model": partial(tiny_model, vocab_size=1100)}),
}


@pytest.mark.parametrize("case", OTHERS)
def test_other_axes_losses_and_optimizers_keep_their_bits(case):
    axes, options = OTHERS[case]
    batches = [token_batch(rows, 12, rows, ragged=True, padded=True) for rows in (8, 8, 6)]
    script = partial(history, **{"make_model": tiny_model, "batches": batches} | options)
    expected = simulate({"dp": 1, **axes}, script)[0]
    found = simulate({"pp": 2, "dp": 2, **axes}, partial(script, sharding_stage=2))
    assert_same_bits(found, expected)
