"""The clock, on hardware so simple that the right answer is known."""

import dataclasses
from functools import cache

import pytest
import torch
from support.small import Mlp, mse, vectors
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.api.preview import Predictor
from meshwright.api.specification import Specification
from meshwright.errors import UnsupportedError
from meshwright.layout.mesh import Mesh
from meshwright.predict.durations import exchange_seconds
from meshwright.predict.hardware import Hardware

FREE = 1e12
ONLY_PRODUCTS = Hardware(
    name="ideal",
    memory_gib=1,
    memory_gb_per_second=FREE,
    tflops=1e-6,
    fp32_tflops=1e-6,
    matrix_efficiency=1,
    kernel_microseconds=0,
    inside_host_gb_per_second=FREE,
    inside_host_microseconds=0,
    between_hosts_gb_per_second=FREE,
    between_hosts_microseconds=0,
    link_efficiency=1,
)
BLOCKS, ROWS, WIDTH = 8, 16, 32
PRODUCT = 2 * ROWS * WIDTH * 2 * WIDTH / 1e6
WHOLE = (3 * 2 * BLOCKS - 1) * PRODUCT  # the batch needs no gradient


@cache
def predictor():
    task = Specification(
        Mlp(blocks=BLOCKS, width=WIDTH), None, mse, None, mw.Strategy(), trains_all=True
    )
    return Predictor.of(task, vectors(1, ROWS, WIDTH)[0])


def predict(sizes, changes=None, **options):
    preview = predictor().preview(Mesh.of(sizes), mw.Strategy(**options))
    return predictor().predict(preview, ONLY_PRODUCTS.model_copy(update=changes or {}))


@pytest.mark.parametrize("sizes", [{"dp": 1}, {"dp": 4}, {"tp": 2}, {"dp": 2, "tp": 2}])
def test_with_free_links_the_devices_share_the_products(sizes):
    prediction = predict(sizes)
    assert prediction.step_seconds == pytest.approx(WHOLE / prediction.devices, rel=1e-3)
    assert prediction.mfu == pytest.approx(6 * BLOCKS * PRODUCT / WHOLE, rel=1e-3)


def test_recomputation_repeats_the_products_that_the_backward_pass_needs():
    expected = WHOLE + BLOCKS * PRODUCT
    assert predict({"dp": 1}, recompute="full").step_seconds == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("schedule", "virtual", "bubble"), [("gpipe", 1, 3), ("1f1b", 1, 3), ("interleaved", 2, 1.5)]
)
def test_a_pipeline_has_its_textbook_bubble(schedule, virtual, bubble):
    prediction = predict({"pp": 4}, micro_batches=8, schedule=schedule, virtual_stages=virtual)
    stage = 6 * BLOCKS * PRODUCT / 4 / 8
    assert prediction.step_seconds == pytest.approx((8 + bubble) * stage, rel=0.02)
    assert prediction.times["idle"] == pytest.approx(bubble * stage, rel=0.1)


def test_putting_off_weight_gradients_shrinks_the_bubble():
    plain, split = (
        predict({"pp": 4}, micro_batches=8, schedule=s) for s in ("1f1b", "zero_bubble")
    )
    assert split.times["idle"] < 0.5 * plain.times["idle"]


def test_a_gpu_hides_the_gradients_traffic_and_a_cpu_does_not():
    block = 4 * (4 * WIDTH**2 + 3 * WIDTH)
    link = {"inside_host_gb_per_second": block / PRODUCT / 1e9}
    gpu, cpu = (predict({"dp": 2}, link | {"device": device}) for device in ("cuda", "cpu"))
    assert gpu.traffic["dp"] == pytest.approx(BLOCKS * block, rel=0.01)
    assert gpu.times["waiting on dp"] == pytest.approx(PRODUCT, rel=0.02)  # the last bucket's
    assert cpu.times["waiting on dp"] == pytest.approx(BLOCKS * PRODUCT, rel=0.02)


def test_fp8_speeds_up_two_products_of_three_on_hardware_that_has_it():
    strategy = mw.Strategy(precision="fp8")
    spec = Specification(
        Mlp(blocks=BLOCKS, width=WIDTH), None, mse, None, strategy, trains_all=True
    )
    own = Predictor.of(spec, vectors(1, ROWS, WIDTH)[0])
    preview = own.preview(Mesh.of({"dp": 1}), strategy)
    hardware = ONLY_PRODUCTS.model_copy(update={"fp8_tflops": 2e-6, "fp8_efficiency": 1})
    in_fp8 = 2 * (2 * BLOCKS - 1) - 1  # not the last layer's two, nor the batch's gradient
    expected = WHOLE - in_fp8 * PRODUCT / 2
    assert own.predict(preview, hardware).step_seconds == pytest.approx(expected, rel=1e-3)
    with pytest.raises(UnsupportedError, match="the hardware ideal has no fp8_tflops"):
        own.predict(preview, ONLY_PRODUCTS)


