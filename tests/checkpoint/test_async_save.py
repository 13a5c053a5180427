"""`save_state_dict(async_save=True)`."""

import os
import subprocess
import sys

import pytest
import torch
from support.eager import assert_same, refusal

import meshwright as mw


def loaded(path):
    mw.load_state_dict(state := {}, path)
    return state["x"].tolist()


def test_it_saves_the_values_of_its_call_and_is_finished_in_each_way(tmp_path):
    def script(mesh):
        x = mw.shard_tensor(torch.arange(3.0), mesh, [mw.Shard(0)])
        saving = mw.save_state_dict({"x": x}, tmp_path / "waited", async_save=True)
        x.add_(1)
        saving.result()
        for name in "saved", "loaded":
            mw.save_state_dict({"x": x}, tmp_path / name, async_save=True)
            x.add_(1)
        mw.load_state_dict({"x": x}, tmp_path / "loaded")
        assert_same(x, torch.arange(3.0) + 2)
        assert x.placements == (mw.Shard(0),)
        mw.save_state_dict({"x": x + 1}, tmp_path / "ended", async_save=True)

    mw.simulate(2, script)
    assert [loaded(tmp_path / name)[0] for name in ("waited", "saved", "ended")] == [0, 1, 3]


def test_a_failed_write_raises_on_every_rank(tmp_path):
    (tmp_path / "file").touch()

    def script(_):
        saving = mw.save_state_dict({"x": torch.ones(1)}, tmp_path / "file" / "in", async_save=True)
        return refusal(saving.result, "file") and refusal(saving.result, "file")

    assert mw.simulate(2, script) == [True, True]


@pytest.mark.slow
def test_the_end_of_a_real_job_finishes_it(tmp_path):
    (tmp_path / "job.py").write_text(
        "import meshwright as mw\n"
        "x = mw.shard_tensor([1, 2, 3], mw.init_mesh(), [mw.Shard(0)])\n"
        "mw.save_state_dict({'x': x}, 'checkpoint', async_save=True)\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", "job.py"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, env=environment, cwd=tmp_path, check=True, timeout=300)
    assert loaded(tmp_path / "checkpoint") == [1, 2, 3]
