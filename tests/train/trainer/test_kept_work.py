"""Under default settings nothing that was trained is lost, and each message's remedy works."""

import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from data.text.test_formats import DOCUMENTS, columnar, table, write
from models.folders import write_config
from pyarrow import parquet
from safetensors.torch import load_file, save_file
from support import forks
from train.in_process import checkpoints, configured, logged, on_rank, train, warned

from meshwright.errors import InputError
from meshwright.train.config_loader import load_evaluation_config
from meshwright.train.events import Evaluated, Resumed
from meshwright.train.launch.stopping import RunError, on_stop_signals
from meshwright.train.trainer import optimizer
from meshwright.train.trainer.loop import _Loop

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    write_config(folder := tmp_path_factory.mktemp("inputs"), num_hidden_layers=1)
    return {"model": str(folder), "tokenizer": "bytes", "held_out": 0}


@pytest.mark.parametrize(
    ("keys", "saved"),
    [
        ({}, [5]),
        ({"save": False}, []),
        ({"save_minutes": 1e-9}, [4, 5]),
        ({"save_minutes": 1e-9, "save_every": 3}, [3, 5]),
        ({"save_minutes": 1e-9, "save_every": 2, "keep_checkpoints": 0}, [2, 4, 5]),
    ],
)
def test_a_run_saves_its_last_step_and_by_the_clock(base, tmp_path, monkeypatch, keys, saved):
    monkeypatch.chdir(tmp_path)
    train(**base, steps=5, **keys)
    (folder,) = (tmp_path / "runs").iterdir()
    assert checkpoints(folder) == saved


def test_a_damaged_checkpoint_does_not_push_out_a_sound_one(base, tmp_path):
    train(**base, steps=4, save_every=2, out=tmp_path)
    os.truncate(next((tmp_path / "checkpoint-4").glob("__0_*")), 10)
    assert "damaged" in warned(train(**base, steps=5, out=tmp_path))
    assert (checkpoints(tmp_path), checkpoints(tmp_path / "replaced-1")) == ([2, 5], [4])

    os.truncate(next((tmp_path / "checkpoint-5").glob("__0_*")), 10)
    with pytest.raises(InputError, match=f"--set resume_from={tmp_path}/checkpoint-2"):
        train(**base, steps=6, resume_from=tmp_path / "checkpoint-5", out=tmp_path)


@pytest.mark.parametrize(("save_every", "resumed"), [(1, [2]), (None, [])])
def test_after_divergence_the_same_folder_takes_a_lower_rate(
    base, tmp_path, monkeypatch, save_every, resumed
):
    keys = {**base, "steps": 6, "out": tmp_path, "save_every": save_every}
    monkeypatch.setattr(optimizer, "learning_rate", lambda _, k: 1e30 if k == 3 else 0.001)
    with pytest.raises(RunError, match=f"step 4.*meshwright train {tmp_path}` with a lower --lr"):
        train(**keys)
    monkeypatch.undo()
    with pytest.raises(InputError, match="its seed is 0"):
        train(**keys, seed=1, lr=1e-4)
    events = train(file=tmp_path, lr=1e-4)
    assert [event.step for event in events if isinstance(event, Resumed)] == resumed
    assert logged(tmp_path, "lr") == [0.001] * sum(resumed) + [1e-4] * (6 - sum(resumed))
    with pytest.raises(InputError, match=r"its lr is 0\.0001"):
        train(file=tmp_path, lr=1e-5)


def test_the_advice_after_divergence_fits_the_run(base, tmp_path):
    keys = {"lr": 1e30, "min_lr": 1e29, "lr_schedule": "cosine", "clip_grad_norm": 1}
    with pytest.raises(RunError, match=r"lower --lr and --set min_lr=0\. It"):
        train(**base, **keys, steps=4, out=tmp_path)


@pytest.mark.parametrize(
    ("first", "in_torchrun", "exits"),
    [(signal.SIGINT, True, [130]), (signal.SIGINT, False, []), (signal.SIGTERM, True, [])],
)
def test_torchrun_s_form_of_a_second_ctrl_c_stops_at_once(monkeypatch, first, in_torchrun, exits):
    monkeypatch.setattr(torch.distributed, "is_torchelastic_launched", lambda: in_torchrun)
    monkeypatch.setattr(os, "_exit", (found := []).append)
    _Loop._stop_if_interrupted(SimpleNamespace(_stop_asked=first), signal.SIGTERM)
    assert found == exits


def hang_ups_heard(closes):
    terminal, ours = os.openpty()
    os.dup2(ours, 0)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    heard = []
    with on_stop_signals(heard.append, heard.append):
        if closes:
            os.close(terminal)
        for _ in range(2):
            signal.raise_signal(signal.SIGHUP)
            time.sleep(0.25)
    return len(heard)


