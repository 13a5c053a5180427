"""From text and PaddleNLP's configs to a model, as a user types it."""

import gzip
import json
from pathlib import Path

import pytest
from cli.harness import TORCHRUN, read_metrics, run
from data.tokens.reference_order import random_documents, write_pair
from transformers import AutoTokenizer

from meshwright.cli.main import main
from meshwright.data.tokens.files import open_token_file

CONFIGS = Path(__file__).parents[3] / "shared/configs"
SHRUNK = [
    *("--set=hidden_size=32", "--set=num_attention_heads=4", "--set=intermediate_size=96"),
    *("--set=num_hidden_layers=2", "--set=vocab_size=256"),
]
UPSTREAM = pytest.mark.parametrize(
    ("name", "devices", "mesh", "batch", "parameters"),
    [
        ("pretrain-llama2_7b.json", 32, {"dp": 32}, 32, 6_738_415_616),
        ("pretrain-llama2_7b.before-review.json", 8, {"dp": 8}, 8, 6_738_415_616),
        (
            "pretrain_argument_auto_dp2tp2pp2.json",
            8,
            {"pp": 2, "dp": 2, "tp": 2},
            64,
            14_167_290_880,
        ),
    ],
)
needs_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs PaddleNLP's configs")


def here(capfd, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return (stop.value.code, *capfd.readouterr())


def test_prepare_tokenizes_text_and_json_lines(tiny_folder, tmp_path, capfd):
    (tmp_path / "a.txt").write_bytes("for x in y:\r\n\r\n  pass".encode("utf-8-sig"))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "one"}\n\n{"text": "two"}'))
    inputs = (tmp_path / "a.txt", tmp_path / "b.jsonl.gz")
    status, out, _ = here(
        capfd, "prepare", *inputs, "--model", tiny_folder, "--out", tmp_path / "t"
    )
    assert status == 0 and "of 3 documents" in out
    file, tokenizer = open_token_file(tmp_path / "t"), AutoTokenizer.from_pretrained(tiny_folder)
    found = [file.tokens[a:b].tolist() for a, b in zip(file.starts, file.starts[1:])]
    texts = tokenizer(["for x in y:\n\n  pass\n", "one", "two"], add_special_tokens=False)
    assert found == [[*ids, tokenizer.eos_token_id] for ids in texts.input_ids]


def test_a_broken_line_is_named_and_leaves_no_files(tmp_path, capfd):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n\n{"text": b}\n')
    options = ("--data", tmp_path / "a.jsonl", "--tokenizer", "bytes", "--out", tmp_path / "t")
    status, _, err = here(capfd, "prepare", *options)
    assert status == 2 and "a.jsonl, line 3, is not valid JSON" in err
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_a_config_lists_what_has_no_effect_and_its_run_is_evaluated(tmp_path):
    write_pair(tmp_path / "tokens", random_documents(0))
    keys = {"model_name_or_path": "qwen/qwen-7b", "input_dir": ".", "output_dir": "out"}
    keys |= {"max_steps": 4, "max_seq_length": 16, "do_train": 1, "do_eval": 1, "fused_linear": 1}
    (tmp_path / "c.json").write_text(json.dumps(keys | {"logging_steps": 2, "eval_steps": 9}))
    result = run("train", "c.json", *SHRUNK, "--device", "cpu", "--devices", 1, cwd=tmp_path)
    assert result.stderr.startswith("no effect here: fused_linear (") and result.returncode == 0
    losses = [line["loss"] for line in read_metrics(tmp_path / "out")]
    shown = [line.split()[3] for line in result.stdout.splitlines() if line.startswith("step ")]
    assert shown == [f"{sum(losses[:2]) / 2:.4f}", f"{sum(losses[2:]) / 2:.4f}"]
    answer = json.loads(run("eval", tmp_path / "out", "--devices", 1, "--json").stdout)
    assert f"after step 4: {answer['loss']:.4f} (perplexity" in result.stdout


