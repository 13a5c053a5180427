"""Checkpoints on the command line: a run that is killed, resumed elsewhere, and exported."""

import os
import random
import signal
import subprocess
import time
from contextlib import contextmanager
from functools import partial

import psutil
import pytest
import torch
from cli.harness import MESHWRIGHT, PlainRun, environment, read_metrics, run
from support import forks
from train import rank_functions
from train.in_process import configured, train
from transformers import AutoModelForCausalLM, AutoTokenizer

from meshwright.train.events import Resumed
from meshwright.train.launch.processes import launch
from meshwright.train.launch.stopping import STOP_SIGNALS, RunError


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


@contextmanager
def started(*arguments):
    """A job that has shown its first step."""
    with subprocess.Popen(
        [*MESHWRIGHT, *map(str, arguments)],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            assert next((line for line in job.stdout if line.startswith("step ")), ""), (
                job.stderr.read()
            )
            yield job
        finally:
            job.kill()
            if not job.stdout.closed:
                job.stdout.read()  # until the workers are gone too


def stopped(plain, folder, stop):
    """`stop(job)` is called once the job has shown its first step."""
    train = ("train", *plain.arguments, "--no-compile", "--steps", 10**6, "--out", folder)

    def attempt():
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        with started(*train) as job:
            stop(job)
            return *job.communicate(timeout=120), job.returncode

    return forks.call(attempt)


@pytest.mark.parametrize("number", STOP_SIGNALS, ids=lambda number: number.name)
def test_a_signal_saves_and_exits(plain, tmp_path, number):
    shown, errors, status = stopped(plain, tmp_path, lambda job: job.send_signal(number))
    assert (status, errors) == (128 + number, "") and f"stopped by {number.name}" in shown
    assert "finishing this step, saving it" in shown
    assert checkpoints(tmp_path) == [f"checkpoint-{read_metrics(tmp_path)[-1]['step']}"]
    assert (tmp_path / checkpoints(tmp_path)[0] / "checkpoint.json").exists()


def test_it_saves_though_nobody_reads_its_output_any_more(plain, tmp_path):
    def hang_up(job):
        os.dup2(os.open(os.devnull, os.O_RDONLY), job.stdout.fileno())
        job.send_signal(signal.SIGHUP)

    assert stopped(plain, tmp_path, hang_up)[1:] == ("", 129)
    assert (tmp_path / f"checkpoint-{read_metrics(tmp_path)[-1]['step']}/checkpoint.json").exists()


def test_a_second_signal_does_not_wait_for_a_slow_step(plain, tmp_path):
    def twice(job):
        for rank in psutil.Process(job.pid).children():
            rank.suspend()
        for _ in range(2):
            job.send_signal(signal.SIGINT)
            time.sleep(0.5)

    _, errors, status = stopped(plain, tmp_path, twice)
    assert (status, checkpoints(tmp_path)) == (130, []) and "stopped without a new save" in errors


def test_a_job_killed_halfway_through_a_save_resumes_from_the_one_before(
    plain, workers, tiny_folder, tmp_path
):
    keys = {"model": str(tiny_folder), "steps": 8, "seed": 7, "mesh": {"dp": 2}, "out": tmp_path}
    keys |= {"save_every": 2, "keep_checkpoints": 1, "sharding_stage": 1}
    task = partial(rank_functions.die_while_saving, configured(**keys), 4)
    with pytest.raises(RunError, match="signal 9"):
        forks.call(lambda: launch(task, 2, lambda event: None))
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    assert list((tmp_path / "checkpoint-4").glob("__1_*.distcp"))
    assert Resumed(2, tmp_path / "checkpoint-2") in train(workers, **keys)
    assert [line["loss"] for line in read_metrics(tmp_path)] == pytest.approx(plain.losses, 1e-5)
    assert checkpoints(tmp_path) == ["checkpoint-8"]


LAYOUTS = [
    ("--mesh", "dp=2", "--sharding-stage", 1),
    ("--mesh", "tp=2", "--mode", "dynamic"),
    ("--mesh", "pp=2", "--micro-batches", 2),
    ("--mesh", "dp=1"),
    ("--mesh", "dp=3", "--sharding-stage", 3, "--mode", "dynamic"),
]


@pytest.mark.slow
@pytest.mark.parametrize("layouts", [LAYOUTS[:1], LAYOUTS], ids=["one mesh", "changing meshes"])
def test_a_run_killed_at_random_moments_has_the_losses_of_an_unbroken_one(plain, tmp_path, layouts):
    train = ["train", *plain.arguments, "--no-compile", "--steps", 120, "--lr", 0.001]
    assert run(*train, *layouts[0], "--out", tmp_path / "unbroken").returncode == 0
    out = tmp_path / "killed"
    train += ["--save-every", 1, "--out", out]  # so that a save is under way at most moments
    rng, torn = random.Random(0), 0
    for number in range(20):
        with started(*train, *layouts[number % len(layouts)]) as job:
            for _ in range(rng.randint(1, 4)):
                job.stdout.readline()
            time.sleep(rng.uniform(0, 0.05))
        torn += any(not (out / name / "checkpoint.json").exists() for name in checkpoints(out))
    assert torn and 10 < len(read_metrics(out)) < 120
    assert run(*train, *layouts[0]).returncode == 0
    found, expected = ([m["loss"] for m in read_metrics(p)] for p in (out, tmp_path / "unbroken"))
    assert found == (expected if len(layouts) == 1 else pytest.approx(expected, rel=1e-5))


@pytest.mark.slow
def test_smollm2_trained_on_tp2_pp2_and_exported_has_the_logits_of_the_plain_run(tmp_path):
    plain = PlainRun("HuggingFaceTB/SmolLM2-135M", steps=2, batch_size=2, seq_len=32, lr=2e-5)
    layout = ("--mesh", "tp=2,pp=2", "--micro-batches", 2, "--no-compile")
    result = run("train", *plain.arguments, *layout, "--out", tmp_path / "run", online=True)
    plain.assert_same(result, tmp_path / "run")
    assert run("export", tmp_path / "run", tmp_path / "model").returncode == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    ids = tokenizer("A model is written for one device. " * 4, return_tensors="pt").input_ids
    found, expected, untrained = (
        model(ids).logits
        for model in (
            AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
            plain.model,
            AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32),
        )
    )
    assert (found - expected).norm() < 1e-4 * expected.norm() < (untrained - expected).norm() / 100
