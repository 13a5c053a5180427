"""`distribute(mode="dynamic")` on unmodified models."""

import random
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.compare import (
    adamw,
    assert_same_run,
    assert_tensors_match,
    check,
    on_mesh,
    on_one_device,
    sgd,
)
from support.eager import refusal
from support.small import start, vectors
from support.zoo import ARCHITECTURES, VOCABULARY, tiny_model, token_batch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright import _torch
from meshwright.dynamic.tensors import MeshTensor
from meshwright.job.simulator import simulate

BATCHES = [token_batch(), token_batch(rows=5, length=9, seed=1, padded=True)]
HIDDEN_BYTES = 4 * 12 * 64 * 4
check_dynamic = partial(check, mode="dynamic")


class MatrixWork(TorchDispatchMode):
    """Counts the multiply-adds on plain tensors, which is what a rank really computes."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if MeshTensor in types:
            return NotImplemented
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            self.total += result.numel() * args[-1].shape[-2]
        elif "flash_attention" in name:
            self.total += args[0].numel() * args[0].shape[2] * (4 if "backward" in name else 2)
        return result


def traffic_of_a_block(run):
    run(BATCHES[0])
    inside = (e for e in run.collectives() if ".1." in f"{e.module}." and e.phase != "gradients")
    return Counter((e.phase, e.kind, e.bytes) for e in inside)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_unmarked_model_matches_one_device_with_a_quarter_of_the_work(architecture):
    def work_of(step):
        with MatrixWork() as work:
            step(BATCHES[0])
        return work.total

    make_model = partial(tiny_model, architecture)
    records = check_dynamic({"dp": 2, "tp": 2}, make_model, BATCHES, look=work_of)
    whole = work_of(lambda batch: make_model()(**batch).loss.backward())
    assert all(0.23 < record.seen / whole < 0.27 for record in records)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "phi3"])
@pytest.mark.slow
def test_a_block_has_megatrons_traffic_on_real_processes(workers, architecture):
    make_model = partial(tiny_model, architecture)
    options = {"make_optimizer": adamw, "clip": 1.0, "look": traffic_of_a_block}
    for record in check_dynamic({"dp": 2, "tp": 2}, make_model, BATCHES[:1], workers, **options):
        phases = ("forward", "backward")
        assert record.seen == {(phase, "all_reduce", HIDDEN_BYTES // 2): 2 for phase in phases}


def test_a_split_sequence_turns_the_all_reduces_into_gathers_and_scatters():
    options = {"sequence_parallel": True, "look": traffic_of_a_block}
    for record in check_dynamic({"tp": 2}, tiny_model, BATCHES, **options):
        assert {kind for _, kind, _ in record.seen} == {"all_gather", "reduce_scatter"}


@pytest.mark.parametrize(
    ("sizes", "strategy"),
    [
        ({"dp": 1}, {}),
        ({"dp": 3}, {"sharding_stage": 1}),
        ({"dp": 4}, {"sharding_stage": 2, "sharding_degree": 2}),
        ({"dp": 2, "tp": 3}, {"sharding_stage": 3}),
        ({"pp": 2, "dp": 2}, {"sharding_stage": 3}),
        pytest.param(
            {"pp": 2, "dp": 2, "tp": 2},
            {"sharding_stage": 1, "sequence_parallel": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_meshes_and_strategies_match_one_device(workers, sizes, strategy):
    make_model = partial(tiny_model, "qwen2", tie_word_embeddings=True)
    batches = [*BATCHES, token_batch(rows=1, seed=2, ragged=True)]
    real = workers if len(sizes) == 3 else None
    check_dynamic(sizes, make_model, batches, real, clip=0.5, **strategy)


def test_each_pipeline_stage_computes_its_own_blocks():
    def work(run):
        with MatrixWork() as counted:
            run(BATCHES[0])
        return counted.total, [e.kind for e in run.collectives() if e.bytes == HIDDEN_BYTES]

    first, last = (r.seen for r in check_dynamic({"pp": 2}, tiny_model, BATCHES, look=work))
    assert 0.4 < first[0] / (first[0] + last[0]) < 0.6
    assert first[1] == last[1] == ["send"]


def test_stage_3_holds_at_most_two_blocks_of_weights():
    def script(mesh):
        model, held = tiny_model(num_hidden_layers=4), []
        strategy = mw.Strategy(sharding_stage=3)
        run = mw.distribute(model, sgd(model), BATCHES[0], mesh, mode="dynamic", strategy=strategy)

        def count(*_):
            storages = run._updater.store.storages
            held.append(len({s.bucket.label for s in storages if s._weights is not None}))

        def in_both_passes(module, inputs, output):
            count()
            output.register_hook(count)

        for layer in model.model.layers:
            layer.mlp.register_forward_hook(in_both_passes)
        run(BATCHES[0])
        count()
        return held

    assert simulate({"dp": 2}, script) == [[2] * 8 + [0]] * 2


class Routed(nn.Module):
    """Only rows whose first feature is positive go through `rare`, and nothing uses `never`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)
        self.rare, self.never = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("average", torch.zeros(8))

    def forward(self, x):
        h = self.down(F.gelu(self.up(x)))
        while h.abs().max() > 0.3:
            h = h / 2
        chosen = x[:, 0] > 0
        if chosen.any():
            h[chosen] = self.rare(h[chosen])
        self.average = 0.9 * self.average + 0.1 * h.detach().mean(0)
        return (h - x).square().mean()


