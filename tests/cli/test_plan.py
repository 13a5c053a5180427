import json
import math
import os
import subprocess
import sys

import pytest
from cli.harness import MESHWRIGHT, TORCHRUN, environment, read_metrics, run
from models.folders import write_config

from meshwright.cli.main import main
from meshwright.train.config_loader import load_run_config
from meshwright.train.resolving import resolved


def plan(capfd, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["plan", *map(str, arguments)])
    out, err = capfd.readouterr()
    assert stop.value.code == 0, err
    return out


def test_json_stands_alone_and_devices_close_the_mesh(tmp_path, capfd):
    write_config(tmp_path)
    options = ("--mesh", "tp=2,dp=-1", "--devices", 8, "--batch-size", 4, "--seq-len", 16)
    answer = json.loads(plan(capfd, "--model", tmp_path, *options, "--json"))
    assert answer["mesh"] == {"dp": 4, "tp": 2}
    assert (answer["parameters"], answer["global_batch"], answer["seq_len"]) == (28_224, 4, 16)
    assert (answer["micro_batches"], answer["sharding_stage"]) == (1, 0)
    assert answer["placements"]
    assert answer["collectives"]
    assert answer["fits"] is True and answer["step_seconds"] > 0
    assert answer["peak_memory_bytes"] == sum(answer["memory_bytes"].values())


def test_the_tables_need_no_weights_data_or_tokenizer(tmp_path, capfd):
    write_config(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"never read")
    text = plan(capfd, "--model", tmp_path, "--mesh", "tp=2", "--data", "missing.txt")
    assert "28,224 parameters" in text
    assert "q_proj.weight" in text
    assert "reduce" in text


def test_auto_writes_a_page_and_a_config_that_train_takes(tmp_path, capfd):
    write_config(model := tmp_path / "<b>model")
    options = ("--mesh", "Auto", "--batch-size", 4, "--seq-len", 16, "--steps", 2, "--no-compile")
    options += ("--recompute", "full", "--clip-grad-norm", "inf", "--tokenizer", "bytes")
    answer = json.loads(plan(capfd, "--model", model, *options, "--out", tmp_path, "--json"))
    assert (answer["devices"], answer["global_batch"], answer["recompute"]) == (2, 4, "full")
    assert all(other["why"] for other in answer["others"]) and answer["others"]
    page = (tmp_path / "plan.html").read_text()
    assert page.count("<img") == 2 and "<b>" not in page

    config = load_run_config(tmp_path / "plan.toml", {})
    assert (config.parallel.mesh, config.checkpoint.out, config.auto) == (
        answer["mesh"],
        None,
        None,
    )
    assert config.strategy.clip_grad_norm == float("inf")
    assert json.loads(plan(capfd, tmp_path / "plan.toml", "--json")) == answer | {"others": []}


@pytest.mark.parametrize("program", [MESHWRIGHT, pytest.param(TORCHRUN, marks=pytest.mark.slow)])
def test_train_takes_the_layout_that_plan_shows(tmp_path, capfd, program):
    write_config(tmp_path)
    options = ("--model", tmp_path, "--mesh", "auto", "--seq-len", 16, "--steps", 2, "--no-compile")
    options += ("--set", "vocab_size=300", "--tokenizer", "bytes")
    flags = plan(capfd, *options).splitlines()[-1]
    result = run("train", *options, "--out", tmp_path / "run", program=program)
    assert result.returncode == 0, result.stderr
    assert f"chose {flags}\n" in result.stdout and len(read_metrics(tmp_path / "run")) == 2


def test_auto_keeps_the_global_batch_of_a_paddle_config(tmp_path, capfd):
    write_config(tmp_path)
    keys = {"model_name_or_path": str(tmp_path), "max_seq_length": 16, "tensor_parallel_degree": 2}
    keys |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "max_steps": 2}
    (tmp_path / "run.json").write_text(json.dumps(keys))
    options = ("--devices", 4, "--hardware", "a100-80gb", "--mesh", "auto,tp=1", "--json")
    answer = json.loads(plan(capfd, tmp_path / "run.json", *options))
    assert answer["global_batch"] == 6 and "tp" not in answer["mesh"]
    assert {"micro_batches", "tensor_parallel_degree"} <= answer["no_effect"].keys()


def test_auto_fills_the_job_around_a_fixed_dp():
    config = resolved(load_run_config(None, {"model": "m", "mesh": "auto, DP=2"}), 8)
    assert math.prod(config.parallel.mesh.values()) == 8 and config.auto.axes == {"dp": 2}


def test_a_layout_that_does_not_fit_says_by_how_much(capfd):
    options = ("--set", "num_hidden_layers=2", "--seq-len", 4096, "--batch-size", 64)
    text = plan(capfd, "--model", "llama2-7b", "--mesh", "dp=1", "--hardware", "h100", *options)
    assert "GiB more than the 72.0 GiB that tensors can use on h100-80gb" in text


@pytest.mark.slow
def test_a_70b_model_on_1024_devices_is_searched_within_4_gib():
    arguments = ["plan", "--model", "llama2-70b", "--seq-len", "4096", "--batch-size", "1024"]
    arguments += ["--mesh", "auto", "--devices", "1024", "--hardware", "h100-80gb"]
    command = [*MESHWRIGHT, *arguments, "--precision", "bf16", "--json"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        answer = json.load(process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert answer["parameters"] == 68_976_648_192
    assert answer["fits"] and answer["mesh"].get("tp", 1) <= 8 and 0.3 < answer["mfu"] < 0.7
    assert usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) < 4 * 2**30


def test_an_edited_plan_is_never_replaced(tiny_folder, tmp_path):
    plan = ("plan", "--model", tiny_folder, "--hardware", "h100", "--out", tmp_path)
    for steps in 7, 8:
        assert run(*plan, "--steps", steps).returncode == 0
    file = tmp_path / "plan.toml"
    file.write_text(edited := file.read_text().replace("steps = 8", "steps = 9"))
    refused = run(*plan)
    assert (refused.returncode, file.read_text()) == (2, edited) and "your edits" in refused.stderr
