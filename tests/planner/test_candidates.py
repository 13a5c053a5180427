"""What the solver is offered."""

import torch
from support.compare import check
from support.small import mse, vectors
from torch import nn

from meshwright.planner import axis


class MovingEdge(nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(width, width)

    def forward(self, x, y=None):
        x = total = self.linear(x)
        for edge in range(1, x.shape[1]):
            before, rest = x.split([edge, x.shape[1] - edge], 1)
            total = total + 0.1 * torch.cat([before.tanh(), rest], 1)
        return total


def test_an_edge_that_moves_in_a_loop_adds_no_choices(monkeypatch):
    most, solve = [], axis.solve

    def counting(choices, *rest):
        most.append(max(map(len, choices.values())))
        return solve(choices, *rest)

    monkeypatch.setattr(axis, "solve", counting)
    monkeypatch.setattr("meshwright.planner.cache.CachedPlan.recall", lambda entry: None)
    for width in 12, 24:
        check({"tp": 2}, lambda w=width: MovingEdge(w), vectors(1, width=width), loss_fn=mse)
    assert most[0] == most[-1] < 8
