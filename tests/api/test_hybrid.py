"""Pipelines, micro-batches, ZeRO, sequence parallelism and recomputation, against one device."""

import pytest
import torch
import torch.nn.functional as F
from support.compare import adamw, check, sgd
from support.small import Mlp, mse, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.job.simulator import simulate

SCHEDULES = {
    "gpipe": {"schedule": "gpipe"},
    "1f1b": {"schedule": "1f1b"},
    "interleaved": {"schedule": "interleaved", "virtual_stages": 2},
    "zero_bubble": {"schedule": "zero_bubble"},
    "zbv": {"schedule": "zbv", "virtual_stages": 2},
}
TARGET = {"pp": 2, "dp": 2, "tp": 2}
slow, sweep = pytest.mark.slow, pytest.mark.sweep


@pytest.mark.parametrize(
    ("architecture", "tied", "options"),
    [
        ("llama", True, {"sharding_stage": 1}),
        pytest.param("qwen2", False, {"sharding_stage": 3, "schedule": "zero_bubble"}, marks=sweep),
        pytest.param("llama", False, {"sharding_stage": 2, "recompute": "full"}, marks=slow),
        pytest.param("qwen2", True, {"compile": True}, marks=slow),
    ],
)
def test_twenty_steps_on_eight_processes(workers, architecture, tied, options):
    batches = [
        token_batch(8, 32 if "compile" in options else 12, seed, ragged=True) for seed in range(20)
    ]
    check(
        TARGET,
        lambda: tiny_model(architecture, tie_word_embeddings=tied),
        batches,
        workers,
        make_optimizer=adamw,
        clip=1.0,
        micro_batches=2,
        sequence_parallel=True,
        **options,
    )


def test_zero_3_under_a_zero_bubble_schedule_on_three_axes():
    batches = [token_batch(8, 12, seed, ragged=True) for seed in range(2)]
    options = {"sharding_stage": 3, "schedule": "zero_bubble", "micro_batches": 2, "clip": 1.0}
    check(TARGET, lambda: tiny_model("qwen2"), batches, sequence_parallel=True, **options)


@pytest.mark.parametrize(
    ("schedule", "real"),
    [
        *((name, False) for name in SCHEDULES if name != "zbv"),
        *(pytest.param(name, True, marks=[sweep] * (name != "zbv")) for name in SCHEDULES),
    ],
)
def test_each_schedule_takes_changing_lengths_and_evaluation(workers, schedule, real):
    batches = [token_batch(4, length, length, padded=True) for length in (8, 16, 5)]

    def make_model():
        return tiny_model(num_hidden_layers=4, tie_word_embeddings=True)

    options = {"micro_batches": 4, **SCHEDULES[schedule]}
    records = check({"pp": 2}, make_model, batches, workers if real else None, clip=0.3, **options)

    def with_evaluation(mesh=None):
        model, strategy = make_model(), mw.Strategy(compile=False, clip_grad_norm=0.3, **options)
        mesh = mesh or mw.init_mesh(pp=2)
        run = mw.distribute(model, sgd(model), batches[0], mesh, strategy=strategy)
        return [(run.eval()(batch).item(), run.train()(batch).item()) for batch in batches]

    found = workers(2).run(with_evaluation) if real else simulate({"pp": 2}, with_evaluation)
    evaluated, trained = zip(*found[0])
    assert list(trained) == records[0].losses
    assert evaluated == pytest.approx(trained, rel=1e-6)


@pytest.mark.parametrize(
    ("sizes", "micro_batches"), [({"dp": 1}, 4), ({"dp": 4}, 1), ({"dp": 2}, 2)]
)
def test_the_loss_is_normalised_over_the_whole_batch(sizes, micro_batches):
    batch = token_batch(4, 16)
    for row, counted in enumerate([0, 3, 9, 15]):
        batch["labels"][row, counted + 1 :] = -100
    check(sizes, tiny_model, [batch], micro_batches=micro_batches)


def weight_penalty(model, batch):
    return model(*batch), sum(p.square().sum() for p in model.blocks[1].parameters())


@pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda o, b: (o[0] - b[1]).square().sum() / 128,
        lambda o, b: (o[0] - b[1]).square().sum() / len(b[1]) / 9 + 0.01 * o[1],
        lambda o, b: ((o[0] - b[1]).abs() * (b[1] > 0)).sum() / (b[1] > 0).sum().clamp(min=1),
        lambda o, b: (o[0] * (b[1] - b[1].mean(0))).mean(1).square().mean(),
        lambda o, b: F.cross_entropy(o[0], b[1].argmax(1), torch.arange(6.0), label_smoothing=0.1),
        lambda o, b: (
            -F.logsigmoid(torch.sub(*torch.cat([o[0], o[0] * b[1]]).sum(1).chunk(2))).mean()
        ),
        lambda o, b: o[0][torch.arange(len(b[1])), b[1].argmax(1)].square().mean(),
    ],
)
def test_micro_batches_change_no_kind_of_loss(loss_fn):
    options = {"loss_fn": loss_fn, "forward_fn": weight_penalty, "sharding_stage": 3}
    check({"pp": 2, "dp": 2}, Mlp, vectors(2, rows=7), micro_batches=3, **options)