def rows_with(*signs):
    x = torch.arange(8.0 * len(signs)).view(-1, 8).cos()
    x[:, 0] = torch.tensor(signs)
    return (x,)


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("example_uses_it", [False, True])
def test_control_flow_on_data_matches_one_device(example_uses_it, stage):
    batches = [rows_with(-1, -1, -1, -1), rows_with(1, -1, -1, -1), rows_with(-1, -1, -1)]
    options = {"make_optimizer": adamw, "sharding_stage": stage, "look": lambda run: run.plan}
    record, *_ = check_dynamic({"dp": 2, "tp": 2}, Routed, batches[example_uses_it:], **options)
    split = {row["name"] for row in record.seen.placements() if "shard" in row["placements"]["tp"]}
    assert {"up.weight", "down.weight"} <= split
    assert ("rare.weight" in split, "never.weight" in split) == (example_uses_it, False)


def test_a_model_that_cannot_be_traced_runs_whole_with_rank_0s_python_randomness(workers):
    class Opaque(Routed):
        def forward(self, x):
            return super().forward(x * random.random()) * float(self.up(x).detach().numpy().max())

    batches = [rows_with(1, -1, 1)] * 2

    def script():
        mesh = mw.init_mesh(dp=2, tp=2)
        random.seed(mesh.rank)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            record = on_mesh(mesh, Opaque, batches, mode="dynamic")
        assert any("no graph to plan from" in str(w.message) for w in caught) == mesh.is_main
        return record

    random.seed(0)
    expected = on_one_device(Opaque, batches)
    assert_same_run(workers(4).run(script), expected)


def test_a_weight_used_inside_and_outside_a_reentrant_checkpoint_gets_both_gradients():
    class Twice(nn.Linear):
        def forward(self, x):
            inner = super().forward
            return inner(checkpoint(inner, inner(x).tanh(), use_reentrant=True)).square().mean()

    def make_model():
        torch.manual_seed(0)
        return Twice(8, 8)

    for stage in (0, 2):
        check_dynamic({"dp": 2}, make_model, [rows_with(1, -1, 1)], sharding_stage=stage)