def test_offloading_costs_the_copies_that_no_work_hides():
    def waiting(seconds_for_a_block, **options):
        strategy = mw.Strategy(**options)
        own = dataclasses.replace(predictor(), spec=predictor().spec.with_strategy(strategy, False))
        preview = own.preview(Mesh.of({"dp": 1}), strategy)
        link = {"to_host_gb_per_second": saved / seconds_for_a_block / 1e9}
        found = own.predict(preview, ONLY_PRODUCTS.model_copy(update=link))
        return found.times.get("waiting on offloading", 0)

    saved = 4 * ROWS * 3 * WIDTH  # a block's input, and that of its GELU
    assert waiting(PRODUCT, offload_activations=True) == 0
    slow = waiting(10 * PRODUCT, offload_activations=True)
    assert 0.7 < slow / ((BLOCKS - 2) * (20 - 6) * PRODUCT) < 1.3
    state = 8 * BLOCKS * (4 * WIDTH**2 + 3 * WIDTH)
    assert waiting(1, offload_optimizer=True) == pytest.approx(state / saved, rel=0.01)


def test_a_group_that_leaves_its_host_has_the_cards_of_its_ranks():
    links = {"inside_host_gb_per_second": 400, "between_hosts_gb_per_second": 25}
    hardware = ONLY_PRODUCTS.model_copy(update=links)
    seconds = [exchange_seconds(hardware, "all_gather", 1e9, 8, hosts) for hosts in (1, 2, 8)]
    assert seconds == pytest.approx([1 / 400, 1 / 100, 1 / 25])


def seconds_of(model, batch, device, precision="fp32"):
    """`batch` may be the length of one row."""
    spec = Specification(model, None, None, None, mw.Strategy(precision=precision), trains_all=True)
    changes = {"device": device, "attention_efficiency": 1, "fp32_attention_efficiency": 1}
    own, hardware = (
        Predictor.of(spec, token_batch(1, batch) if isinstance(batch, int) else batch),
        ONLY_PRODUCTS.model_copy(update=changes),
    )
    preview = own.preview(Mesh.of({"dp": 1}), spec.strategy, hardware=hardware)
    return own.predict(preview, hardware).step_seconds


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_head_in_chunks_takes_three_products(device):
    small, large = (tiny_model(num_hidden_layers=1, vocab_size=size) for size in (1000, 3000))
    added = seconds_of(large, 5000, device) - seconds_of(small, 5000, device)
    assert added == pytest.approx(3 * 2 * 5000 * 64 * 2000 / 1e6, rel=1e-3)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_attention_in_a_window_grows_with_the_length_alone(device):
    model = tiny_model("mistral", num_hidden_layers=1, sliding_window=64)
    assert seconds_of(model, 6144, device) == pytest.approx(
        2 * seconds_of(model, 3072, device), rel=0.02
    )


@pytest.mark.parametrize(("device", "skipped"), [("cpu", 0.7), ("cuda", 0)])
def test_a_cpu_skips_the_head_for_ignored_labels(device, skipped):
    model, batch = tiny_model(num_hidden_layers=1, vocab_size=3000), token_batch(1, 5000)
    ignoring = batch | {"labels": batch["labels"].masked_fill(torch.arange(5000) % 10 < 7, -100)}
    saved = seconds_of(model, batch, device) - seconds_of(model, ignoring, device)
    head = 3 * 2 * 5000 * 64 * 3000 / 1e6
    assert saved == pytest.approx(skipped * head, abs=1e-3 * head)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_packed_documents_take_as_long_as_rows_of_their_own(device):
    model, rows = tiny_model(num_hidden_layers=1, use_cache=False), token_batch(4, 1024)
    row = {name: tensor.view(1, -1) for name, tensor in rows.items()}
    packed = row | {"position_ids": torch.arange(4096)[None] % 1024}
    apart, whole, found = (seconds_of(model, b, device, "bf16") for b in (rows, row, packed))
    assert found == pytest.approx(apart, rel=0.05) and whole > 2 * apart
