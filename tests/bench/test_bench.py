"""`meshwright bench`. No test here asserts a speed."""

import json

import pytest
import torch
from cli.harness import run

import meshwright as mw
from meshwright.backends import matmul
from meshwright.bench import measuring
from meshwright.bench.request import load_request
from meshwright.bench.results import Lane, Results, Timing
from meshwright.bench.stock_kernels import with_our_kernels
from meshwright.train.resolving import resolved

SMALL = ("--steps", 2, "--seq-len", 16, "--no-compile")


def test_the_contenders_take_turns_and_reach_one_loss(tiny_folder):
    result = run("bench", "--model", tiny_folder, *SMALL, "--lanes", "DP", "--lr", 0.01, "--json")
    answer = json.loads(result.stdout)
    assert result.returncode == 0 and answer["same_loss"] and list(answer["lanes"]) == ["dp"]
    found = answer["lanes"]["dp"]["contenders"]
    assert list(found) == ["static", "dynamic", "eager", "silent"]
    weights = 4 * answer["parameters"]
    for name in "static", "dynamic", "eager":
        figures = found[name]
        assert len(figures["seconds"]) == 2 and figures["losses"][-1] < 0.9 * figures["losses"][0]
        assert weights <= figures["collective_bytes"] < 1.1 * weights
        assert figures["peak_memory_bytes"] >= 4 * weights
    assert found["eager"]["speed_over_peer"] == 1 and found["silent"]["collectives"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_loop_with_marks_reaches_the_loss_of_stock_pytorch_in_every_lane(precision):
    sizes = ("--set", "hidden_size=64", "--set", "intermediate_size=96", "--lr", 0.01)
    chosen = ("--contenders", "marks,eager", "--precision", precision)
    answer = json.loads(run("bench", *SMALL, *sizes, *chosen, "--json").stdout)
    assert answer["same_loss"] and len(answer["lanes"]) == 5


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp=1", "dp=2"])
def test_a_workload_is_compared_with_its_baseline_and_with_stock_pytorch(mesh):
    sizes = ("--seq-len", 32, "--set", "hidden_size=64", "--steps", 2, "--no-compile")
    result = run("bench", "--workloads", "labels,experts", "--mesh", mesh, *sizes, "--json")
    answer = json.loads(result.stdout)
    assert answer["same_loss"] and list(answer["lanes"]) == [
        "all labels",
        "ignored labels",
        "experts",
    ]
    counted, ignored, _ = (lane["contenders"] for lane in answer["lanes"].values())
    assert list(ignored) == ["static", "eager"]
    ratio = ignored["static"]["step_seconds"] / counted["static"]["step_seconds"]
    assert ignored["static"]["time_over_baseline"] == pytest.approx(ratio)


def test_a_workload_refuses_the_keys_that_it_would_not_use():
    assert load_request(None, {"seq_len": 64}, ()).with_workloads(("window",)).given == {"seq_len"}
    with pytest.raises(mw.InputError, match="Leave out batch_size"):
        load_request(None, {"batch_size": 2}, ()).with_workloads(("window",))


def test_lanes_and_what_the_user_fixed():
    def layouts(**flags):
        request = load_request(None, flags, ())
        config = resolved(request.config, 4)
        configs = type(request)(**vars(request) | {"config": config}).configs()
        return {
            lane: (own.parallel.mesh, own.strategy.sharding_stage, own.strategy.micro_batches)
            for lane, own in configs.items()
        }

    assert layouts()["zero3"] == ({"dp": 4}, 3, 1) and layouts()["pp"] == ({"pp": 4}, 0, 4)
    assert layouts(micro_batches=8)["pp"] == ({"pp": 4}, 0, 8)
    assert layouts(mesh="dp=2,tp=2") == {"as given": ({"dp": 2, "tp": 2}, 0, 1)}


def test_the_peer_is_the_faster_stock_run_and_another_loss_is_a_failure():
    timings = {
        "static": Timing([1.0, 1.0, 9.0], [5.0, 4.0]),
        "compiled": Timing([3.0] * 3, [5.0, 4.0]),
        "eager": Timing([2.0] * 3, [5.0, 4.1]),
    }
    lane = Lane("dp", {"dp": 2}, 100, None, timings)
    figures = lane.figures("static")
    assert (figures["speed_over_peer"], figures["tokens_per_second_per_device"]) == (2, 50)
    results = Results("model", 1, "fp32", "", [lane], [])
    assert not results.same_loss and "DO NOT AGREE" in str(results)


def test_memory_is_counted_in_tensors():
    cpu = torch.device("cpu")
    before = measuring.resident_bytes(cpu)
    kept = torch.nn.Parameter(torch.ones(1000))
    kept[:10].sum().backward()
    assert measuring.resident_bytes(cpu) - before == 8000


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("widened", torch.bfloat16), ("onednn", torch.float32)]
)
def test_stock_pytorch_gets_our_kernel_for_a_while(kernel, dtype, monkeypatch):
    calls, true = [], matmul.wide_product
    monkeypatch.setattr(matmul, "wide_product", lambda *a: calls.append(a) or true(*a))
    layer, x = torch.nn.Linear(128, 128, dtype=dtype), torch.randn(2, 1, 64, 128, dtype=dtype)

    def gradient():
        y = torch.nn.functional.scaled_dot_product_attention(*[layer(x)] * 3)
        return torch.autograd.grad(y.float().square().mean(), layer.weight)[0].float()

    with with_our_kernels(kernel):
        lent = gradient()
    assert len(calls) == 2
    assert (lent - gradient()).norm() < 10 * torch.finfo(dtype).eps * lent.norm()
    assert len(calls) == 2