def test_a_shell_that_is_slow_to_end_does_not_cut_the_save_short():
    assert forks.call(lambda: [hang_ups_heard(closes) for closes in (True, False)]) == [1, 2]


@pytest.mark.parametrize("version", [1, 2])
def test_other_starting_weights_are_refused_and_moved_ones_are_not(tiny_folder, tmp_path, version):
    keys = {"held_out": 0, "out": tmp_path / "run"}
    moved, other = (shutil.copytree(tiny_folder, tmp_path / name) for name in ("moved", "other"))
    weights = load_file(other / "model.safetensors")
    weights["model.norm.weight"][0] += 1
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    train(model=str(tiny_folder), steps=1, **keys)
    if version == 1:
        file = tmp_path / "run" / "run.json"
        text = file.read_text().replace('"version": 2', '"version": 1')
        file.write_text(text.replace("checksum of the starting", "unknown"))
    with pytest.raises(InputError, match=f"other weights, which were then in {tiny_folder}"):
        train(model=str(other), steps=2, **keys)
    assert Resumed(1, tmp_path / "run/checkpoint-1") in train(model=str(moved), steps=2, **keys)


def test_a_used_folder_does_not_pass_over_another_starting_checkpoint(base, tmp_path):
    train(**base, steps=2, save_every=1, out=tmp_path / "a")
    keys = {**base, "load_optimizer": False, "out": tmp_path / "b"}
    train(**keys, steps=1, resume_from=tmp_path / "a/checkpoint-1")
    with pytest.raises(InputError, match=r"own checkpoints.*a/checkpoint-2"):
        train(**keys, steps=2, resume_from=tmp_path / "a/checkpoint-2")
    assert Resumed(1, tmp_path / "b/checkpoint-1") in train(file=tmp_path / "b", steps=2)


def test_every_format_gives_the_same_losses(base, tmp_path):
    files = {"a.csv": table(";"), "b.parquet": columnar(parquet.write_table)}
    files["c.json"] = str(DOCUMENTS).replace('"', '\\"').replace("'", '"')
    for name in files:
        data = write(tmp_path, files) / name
        train(**base, data=data, seq_len=4, steps=2, out=tmp_path / name[0])
    assert logged(tmp_path / "a") == logged(tmp_path / "b") == logged(tmp_path / "c")


@pytest.mark.parametrize("name", ["run-text-v1", "run-v2"])
def test_a_released_run_goes_on_with_the_tokens_that_it_had(name, tmp_path, monkeypatch):
    """Each has the checkpoint of step 2, and the metrics of steps 1 to 4."""
    out, expected = shutil.copytree(FIXTURES / name, tmp_path / "run"), logged(FIXTURES / name)
    monkeypatch.chdir(FIXTURES)
    for steps in 3, 4:  # The second start reads what the first has written.
        train(file=out, steps=steps, keep_checkpoints=0)
    assert logged(out) == pytest.approx(expected, rel=1e-5)
    train(file=out, out=tmp_path / "fork", resume_from=out / "checkpoint-2")
    assert logged(tmp_path / "fork") == pytest.approx(expected[2:], rel=1e-5)
    (held_out,) = (e.loss for e in evaluated(out))
    assert held_out == pytest.approx(logged(FIXTURES / name, name="evaluations.jsonl")[-1], 1e-5)
    assert evaluated(out / "checkpoint-3")[0].step == 3

    train(file=out, out=tmp_path / "anew")
    assert logged(tmp_path / "anew") == pytest.approx(logged(FIXTURES / "run-v2"), rel=1e-5)


def evaluated(path):
    events = on_rank(configured(path, load_evaluation_config))
    return [event for event in events if isinstance(event, Evaluated)]


def test_a_run_that_cannot_fit_is_refused_with_the_layout_that_would(base, tmp_path, monkeypatch):
    from meshwright.predict import calibration

    monkeypatch.setattr(calibration, "local_memory", lambda *_: 3 << 20)
    with pytest.raises(InputError, match=r"out of memory.*This layout fits: .*--micro-batches"):
        train(**base, batch_size=64, seq_len=64, out=tmp_path)
    assert not logged(tmp_path)


def test_with_no_compiler_the_run_says_so_and_is_not_compiled(base, tmp_path, monkeypatch):
    from torch._inductor import config

    from meshwright.runtime.inductor import what_compiling_lacks

    monkeypatch.setattr(
        "meshwright.api.distribute.what_compiling_lacks", what_compiling_lacks.__wrapped__
    )
    with config.patch({"cpp.cxx": ("no-such-compiler",)}):
        events = train(**base, steps=1, compile=True, out=tmp_path)
    assert "compiling needs a C++ compiler" in warned(events)
    assert torch.tensor(logged(tmp_path)).isfinite().tolist() == [True]
