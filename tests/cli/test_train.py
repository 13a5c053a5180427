import os
import pty
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from cli.harness import MESHWRIGHT, TORCHRUN, PlainRun, environment, read_metrics, run
from models.folders import write_config
from transformers import JetMoeConfig

SMALL = ("--batch-size", "2", "--seq-len", "16", "--no-compile")


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return PlainRun(tiny_folder, steps=10, batch_size=4, seq_len=16, lr=0.003)


@pytest.mark.parametrize(
    ("options", "mesh"),
    [((), "dp=2"), (("--mesh", "tp=2", "--no-compile"), "tp=2")],
    ids=["default and compiled", "tp"],
)
def test_training_matches_plain_pytorch(plain, tmp_path, options, mesh):
    result = run("train", *plain.arguments, *options, "--out", tmp_path, fresh=not options)
    plain.assert_same(result, tmp_path)
    assert plain.held_out[1] < plain.held_out[0]
    assert f"mesh  {mesh} on cpu" in result.stdout
    assert result.stdout.count("tokens/s") == 10
    assert "\x1b" not in result.stdout
    assert result.stderr == ""


def test_under_torchrun_it_joins_the_job(tiny_folder, tmp_path):
    plain = PlainRun(tiny_folder, steps=3, batch_size=3, seq_len=16, lr=0.003, clip=0.1)
    result = run("train", *plain.arguments, "--no-compile", "--out", tmp_path, program=TORCHRUN)
    plain.assert_same(result, tmp_path)
    assert result.stdout.count("tokens/s") == 3


@pytest.mark.slow
def test_fresh_weights_and_own_text_give_the_same_run_on_any_mesh(tmp_path):
    write_config(tmp_path / "[red]model")
    (tmp_path / "a.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 20)
    (tmp_path / "run.toml").write_text(
        'version = 1\nmodel = "[red]model"\ndata = "a.txt"\nsteps = 3'
    )
    losses = []
    for mesh in ("dp=1", "dp=2,tp=2"):
        result = run("train", "run.toml", *SMALL, "--mesh", mesh, "--out", mesh, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        (warning,) = result.stderr.splitlines()
        assert warning.startswith("warning: the model [red]model has no tokenizer")
        losses.append([line["loss"] for line in read_metrics(tmp_path / mesh)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_an_unknown_model_is_one_line_from_one_rank(tmp_path):
    result = run("train", "--model", "nobody/nothing", "--out", tmp_path / "out")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: cannot load the model nobody/nothing")
    assert result.returncode == 2
    assert not (tmp_path / "out").exists()


def test_a_model_that_cannot_be_captured_is_one_message_from_one_rank(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 257}
    JetMoeConfig(**sizes, num_key_value_heads=2, kv_channels=8).save_pretrained(tmp_path / "model")
    result = run(
        "train", "--model", tmp_path / "model", "--tokenizer", "bytes", "--out", tmp_path / "out"
    )
    assert result.returncode == 2
    assert result.stderr.count("error: cannot capture the model") == 1
    assert "Traceback" not in result.stderr


def test_under_torchrun_a_wrong_mesh_is_reported_once(tiny_folder):
    result = run("train", "--model", tiny_folder, "--mesh", "dp=2,tp=2", program=TORCHRUN)
    assert result.stderr.count("needs 4 ranks, but the job has 2") == 1
    assert "exitcode: 2" in result.stderr
    assert "MeshError" not in result.stderr


def test_a_run_that_diverges_stops_and_keeps_its_finite_steps(tiny_folder, tmp_path):
    options = ("--mesh", "dp=1", "--lr", "1e30", "--out", tmp_path)
    result = run("train", "--model", tiny_folder, *SMALL, *options)
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"error: the run diverged at step {len(read_metrics(tmp_path)) + 1}")
    assert result.returncode == 1


def test_an_fp16_overflow_skips_the_update_and_the_run_goes_on(tiny_folder, tmp_path):
    options = ("--precision", "fp16", "--loss-scale", "1e6", "--steps", "8", "--out", tmp_path)
    result = run("train", "--model", tiny_folder, "--mesh", "dp=1", *SMALL, *options)
    assert result.returncode == 0, result.stderr
    metrics = read_metrics(tmp_path)
    assert (metrics[0]["skipped"], metrics[0]["grad_norm"]) == (True, 0)
    assert any(line["grad_norm"] > 0 and not line["skipped"] for line in metrics)
    assert "skipped" in result.stdout


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_ctrl_c_ends_every_rank(tiny_folder, tmp_path):
    screen, terminal = pty.openpty()
    options = ["--model", tiny_folder, "--steps", "100000", "--out", tmp_path]
    with subprocess.Popen(
        [*MESHWRIGHT, "train", *SMALL, *options],
        env={**environment(), "TERM": "xterm", "COLUMNS": "100"},
        stdout=terminal,
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        os.close(terminal)
        shown, ranks = b"", []
        with suppress(OSError):  # The terminal has closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
                if b" left" in shown and not ranks:
                    ranks = psutil.Process(command.pid).children()
                    command.send_signal(signal.SIGINT)
    os.close(screen)
    text = shown.decode()
    assert all(part in text for part in ("\x1b[", "/100000", "loss", "tokens/s")), text
    assert "Traceback" not in text
    assert command.returncode == 130
    assert [rank.is_running() for rank in ranks] == [False, False]


@pytest.fixture(scope="module")
def plain_smollm2():
    return PlainRun("HuggingFaceTB/SmolLM2-135M", steps=10, batch_size=2, seq_len=64, lr=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp=2", "tp=2"])
def test_smollm2_matches_plain_pytorch(plain_smollm2, tmp_path, mesh):
    result = run("train", *plain_smollm2.arguments, "--mesh", mesh, "--out", tmp_path, online=True)
    plain_smollm2.assert_same(result, tmp_path)
