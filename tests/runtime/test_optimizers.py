"""Lists of optimizers, and Muon and Adafactor on sharded tensors, against one device."""

import copy
import threading
from collections import Counter

import pytest
import torch
from support.compare import assert_tensors_match, check, on_one_device
from support.small import EAGER, Mlp, OwnStep, mse, vectors
from support.zoo import tiny_model, token_batch
from torch import nn, optim

import meshwright as mw
from meshwright.job.simulator import simulate
from meshwright.runtime import owned_updates

# Muon rounds its gradient to bf16, so one last bit of an fp32 sum can change a digit of the update.
BATCHES = [tuple(tensor.double() for tensor in batch) for batch in vectors(3)]


def wide_mlp():
    return Mlp().double()


def muon_and(other):
    def make(model):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        rest = [p for p in model.parameters() if p.ndim != 2]
        return [optim.Muon(matrices, lr=0.02), other(rest, lr=1e-2)]

    return make


def adafactor(model):
    return optim.Adafactor(model.parameters(), lr=0.05)


OPTIMIZERS = {"muon and adamw": muon_and(optim.AdamW), "adafactor": adafactor}


def start(mesh, make_optimizer, **strategy):
    model = wide_mlp()
    optimizer = make_optimizer(model)
    options = {"loss_fn": mse, "strategy": mw.Strategy(compile=False, **strategy)}
    return model, optimizer, mw.distribute(model, optimizer, BATCHES[0], mesh, **options)


@pytest.mark.filterwarnings("error:.*whole tensors")
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 3}, {"sharding_stage": 1}),
        ({"dp": 4}, {"sharding_stage": 3, "sharding_degree": 2}),
        ({"tp": 5}, {}),
        ({"pp": 2, "dp": 2, "tp": 2}, {"sharding_stage": 2, "micro_batches": 2}),
        ({"dp": 2, "tp": 2}, {"sharding_stage": 3, "mode": "dynamic"}),
    ],
)
def test_they_match_one_device(kind, sizes, options):
    check(sizes, wide_mlp, BATCHES, loss_fn=mse, make_optimizer=OPTIMIZERS[kind], clip=1, **options)


def test_adafactor_on_real_processes(workers):
    check(
        {"dp": 2}, Mlp, vectors(), workers, loss_fn=mse, make_optimizer=adafactor, sharding_stage=3
    )


@pytest.mark.parametrize(
    ("architecture", "sizes"), [("gpt2", {"pp": 2, "dp": 2}), ("mixtral", {"dp": 2, "ep": 2})]
)
def test_adafactor_on_tied_weights_and_on_experts(architecture, sizes):
    def make_optimizer(model):  # It would turn a gradient that is all rounding into a whole step.
        return optim.Adafactor([p for p in model.parameters() if p.ndim > 1], lr=0.01)

    def make_model():
        model = tiny_model(architecture)
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.ndim > 1)
        return model

    batches = [token_batch(seed=seed) for seed in range(2)]
    check(sizes, make_model, batches, make_optimizer=make_optimizer, sharding_stage=1)


def test_muons_state_and_work_are_divided(monkeypatch):
    updated, step_alone = Counter(), owned_updates.step_alone

    def counting(optimizer, group, weight, state):
        updated[threading.get_ident()] += bool(state) * weight.numel()  # from the second step on
        return step_alone(optimizer, group, weight, state)

    def script(mesh):
        model, _, run = start(mesh, muon_and(optim.AdamW), sharding_stage=1)
        run(BATCHES[0]), run(BATCHES[1])
        states = run.state_dict()["optimizer"]["state"].values()
        held = sum(s["momentum_buffer"].numel() for s in states if "momentum_buffer" in s)
        return held, sum(p.numel() for p in model.parameters() if p.ndim == 2)

    monkeypatch.setattr(owned_updates, "step_alone", counting)
    held, (total, *_) = zip(*simulate({"dp": 2, "tp": 2}, script))
    assert sum(held) == sum(updated.values()) == total
    assert max(held) < 0.4 * total and max(updated.values()) < 0.4 * total


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_checkpoint_goes_on_under_another_layout(kind, tmp_path):
    def first(mesh):
        run = start(mesh, OPTIMIZERS[kind], sharding_stage=2)[2]
        run(BATCHES[0])
        run.save(tmp_path)

    def second(mesh):
        run = start(mesh, OPTIMIZERS[kind])[2]
        run.load(tmp_path)
        run(BATCHES[1])
        again = start(mesh, OPTIMIZERS[kind])[2]
        again.set_state_dict(run.state_dict())
        again(BATCHES[2])
        return again.full_state_dict()

    simulate({"dp": 2, "tp": 2}, first)
    expected = on_one_device(wide_mlp, BATCHES, OPTIMIZERS[kind], mse).weights
    for weights in simulate({"pp": 2, "tp": 3}, second):
        assert_tensors_match(weights, expected, 1e-9)


