"""A bitwise run's numbers and weights, which must be the same on every layout."""

import math

import torch

import meshwright as mw
from support.compare import adamw


def history(mesh, make_model, batches, optimizer=adamw, task=None, units=4, **options):
    """`units` are the micro-batches of all ranks of `dp` together."""
    count = math.ceil(units / mesh.grid.sizes.get("dp", 1))
    options = {"compile": False, "clip_grad_norm": 0.5, "micro_batches": count} | options
    model, strategy = make_model(), mw.Strategy(bitwise=True, **options)
    run = mw.distribute(model, optimizer(model), batches[0], mesh, strategy=strategy, **task or {})
    numbers = [(run(batch).item(), run.grad_norm.item()) for batch in batches]
    numbers.append((run.checksum(), run.checksum(gradients=True)))
    return numbers, run.bits_depend_on, run.full_state_dict()


def assert_same_bits(found, expected):
    for numbers, facts, weights in found:
        assert numbers == expected[0]
        assert facts == expected[1]
        torch.testing.assert_close(weights, expected[2], rtol=0, atol=0)
