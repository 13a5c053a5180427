"""DiT and LargeDiT on a mesh, against one device."""

from functools import partial

import pytest
import torch
from support.compare import (
    adamw,
    assert_same_run,
    check,
    distance,
    on_mesh,
    on_one_device,
    sgd,
)
from support.diffusion import DIFFUSION, TINY, latent_batch, tiny_dit

import meshwright as mw
from meshwright.job.simulator import simulate
from meshwright.models.dit.build import build_model
from meshwright.models.dit.loss import diffusion_forward, diffusion_loss

pytestmark = pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
slow = pytest.mark.slow
TARGET = {"pp": 2, "dp": 2, "tp": 2}
KINDS = pytest.mark.parametrize("kind", TINY)
MODES = pytest.mark.parametrize("mode", ["static", "dynamic"])
STARTS = pytest.mark.parametrize("random", [False, True], ids=["new", "random"])
TRAINING = {"make_optimizer": adamw, "clip": 1.0, **DIFFUSION}


def batches(steps, **options):
    return [latent_batch(seed, **options) for seed in range(steps)]


@slow
@KINDS
@MODES
@STARTS
def test_thirty_steps_in_fp32(kind, mode, random):
    options = {"mode": mode, "micro_batches": 2, "sharding_stage": 3 if random else 1}
    check(TARGET, partial(tiny_dit, kind, random), batches(30), **options, **TRAINING)


@slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [("DiT", {"compile": True}), ("LargeDiT", {}), ("LargeDiT", {"mode": "dynamic"})],
    ids=["DiT compiled", "LargeDiT static", "LargeDiT dynamic"],
)
def test_thirty_steps_on_eight_processes(workers, kind, options):
    strategy = {"micro_batches": 2, "sharding_stage": 2, "sequence_parallel": True}
    check(TARGET, partial(tiny_dit, kind), batches(30), workers, **strategy, **options, **TRAINING)


def on_bf16_copies(model, batch):
    copies = {name: parameter.bfloat16() for name, parameter in model.named_parameters()}
    return diffusion_forward(lambda *args: torch.func.functional_call(model, copies, args), batch)


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@slow
@KINDS
@MODES
@STARTS
def test_thirty_steps_in_bf16_are_as_close_to_fp32_as_bf16_on_one_device(kind, mode, random):
    make_model, data = partial(tiny_dit, kind, random), batches(30)
    exact = on_one_device(make_model, data, **TRAINING)
    plain = on_one_device(make_model, data, **{**TRAINING, "forward_fn": on_bf16_copies})
    options = {"mode": mode, "precision": "bf16", "micro_batches": 2, "sharding_stage": 2}
    ours = simulate(TARGET, lambda mesh: on_mesh(mesh, make_model, data, **options, **TRAINING))[0]
    for measure in (
        lambda r: torch.tensor(r.losses),
        lambda r: flat(r.gradients[0]),
        lambda r: flat(r.gradients[-1]),
        lambda r: flat(r.weights),
    ):
        allowed = 2 * distance(measure(plain), measure(exact))
        assert 0 < distance(measure(ours), measure(exact)) <= allowed


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("LargeDiT", "static"),
        pytest.param("DiT", "dynamic", marks=slow),
        pytest.param("DiT", "static", marks=slow),
        pytest.param("LargeDiT", "dynamic", marks=slow),
    ],
)
def test_noise_time_steps_and_dropped_labels_do_not_depend_on_the_layout(kind, mode):
    script = partial(
        on_mesh, make_model=partial(tiny_dit, kind), batches=batches(2, rows=7, draws=False)
    )
    (expected,) = simulate({"dp": 1}, partial(script, **TRAINING))
    options = {"mode": mode, "micro_batches": 2, "sharding_stage": 1, "recompute": "full"}
    assert_same_run(simulate(TARGET, partial(script, **options, **TRAINING)), expected)
    null_rows = [g["y_embedder.embedding_table.weight"][-1] for g in expected.gradients]
    assert any(row.any() for row in null_rows)


