"""Checkpoints on the command line: a run that is killed, resumed elsewhere, and exported."""

import os
import random
import signal
import subprocess
import time

import pytest
import torch
from cli.harness import MESHWRIGHT, PlainRun, environment, read_metrics, run
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return PlainRun(tiny_folder, steps=8, batch_size=4, seq_len=16, lr=0.003)


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def test_a_run_resumes_on_another_mesh_and_exports(plain, tiny_folder, tmp_path):
    out = tmp_path / "run"
    train = ("train", *plain.arguments, "--no-compile", "--save-every", 2, "--out", out)
    assert run(*train, "--steps", 5, "--mesh", "tp=2").returncode == 0
    assert checkpoints(out) == ["checkpoint-4", "checkpoint-5"]

    # What a crash can leave: a save cut short, half a line, and a file that has rotted.
    (out / "checkpoint-6").mkdir()
    with (out / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6, "lo')
    os.truncate(next((out / "checkpoint-5").glob("__1_*")), 10)
    before = (out / "metrics.jsonl").read_text()
    refused = run(*train, "--lr", 0.5, "--mesh", "dp=1")
    assert refused.returncode == 2 and "a different run: its lr is 0.003" in refused.stderr
    assert (out / "metrics.jsonl").read_text() == before

    resumed = run(*train, "--mesh", "dp=2", "--sharding-stage", 3)
    assert "checkpoint-5 is damaged" in resumed.stderr and "resumed after step 4" in resumed.stdout
    assert [line["step"] for line in read_metrics(out)] == list(range(1, 9))
    assert [line["loss"] for line in read_metrics(out)] == pytest.approx(plain.losses, rel=1e-5)
    assert checkpoints(out) == ["checkpoint-6", "checkpoint-8"]

    assert run("export", out, tmp_path / "model").returncode == 0
    ids = AutoTokenizer.from_pretrained(tmp_path / "model")("def f(x):", return_tensors="pt")
    assert ids.input_ids.tolist() == [
        AutoTokenizer.from_pretrained(tiny_folder)("def f(x):").input_ids
    ]
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(
        exported(ids.input_ids).logits, plain.model(ids.input_ids).logits, rtol=1e-4, atol=1e-5
    )


@pytest.mark.slow
def test_a_run_killed_at_random_moments_has_the_losses_of_an_unbroken_one(plain, tmp_path):
    train = ["train", *map(str, plain.arguments), "--no-compile", "--steps", "200"]
    assert run(*train, "--out", tmp_path / "unbroken").returncode == 0
    train += [
        "--save-every",
        "1",
        "--out",
        str(tmp_path / "killed"),
    ]  # so most of the time is saves
    rng = random.Random(0)
    for _ in range(20):
        with subprocess.Popen(
            [*MESHWRIGHT, *train], env=environment(), stdout=subprocess.PIPE, text=True
        ) as job:
            next(line for line in job.stdout if line.startswith("step "))
            time.sleep(rng.uniform(0, 0.2))
            job.send_signal(signal.SIGKILL)
            job.stdout.read()  # until the workers are gone too
    assert run(*train).returncode == 0
    found, expected = (
        [(m["step"], m["loss"]) for m in read_metrics(tmp_path / name)]
        for name in ("killed", "unbroken")
    )
    assert found == expected
