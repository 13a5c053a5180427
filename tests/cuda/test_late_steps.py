"""On a CUDA device the trainer reads a step once the next is queued, and still loses nothing."""

import os
import signal

import pytest
import torch
from train.in_process import checkpoints, logged, train

import meshwright as mw
from meshwright.train.launch.stopping import RunError
from meshwright.train.trainer import loop

pytestmark = pytest.mark.cuda


@pytest.fixture
def start(tiny_folder, tmp_path):
    keys = {"model": str(tiny_folder), "steps": 8, "do_eval": False, "peak_tflops": 67}
    return lambda name, **more: train(out=tmp_path / name, **keys, **more)


def during_step(monkeypatch, step, act):
    call = mw.DistModel.__call__

    def calling(run, batch):
        loss = call(run, batch)
        return act(loss) if run.steps == step else loss

    monkeypatch.setattr(mw.DistModel, "__call__", calling)


def test_sigterm_saves_the_next_step_and_the_run_goes_on(start, tmp_path, monkeypatch):
    start("whole")
    during_step(monkeypatch, 3, lambda loss: os.kill(os.getpid(), signal.SIGTERM) or loss)
    assert start("stopped")[-1].stopped_by and checkpoints(tmp_path / "stopped") == [4]
    start("stopped")
    assert logged(tmp_path / "stopped") == pytest.approx(logged(tmp_path / "whole"), rel=1e-5)


def test_a_loss_that_is_read_late_still_keeps_a_bad_step_from_being_saved(
    start, tmp_path, monkeypatch
):
    during_step(monkeypatch, 3, lambda loss: loss * torch.nan)
    with pytest.raises(RunError, match="diverged at step 3"):
        start("run", save_every=2, keep_checkpoints=1)
    assert checkpoints(tmp_path / "run") == [2] and logged(tmp_path / "run", "step") == [1, 2]


def test_the_step_before_an_unreadable_batch_is_saved(start, tmp_path, monkeypatch):
    def read(batch, steps):
        return iter([*map(batch, steps[:4]), mw.InputError("the disk is gone")])

    monkeypatch.setattr(loop, "read_ahead", read)
    with pytest.raises(mw.InputError, match="the disk is gone"):
        start("run")
    assert checkpoints(tmp_path / "run") == [4] and logged(tmp_path / "run", "step") == [1, 2, 3, 4]
