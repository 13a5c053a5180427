"""With `bitwise=True`, every layout gives the same bits, and those are the run of one device."""

import math
from functools import partial

import pytest
import torch
from support.compare import adamw, check
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.job.simulator import simulate

MICRO_BATCHES = 4
BATCHES = [token_batch(8, 12, seed, ragged=True, padded=True) for seed in range(3)]
llama = partial(tiny_model, num_hidden_layers=4)


def history(mesh, make_model=llama, batches=BATCHES, optimizer=adamw, task=None, **options):
    count = math.ceil(options.pop("units", MICRO_BATCHES) / mesh.grid.sizes.get("dp", 1))
    options = {"compile": False, "clip_grad_norm": 0.5, "micro_batches": count} | options
    model, strategy = make_model(), mw.Strategy(bitwise=True, **options)
    run = mw.distribute(model, optimizer(model), batches[0], mesh, strategy=strategy, **task or {})
    numbers = [
        (run(batch).item(), run.grad_norm.item(), run.checksum(gradients=True), run.checksum())
        for batch in batches
    ]
    return numbers, run.bits_depend_on, run.full_state_dict()


def assert_same_bits(found, expected):
    for numbers, facts, weights in found:
        assert numbers == expected[0] and facts == expected[1]
        torch.testing.assert_close(weights, expected[2], rtol=0, atol=0)


@pytest.fixture(scope="module")
def alone():
    return simulate({"dp": 1}, history)[0]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 3}, {"sharding_stage": 2}),
        ({"dp": 4}, {"sharding_stage": 3}),
        ({"pp": 2}, {"schedule": "zbv"}),
        ({"pp": 2, "dp": 2}, {"sharding_stage": 1}),
    ],
)
def test_a_layout_has_the_bits_of_one_device(alone, sizes, options):
    assert_same_bits(simulate(sizes, partial(history, **options)), alone)


def test_it_is_the_run_of_the_plain_model():
    check({"pp": 2, "dp": 2}, llama, BATCHES[:2], clip=0.5, bitwise=True, micro_batches=2)
