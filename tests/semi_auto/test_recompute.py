"""Recomputation by operation, in the user's own loop."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_same, assert_same_model, refusal
from torch import nn

import meshwright as mw
from meshwright.dynamic.ops.propagation import OpSharding


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, dropout=0.0):
        hidden = F.dropout(self.first(x), dropout).tanh()
        return self.second(F.scaled_dot_product_attention(hidden, hidden, hidden)).tanh()


def given():
    return torch.randn(4, 2, 3, 4, generator=torch.Generator().manual_seed(0))


def test_the_operations_that_are_kept_run_once(monkeypatch):
    reference, counts, evaluate = Block(), Counter(), OpSharding.evaluate
    reference(given()).sum().backward()

    def counted(step, inputs, rank, *args):
        counts[step.call.name, *keep] += rank == 0
        return evaluate(step, inputs, rank, *args)

    def script(mesh):
        block = mw.shard_layer(Block(), mesh)
        output = mw.recompute(block, mw.shard_tensor(given(), mesh, [mw.Shard(0)]), keep=keep)
        assert output.placements == (mw.Shard(0),)
        output.sum().backward()
        assert_same_model(block, reference)
        refusal(lambda: mw.recompute(block, output, keep=["softmax"]), "attention")

    monkeypatch.setattr(OpSharding, "evaluate", counted)
    for keep in [], ["attention"], ["mm"]:  # noqa: B007
        mw.simulate(2, script)
    assert (counts["attention", "attention"], counts["attention", "mm"]) == (1, 2)
    assert counts["mm", "attention"] - counts["mm", "mm"] == 2


@pytest.mark.parametrize("scheduled", [False, True])
def test_the_second_run_draws_the_same_dropout_mask(scheduled):
    def script(mesh):
        x, blocks = mw.shard_tensor(given(), mesh, [mw.Shard(0)]), []
        for call in (lambda f, x, keep, **named: f(x, **named)), mw.recompute:
            blocks.append(block := mw.shard_layer(Block(), mesh))

            def layer(x, call=call, block=block):
                return call(block, x, keep=["attention"], dropout=0.5).sum()

            if scheduled:
                mw.Schedule1F1B([mw.PipelineStage(layer, 0, 1, mesh)], 2, lambda y, _: y).step(x)
            else:
                layer(x).backward()
        assert_same(blocks[1].first.weight.grad, mw.unshard_dtensor(blocks[0].first.weight.grad))

    mw.simulate(2, script)


def test_it_trains_under_to_static_with_nothing_kept():
    class Recomputed(Block):
        def forward(self, x):
            return mw.recompute(super().forward, x).sum()

    reference = Block()
    reference(given()).sum().backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()

    def script(mesh):
        model = mw.shard_layer(Recomputed(), mesh)
        mw.to_static(model, [given()], None, torch.optim.SGD(model.parameters(), lr=0.1))(given())
        assert_same_model(model, reference, gradients=False)

    mw.simulate(2, script)
