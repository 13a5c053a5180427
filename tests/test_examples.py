"""The scripts in examples/, and those in the README and the docs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.compare import adamw
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.job.simulator import simulate
from meshwright.predict.hardware import named

ROOT = Path(__file__).parent.parent


def losses_of(path):
    with mock.patch.object(sys, "argv", [path, "--no-compile"]):
        found = runpy.run_path(path)
    return found["dynamic"], found["static"]


@pytest.mark.slow
def test_the_examples_learn_and_their_modes_agree(workers):
    losses = {}
    for path in sorted((ROOT / "examples").glob("[am]*_*.py")):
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
@pytest.mark.parametrize("name", ["dpo", "vision_language"])
def test_a_fine_tuning_example_learns(name):
    printed = torchrun(2, ROOT / "examples" / f"{name}.py")
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert last < 0.9 * first


@pytest.mark.slow
def test_verify_passes_on_the_loss_of_the_dpo_example():
    example = runpy.run_path(ROOT / "examples" / "dpo.py")
    batches = [token_batch(8, length, seed=length, padded=True) for length in (12, 9)]
    report = mw.verify(
        lambda: example["with_reference"](tiny_model()),
        lambda models: adamw(models["policy"]),
        [batch | {"counted": batch["attention_mask"]} for batch in batches],
        {"pp": 2, "dp": 2},
        forward_fn=example["rewards"],
        loss_fn=example["dpo_loss"],
        strategy=mw.Strategy(micro_batches=2),
    )
    assert report, report


@pytest.mark.slow
def test_the_readme_script_learns(tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (tmp_path / "train.py").write_text(script)
    losses = list(map(float, re.findall(r"loss (\S+)", torchrun(2, tmp_path / "train.py"))))
    assert len(losses) > 1 and losses[-1] < losses[0]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.slow
def test_the_tutorial_runs_from_top_to_bottom(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    command = ["sh", "-ec", "".join(blocks("tutorial.md", "sh"))]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()) == 12
    before, _, after = done.stdout.rpartition("metrics and their plot")
    assert "The Python docs say:" in after and "docs say" not in before.partition("Plan")[0]


def test_the_docs_loss_function_and_hardware_file_work(tmp_path):
    (tmp_path / "cluster.toml").write_text(*blocks("planning.md", "toml"))
    assert named(tmp_path / "cluster.toml").between_hosts_gb_per_second == 12.5

    (with_metrics,) = (block for block in blocks("api.md", "python") if "def loss_fn" in block)
    definition, call = with_metrics.split("\n\n\n")
    model, names = tiny_model(), {"mw": mw}
    batch = {**token_batch(), "target": torch.zeros(4, 12, 1), "counted": torch.ones(4, 12, 1)}
    exec(definition, names)
    run = mw.distribute(
        model,
        adamw(model),
        batch,
        mw.init_mesh(),
        loss_fn=names["loss_fn"],
        forward_fn=lambda model, batch: model(batch["input_ids"]).logits,
        strategy=mw.Strategy(compile=False),
    )
    exec(call, names := {"run": run, "batch": batch})
    assert names["loss"] > run.metrics["fit"] > 0


def test_the_architecture_page_shows_what_its_model_prints(monkeypatch):
    (script,) = blocks("architecture.md", "python")

    def printed(mesh):
        monkeypatch.setattr(mw, "init_mesh", lambda **sizes: sizes == mesh.grid.sizes and mesh)
        exec(script, names := {})
        run = names["run"]
        return run.serial_main_program(), str(run.plan), run.dist_main_program()

    for text in simulate({"dp": 2, "tp": 2}, printed)[0]:
        assert f"{text}\n" in blocks("architecture.md", "text")


def test_the_architecture_page_names_every_package_and_only_files_that_exist():
    page, source = (ROOT / "docs" / "architecture.md").read_text(), ROOT / "src" / "meshwright"
    for package in source.glob("*/__init__.py"):
        assert f"`{package.parent.name}/`" in page
    for path in re.findall(r"`([\w/]+(?:\.pyi?|/))`", page):
        assert any(source.rglob(path)) or (ROOT / path).exists(), path


def test_the_script_of_the_semi_automatic_page_learns_in_the_simulator(tmp_path, capsys):
    (tmp_path / "net.py").write_text(blocks("semi-automatic.md", "python")[0])
    mw.simulate(4, tmp_path / "net.py")
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 3 and losses[-1] < losses[0]


@pytest.mark.slow
def test_the_examples_run_in_the_simulator():
    for name in "automatic_llama", "marked_mlp":
        found = mw.simulate(4, ROOT / "examples" / f"{name}.py")[0]
        assert found["static"] == pytest.approx(found["dynamic"], rel=1e-5)
