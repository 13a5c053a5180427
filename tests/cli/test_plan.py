import json
import os
import subprocess
import sys

import pytest
from cli.harness import MESHWRIGHT, environment
from models.folders import write_config

from meshwright.cli.main import main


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


def test_the_tables_need_no_weights_data_or_tokenizer(tmp_path, capfd):
    write_config(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"never read")
    text = plan(capfd, "--model", tmp_path, "--mesh", "tp=2", "--data", "missing.txt")
    assert "28,224 parameters" in text
    assert "q_proj.weight" in text
    assert "reduce" in text


@pytest.mark.slow
def test_a_70b_model_on_64_devices_is_planned_within_4_gib():
    arguments = ["plan", "--model", "llama2-70b", "--mesh", "dp=8,tp=8", "--seq-len", "4096"]
    command = [*MESHWRIGHT, *arguments, "--json"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        answer = json.load(process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert answer["parameters"] == 68_976_648_192
    assert usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) < 4 * 2**30
