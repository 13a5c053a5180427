"""With no schedule named, a pipeline gets the one that is predicted to be fastest."""

from functools import partial

import numpy as np
import pytest
import torch
from support.compare import adamw, check
from support.small import Mlp, mse, vectors
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.api import schedule_choice
from meshwright.api.preview import Predictor
from meshwright.api.specification import Specification
from meshwright.job.simulator import simulate
from meshwright.layout.mesh import Mesh
from meshwright.planner import stage_partition
from meshwright.predict import calibration
from meshwright.predict.hardware import named
from meshwright.program import schedules

MESH, H100 = Mesh.of({"pp": 2}), named("h100")


def predictor_of(layers=4, frozen=0):
    with torch.device("meta"):
        model = tiny_model(hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers)
    for module in (model.model.embed_tokens, *model.model.layers[:frozen]) if frozen else ():
        module.requires_grad_(False)
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    spec = Specification(model, optimizer, None, None, mw.Strategy(compile=False))
    return Predictor.of(spec, token_batch(64, 64))


@pytest.fixture(scope="module")
def predictor():
    return predictor_of()


def predicted(predictor, hardware=H100, **options):
    strategy = mw.Strategy(micro_batches=4, compile=False, **options)
    return predictor.predict(predictor.preview(MESH, strategy, hardware=hardware), hardware)


def test_the_choice_beats_1f1b_and_never_outgrows_a_device_that_1f1b_fits(predictor):
    plain, roomy = predicted(predictor, schedule="1f1b"), predicted(predictor)
    assert roomy.strategy.schedule != "1f1b" and roomy.step_seconds < 0.92 * plain.step_seconds
    tight = H100.model_copy(update={"memory_gib": 1.001 * plain.peak_memory_bytes / 0.9 / 2**30})
    assert predicted(predictor, tight).peak_memory_bytes <= plain.peak_memory_bytes


@pytest.mark.parametrize(
    ("options", "stages"),
    [({"virtual_stages": 1}, 1), ({"virtual_stages": 2}, 2), ({"pipeline_cuts": ["a"]}, 1)],
)
def test_what_the_user_names_is_kept(options, stages):
    found = schedule_choice.options(mw.Strategy(micro_batches=4, **options), MESH, False, None)
    assert len(found) > 1 and {each.stages_per_rank for each in found} == {stages}
    assert found[0].schedule == "1f1b"


def test_a_given_plan_decides_how_the_stages_lie(predictor):
    strategy = mw.Strategy(micro_batches=4)
    plan = predictor.preview(MESH, mw.Strategy(schedule="zbv")).plan
    assert predictor.scheduled(MESH, strategy, plan, None).schedule == "zbv"
    plan = predictor.preview(MESH, mw.Strategy(schedule="1f1b")).plan
    found = schedule_choice.options(strategy, MESH, False, plan)
    assert [each.schedule for each in found] == ["1f1b", "zero_bubble"]


def test_a_chosen_schedule_gives_the_run_of_one_device(monkeypatch):
    monkeypatch.setattr(schedule_choice, "_LEAST_MULTIPLY_ADDS", 0)
    monkeypatch.setitem(calibration._USUAL_CORE, "fp32_tflops", 1e-4)
    model, look = partial(tiny_model, num_hidden_layers=4), lambda run: run.strategy.schedule
    batches = [token_batch(4, 12), token_batch(3, 9, seed=1, padded=True)]
    records = check({"pp": 2}, model, batches, look=look, micro_batches=4, schedule="auto")
    assert records[0].seen == records[1].seen and records[0].seen in schedules.SPLITTING


def test_a_step_of_even_stages_has_the_length_that_is_known_for_its_schedule():
    def length(schedule, stages, count=24):
        strategy = mw.Strategy(micro_batches=count, schedule=schedule, virtual_stages=stages)
        return schedules.step_length(strategy, 4)([1 / stages] * 4 * stages)

    assert length("1f1b", 1) == pytest.approx(24 + 3)
    assert length("interleaved", 2) == pytest.approx(24 + 3 / 2)
    assert length("zbv", 2) == pytest.approx(24 + 3 / 6)


def test_cuts_even_out_the_ranks_and_not_only_their_stages():
    work = [1.0, 2.0] * 4 + [2.0]
    length = schedules.step_length(mw.Strategy(micro_batches=16, schedule="zbv"), 2)
    even = stage_partition.balanced(work, 4)
    first, *middle, last = np.bincount(stage_partition._shifted(even, work, length), work)
    assert first + last == sum(middle)


def test_frozen_layers_that_need_no_backward_pass_count_for_less():
    plan = predictor_of(layers=6, frozen=3).preview(MESH, mw.Strategy(schedule="1f1b")).plan
    stages = [plan.parameters[f"model.layers.{n}.mlp.up_proj.weight"].stage for n in range(6)]
    assert stages == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("sizes", [{"pp": 2}, {"pp": 2, "dp": 2}])
def test_a_ranks_state_loads_wherever_the_pipeline_is_cut_now(sizes):
    def script(mesh):
        def started(seed, schedule):
            model = Mlp(seed, blocks=4)
            options = {"schedule": schedule, "micro_batches": 2, "sharding_stage": 1}
            strategy = mw.Strategy(compile=False, **options)
            return mw.distribute(
                model, adamw(model), batches[0], mesh, loss_fn=mse, strategy=strategy
            )

        batches = vectors()
        first, second = started(0, "1f1b"), started(1, "zbv")
        first(batches[0])
        second.set_state_dict(first.state_dict())
        for run in (first, second):
            run(batches[1])
        torch.testing.assert_close(second.full_state_dict(), first.full_state_dict())

    simulate(sizes, script)
