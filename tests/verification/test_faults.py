"""Planted faults are caught, and traced to the right tensor."""

import pytest
import torch
import torch.distributed as dist
from support.small import Mlp, mse, vectors
from torch import nn
from verification.faults import FAULTS, wrap

import meshwright as mw
from meshwright.runtime.optimizer import Updater

PRECISIONS = pytest.mark.parametrize(
    "precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)]
)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


@PRECISIONS
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_traced_to_its_tensor(name, precision, monkeypatch):
    arguments, wanted = FAULTS[name](monkeypatch)
    arguments["strategy"] = mw.Strategy(precision=precision, **arguments["strategy"])
    torch.manual_seed(0)
    report = mw.verify(make_optimizer=adamw, **arguments)
    found = report.first_difference
    assert not report.same and not report
    assert (found.step, found.kind, found.tensor) == wanted[:3], report
    assert wanted.ranks in (None, found.ranks) and wanted.pattern in found.pattern, report
    assert found.layout and found.tensor.startswith(found.module)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a_missing_all_reduce", "a_norm_weight_that_is_not_synchronised"])
def test_fp8_does_not_hide_a_fault(name, monkeypatch):
    arguments, wanted = FAULTS[name](monkeypatch)
    arguments["strategy"] = mw.Strategy(precision="fp8", **arguments["strategy"])
    found = mw.verify(make_optimizer=adamw, **arguments).first_difference
    assert (found.step, found.kind, found.tensor) == wanted[:3]


@PRECISIONS
def test_a_wrong_gradient_placement_in_a_users_local_map(workers, precision):
    """The user sums the result and calls it replicated, so the input's gradient is not summed."""

    def script(sums_by_hand):
        mesh = mw.init_mesh(tp=2)

        def mlp(x, up, down):
            term = (x @ up).tanh() @ down
            if sums_by_hand:
                dist.all_reduce(term.detach(), group=mesh.get_group("tp"))
            return term

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(6, 6, bias=False)
                self.up = mw.shard_tensor(nn.Parameter(torch.randn(6, 8) / 3), mesh, [mw.Shard(1)])
                self.down = mw.shard_tensor(nn.Parameter(torch.randn(8, 6)), mesh, [mw.Shard(0)])

            def forward(self, x, y):
                result = [mw.Replicate() if sums_by_hand else mw.Partial()]
                given = [[mw.Replicate()], [mw.Shard(1)], [mw.Shard(0)]]
                output = mw.local_map(mlp, [result], given, mesh, True)(
                    self.first(x), self.up, self.down
                )
                return (output.float() - y).square().mean()

        torch.manual_seed(0)
        strategy = mw.Strategy(precision=precision, compile=False)
        report = mw.verify(Net, adamw, vectors(), mesh, strategy=strategy, mode="dynamic")
        return report.first_difference

    assert workers(2).run(script, False) == [None, None]
    for found in workers(2).run(script, True):
        assert (found.step, found.kind, found.tensor) == (1, "gradient", "first.weight")
        assert found.module == "first" and found.ranks == (0, 1)


def test_a_weight_decay_of_one_part_in_a_million_that_is_left_out(monkeypatch):
    @wrap(monkeypatch, Updater, "update")
    def _(true, self):
        self.optimizer.param_groups[0]["weight_decay"] = 0
        true(self)

    def make(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01)

    found = mw.verify(Mlp, make, vectors(), {"dp": 2}, loss_fn=mse).first_difference
    assert (found.step, found.kind) == (1, "weight")


def test_a_step_that_is_skipped_for_no_overflow(monkeypatch):
    @wrap(monkeypatch, Updater, "_adjust_scale")
    def _(true, self, overflowed):
        return true(self, overflowed or self.attempts == 2)

    strategy = mw.Strategy(precision="fp16", loss_scale=16)
    found = mw.verify(Mlp, adamw, vectors(), {"dp": 2}, loss_fn=mse, strategy=strategy)
    assert (found.first_difference.step, found.first_difference.kind) == (2, "overflow")