def test_each_step_draws_afresh_from_the_right_distributions():
    def with_moments(output, batch):
        moments = {
            "variance": output["noise"].square().mean(),
            "time": output["timesteps"].float().mean(),
        }
        return {**diffusion_loss(output, batch), **moments}

    def script(mesh):
        model = tiny_dit(num_layers=1, sample_size=2)
        batch = latent_batch(rows=2000, draws=False, config=model.config)
        options = {"forward_fn": diffusion_forward, "loss_fn": with_moments}
        torch.manual_seed(0)
        strategy = mw.Strategy(compile=False)
        run = mw.distribute(model, sgd(model), batch, mesh, strategy=strategy, **options)
        return [(run(batch), {k: float(v) for k, v in run.metrics.items()})[1] for _ in range(2)]

    first, second = simulate({"dp": 1}, script)[0]
    for metrics in (first, second):
        assert metrics["variance"] == pytest.approx(1, abs=0.04)
        assert metrics["time"] == pytest.approx(499.5, abs=26)
    assert first["variance"] != second["variance"] and first["time"] != second["time"]


@pytest.mark.parametrize(
    ("ranks", "mode"),
    [
        (4, "dynamic"),
        *(pytest.param(n, "static", marks=slow) for n in (2, 3, 4)),
        *(pytest.param(n, "dynamic", marks=slow) for n in (2, 3)),
    ],
)
def test_qk_norm_is_over_all_heads_at_every_tp(ranks, mode):
    def look(run):
        return {row["name"]: row["placements"]["tp"] for row in run.plan.placements()}

    make_model = partial(tiny_dit, "LargeDiT", num_layers=1, num_attention_heads=12, n_kv_heads=4)
    records = check({"tp": ranks}, make_model, batches(1), mode=mode, look=look, **TRAINING)
    for name in ("wq", "wk", "wv", "wo"):
        assert records[0].seen[f"layers.0.attention.{name}.weight"].startswith("shard")
    assert records[0].gradients[0]["layers.0.attention.q_norm.weight"].all()


@KINDS
def test_a_meta_model_starts_from_the_same_weights_on_every_mesh(kind):
    config = TINY[kind].changed({"num_layers": 1})

    def script(mesh):
        torch.manual_seed(3)
        with torch.device("meta"):
            model = build_model(config)
        strategy = mw.Strategy(compile=False, sharding_stage=3)
        run = mw.distribute(model, sgd(model), latent_batch(), mesh, strategy=strategy, **DIFFUSION)
        return run.full_state_dict()

    (alone,) = simulate({"dp": 1}, script)
    torch.testing.assert_close(simulate({"dp": 2, "tp": 2}, script)[0], alone, rtol=0, atol=0)
    for name, real in tiny_dit(kind, random=False, num_layers=1).state_dict().items():
        if name == "pos_embed" or real.unique().numel() == 1:
            torch.testing.assert_close(alone[name], real, rtol=0, atol=1e-7)
        else:
            assert alone[name].std().item() == pytest.approx(real.std().item(), rel=0.2), name


@MODES
def test_without_a_learned_variance_or_a_null_label(mode):
    changes = {"learn_sigma": False, "class_dropout_prob": 0, "num_layers": 1}
    data = batches(1, config=TINY["DiT"].changed(changes))
    check({"dp": 2}, partial(tiny_dit, **changes), data, mode=mode, **TRAINING)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DiT", "LargeDiT"])
def test_compiled_blocks_have_the_gradients_of_one_device(kind):
    """DiT's residual stream is transposed, which Inductor has been seen to get wrong."""
    batches = [latent_batch(seed) for seed in range(2)]
    report = mw.verify(
        lambda: tiny_dit(kind), sgd, batches, mw.init_mesh(), mode="static", **DIFFUSION
    )
    assert report.same, report
