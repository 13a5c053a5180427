"""`train`, `verify`, `bench` and `sample` on a CUDA device."""

import json

import numpy as np
import pytest
from cli.harness import PlainRun, read_metrics, run
from safetensors.torch import save_file
from support.cuda import COMPILED, visible
from support.diffusion import TINY, tiny_dit

from meshwright.cli.main import main

pytestmark = pytest.mark.cuda
ON_CUDA = ("--device", "cuda", "--compile" if COMPILED else "--no-compile")
SMALL = ("--steps", 2, "--batch-size", 4, "--seq-len", 16, "--mesh", "dp=1")


def test_a_run_resumes_on_two_devices_where_there_are_two(tiny_folder, tmp_path):
    plain = PlainRun(tiny_folder, steps=4, batch_size=4, seq_len=16, lr=0.003, clip=1.0)
    train = ("train", *plain.arguments, *ON_CUDA, "--set", "peak_tflops=67", "--out", tmp_path)
    first = run(*train, "--steps", 2, "--mesh", "dp=1", gpus=visible(1))
    assert first.returncode == 0, first.stderr
    layout = ("--mesh", f"dp={len(visible(2).split(','))}", "--sharding-stage", 3)
    resumed = run(*train, *layout, gpus=visible(2))
    assert resumed.returncode == 0 and "resumed after step 2" in resumed.stdout, resumed.stderr
    metrics = read_metrics(tmp_path)
    assert [line["loss"] for line in metrics] == pytest.approx(plain.losses, rel=1e-5)
    assert [line["grad_norm"] for line in metrics] == pytest.approx(plain.norms, rel=1e-4)


def test_verify_finds_the_same_run(tiny_folder):
    result = run("verify", "--model", tiny_folder, *SMALL, *ON_CUDA, "--json", gpus=visible(1))
    assert result.returncode == 0, result.stdout + result.stderr
    answer = json.loads(result.stdout)
    assert (answer["same"], answer["notes"]) == (True, [])
    assert {"one device", "manual", "dynamic", "static"} <= answer["runs"].keys()


def test_the_contenders_of_bench_reach_one_loss(tiny_folder):
    options = (*SMALL, *ON_CUDA, "--precision", "bf16", "--json")
    result = run("bench", "--model", tiny_folder, *options, gpus=visible(1))
    assert result.returncode == 0, result.stdout + result.stderr
    answer = json.loads(result.stdout)
    (lane,) = answer["lanes"].values()
    assert answer["same_loss"] and {"static", "dynamic", "eager"} <= lane["contenders"].keys()
    for figures in lane["contenders"].values():
        assert figures["peak_memory_bytes"] >= 16 * answer["parameters"]


def test_samples_are_those_of_the_cpu(tmp_path):
    pytest.importorskip("diffusers")
    (tmp_path / "config.json").write_text(TINY["DiT"].to_json())
    save_file(tiny_dit().state_dict(), tmp_path / "model.safetensors")

    def images(device):
        files = ("--out", tmp_path / "grid.png", "--npz", tmp_path / "arrays.npz")
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, ("sample", tmp_path, "--steps", 3, "--device", device, *files))))
        assert stop.value.code == 0
        return np.load(tmp_path / "arrays.npz")["images"].astype(int)

    on_cpu = images("cpu")
    assert abs(images("cuda") - on_cpu).max() <= 1 < on_cpu.std()


@pytest.mark.slow
def test_fp8_and_offloading_are_verified_and_benchmarked(tiny_folder):
    options = ("--model", tiny_folder, *SMALL, *ON_CUDA, "--precision", "fp8", "--json")
    result = run(
        "verify", *options, "--offload-optimizer", "--offload-activations", gpus=visible(1)
    )
    assert result.returncode == 0 and json.loads(result.stdout)["same"], result.stderr
    result = run("bench", *options, gpus=visible(1))
    assert result.returncode == 0, result.stdout + result.stderr
    answer = json.loads(result.stdout)
    (lane,) = answer["lanes"].values()
    assert answer["same_loss"] and {"static", "eager"} <= lane["contenders"].keys()
    assert any("runs in bf16" in note for note in answer["notes"])


@pytest.mark.slow
def test_an_offloaded_run_resumes_on_another_mesh(tiny_folder, tmp_path):
    plain = PlainRun(tiny_folder, steps=4, batch_size=4, seq_len=16, lr=0.003, clip=1.0)
    train = ("train", *plain.arguments, *ON_CUDA, "--set", "peak_tflops=67", "--out", tmp_path)
    first = run(*train, "--steps", 2, "--mesh", "dp=1", "--offload-optimizer", gpus=visible(1))
    assert first.returncode == 0, first.stderr
    layout = ("--mesh", f"dp={len(visible(2).split(','))}", "--sharding-stage", 3)
    resumed = run(*train, *layout, "--offload-optimizer", "--offload-activations", gpus=visible(2))
    assert resumed.returncode == 0 and "resumed after step 2" in resumed.stdout, resumed.stderr
    metrics = read_metrics(tmp_path)
    assert [line["loss"] for line in metrics] == pytest.approx(plain.losses, rel=1e-5)
    assert [line["grad_norm"] for line in metrics] == pytest.approx(plain.norms, rel=1e-4)
