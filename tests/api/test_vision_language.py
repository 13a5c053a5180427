"""Vision-language models equal one device, whatever the number of images in each row."""

from functools import partial

import pytest
from support.compare import adamw, check
from support.multimodal import image_batch, vision_language_model
from support.work import busiest_share

import meshwright as mw

pytestmark = pytest.mark.filterwarnings("error:`.*couples the rows")  # static mode's warning
SLOW = pytest.mark.slow
UNEVEN, BY_CHANCE, EVEN, NONE = (2, 0, 1, 3), (2, 0, 1, 1), (1, 1, 1, 1), (0, 0, 0, 0)


def batches_for(architecture, *counts):
    model = vision_language_model(architecture)
    return [image_batch(model, each) for each in counts]


def micro_batches_of(run):
    lines = run.dist_main_program().splitlines()
    return len({line.split()[0] for line in lines if line.startswith("  [")})


@pytest.mark.parametrize(
    "architecture",
    ["llava", *(pytest.param(name, marks=SLOW) for name in ("gemma3", "qwen2_5_vl", "got_ocr2"))],
)
def test_rows_with_any_number_of_images_keep_their_micro_batches(architecture):
    make_model = partial(vision_language_model, architecture)
    batches = batches_for(architecture, UNEVEN, NONE, EVEN, BY_CHANCE)
    records = check({"pp": 2, "dp": 2}, make_model, batches, micro_batches=2, look=micro_batches_of)
    assert {record.seen for record in records} == {2}


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=SLOW)])
@pytest.mark.parametrize(
    "architecture",
    [pytest.param("llava", marks=SLOW), pytest.param("gemma3", marks=SLOW), "qwen2_5_vl"],
)
def test_the_tower_is_divided_too(architecture, frozen):
    make_model = partial(vision_language_model, architecture, frozen)
    batches = batches_for(architecture, UNEVEN)
    record, *_ = check({"dp": 2, "tp": 2}, make_model, batches, look=lambda run: run.plan)
    split = {row["name"] for row in record.seen.placements() if "shard" in row["placements"]["tp"]}
    assert busiest_share(record.seen) < 0.3 and any("vis" in name for name in split)


def test_a_tower_may_span_stages_and_be_recomputed():
    def look(run):
        program = run.dist_main_program()
        return program.count("after model.vision_tower"), program.count("= native_layer_norm(")

    options = {"micro_batches": 2, "look": look, "sharding_stage": 3}
    options["pipeline_cuts"] = ["model.vision_tower.encoder.layers.1"]
    make_model, batches = partial(vision_language_model, "gemma3"), batches_for("gemma3", UNEVEN)
    kept, repeated = (
        check({"pp": 2}, make_model, batches, recompute=how, **options) for how in ("none", "full")
    )
    for once, again in zip(kept, repeated):
        assert once.seen[0] and again.seen[1] > once.seen[1]


@SLOW
def test_verify_finds_the_same_run():
    strategy = mw.Strategy(compile=False, micro_batches=2)
    make_model, batches = (
        partial(vision_language_model, "llava"),
        batches_for("llava", UNEVEN, EVEN),
    )
    assert (
        report := mw.verify(make_model, adamw, batches, {"pp": 2, "tp": 2}, strategy=strategy)
    ), report
