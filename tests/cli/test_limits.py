"""Absurd input is refused in one line, under a cap on memory and on processor time."""

import json
import resource
from contextlib import redirect_stderr
from io import StringIO

import psutil
import pytest
from support import forks

from meshwright.cli.main import main

BILLION = 10**9
LLAMA = "--model llama2-7b"
FILES = {
    "deep.json": '{"model":' + "[" * 10**5 + "]" * 10**5 + "}",
    "deep.toml": "version = 1\nmodel = " + "{a=" * 10**5 + "1" + "}" * 10**5,
    "dotted.toml": "version = 1\n" + "a." * 10**5 + "a = 1",
    "digits.json": '{"steps": ' + "9" * 10**5 + "}",
    "data.txt": "x" * 5 * 10**6,
    "layers/config.json": json.dumps({"model_type": "qwen2", "num_hidden_layers": BILLION}),
    "deep/config.json": '{"a":' * 10**5 + "1" + "}" * 10**5,
    "dit.json": json.dumps({"patch_size": 2, "num_layers": 10**6}),
}
CASES = {
    f"train {LLAMA} --mesh dp=100000": "processes at most",
    f"train {LLAMA} --devices 1024": "processes at most",
    f"train {LLAMA} --devices 1024 --mesh auto": "processes at most",
    "bench --devices 1024": "processes at most",
    f"verify {LLAMA} --mesh dp=1024 --no-simulate": "processes at most",
    f"plan {LLAMA} --mesh dp={BILLION}": "ranks in the mesh dp=1000000000 is",
    f"verify {LLAMA} --mesh tp=100000": "tp in the mesh is",
    f"plan {LLAMA} --mesh auto,cp=100000": "cp in the mesh is",
    f"plan {LLAMA} --mesh pp=-1 --devices 100000": "pp in the mesh is",
    f"verify {LLAMA} --mesh tp=1024": "ranks to simulate",
    f"plan {LLAMA} --devices {BILLION}": "the number of devices is",
    f"train {LLAMA} --micro-batches {BILLION}": "micro_batches is",
    f"plan {LLAMA} --virtual-stages {BILLION}": "virtual_stages is",
    f"train {LLAMA} --batch-size {BILLION}": "batch_size is",
    f"train {LLAMA} --set per_device_train_batch_size={BILLION}": "batch_size is",
    f"plan {LLAMA} --seq-len {BILLION}": "seq_len is",
    f"plan {LLAMA} --seq-len 1000000 --batch-size 1000000": "batch_size times seq_len is",
    f"train {LLAMA} --set num_hidden_layers=1000000": "num_hidden_layers is",
    f"train {LLAMA} --set timeout=1e300": "timeout is",
    "plan --model layers": "num_hidden_layers in the config of layers is",
    "plan --model deep": "cannot load the model deep",
    "plan --model dit.json": "num_layers is",
    "train deep.json": "nested more than 64 deep",
    "train deep.toml": "nested more than 64 deep",
    "train dotted.toml": "nested more than 64 deep",
    f"plan {LLAMA} --hardware deep.toml": "nested more than 64 deep",
    "train digits.json": "thousands of digits",
    "train data.txt": "put --data before it",
    f"prepare . --out x --resolution {BILLION}": "--resolution is",
    f"sample run --per-class {BILLION}": "--per-class is",
}


def refusals():
    used = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    found = {}
    for command in CASES:
        with redirect_stderr(StringIO()) as errors, pytest.raises(SystemExit) as left:
            main(command.split())
        found[command] = left.value.code, errors.getvalue()
    return found


def test_each_is_one_line_that_names_the_cause(tmp_path, monkeypatch):
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    for command, (status, errors) in forks.call(refusals).items():
        assert (status, len(errors.splitlines())) == (2, 1), command
        assert CASES[command] in errors, command
    assert not (tmp_path / "runs").exists()
