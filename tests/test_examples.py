"""The scripts in examples/, and the one in the README."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parent.parent


def losses_of(path):
    with mock.patch.object(sys, "argv", [path, "--no-compile"]):
        found = runpy.run_path(path)
    return found["dynamic"], found["static"]


def test_the_examples_learn_and_their_modes_agree(workers):
    losses = {}
    for path in sorted((ROOT / "examples").glob("*.py")):
        dynamic, static = workers(4).run(losses_of, str(path))[-1]
        assert static == pytest.approx(dynamic, rel=1e-5)
        assert static[-1] < 0.8 * static[0]
        losses[path.stem] = static
    assert losses["marked_llama"] == pytest.approx(losses["automatic_llama"], rel=1e-5)


def torchrun(processes, path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(processes), str(path)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_an_example_runs_compiled_under_torchrun():
    assert "static  [" in torchrun(4, ROOT / "examples" / "marked_mlp.py")


@pytest.mark.slow
def test_the_readme_script_learns(tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (tmp_path / "train.py").write_text(script)
    losses = list(map(float, re.findall(r"loss (\S+)", torchrun(2, tmp_path / "train.py"))))
    assert len(losses) > 1 and losses[-1] < losses[0]
