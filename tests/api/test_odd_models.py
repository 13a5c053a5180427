"""Static mode on models and marks that are not shaped like a transformer."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.compare import (
    Record,
    assert_same_run,
    assert_tensors_match,
    check,
    on_mesh,
    on_one_device,
    sgd,
)
from support.small import EAGER, Mlp, OwnStep, mse, vectors
from torch import nn

import meshwright as mw
from meshwright import Replicate, Shard
from meshwright.job.simulator import simulate
from meshwright.layout.mesh import Mesh


class Odd(Mlp):
    """Two blocks, a matrix and a 0-dim parameter, put together by `body`."""

    def __init__(self, body=None):
        super().__init__(bias=False)
        self.matrix = nn.Parameter(torch.randn(6, 6) / 2)
        self.number = nn.Parameter(torch.tensor(0.7))
        self.body = body

    def forward(self, x, y):
        return self.body(self, *self.blocks, x, y)


def added_to_the_loss(model, first, second, x, y):
    """The gradient of `number` is the seed of the backward pass itself."""
    return F.mse_loss(second(first(x)), y) + model.number + model.matrix.sum()


def learned_input(model, first, second, x, y):
    """The residual hands a term of the matrix's gradient back from the second stage untouched."""
    return F.mse_loss(x @ second(first(model.matrix)), y)


def viewed_early(model, first, second, x, y):
    transposed = model.matrix.T
    return F.mse_loss(second(first(x)) @ transposed, y)


def read_everywhere(model, first, second, x, y):
    hidden = first(x @ model.matrix) * model.number
    output = second(hidden @ model.matrix.T) @ model.matrix
    return F.mse_loss(output, y) + model.number * hidden.square().mean()


@pytest.mark.parametrize("body", [added_to_the_loss, learned_input, viewed_early, read_everywhere])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 1}, {}),
        ({"pp": 2, "dp": 2}, {"micro_batches": 2, "sharding_stage": 3, "schedule": "zero_bubble"}),
    ],
    ids=["one device", "hybrid"],
)
def test_every_term_of_a_gradient_reaches_its_parameter(body, sizes, options):
    check(sizes, lambda: Odd(body), vectors(2), **options)


@pytest.mark.parametrize("sizes", [{"dp": 1}, {"pp": 2, "dp": 2}], ids=["one device", "hybrid"])
def test_metrics_and_outputs_may_be_inputs_or_weights(sizes):
    (batch,) = vectors(1)

    def forward(model, batch):
        first, second = model.blocks
        return second(first(batch[0])), batch[0], model.number, first.up.weight, first.up.weight.T

    def loss_fn(output, batch, beta):
        return {"loss": mse(output[0], batch), "number": output[2], "beta": beta}

    def script(mesh):
        model, options = Odd(), mw.Strategy(compile=False, micro_batches=2, sharding_stage=3)
        run = mw.distribute(
            model, sgd(model), batch, mesh, forward_fn=forward, loss_fn=loss_fn, strategy=options
        )
        outputs = run.predict()(batch)
        run.train()(batch, beta=0.5)
        return outputs, {name: metric.item() for name, metric in run.metrics.items()}

    for outputs, metrics in simulate(sizes, script):
        torch.testing.assert_close(outputs, forward(Odd(), batch))
        assert metrics == pytest.approx({"number": 0.7, "beta": 0.5})


def trained(run, batches):
    record = Record()
    for batch in batches:
        record.losses.append(run(batch).item())
        record.norms.append(run.grad_norm.item())
        record.gradients.append(run.full_gradients())
    record.weights = run.full_state_dict()
    return record


def measuring(**options):
    return mw.Strategy(compile=False, clip_grad_norm=math.inf, **options)


@pytest.mark.parametrize("example", ["plain", "sharded"])
@pytest.mark.parametrize("meshes", ["whole", "stages"])
def test_batches_from_shard_dataloader_keep_the_pipeline(meshes, example):
    def script(mesh):
        stages = [mesh.get_mesh_with_dim("pp", stage) for stage in range(2)]
        batches = list(
            mw.shard_dataloader(vectors(2), mesh if meshes == "whole" else stages, shard_dims="dp")
        )
        model, first = Mlp(), batches[0] if example == "sharded" else vectors()[0]
        options = measuring(micro_batches=2)
        run = mw.distribute(model, sgd(model), first, mesh, loss_fn=mse, strategy=options)
        for name, parameter in run.plan.parameters.items():
            assert parameter.stored.mesh.ranks == ((0, 1) if "blocks.0" in name else (2, 3))
        return trained(run, batches)

    expected = on_one_device(Mlp, vectors(2), loss_fn=mse)
    assert_same_run(simulate({"pp": 2, "dp": 2}, script), expected)


