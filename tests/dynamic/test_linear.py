"""A linear layer is one operation, and must behave as the dozen that torch makes of it."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_same
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import meshwright as mw
from meshwright.job.simulator import simulate


def selectively_recomputed(x, a, b, c):
    def block(h):
        return F.linear(F.linear(h, c).tanh() * (h @ a.t()).tanh(), b)

    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    partial_sum = F.linear(F.linear(x, a).tanh(), b)
    return checkpoint(block, partial_sum, use_reentrant=False, context_fn=contexts)


def watched_in_the_first_run_alone(x, a, b, c):
    with FlopCounterMode(display=False) as counter:
        found = checkpoint(F.linear, x, a, use_reentrant=False)
    return found * counter.get_total_flops()


def with_no_gradient(x, a, b, c):
    unused = F.linear(F.linear(x, b), c)
    return checkpoint(lambda h, _: h.tanh(), F.linear(x, a), unused, use_reentrant=True)


def frozen_and_added_in_place(x, a, b, c):
    hidden = F.linear(x, a)
    hidden += F.linear(hidden, b.detach())
    return F.linear(hidden, c).relu_()


def with_a_penalty(x, a, b, c, saving=nullcontext):
    with saving():
        found = F.linear(F.linear(x, a).tanh(), b).square().sum()
    return found + torch.autograd.grad(found, x, create_graph=True)[0]


def with_a_penalty_on_copies(*tensors):
    copying = partial(saved_tensors_hooks, lambda tensor: tensor.detach().clone(), lambda t: t)
    return with_a_penalty(*tensors, saving=copying)


@pytest.mark.parametrize(
    "function",
    [
        *(selectively_recomputed, watched_in_the_first_run_alone, with_no_gradient),
        *(frozen_and_added_in_place, with_a_penalty, with_a_penalty_on_copies),
    ],
)
def test_its_gradients_are_those_of_one_device(function):
    def script(mesh):
        torch.manual_seed(0)
        plain = [torch.nn.Parameter(torch.randn(6, 6).double() / 2) for _ in range(4)]
        places = mw.Replicate(), mw.Shard(0), mw.Shard(1), mw.Shard(0)
        marked = [mw.shard_tensor(tensor, mesh, [at]) for tensor, at in zip(plain, places)]
        marked[0], plain[0] = (each[0].detach().requires_grad_() for each in (marked, plain))
        for tensors in marked, plain:
            function(*tensors).square().mean().backward()
        for ours, theirs in zip(marked, plain):
            assert_same(ours.grad, theirs.grad)

    simulate({"tp": 2}, script)
