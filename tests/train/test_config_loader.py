import json
from pathlib import Path

import pytest
import tomli_w

from meshwright import Strategy
from meshwright.errors import InputError
from meshwright.train.config_loader import load_run_config
from meshwright.train.launch import devices

TOML = 'version = 1\nmodel = "m"\nsteps = 1\nseed = 1\nlr = 1\ncompile = false\nmesh = {tp = 2}\n'


def test_flags_win_over_the_file_and_set_over_both(tmp_path):
    (tmp_path / "run.toml").write_text(TOML)
    config = load_run_config(
        tmp_path / "run.toml", {"steps": "2", "seed": "2"}, ["seed=3", "clip-grad-norm = 0.5"]
    )
    assert (
        config.optimizer.lr,
        config.training.steps,
        config.training.seed,
        config.parallel.mesh,
    ) == (1, 2, 3, {"tp": 2})
    assert config.strategy == Strategy(clip_grad_norm=0.5, compile=False)


def test_a_config_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "a.toml").write_text(TOML)
    (tmp_path / "B.TOML").write_bytes(TOML.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert load_run_config(tmp_path / "B.TOML", {}) == load_run_config(tmp_path / "a.toml", {})


def test_values_are_read_as_people_type_them():
    assignments = ["compile=False", "mesh=dp=2, tp=-1", "data=~/a=b.txt", "clip_grad_norm=null"]
    config = load_run_config(None, {"model": "m", "clip_grad_norm": "1"}, assignments)
    assert config.strategy == Strategy(compile=False)
    assert config.parallel.mesh == {"dp": 2, "tp": -1}
    assert config.data.path == Path.home() / "a=b.txt"


def test_strategy_takes_numbers_names_and_lists_from_text():
    flags = {"micro_batches": "4", "precision": "bf16", "pipeline_cuts": "layers.1, layers.3"}
    assert load_run_config(None, {"model": "m", **flags}).strategy == Strategy(
        micro_batches=4, precision="bf16", pipeline_cuts=("layers.1", "layers.3")
    )


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("bach_size=2", 'unknown key "bach_size" in --set. Did you mean "batch_size"'),
        ("steps", "KEY=VALUE"),
        ("steps=0", "steps is '0'.*greater than or equal to 1"),
        ("lr=nan", "lr is 'nan'"),
        ("lr=inf", "lr is 'inf'.*finite"),
        ("seed=-1", "seed is '-1'"),
        ("data=", "data is ''.*empty"),
        ("mode=eager", "'static' or 'dynamic'"),
        ("compile=maybe", "compile is 'maybe'"),
        ("clip_grad_norm=-1", "clip_grad_norm is -1.0. Give a number above 0"),
        ("mesh=dp2", "such as dp=2,tp=2"),
        ("mesh=dp=2,dp=2", "twice"),
        ("mesh=auto,xp=2", '"xp" is not a mesh axis'),
    ],
)
def test_a_bad_value_is_named(assignment, message):
    with pytest.raises(InputError, match=message):
        load_run_config(None, {"model": "m"}, [assignment])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", 'model = "m"', "version = 1"),
        ("a.toml", "version = 2", "has version 2"),
        ("a.toml", "version = 1\n\nmodel = m", "not valid TOML.*line 3"),
        ("a.toml", "version = 1", "no model is given"),
        ("a.toml", 'version = 1\nmodel = "m"\nsteps = true', "steps is True"),
        ("a.toml", "version = 1\nseq_len = 4\nseq-len = 8", "twice"),
        ("a.json", "{}", "no model is given"),
        ("a.json", "{\n,}", "line 2, is not valid JSON"),
        ("a.json", "[]", "not a JSON object"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_run_config(tmp_path / name, {})


@pytest.mark.parametrize(
    ("gpus", "asked", "sizes"),
    [
        (0, {}, {"dp": 2}),
        (1, {}, {"dp": 1}),
        (8, {}, {"dp": 8}),
        (8, {"mp": 2, "dp": -1}, {"dp": 4, "tp": 2}),
        (0, {"dp": -1, "tp": 2, "pp": 2}, {"pp": 2, "dp": 1, "tp": 2}),
        (0, {"dp": 2, "tp": 3}, {"dp": 2, "tp": 3}),
    ],
)
def test_an_open_mesh_takes_every_gpu_or_two_processes(monkeypatch, gpus, asked, sizes):
    monkeypatch.setattr(devices, "count_gpus", lambda: gpus)
    assert devices.local_mesh(asked) == sizes


@pytest.mark.parametrize("more", [{}, {"version": 1}, {"learning_rate": 0.5}])
def test_json_with_our_keys_is_the_run_of_the_toml(tmp_path, more):
    keys = {"model": "org/pretrained", "mesh": "dp=2", "steps": 7, "recompute": "full"} | more
    (tmp_path / "run.json").write_text(json.dumps(keys))
    (tmp_path / "run.toml").write_text(tomli_w.dumps({"version": 1} | keys))
    assert load_run_config(tmp_path / "run.json", {}) == load_run_config(tmp_path / "run.toml", {})
