"""Bad input raises on every rank, names the cause and the remedy, and loses nothing."""

import pytest
import torch
from support.compare import sgd
from support.small import EAGER, Mlp, OwnStep, mse, start, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.job.simulator import simulate
from meshwright.runtime.optimizer_kinds import states_per_weight

pytestmark = pytest.mark.own_captures


def everywhere(message, action, sizes=None):
    def script(mesh):
        with pytest.raises(mw.InputError, match=message):
            action(mesh)

    simulate(sizes or {"dp": 2}, script)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"dp": 3}, "needs 3 ranks, but the job has 2"),
        ({"dp": -1, "tp": -1}, "more than one size of -1"),
        ({"dp": -1, "tp": 4}, "a multiple of 4"),
        ({"data": 2}, "not a mesh axis"),
        ({"tp": 2, "mp": 1}, "another name"),
        ({"dp": 0}, "whole number from 1"),
    ],
)
def test_a_mesh_that_does_not_fit_the_job(workers, sizes, message):
    def script():
        with pytest.raises(mw.InputError, match=message):
            mw.init_mesh(**sizes)
        mesh = mw.init_mesh(mp=-1, dp=1)
        return mesh.dim_names, mesh.shape, mesh.get_group("tp").size()

    assert workers(2).run(script) == [(["dp", "tp"], [1, 2], 2)] * 2


def test_ranks_that_pass_different_batches_stop_and_can_go_on(workers):
    def script():
        mesh = mw.init_mesh(dp=2)
        run, (x, y) = start(mesh), vectors()[0]
        for _ in range(5):  # well past the first few calls
            run((x, y))
        before = run.full_state_dict()
        for batch, message in (
            ((x + mesh.rank, y), "DistributedSampler"),
            ((x[mesh.rank :], y[mesh.rank :]), r"different calls.*\[4, 6\]"),
            ((x, object() if mesh.rank else y), "is a object"),
            ((x[:0], y[:0]), "no rows"),
        ):
            with pytest.raises(mw.InputError, match=message):
                run(batch)
        torch.testing.assert_close(run.full_state_dict(), before, rtol=0, atol=0)
        return run((x, y)).item()

    first, second = workers(2).run(script)
    assert first == second


@pytest.mark.parametrize(("key", "message"), [("input_ids", "257 rows"), ("labels", "257 classes")])
def test_an_id_past_the_vocabulary_changes_no_weight(key, message):
    def script(mesh):
        model, batch = tiny_model(), token_batch()
        run = mw.distribute(model, sgd(model), batch, mesh, strategy=EAGER)
        bad = {**batch, key: batch[key].clone()}
        bad[key][3, 2] = 257
        with pytest.raises(mw.InputError, match=message):
            run(bad)
        torch.testing.assert_close(run(batch), tiny_model()(**batch).loss)

    simulate({"pp": 2, "dp": 2, "tp": 2}, script)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (
            lambda m, x: m(x) if m(x).sum() > 0 else -m(x),
            r'(?s)depends on a weight.*"dynamic".*test_refusals\.py:\d+',
        ),
        (lambda m, x: m(x)[m(x) > 0], "shape that `index` gives depends on a weight"),
        (lambda m, x: m(x) * torch.poisson(x), "`poisson` draws random numbers"),
        (lambda m, x: m(x).as_strided((2, 2), (1, 2)), "as_strided"),
        (lambda m, x: m(x).detach(), "does not depend on any parameter"),
        (lambda m, x: m(x.T), "raises RuntimeError"),
        (
            lambda m, x: m(x) + m.blocks[0].up.bias.data.add_(1).sum(),
            "changes the parameter blocks.0.up.bias",
        ),
    ],
)
def test_a_model_that_cannot_be_captured_is_left_whole(forward, message):
    def script(mesh):
        model = Mlp()
        with pytest.raises(mw.InputError, match=message):
            mw.distribute(
                model,
                sgd(model),
                vectors()[0],
                mesh,
                forward_fn=lambda m, b: forward(m, b[0]).sum(),
            )
        assert torch.equal(model(*vectors()[0]), Mlp()(*vectors()[0]))

    simulate({"tp": 2}, script)


