"""Bytes held on each rank, counted over the live tensors of real processes."""

import gc

import pytest
import torch
from support.compare import adamw
from support.meter import Meter
from support.zoo import tiny_config, token_batch
from transformers import AutoModelForCausalLM

import meshwright as mw


def meta_llama(**changes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(tiny_config("llama", **changes))


def begin(sizes, model, batch, mode="static", **options):
    strategy, mesh = mw.Strategy(compile=False, **options), mw.init_mesh(**sizes)
    return mw.distribute(model, adamw(model), batch, mesh, strategy=strategy, mode=mode)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        *(({"dp": 4}, {"sharding_stage": stage}) for stage in range(4)),
        ({"dp": 4}, {"sharding_stage": 3, "sharding_degree": 2}),
        ({"dp": 2, "tp": 2}, {"sharding_stage": 2, "precision": "bf16"}),
        ({"pp": 2, "dp": 2}, {"sharding_stage": 1, "pipeline_cuts": ["model.layers.1"]}),
    ],
)
def test_weights_gradients_and_optimizer_state_are_the_ideal_share(workers, sizes, options):
    def script():
        model, batch = meta_llama(), token_batch()
        count = sum(parameter.numel() for parameter in model.parameters())
        with Meter() as meter:
            run = begin(sizes, model, batch, **options)
            run(batch), run(batch)
        gc.collect()
        return meter.now / count

    stage, sharers = options["sharding_stage"], options.get("sharding_degree", sizes["dp"])
    low = "precision" in options
    weights = (2 if low else 4) / (sharers if stage == 3 else 1) + (4 / sharers if low else 0)
    ideal = weights + 4 / (sharers if stage >= 2 else 1) + 8 / (sharers if stage else 1)
    assert workers(4).run(script) == pytest.approx([ideal * sizes["dp"] / 4] * 4, rel=0.1)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_a_step_leaves_no_python_objects_behind(workers, mode):
    def script():
        batch, counts = token_batch(), []
        run = begin({"dp": 2}, meta_llama(), batch, mode, sharding_stage=3)
        for _ in range(2):
            for _ in range(5):
                run(batch)
            gc.collect()
            counts.append(len(gc.get_objects()))
        return counts[1] - counts[0]

    assert max(workers(2).run(script)) < 5


def peak_activations(sizes, rows, **options):
    batch = token_batch(rows, 64)
    run = begin(sizes, meta_llama(num_hidden_layers=4), batch, **options)
    run(batch)
    kept = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    with Meter(old=kept) as meter:
        run(batch)
    return meter.peak


def test_live_activations_grow_with_micro_batches_under_gpipe_and_not_under_1f1b(workers):
    def growth(schedule):
        few, many = (
            peak_activations({"pp": 2}, 2 * n, micro_batches=n, schedule=schedule) for n in (4, 12)
        )
        return many / few

    assert max(workers(2).run(growth, "1f1b")) < 1.02
    assert min(workers(2).run(growth, "gpipe")) > 2


def test_recomputation_saves_memory(workers):
    def peaks():
        kinds = ("none", "selective", "full")
        return [peak_activations({"tp": 2}, 8, recompute=kind) for kind in kinds]

    for none, selective, full in workers(2).run(peaks):
        assert full < 0.6 * none and full < selective < 0.85 * none


@pytest.mark.parametrize(("sizes", "stage"), [({"tp": 4}, 0), ({"dp": 4}, 3)])
def test_materialising_takes_little_more_than_the_ranks_share(workers, sizes, stage):
    def script():
        model = meta_llama(hidden_size=512, vocab_size=50_000, num_key_value_heads=4)
        share = sum(parameter.numel() for parameter in model.parameters())  # 4 bytes on 4 ranks
        with Meter() as meter:
            begin(sizes, model, token_batch(), sharding_stage=stage)
        return meter.peak / share

    assert max(workers(4).run(script)) < 1.3
