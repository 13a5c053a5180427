"""Right runs are called the same, whatever the model does."""

import copy
import itertools
import json
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import marked
from support.compare import on_one_device, sgd
from support.diffusion import DIFFUSION, latent_batch, tiny_dit
from support.small import EAGER, Mlp, mse, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


def tokens(steps=3, rows=4):
    return [token_batch(rows, 12, seed, ragged=True) for seed in range(steps)]


def test_the_reference_is_plain_pytorch_and_every_tensor_is_compared():
    strategy = mw.Strategy(micro_batches=2, sharding_stage=1, clip_grad_norm=0.5)
    sizes = {"dp": 2, "tp": 2, "pp": 2}
    report = mw.verify(tiny_model, sgd, tokens(), sizes, strategy=strategy)
    assert report.same and report.first_difference is None
    plain = on_one_device(tiny_model, tokens(), clip=0.5)
    runs = json.loads(report.to_json())["runs"]
    assert list(runs) == ["one device", "one device, fp64", "dynamic", "static"]
    for run in runs.values():
        assert run["losses"] == pytest.approx(plain.losses, rel=1e-5)
        assert run["grad_norms"] == pytest.approx(plain.norms, rel=1e-5)
    for run, kind in itertools.product(report.runs, ("gradient", "weight")):
        assert {check.tensor for check in run.checks(kind)} == plain.gradients[0].keys()
        assert all(0 < check.error <= check.tolerance < 1e-4 for check in run.checks(kind))
    assert "8 ranks were simulated" in str(report)


@pytest.mark.slow
def test_the_tolerance_follows_the_precision():
    found = {}
    for precision, changes in ("fp32", {}), ("fp16", {"loss_scale": 2.0**19}), ("bf16", {}):
        strategy = mw.Strategy(precision=precision, **changes)
        report = mw.verify(
            tiny_model, adamw, tokens(6), {"tp": 2}, strategy=strategy, mode="static"
        )
        assert report.same, report
        assert any("overflowed" in note for note in report.notes) == (precision == "fp16")
        found[precision] = report.runs[0].worst["gradient", "lm_head.weight"].tolerance
    assert 100 * found["fp32"] < 3 * found["fp16"] < found["bf16"] < 0.1


def test_dropout_and_drawn_noise_are_the_references():
    def gpt2():
        return tiny_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1)

    with pytest.warns(mw.MeshwrightWarning, match="dropout"):
        report = mw.verify(gpt2, adamw, tokens(2), {"dp": 2, "tp": 2})
    assert report.same, report
    batches = [latent_batch(seed, draws=False) for seed in range(2)]
    assert (report := mw.verify(tiny_dit, adamw, batches, {"tp": 2}, **DIFFUSION)), report
    assert all(check.tolerance < 1e-3 for check in report.runs[0].checks("loss"))


def test_a_fresh_dit_from_the_meta_device_says_what_its_zero_gates_hide():
    def fresh():
        with torch.device("meta"):
            return tiny_dit(random=False)

    report = mw.verify(fresh, adamw, [latent_batch()], {"tp": 2}, mode="static", **DIFFUSION)
    assert report.same and any("zero at every step" in note for note in report.notes)


def test_buffers_state_frozen_weights_and_metrics():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 6)
            self.first.weight.requires_grad_(False)
            self.unused, self.calls = nn.Linear(2, 2), 0

        def forward(self, x, y):
            self.calls += 1
            return self.last(self.norm(self.first(x)).relu()) * self.calls

    def loss(output, batch):
        return {"loss": mse(output, batch), "size": output.abs().mean()}

    report = mw.verify(Net, adamw, vectors(rows=8), {"dp": 2}, loss_fn=loss, mode="dynamic")
    assert report.same, report
    assert {("buffer", "norm.running_var"), ("metric", "size")} < report.runs[0].worst.keys()


