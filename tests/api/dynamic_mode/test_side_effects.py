"""The effects of a step's Python happen once, however often dynamic mode runs the code."""

import itertools
import types

import pytest
import torch
from support.compare import assert_same_run, check, on_mesh, on_one_device, sgd
from support.small import Mlp, mse, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("ignore:.*(couples the rows|no graph to plan from)")


def with_effects():
    """A model's maker and a loss that change things outside the model, and what shows those."""
    held = types.SimpleNamespace(calls=0, losses=[], states=[], average=0.0, once=None)
    decay, total, ticks = torch.ones(2), torch.zeros(6), torch.zeros(())
    temperature, norm = torch.ones((), requires_grad=True), nn.BatchNorm1d(6, affine=False)
    steps, weights = itertools.count(1), (1 + step / 10 for step in range(9))

    def hook(module, args, output):
        held.calls += 1
        held.states.append(output.detach())
        ticks.add_(1)
        if held.once is None:
            held.once = module.register_forward_pre_hook(lambda _, args: args[0] * 1.1)
        return output * next(weights) / held.calls * ticks

    def make_model():
        model = Mlp()
        model.blocks[0].up.register_forward_hook(hook)
        return model

    def loss_fn(output, batch):
        decay[:1].mul_(0.9)
        decay.data = decay.data * 0.8
        total.add_(output.detach().mean(0))
        loss = mse(output + norm(output) * temperature + total + held.average, batch) * decay[0]
        held.average = 0.5 * held.average + 0.5 * output.detach().mean(0)
        held.losses.append(loss.detach())
        return loss / next(steps)

    def look(run=None):
        tensors = [*held.losses, *held.states, held.average, decay, total, ticks]
        tensors += [temperature.grad, norm.running_mean, norm.num_batches_tracked]
        return held.calls, next(steps), [torch.tensor(tensor.tolist()) for tensor in tensors]

    return make_model, loss_fn, look


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 1}, {"micro_batches": 3}),
        ({"dp": 2}, {"recompute": "full"}),
        ({"pp": 2, "dp": 2}, {"micro_batches": 2, "recompute": "full"}),
    ],
)
def test_what_a_step_changes_outside_the_model_changes_once(sizes, options):
    def script(mesh):
        make_model, loss_fn, look = with_effects()
        given = {"loss_fn": loss_fn, "look": look, "mode": "dynamic", **options}
        return on_mesh(mesh, make_model, vectors(rows=6), **given)

    make_model, loss_fn, look = with_effects()
    expected, seen = on_one_device(make_model, vectors(rows=6), loss_fn=loss_fn), look()
    records = simulate(sizes, script)
    assert_same_run(records, expected)
    for record in records:
        torch.testing.assert_close(record.seen, seen)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_hooks_that_transformers_installs_on_first_use_are_installed_once(workers, micro_batches):
    def loss_fn(output, batch):
        assert len(output.hidden_states) == 3
        return output.loss + output.hidden_states[2][..., 0].square().mean()

    def forward_fn(model, batch):
        return model(**batch, output_hidden_states=True)

    batches = [token_batch(4, length) for length in (8, 10, 12)]
    options = {"loss_fn": loss_fn, "forward_fn": forward_fn, "micro_batches": micro_batches}
    check({"dp": 2}, tiny_model, batches, workers, mode="dynamic", **options)


def test_each_run_of_a_verification_has_its_own_history_of_the_loss():
    calls, decay, steps = [], torch.ones(()), itertools.count(1)

    def loss_fn(output, batch):
        calls.append(None)
        batch[1].mul_(2)
        return mse(output, batch) * len(calls) * decay.mul_(0.9) / next(steps) ** 2

    report = mw.verify(Mlp, sgd, vectors(), {"dp": 2}, loss_fn=loss_fn, mode="dynamic")
    assert report.same, report
    assert (calls, decay.item(), next(steps)) == ([], 1, 1)