def test_marks_that_leave_ranks_idle_get_a_warning():
    def script(mesh):
        model, stage = Mlp(), mesh.get_mesh_with_dim("pp", 0)
        model.blocks[0].up.weight = mw.shard_tensor(model.blocks[0].up.weight, stage, [Shard(0)])
        mw.distribute(model, sgd(model), vectors()[0], mesh, loss_fn=mse, strategy=EAGER)

    with pytest.warns(mw.MeshwrightWarning, match=r"no work on the ranks \[2, 3\]"):
        simulate({"pp": 2, "tp": 2}, script)


@pytest.mark.filterwarnings("ignore:ShardingStage2 shares out only")
@pytest.mark.parametrize("named_by", ["optimizer", "loader"])
def test_zero_shards_over_a_data_axis_of_any_name(named_by):
    def script(job):
        mesh = mw.ProcessMesh.of(Mesh(("x", "y"), (2, 2), (3, 1, 0, 2)), job.transport)
        model, batches = Mlp(), vectors(2)
        up = model.blocks[0].up
        up.weight = mw.shard_tensor(up.weight, mesh, [Replicate(), Shard(0)])
        if named_by == "optimizer":
            optimizer, options = mw.shard_optimizer(sgd(model), mw.ShardingStage2("x")), measuring()
        else:
            optimizer, options = sgd(model), measuring(sharding_stage=2)
            batches = mw.shard_dataloader(batches, mesh, shard_dims="x")
        run = mw.to_static(model, batches, F.mse_loss, optimizer, options)
        assert {storage.bucket.stage for storage in run._updater.store.storages} == {2}
        return trained(run, batches)

    assert_same_run(simulate({"dp": 4}, script), on_one_device(Mlp, vectors(2), loss_fn=mse))


@pytest.mark.parametrize("resumed_by", ["save", "state_dict"])
@pytest.mark.parametrize("kind", [torch.optim.Adafactor, OwnStep])
def test_an_optimizer_that_looks_across_elements_gets_whole_tensors_once_unfrozen(
    resumed_by, kind, tmp_path
):
    batches = vectors(3)

    def build():
        model = Mlp(bias=False)
        model.blocks[0].requires_grad_(False)
        return model, kind(model.parameters(), lr=0.05)

    def script(mesh):
        def start():
            model, optimizer = build()
            run = mw.distribute(model, optimizer, batches[0], mesh, loss_fn=mse, strategy=EAGER)
            return model, run

        model, run = start()
        run(batches[0])
        model.requires_grad_()
        run(batches[1])
        model, resumed = start()
        if resumed_by == "save":
            run.save(tmp_path / "run")
            resumed.load(tmp_path / "run")
        else:
            resumed.set_state_dict(run.state_dict())
        model.requires_grad_()
        resumed(batches[2])
        return resumed.full_state_dict()

    model, optimizer = build()
    for batch in batches:
        optimizer.zero_grad()
        mse(model(*batch), batch).backward()
        optimizer.step()
        model.requires_grad_()
    with warnings.catch_warnings(action="ignore", category=mw.MeshwrightWarning):
        for weights in simulate({"tp": 2}, script):
            assert_tensors_match(weights, model.state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"micro_batches": 2, "sharding_stage": 3}], ids=["plain", "sharded"]
)
def test_a_later_call_may_read_a_weight_on_a_stage_that_does_not_hold_it(options):
    batches = [(*batch, again) for batch, again in zip(vectors(), [False, True, True])]

    def forward(model, batch):
        output = model(batch[0])
        return mse(model.blocks[0](output) if batch[2] else output, batch)

    records = check(
        {"pp": 2, "dp": 2},
        Mlp,
        batches,
        forward_fn=forward,
        look=lambda run: run.eval()(batches[1]),
        **options,
    )
    model = Mlp()
    model.load_state_dict(records[0].weights)
    for record in records:
        torch.testing.assert_close(record.seen, forward(model, batches[1]))


def test_a_stage_that_has_to_hold_every_weight_gets_a_warning():
    def forward(model, batch):
        return F.mse_loss(model(model(batch[0])), batch[1])

    with pytest.warns(mw.MeshwrightWarning, match="reads every weight"):
        check({"pp": 2}, Mlp, vectors(2), forward_fn=forward, micro_batches=2)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_a_mark_on_the_whole_mesh_is_kept_and_the_pipeline_too(mode):
    def script(mesh):
        def make_model():
            model = Mlp()
            up = model.blocks[1].up
            up.weight = mw.shard_tensor(up.weight, mesh, [mw.Replicate(), mw.Shard(1)])
            return model

        def look(run):
            stored = run.plan.parameters["blocks.1.up.weight"].stored
            return stored.mesh.ranks, str(stored.placements[0])

        return on_mesh(
            mesh, make_model, vectors(), loss_fn=mse, look=look, mode=mode, micro_batches=2
        )

    records = simulate({"pp": 2, "tp": 2}, script)
    assert_same_run(records, on_one_device(Mlp, vectors(), loss_fn=mse))
    assert records[0].seen == ((2, 3), "shard(1)")
