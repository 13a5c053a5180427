"""Bitwise runs of the trainer: resuming on another mesh, and `meshwright replay`."""

import json
import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from cli.harness import MESHWRIGHT, environment, run
from support import chats
from train.in_process import checkpoints, configured, logged, train, warned

import meshwright as mw
from meshwright.job.launcher import RankInfo
from meshwright.runtime.optimizer import Updater
from meshwright.train.config_loader import load_replay_config
from meshwright.train.resolving import micro_batches_to_keep_bits
from meshwright.train.tools.replay import replay

KEYS = {"bitwise": True, "micro_batches": 4, "steps": 6, "save_every": 2, "do_eval": False}
trained = partial(train, **KEYS, keep_checkpoints=0)


def replayed(folder, step, **keys):
    return replay(configured(folder, load_replay_config, **keys), step, RankInfo(0, 1, 0, 1), print)


@pytest.fixture(scope="module")
def sound(tiny_folder, tmp_path_factory):
    trained(model=str(tiny_folder), out=(folder := tmp_path_factory.mktemp("sound")))
    return folder


def test_a_sound_run_is_replayed_from_the_checkpoint_before_the_step(sound):
    before = {path: path.stat().st_mtime_ns for path in sound.rglob("*")}
    found = replayed(sound, 4)
    assert (found.from_step, found.first_difference, found.other_conditions) == (2, None, "")
    assert found.checksum == logged(sound, "checksum")[3] and "the checksums agree" in str(found)
    assert sum(row.loss for row in found.rows) / 4 == pytest.approx(logged(sound)[3], rel=1e-5)
    norm = torch.tensor([*found.gradient_norms.values()]).norm().item()
    assert norm == pytest.approx(logged(sound, "grad_norm")[3], rel=1e-5)
    assert before == {path: path.stat().st_mtime_ns for path in sound.rglob("*")}


def test_one_flipped_bit_in_a_past_gradient_is_found(tiny_folder, tmp_path, monkeypatch):
    update = Updater.update

    def faulty(self):
        if self.attempts == 5:
            self.store.gradient("model.norm.weight").view(torch.int32)[3] ^= 1
        update(self)

    with monkeypatch.context() as patch:
        patch.setattr(Updater, "update", faulty)
        trained(model=str(tiny_folder), out=tmp_path)
    found = replayed(tmp_path, 6)
    assert found.first_difference == (5, "gradients") and "suspect the hardware" in str(found)


def test_other_conditions_are_not_blamed_on_the_hardware(sound):
    found = replayed(sound, 1, recompute="full")
    assert "recompute was none and is full" in found.other_conditions
    assert "suspect" not in str(replace(found, first_difference=(1, "loss")))


def test_steps_are_replayed_with_the_clipping_that_they_had(sound, tmp_path):
    shutil.copytree(sound, tmp_path, dirs_exist_ok=True)
    saved = json.loads((tmp_path / "run.json").read_text())
    saved["run"]["clip_grad_norm"] = saved["config"]["strategy"]["clip_grad_norm"] = 0.01
    (tmp_path / "run.json").write_text(json.dumps(saved))
    assert replayed(tmp_path, 1).first_difference is None


@pytest.mark.filterwarnings("ignore:to keep the run's micro-batch")
def test_the_micro_batch_is_kept_whatever_count_a_restart_gives(sound):
    def count(dp, total, rows=4):
        before = {"micro_batches": total, "mesh": {"dp": 1}}
        return micro_batches_to_keep_bits(configured(sound).replace(batch_size=rows), before, dp)

    assert configured(sound, mesh="dp=2", micro_batches=1).strategy.micro_batches == 2
    assert [count(3, 4), count(4, 6, rows=8), count(3, 4, rows=16)] == [2, 1, None]


@pytest.mark.slow
def test_a_resumed_run_keeps_its_micro_batch_or_says_why_it_cannot(sound, tmp_path, workers):
    shutil.copytree(sound, folder := tmp_path / "run")
    for step in (4, 6):
        shutil.rmtree(folder / f"checkpoint-{step}")
    with pytest.raises(mw.InputError, match="into 4 micro-batches, and 3 ranks of dp cannot"):
        configured(folder, mesh="dp=3", batch_size=16)
    with pytest.warns(mw.MeshwrightWarning, match="micro_batches is 2 on this mesh"):
        events = train(workers, file=folder, mesh="dp=2", sharding_stage=3)
    assert "other bits" not in warned(events)
    for key in ("loss", "grad_norm", "checksum", "gradient_checksum"):
        assert logged(folder, key) == logged(sound, key)
    assert logged(folder, "step", "bitwise.jsonl") == [1, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        (chats.conversations(9), {"packing": True, "use_ema": True}),
        (chats.conversations(9), {"packing": False, "lora_rank": 2}),
        (chats.preferences(9), {"packing": True}),
        (chats.preferences(9), {"packing": False, "lora_rank": 2}),
    ],
    ids=["packed, with EMA", "LoRA", "DPO", "DPO with LoRA"],
)
def test_fine_tuning_keeps_its_bits_on_other_layouts(tmp_path, workers, rows, keys):
    model = chats.write_chat_model(tmp_path / "model", vocab_size=1100)
    keys = keys | {"model": str(model), "data": chats.write_rows(tmp_path / "rows.jsonl", rows)}
    keys |= {"seq_len": None, "steps": 3, "batch_size": 8}
    trained(**keys, out=tmp_path / "alone")
    for mesh, more in ("dp=2", {"micro_batches": 2, "sharding_stage": 3}), ("pp=2", {}):
        trained(workers, **keys, **more, mesh=mesh, out=tmp_path / mesh)
        for key in ("loss", "checksum", "gradient_checksum"):
            assert logged(tmp_path / mesh, key) == logged(tmp_path / "alone", key)


@pytest.mark.slow
def test_a_job_killed_on_four_ranks_ends_on_two_with_the_bits_of_an_unbroken_one(
    tiny_folder, tmp_path
):
    flags = ["train", "--model", tiny_folder, "--bitwise", "--steps", 40, "--batch-size", 4]
    flags += ["--seq-len", 16, "--save-every", 3, "--set", "do_eval=false", "--sharding-stage", 1]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run(*flags, "--mesh", "dp=4", "--out", whole).returncode == 0
    command = [*MESHWRIGHT, *map(str, flags), "--mesh", "dp=4", "--out", broken]
    with subprocess.Popen(command, env=environment(), start_new_session=True) as job:
        while job.poll() is None and not checkpoints(broken):
            time.sleep(0.02)
        os.killpg(job.pid, signal.SIGKILL)
    assert checkpoints(broken)[-1] < 40
    assert (result := run(*flags, "--mesh", "dp=2", "--out", broken)).returncode == 0, result.stderr
    assert logged(broken, "checksum") == logged(whole, "checksum") and len(logged(whole)) == 40

    result = run("replay", broken, "--step", 40, "--mesh", "pp=2", "--json")
    assert result.returncode == 0 and json.loads(result.stdout)["agrees"], result.stderr
    result = run("replay", whole, "--step", 41)
    assert result.returncode == 2 and "steps 1 to 40, and not for 41" in result.stderr