def distributing(make_model=lambda mesh: Mlp(), make_optimizer=sgd, **options):
    def action(mesh):
        model = make_model(mesh)
        mw.distribute(
            model, make_optimizer(model), vectors()[0], mesh, **{"loss_fn": mse, **options}
        )

    return action


def strategy(**fields):
    return lambda mesh: start(mesh, **fields)


@pytest.mark.parametrize(
    ("message", "action", "sizes"),
    [
        ("has no loss", distributing(loss_fn=None), None),
        ("a single number", distributing(loss_fn=lambda output, batch: output), None),
        (
            'Name the one to train on "loss"',
            distributing(loss_fn=lambda o, b: {"l": o.sum()}),
            None,
        ),
        (
            "LBFGS needs a closure",
            distributing(make_optimizer=lambda m: torch.optim.LBFGS(m.parameters())),
            None,
        ),
        ("not a parameter of the model", distributing(make_optimizer=lambda _: sgd(Mlp())), None),
        (
            "disagree about the tensor blocks.2",
            distributing(lambda mesh: Mlp(blocks=2 + mesh.rank)),
            None,
        ),
        (
            "disagree about the strategy",
            lambda mesh: start(mesh, micro_batches=1 + mesh.rank),
            None,
        ),
        (
            "computes something else on rank 1",
            lambda mesh: distributing(loss_fn=lambda o, b: o.sum() * mesh.rank)(mesh),
            None,
        ),
        ("has no shape yet", distributing(lambda _: nn.LazyLinear(6)), None),
        ("mode is 'eager'", distributing(mode="eager"), None),
        ('"cp" splits sequences', start, {"cp": 2}),
        (
            "OwnStep .* sharding_stage=0",
            strategy(make_optimizer=lambda m: OwnStep(m.parameters()), sharding_stage=1),
            None,
        ),
        ("3 stages .* only 2 blocks .* at most 2", start, {"pp": 3}),
        ("4 stages .* at most 2", strategy(schedule="interleaved", virtual_stages=2), {"pp": 2}),
        (
            "cannot take 5 .* micro_batches=4 or 6",
            strategy(schedule="zero_bubble", micro_batches=5),
            {"pp": 2},
        ),
        ("Give one of 1, 2, 4", strategy(sharding_stage=1, sharding_degree=3), {"dp": 4}),
        (r'nearest is "blocks\.1"', strategy(pipeline_cuts=["block.1"]), {"pp": 2}),
        ("Name 1", strategy(pipeline_cuts=["blocks.0", "blocks.1"]), {"pp": 2}),
        ('nearest is "softmax"', strategy(precision="bf16", high_precision_ops=["softmx"]), None),
    ],
)
def test_a_run_that_cannot_be_carried_out(message, action, sizes):
    everywhere(message, action, sizes)


@pytest.mark.parametrize(
    "fields",
    [
        {"micro_batches": 0},
        {"micro_batches": True},
        {"sharding_stage": 4},
        {"sharding_degree": 2},
        {"schedule": "zbv", "virtual_stages": 1},
        {"schedule": "1F1B "},
        {"precision": "half"},
        {"autocast": True},
        {"loss_scale": 8},
        {"clip_grad_norm": 0},
        {"clip_grad_norm": float("nan")},
        {"pipeline_cuts": "blocks.1"},
        {"compile": "no"},
    ],
)
def test_a_wrong_strategy_names_its_field(fields):
    with pytest.raises(mw.InputError, match=next(iter(fields))):
        mw.Strategy(**fields)


def test_an_optimizer_whose_state_cannot_be_measured_says_so():
    class Picky(torch.optim.Optimizer):
        def step(self, closure=None):
            raise KeyError("no name for this parameter")

    with pytest.warns(mw.MeshwrightWarning, match="Picky's state is not known.*no name for"):
        assert states_per_weight(Picky(Mlp().parameters(), {})) == 2
