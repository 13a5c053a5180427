"""Weights & Biases and MLflow, with their real clients: offline, and on a local store."""

import json
import struct
import sys
import threading

import pytest
from train.in_process import configured, logged, train, warned

from meshwright.errors import InputError
from meshwright.train import start
from meshwright.train.launch.stopping import RunError
from meshwright.train.trainer import trackers

_BLOCK, _HEADER = 32768, 7


@pytest.fixture(autouse=True)
def nothing_leaves_the_machine(monkeypatch, tmp_path):
    for kind in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())


@pytest.fixture
def keys(tiny_folder, tmp_path):
    return {"model": str(tiny_folder), "eval_tokens": 32, "out": tmp_path / "run"}


def tracked_runs():
    import mlflow

    client = mlflow.MlflowClient()
    return client, client.search_runs([client.get_experiment_by_name("meshwright").experiment_id])


def wandb_history(file):
    """The file is a LevelDB log of protobuf records, after a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message = file.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        message += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        at += left if (left := -at % _BLOCK) < _HEADER else 0
        if kind in (1, 4):  # a whole record, or the end of one
            items, message = Record.FromString(message).history.item, b""
            yield {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}


def test_mlflow_gets_every_step_and_a_resumed_run_goes_on_in_the_same_one(keys):
    for steps in 2, 3:
        assert not warned(train(**keys, steps=steps, report_to="MLflow"))
    client, (run,) = tracked_runs()
    history = sorted(
        (m.step, m.value) for m in client.get_metric_history(run.info.run_id, "train/loss")
    )
    assert history == list(enumerate(logged(keys["out"]), 1))
    assert run.data.metrics["validation/loss"] == logged(keys["out"], name="evaluations.jsonl")[-1]
    assert (run.info.status, run.info.run_name, run.data.params["lr"]) == (
        "FINISHED",
        "run",
        "0.003",
    )


@pytest.mark.slow
def test_a_new_run_is_tracked_apart_and_one_that_diverges_as_failed(keys):
    train(**keys, steps=1, report_to="mlflow")
    with pytest.raises(RunError, match="diverged"):
        train(**keys, steps=9, report_to="mlflow", overwrite=True, lr=1e30)
    assert sorted(run.info.status for run in tracked_runs()[1]) == ["FAILED", "FINISHED"]


@pytest.mark.slow
def test_wandb_gets_every_step_under_one_id(keys):
    import wandb

    try:
        for steps in 2, 3:
            assert not warned(train(**keys, steps=steps, report_to="wandb"))
    finally:
        wandb.teardown()
    files = sorted(keys["out"].glob("wandb/offline-run-*/*.wandb*"))
    (name,) = json.loads((keys["out"] / "trackers.json").read_text())["ids"].values()
    assert files and all(name in file.name for file in files)
    rows = [row for file in files for row in wandb_history(file) if "train/loss" in row]
    assert [(r["step"], r["train/loss"]) for r in rows] == list(enumerate(logged(keys["out"]), 1))


def test_a_store_that_fails_does_not_stop_the_run(keys, tmp_path):
    (tmp_path / "store").write_text("no folder")
    assert "mlflow has failed" in warned(train(**keys, steps=2, report_to="mlflow"))
    assert len(logged(keys["out"])) == 2 and (keys["out"] / "checkpoint-2").exists()


def test_a_client_that_hangs_holds_up_no_step(keys, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(trackers._Mlflow, "log", lambda *_: released.wait())
    monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 0.1)
    try:
        assert "no answer" in warned(train(**keys, steps=2, report_to="mlflow"))
    finally:
        released.set()
    assert len(logged(keys["out"])) == 2


def test_what_cannot_work_is_refused_before_any_worker_starts(keys, monkeypatch):
    with pytest.raises(InputError, match=r"report_to is 'comet'.*Give wandb, mlflow"):
        configured(**keys, report_to="comet")
    assert "sends nothing" in configured(**keys, report_to=["all"]).no_effect["report_to"]
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    for name in "wandb", "sqlalchemy":
        monkeypatch.setitem(sys.modules, name, None)
    for name, message in ("wandb", r'pip install ".\[wandb\]"'), ("mlflow", "MLFLOW_TRACKING_URI"):
        with pytest.raises(InputError, match=message):
            start.prepare(configured(**keys, report_to=name), None, None, print)