def with_batch_norm():
    model = Mlp()
    model.blocks[0].dropout = nn.BatchNorm1d(12)
    model.blocks[0].up.bias = None
    return model


def test_a_layer_that_couples_rows_warns_and_stays_right():
    with pytest.warns(mw.MeshwrightWarning, match="couples the rows"):
        check({"pp": 2, "dp": 2}, with_batch_norm, vectors(2, rows=6), loss_fn=mse, micro_batches=2)


class Skipping(nn.Module):
    """No repeated module, a skip across all stages, and conditioning that every stage reads."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.condition, self.a, self.b, self.c = (nn.Linear(6, 6) for _ in range(4))

    def forward(self, x, y):
        condition = self.condition(y).tanh()
        first = self.a(x) * condition
        return self.c((self.b(first.tanh()) + condition).tanh()) + first + condition


@pytest.mark.parametrize("options", [{}, {"pipeline_cuts": ["b", "c"], "recompute": "full"}])
def test_values_reach_every_stage_that_reads_them(options):
    def look(run):
        return {name[0:2]: plan.stage for name, plan in run.plan.parameters.items()}

    records = check(
        {"pp": 3}, Skipping, vectors(), loss_fn=mse, micro_batches=2, look=look, **options
    )
    assert set(records[0].seen.values()) == {0, 1, 2}
    assert not options or records[0].seen == {"co": 0, "a.": 0, "b.": 1, "c.": 2}


def test_a_stage_holds_only_its_weights_and_masks_are_not_sent():
    def script(mesh):
        model, batch = tiny_model(num_hidden_layers=6, vocab_size=600), token_batch(padded=True)
        run = mw.distribute(model, sgd(model), batch, mesh, strategy=mw.Strategy(compile=False))
        sent = [e.bytes for e in run.collectives() if e.kind == "send" and e.phase != "after"]
        assert sent == [4 * 12 * 64 * 4]
        held = run.state_dict()["model"]
        return [held[f"model.layers.{index}.mlp.up_proj.weight"].numel() > 0 for index in range(6)]

    # The head and the loss cost about as much as two layers.
    assert simulate({"pp": 2}, script) == [[True] * 4 + [False] * 2, [False] * 4 + [True] * 2]


@pytest.mark.parametrize("sizes", [{"dp": 2, "tp": 2}, {"tp": 4}])
def test_a_replicated_gradient_counts_once_in_the_norm(sizes):
    def make_model():
        model = Mlp()
        model.shift = nn.Parameter(torch.ones(6))
        return model

    def forward(model, batch):
        return model(*batch) + 5 * model.shift

    records = check(
        sizes, make_model, vectors(), loss_fn=mse, forward_fn=forward, clip=0.5, sharding_stage=2
    )
    assert min(records[0].norms) > 0.5


def test_traffic_overlaps_with_work():
    def script(mesh):
        model = Mlp(blocks=3)
        strategy = mw.Strategy(compile=False, sharding_stage=3)
        run = mw.distribute(model, sgd(model), vectors()[0], mesh, loss_fn=mse, strategy=strategy)
        return [step.instruction for step in run._engine.compiled()[1].steps]

    steps = simulate({"dp": 2, "tp": 2}, script)[0]
    kinds = [type(step).__name__ for step in steps]

    def first(block):
        return next(i for i, step in enumerate(steps) if getattr(step, "block", "") == block)

    fetched = [
        step.origin.module
        for step in steps[: first("forward blocks.0")]
        if type(step).__name__ == "Gather"
    ]
    assert set(fetched) == {"blocks.0", "blocks.1"}
    assert kinds.index("Scatter") < first("backward blocks.0")
    start = kinds.index("Start", first("backward blocks.2"))
    during = steps[start : kinds.index("Wait", start)]
    assert any(type(step).__name__ == "Accumulate" and step.views for step in during)  # a product


def test_a_block_used_again_on_a_later_stage_stays_there_when_the_shape_changes():
    def forward(model, batch):
        return model.blocks[0](model(*batch))

    def look(run):
        return run.plan.parameters["blocks.0.up.weight"].stored.mesh.ranks

    batches = [*vectors(1), *vectors(2, rows=3)]
    options = {"loss_fn": mse, "forward_fn": forward, "micro_batches": 2, "sharding_stage": 2}
    records = check({"pp": 3, "dp": 2}, lambda: Mlp(blocks=3), batches, look=look, **options)
    assert records[0].seen == (0, 1, 4, 5)


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize("frozen", [0, 1], ids=["first", "last"])
def test_a_stage_may_be_frozen(frozen, schedule):
    def make_model():
        model = Mlp()
        model.blocks[frozen].requires_grad_(False)
        return model

    options = {"micro_batches": 2, "sharding_stage": 3, "schedule": schedule, "recompute": "full"}
    check({"pp": 2, "dp": 2}, make_model, vectors(), loss_fn=mse, **options)