OURS = {
    "model_name_or_path": "qwen/qwen-7b",
    "input_dir": ".",
    "output_dir": "trained",
    "do_train": True,
    "max_steps": 3,
    "max_seq_length": 16,
    "learning_rate": 6e-4,
    "warmup_steps": 6,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "use_fused_rope": True,
}
LAYOUTS = pytest.mark.parametrize(
    ("layout", "mesh", "batch"),
    [
        ({"sharding": "stage2", "to_static": 1, "recompute": True}, {"dp": 2}, 4),
        ({"tensor_parallel_degree": 2, "sequence_parallel": 1}, {"dp": 1, "tp": 2}, 2),
        ({"pipeline_parallel_degree": 2, "to_static": 1}, {"pp": 2, "dp": 1}, 2),
    ],
    ids=["ZeRO-2", "tp", "pp"],
)


@LAYOUTS
def test_a_config_in_paddlenlps_keys_is_planned(tmp_path, capfd, layout, mesh, batch):
    (tmp_path / "c.json").write_text(json.dumps(OURS | layout | {"bf16": 1}))
    options = ("--devices", 2, "--hardware", "a100-80gb", "--json")
    status, out, _ = here(capfd, "plan", tmp_path / "c.json", *SHRUNK, *options)
    answer = json.loads(out)
    assert (status, answer["mesh"], answer["global_batch"]) == (0, mesh, batch)
    assert (answer["precision"], list(answer["no_effect"])) == ("bf16", ["use_fused_rope"])


@LAYOUTS
@pytest.mark.slow
def test_a_config_in_paddlenlps_keys_trains_as_on_one_device(tmp_path, layout, mesh, batch):
    write_pair(tmp_path / "tokens", random_documents(0))
    (tmp_path / "c.json").write_text(json.dumps(OURS | layout))
    options = ("train", "c.json", *SHRUNK, "--device", "cpu", "--no-compile")
    result = run(*options, "--devices", 2, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    run(*options, "--mesh", "dp=1", "--batch-size", batch, "--out", "alone", cwd=tmp_path)
    found, expected = read_metrics(tmp_path / "trained"), read_metrics(tmp_path / "alone")
    assert [line["lr"] for line in found] == pytest.approx([1e-4, 2e-4, 3e-4])
    for key in "loss", "grad_norm":
        assert [m[key] for m in found] == pytest.approx([m[key] for m in expected], rel=1e-4)


@needs_configs
@UPSTREAM
@pytest.mark.slow
def test_upstreams_configs_plan_at_full_size(name, devices, mesh, batch, parameters):
    answer = json.loads(run("plan", CONFIGS / name, "--devices", devices, "--json").stdout)
    assert (answer["mesh"], answer["global_batch"]) == (mesh, batch)
    assert (answer["parameters"], answer["seq_len"]) == (parameters, 4096)


@needs_configs
@UPSTREAM
@pytest.mark.slow
def test_upstreams_configs_train_on_8_processes(tmp_path, name, devices, mesh, batch, parameters):
    write_pair(tmp_path / "tokens", random_documents(0, count=1000))
    options = (*SHRUNK, "--seq-len", 16, "--steps", 3, "--device", "cpu", "--data", tmp_path)
    program = ["8" if word == "2" else word for word in TORCHRUN]
    result = run("train", CONFIGS / name, *options, program=program, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (out,) = (tmp_path / "checkpoints").iterdir()
    alone = ("--mesh", "dp=1", "--batch-size", batch * 8 // devices, "--no-compile")
    run("train", CONFIGS / name, *options, *alone, "--out", tmp_path / "alone")
    found, expected = read_metrics(out), read_metrics(tmp_path / "alone")
    assert [line["lr"] for line in found] == pytest.approx([1e-6, 2e-6, 3e-6])
    for key, tolerance in ("loss", 1e-3), ("grad_norm", 1e-2):  # both runs are in bf16
        assert [m[key] for m in found] == pytest.approx([m[key] for m in expected], rel=tolerance)
