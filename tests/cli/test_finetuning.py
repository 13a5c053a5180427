"""The commands on fine-tuning data, as a user runs them."""

import json
import shutil

import pytest
from cli import harness
from support import chats

SMALL = ("--batch-size", 4, "--no-compile")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chats.write_chat_model(tmp_path_factory.mktemp("chat"))


def succeeded(*arguments, **options):
    result = harness.run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "rows",
    [chats.conversations(6), pytest.param(chats.preferences(6), marks=pytest.mark.slow)],
    ids=["sft", "dpo"],
)
def test_plan_and_verify_know_each_task(model, rows, tmp_path):
    given = ("--model", model, "--data", chats.write_rows(tmp_path / "a.jsonl", rows), *SMALL)
    plan = succeeded(
        "plan", *given, "--devices", 2, "--mesh", "auto", "--hardware", "h100", "--json"
    )
    assert json.loads(plan)["fits"]
    report = succeeded(
        "verify", *given, "--mesh", "tp=2", "--steps", 2, "--simulate", "--shrink", "--json"
    )
    assert json.loads(report)["same"]


def test_a_dataset_is_read_by_its_name(model, tmp_path, monkeypatch):
    """`datasets` finds it in its cache, since the command runs offline."""
    datasets, cache = pytest.importorskip("datasets"), tmp_path / "cache"
    (folder := tmp_path / "chats").mkdir()
    chats.write_rows(folder / "train.jsonl", chats.conversations(6))
    chats.write_rows(folder / "test.jsonl", chats.conversations(3, seed=1))
    datasets.load_dataset(str(folder), cache_dir=str(cache))
    shutil.move(cache / "chats", cache / "owner___chats")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(cache))
    given = ("train", "--model", model, *SMALL, "--mesh", "dp=1", "--out", tmp_path / "run")
    shown = succeeded(*given, "--data", "owner/chats", "--eval-data", "owner/chats:test")
    assert "6 examples" in shown and "step 2/2" in shown and "held-out loss after step 2" in shown
    assert json.loads((tmp_path / "run/run.json").read_text())["config"]["data"] == "owner/chats"
    missing = harness.run(*given, "--data", "owner/other")
    assert missing.returncode == 2 and "cannot be loaded from the hub" in missing.stderr