def test_a_factor_with_the_shape_of_a_shard_is_not_taken_for_one(tmp_path):
    """On two ranks, a shard of a 2 x 6 matrix and Adafactor's column factor are both 1 x 6."""

    class Narrow(nn.Module):
        def __init__(self, mesh=None):
            super().__init__()
            weight = nn.Parameter(torch.arange(12.0).double().view(2, 6).sin())
            self.weight = mw.shard_tensor(weight, mesh, [mw.Shard(0)]) if mesh else weight

        def forward(self, x, target):
            return (x @ self.weight.T).square().mean()

    def script(mesh):
        model = Narrow(mesh if mesh.ndim == 1 else None)
        run = mw.distribute(model, adafactor(model), BATCHES[0], mesh, strategy=EAGER)
        if mesh.ndim > 1:
            run.load(tmp_path)
        run(BATCHES[run.steps])
        run.save(tmp_path)
        return run.full_state_dict()

    simulate({"tp": 2}, script)
    (weights,) = simulate({"dp": 1, "tp": 1}, script)
    assert_tensors_match(weights, on_one_device(Narrow, BATCHES[:2], adafactor).weights, 1e-9)


@pytest.mark.filterwarnings("ignore:.*whole tensors")
@pytest.mark.parametrize(("other", "stage"), [(optim.Adafactor, 1), (OwnStep, 0)])
def test_each_has_its_own_scheduler_hooks_and_state(other, stage):
    def script(model, optimizers, step):
        schedulers = [optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers]
        seen, weight = [], model.blocks[0].up.weight
        for each in optimizers:
            each.register_step_pre_hook(lambda *_: seen.append(weight.detach().clone()))
        for batch in BATCHES:
            step(batch)
            for scheduler in schedulers:
                scheduler.step()
        states = [copy.deepcopy(each.state_dict()) for each in optimizers]
        return seen, [each["state"] for each in states]

    def on_a_mesh(mesh):
        return script(*start(mesh, muon_and(other), sharding_stage=stage))

    def plain_step(batch):
        model.zero_grad()
        mse(model(*batch), batch).backward()
        for each in optimizers:
            each.step()

    optimizers = muon_and(other)(model := wide_mlp())
    expected = script(model, optimizers, plain_step)
    for found in simulate({"dp": 2, "tp": 2}, on_a_mesh):
        torch.testing.assert_close(found, expected)


def test_a_state_that_an_earlier_version_kept_whole_is_cut_when_it_is_loaded():
    def script(mesh):
        old = start(mesh, lambda model: OwnStep(model.parameters(), lr=0.05))[2]
        old(BATCHES[0])
        run = start(mesh, adafactor)[2]
        run.set_state_dict(old.state_dict())
        run(BATCHES[1])
        return run.full_state_dict()

    with pytest.warns(mw.MeshwrightWarning, match="whole tensors"):
        found = simulate({"tp": 2}, script)
    assert_tensors_match(
        found[1], on_one_device(wide_mlp, BATCHES[:2], adafactor, mse).weights, 1e-9
    )


def test_verify_takes_a_list():
    options = {"loss_fn": mse, "strategy": mw.Strategy(compile=False, sharding_stage=1)}
    report = mw.verify(Mlp, muon_and(optim.AdamW), vectors(), {"dp": 2, "tp": 2}, **options)
    assert report, report


@pytest.mark.parametrize(
    ("make_optimizer", "message"),
    [
        (
            lambda m: [optim.SGD(m.parameters()), optim.AdamW(m.parameters())],
            "SGD and the AdamW both",
        ),
        (lambda m: [optim.SGD(m.parameters()), None], "the optimizer is a NoneType"),
        (lambda m: [], "a list of one or more"),
    ],
)
def test_a_wrong_list_is_refused(make_optimizer, message):
    with pytest.raises(mw.InputError, match=message):
        simulate({"dp": 2}, lambda mesh: start(mesh, make_optimizer))
