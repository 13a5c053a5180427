"""Ranks that loop over a set do the same work in different orders. Static mode takes rank 0's."""

import pytest
import torch
from support.compare import assert_tensors_match
from support.scripts import new_script, rows, trained
from torch import nn

import meshwright as mw
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.own_captures
NAMES = ["a", "b", "c"]
JOINS = {
    "by name": lambda parts: parts["a"] * parts["b"] - parts["c"],
    "summed": lambda parts: sum(parts.values()),
    "stacked": lambda parts: torch.stack(list(parts.values())).mean(0),
}


class Branches(nn.Module):
    """Each branch has a weight, a number that changes, a literal, an outsider and a kept tensor."""

    def __init__(self, order, join):
        super().__init__()
        self.order, self.join, self.step, self.kept = order, join, 0, {}
        self.heads = nn.ModuleDict({name: nn.Linear(32, 32) for name in NAMES})
        self.outside = {name: torch.randn(32) for name in NAMES}

    def forward(self, x):
        parts = {}
        for name in self.order:
            number = NAMES.index(name) + 1
            part = self.heads[name](x) * (self.step / 10 + number) + self.outside[name]
            parts[name] = (part + torch.tensor([float(number), 0.0] * 16)).tanh()
            self.kept[name] = parts[name].detach().sum()
        return self.join(parts)


def branching(order, join):
    def change(script):
        script.model[1] = branches = Branches(order, JOINS[join])

        def before(step):
            branches.step = step
            script.seen.append(dict(branches.kept))

        script.before = before

    return new_script(change)


@pytest.mark.parametrize(
    ("join", "sizes"), [("by name", {"pp": 2}), ("summed", {"tp": 2}), ("stacked", {"dp": 2})]
)
def test_the_order_of_independent_work_does_not_matter(join, sizes):
    def script(mesh):
        return trained(branching(NAMES[::-1] if mesh.rank else NAMES, join), rows(), mesh)

    expected = trained(branching(NAMES, join), rows())
    for found in simulate(sizes, script):
        torch.testing.assert_close(found.losses, expected.losses)
        torch.testing.assert_close(found.seen, expected.seen, rtol=1e-5, atol=1e-4)
        assert_tensors_match(found.weights, expected.weights)
        assert found.captures == 2


def test_other_work_on_one_rank_is_still_refused():
    def script(mesh):
        with pytest.raises(mw.InputError, match="computes something else on rank 1"):
            trained(branching(NAMES[mesh.rank :], "summed"), rows(), mesh)

    simulate({"dp": 2}, script)


def test_the_plan_of_one_order_serves_another(tmp_path, monkeypatch):
    def branch_by_name(order):
        def forward(model, batch):
            hidden = model[0](batch[0])
            angles = {name: torch.arange(32.0).mul(ord(name)).cos() for name in order}
            return model[2](hidden * angles["a"] + angles["b"] * angles["c"])

        def script(mesh):
            own = new_script()
            options = {"loss_fn": own.loss_fn, "strategy": mw.Strategy(compile=False)}
            run = mw.distribute(
                own.model, own.optimizer, rows()[0], mesh, forward_fn=forward, **options
            )
            return run.plan.graph, [run(batch) for batch in rows(2)]

        return simulate({"tp": 2}, script)[0]

    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
    first = branch_by_name(NAMES)
    monkeypatch.setattr("meshwright.planner.planning._Planner", None)
    second = branch_by_name(NAMES[::-1])
    assert first[0] != second[0]
    torch.testing.assert_close(first[1], second[1])


class Registered(nn.Module):
    """Its modules and buffers are registered in `order`."""

    def __init__(self, order):
        super().__init__()
        heads = {name: nn.Linear(32, 32) for name in NAMES}
        self.heads = nn.ModuleDict({name: heads[name] for name in order})
        for name in order:
            self.register_buffer(name, torch.full((32,), NAMES.index(name) / 4))

    def forward(self, x):
        return JOINS["by name"]({n: self.heads[n](x).tanh() + getattr(self, n) for n in NAMES})


@pytest.mark.parametrize(("mode", "sizes"), [("static", {"dp": 2}), ("dynamic", {"tp": 2})])
def test_the_order_in_which_modules_were_registered_does_not_matter(mode, sizes):
    def script(order):
        own = new_script(lambda script: script.model.__setitem__(1, Registered(order)))
        own.optimizer.param_groups[0]["momentum"] = 0.9
        trained(own, rows(1))
        return own

    def on_mesh(mesh):
        own = script(NAMES[::-1] if mesh.rank else NAMES)
        return trained(own, rows(2), mesh, mode, sharding_stage=int("dp" in sizes))

    expected = trained(script(NAMES), rows(2))
    for found in simulate(sizes, on_mesh):
        torch.testing.assert_close(found.losses, expected.losses)
        torch.testing.assert_close(dict(found.weights), dict(expected.weights))


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_outputs_may_come_in_any_order_only_under_their_names(mode):
    def heads():
        torch.manual_seed(0)
        return nn.ModuleDict({name: nn.Linear(8, 8) for name in NAMES})

    def script(mesh):
        def forward(model, batch):
            found = {name: model[name](batch["x"]) for name in NAMES[:: -1 if mesh.rank else 1]}
            return list(found.values()) if batch["as_list"] else found

        batch = {"x": x, "as_list": False}
        options = {"forward_fn": forward, "loss_fn": lambda output, _: output["a"].mean()}
        strategy = mw.Strategy(compile=False)
        run = mw.distribute(heads(), None, batch, mesh, mode=mode, strategy=strategy, **options)
        torch.testing.assert_close(run.predict()(batch), {n: m(x) for n, m in heads().items()})
        with pytest.raises(mw.InputError, match=r"sorted\(...\)"):
            run(batch | {"as_list": True})

    x = rows()[0][0]
    simulate({"dp": 2}, script)


def test_a_batch_whose_keys_come_in_another_order_is_told_the_remedy():
    def script(mesh):
        batch = dict.fromkeys(NAMES[:: -1 if mesh.rank else 1], torch.ones(2, 8))
        with pytest.raises(mw.InputError, match=r"different calls.*sorted\(...\)"):
            mw.distribute(nn.Linear(8, 8), None, batch, mesh)

    simulate({"dp": 2}, script)