def test_random_numbers_are_those_of_static_mode_on_one_device():
    def noisy_loss(output, batch):
        return output.loss + (output.logits * torch.randn(VOCABULARY)).mean()

    make_model = partial(tiny_model, "gpt2", resid_pdrop=0.2, embd_pdrop=0.1, attn_pdrop=0.1)
    script = partial(on_mesh, make_model=make_model, batches=[BATCHES[0]] * 2, loss_fn=noisy_loss)
    with pytest.warns(mw.MeshwrightWarning, match="runs unfused"):
        (expected,) = simulate({"dp": 1}, script)
        assert_same_run(simulate({"dp": 2, "tp": 2}, partial(script, mode="dynamic")), expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_is_no_further_from_fp32_than_twice_one_devices(precision):
    def gradients(sizes, **strategy):
        script = partial(on_mesh, make_model=tiny_model, batches=BATCHES[:1], mode="dynamic")
        found = simulate(sizes, partial(script, **strategy))[0].gradients[0]
        return torch.cat([gradient.flatten() for gradient in found.values()])

    options = {"precision": precision, **({"loss_scale": 1024.0} if precision == "fp16" else {})}
    exact = gradients({"dp": 1})
    alone, parallel = (gradients(sizes, **options) for sizes in ({"dp": 1}, {"dp": 2, "tp": 2}))
    assert 0 < (parallel - exact).norm() <= 2 * (alone - exact).norm() < 0.1 * exact.norm()


def test_evaluation_prediction_metrics_and_scalars():
    def loss_fn(output, batch, scale):
        return {"loss": output.loss * scale, "top": output.logits.argmax(-1)}

    def script(mesh):
        model, reference, batch = tiny_model(), tiny_model(), BATCHES[1]
        run = mw.distribute(model, sgd(model), BATCHES[0], mesh, loss_fn=loss_fn, mode="dynamic")
        expected = reference(**batch)
        torch.testing.assert_close(run.eval()(batch, scale=3.0), expected.loss * 3)
        assert torch.equal(run.metrics["top"], expected.logits.argmax(-1))
        logits = run.predict()(batch).logits
        assert type(logits) is torch.Tensor
        torch.testing.assert_close(logits, expected.logits)
        with pytest.raises(mw.MeshwrightError, match="belongs to a run"):
            model(**batch)
        assert_tensors_match(run.full_state_dict(), reference.state_dict(), 0)

    simulate({"dp": 2, "tp": 2}, script)


def test_marks_are_kept():
    def script(mesh):
        def make_model():
            model = tiny_model()
            projection = model.model.layers[0].mlp.up_proj
            projection.weight = mw.shard_tensor(
                projection.weight, mesh, [mw.Replicate(), mw.Shard(1)]
            )
            return model

        return on_mesh(mesh, make_model, BATCHES, mode="dynamic", look=lambda run: run.plan)

    records = simulate({"dp": 2, "tp": 2}, script)
    assert_same_run(records, check_dynamic({"dp": 1}, tiny_model, BATCHES)[0])
    assert "tp=shard(1)" in records[0].seen.explain("model.layers.0.mlp.up_proj.weight")


def test_bad_input_raises_on_every_rank_and_changes_no_weight():
    def script(mesh):
        model = tiny_model()
        start = partial(mw.distribute, model, sgd(model), BATCHES[0], mesh, mode="dynamic")
        refusal(partial(start, strategy=mw.Strategy(precision="fp8")), "fp8", 'mode="static"')
        run, bad = start(), token_batch()
        bad["labels"][3, 5] = VOCABULARY
        refusal(lambda: run(bad), f"outside the {VOCABULARY} classes")
        refusal(run.dist_main_program, "no Program")
        return run(BATCHES[0]).item()

    expected = tiny_model()(**BATCHES[0]).loss.item()
    assert simulate({"dp": 2, "tp": 2}, script) == pytest.approx([expected] * 4, rel=1e-5)


def test_later_calls_name_the_backward_lines_without_walking_the_stack_in_each_operation():
    def script(mesh):
        run, lists, modes = start(mesh, mode="dynamic"), [], []
        noting = lambda *_: modes.append(len(_torch.function_modes()))  # noqa: E731
        run._spec.model.register_forward_pre_hook(noting)
        for batch in vectors(3):
            run(batch)
            lists.append(run.collectives())
        assert lists[0] == lists[2] and modes[2] == modes[0] - 1
        return {e.module for e in lists[2] if e.phase == "backward"}

    assert simulate({"tp": 2}, script) == [{"blocks.0.down"}] * 2
