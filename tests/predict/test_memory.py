"""The predicted peak, against the live tensors of real processes."""

import gc

import pytest
import torch
from support.compare import adamw
from support.diffusion import DIFFUSION, latent_batch, tiny_dit
from support.meter import Meter
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.api.preview import Predictor
from meshwright.api.specification import Specification
from meshwright.layout.mesh import Mesh
from meshwright.predict.hardware import named
from meshwright.runtime.optimizer_kinds import states_per_weight

CPU = named("h100").model_copy(update={"name": "local", "device": "cpu"})
SLOW = pytest.mark.slow


def case(kind):
    if kind == "DiT":
        return tiny_dit(), latent_batch(), DIFFUSION
    if kind == "large head":
        return tiny_model(vocab_size=4000, num_hidden_layers=1), token_batch(18, 64), {}
    return tiny_model(num_hidden_layers=4), token_batch(8, 32), {}


@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        ("Llama", {"dp": 2}, {"sharding_stage": 3, "precision": "bf16", "recompute": "full"}),
        ("Llama", {"pp": 2}, {"micro_batches": 4, "schedule": "zero_bubble"}),
        ("DiT", {"tp": 2}, {}),
        ("large head", {"dp": 2}, {}),
        pytest.param("large head", {"tp": 2}, {"precision": "bf16"}, marks=SLOW),
        pytest.param("Llama", {"tp": 2}, {"precision": "fp8"}, marks=SLOW),
        pytest.param("Llama", {"dp": 2}, {"offload_activations": True}, marks=SLOW),
        pytest.param("Llama", {"dp": 2}, {}, marks=SLOW),
        pytest.param("Llama", {"dp": 2}, {"sharding_stage": 2, "micro_batches": 2}, marks=SLOW),
        pytest.param("Llama", {"tp": 2}, {"sequence_parallel": True}, marks=SLOW),
        pytest.param("DiT", {"dp": 2}, {"sharding_stage": 1, "recompute": "selective"}, marks=SLOW),
    ],
)
def test_each_ranks_peak_is_within_5_percent(workers, kind, sizes, options):
    strategy = mw.Strategy(compile=False, **options)

    def script():
        model, batch, functions = case(kind)
        with Meter(old=model.parameters()) as meter:
            mesh = mw.init_mesh(**sizes)
            run = mw.distribute(model, adamw(model), batch, mesh, strategy=strategy, **functions)
            run(batch)
            gc.collect()
            meter.peak = 0
            run(batch)
        return meter.peak

    model, batch, functions = case(kind)
    task = Specification(
        model, adamw(model), functions.get("loss_fn"), functions.get("forward_fn"), strategy
    )
    predictor = Predictor.of(task, batch)
    traces = predictor.predict(predictor.preview(Mesh.of(sizes), strategy), CPU).timelines
    measured = workers(2).run(script)
    for trace in traces:
        assert trace.peak.total == pytest.approx(measured[trace.rank], rel=0.05)


@pytest.mark.parametrize(
    ("kind", "options", "states"),
    [
        (torch.optim.SGD, {}, 0),
        (torch.optim.SGD, {"momentum": 0.9}, 1),
        (torch.optim.AdamW, {}, 2),
        (torch.optim.Adam, {"amsgrad": True}, 3),
        (torch.optim.Adafactor, {}, 0),
    ],
)
def test_the_optimizers_state_is_counted_and_left_alone(kind, options, states):
    weight = torch.nn.Parameter(torch.ones(3, device="meta"))
    optimizer = kind([weight], **options)
    assert states_per_weight(optimizer) == states
    assert not optimizer.state and optimizer.param_groups[0]["params"] == [weight]