def test_a_rounding_at_the_kink_of_a_relu_is_no_difference():
    class Kinked(nn.Module):
        """Its input to the ReLU is zero but for rounding, and the ranks round otherwise."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(64, 4))
            self.bias = nn.Parameter(-torch.ones(64) @ self.weight.detach())

        def forward(self, x):
            mesh = mw.get_mesh()
            return (mw.reshard(x, mesh, [mw.Shard(1)]) @ self.weight + self.bias).relu().sum()

    for seed in range(3):
        torch.manual_seed(seed)
        report = mw.verify(Kinked, sgd, [(torch.ones(2, 64),)], {"tp": 8}, mode="dynamic")
        assert report.same and any("Rounding alone" in note for note in report.notes), report


@pytest.mark.slow
def test_marks_are_off_in_the_reference():
    def by_hand():
        return marked.mark_llama(marked.llama(), mw.get_mesh())[0]

    def by_plan():
        config = {"mp_config": {"parallelize_plan": marked.MEGATRON}}
        return mw.parallelize(marked.llama(), config=config)[0]

    batches = list(marked.batches(2))
    assert (report := mw.verify(by_hand, adamw, batches, {"pp": 2, "dp": 2, "tp": 2})), report
    assert (report := mw.verify(by_plan, adamw, batches, {"tp": 2})), report
    assert mw.get_mesh() is None


def test_on_real_processes_every_rank_gets_the_report_and_keeps_its_random_numbers(workers):
    def script():
        torch.manual_seed(dist.get_rank())
        before = torch.get_rng_state()

        def make():
            mw.init_mesh(dp=2)
            dist.barrier()
            return nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.2))

        options = {"forward_fn": lambda model, batch: model(batch[0]), "loss_fn": mse}
        report = mw.verify(make, sgd, vectors(), mw.init_mesh(dp=2), strategy=EAGER, **options)
        return report.same, report.to_json(), torch.equal(before, torch.get_rng_state())

    first, second = workers(2).run(script)
    assert first == second and first[0] and first[2]


def test_a_mode_that_cannot_run_the_model_is_named():
    class Branching(Mlp):
        def forward(self, x, y):
            return super().forward(x if self.blocks[0].up(x).sum() > 0 else -x)

    report = mw.verify(Branching, sgd, vectors(), {"dp": 2}, loss_fn=mse)
    assert report.same and [run.name for run in report.runs] == ["dynamic"]
    assert any("There is no static run" in note for note in report.notes)
    with pytest.raises(mw.InputError, match="dynamic"):
        mw.verify(Branching, sgd, vectors(), {"dp": 2}, loss_fn=mse, mode="static")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"make_model": Mlp()}, "builds the model anew"),
        ({"batches": []}, "1 to 1000 batches"),
        ({"batches": itertools.repeat(vectors()[0])}, "1 to 1000 batches"),
        ({"batches": {"x": torch.ones(2)}}, "Give a list"),
        ({"mesh": "dp=2"}, "init_mesh"),
        (
            {"make_optimizer": lambda m: mw.shard_optimizer(sgd(m), mw.ShardingStage1())},
            "ShardingStage1",
        ),
        ({"mode": "eager"}, "mode is 'eager'"),
        ({"loss_fn": lambda o, b, beta: mse(o, b) * beta}, "keyword of loss_fn"),
        ({"loss_fn": lambda o, b: F.mse_loss(o, b[1]) / 0}, "not finite on one device either"),
    ],
)
def test_bad_input_is_named(changes, message):
    options = {"make_model": Mlp, "batches": vectors(), "mesh": {"dp": 2}, "loss_fn": mse}
    with pytest.raises(mw.InputError, match=message):
        mw.verify(**{"make_optimizer": sgd} | options | changes)


def test_a_model_marked_outside_make_model_is_refused():
    model = mw.shard_layer(Mlp(), mesh := mw.init_mesh())
    with pytest.raises(mw.InputError, match="marked outside make_model"):
        mw.verify(lambda: copy.deepcopy(model), sgd, vectors(), mesh, loss_fn=mse)


def test_masks_16_bit_tensors_and_pythons_random_numbers():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(6)
            self.register_buffer("mask", torch.arange(6) > 1)

        def forward(self, x, y):
            return (self.norm(self.layer(x)) * self.mask * random.random() - y).square().mean()

    batches = [tuple(tensor.bfloat16() for tensor in batch) for batch in vectors(2, 8)]
    with pytest.warns(mw.MeshwrightWarning, match="16-bit weights"):
        report = mw.verify(lambda: Odd().bfloat16(), sgd, batches, {"dp": 2}, mode="dynamic")
    assert report.same, report
    strategy = mw.Strategy(precision="bf16")
    assert (report := mw.verify(Odd, sgd, batches, {"dp": 2}, strategy=strategy)), report


def test_an_optimizer_may_write_to_its_gradients():
    def nesterov(model):
        return torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True)

    assert (report := mw.verify(Mlp, nesterov, vectors(), {"dp": 2}, loss_fn=mse)), report
