"""`MeshTrainer` in front of TRL's `SFTTrainer`, against the stock class on one device."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from support.compare import assert_tensors_match
from support.trainers import (
    ARGUMENTS,
    assert_same_training,
    on_mesh,
    rows,
    trained,
    without_telemetry,
)
from support.zoo import VOCABULARY, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.kernels import ChunkedLogProbFunction

from meshwright.hf_trainer.log_probabilities import _per_token

slow = pytest.mark.slow
EVALUATING = {"eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 2}


def tuned(make, folder, tokenizer, model=None, options=None, resume=None, **arguments):
    def dataset(count, seed):
        return Dataset.from_dict({"input_ids": rows(count, VOCABULARY, seed)})

    with without_telemetry():
        trainer = make(
            model=tiny_model(**model or {}),
            args=SFTConfig(str(folder), **ARGUMENTS | arguments),
            train_dataset=dataset(14, 0),
            eval_dataset=dataset(5, 1),
            processing_class=AutoTokenizer.from_pretrained(tokenizer),
            **options or {},
        )
    return trained(trainer, resume_from_checkpoint=resume)


def test_the_plain_log_probabilities_are_trls():
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((9, 8), (11, 8), (11,))]
    wanted = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    arguments = *tensors, torch.randint(11, (9,)), 0.7, 4, 5.0, 1.5, wanted
    found = []
    for function in (_per_token, ChunkedLogProbFunction.apply):
        outputs = function(*arguments)
        found.append((outputs, torch.autograd.grad((outputs[0] * outputs[1]).sum(), tensors)))
    torch.testing.assert_close(*found)


@slow
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 2}, {"sharding_stage": 2}),
        ({"tp": 2}, {}),
        ({"pp": 2}, {"micro_batches": 2}),
        ({"dp": 2}, {"mode": "dynamic"}),
    ],
    ids=str,
)
def test_a_mesh_tunes_as_the_stock_class(workers, tmp_path, tiny_folder, sizes, options):
    def script():
        make = on_mesh(SFTTrainer, sizes, **options)
        return tuned(make, tmp_path / "mesh", tiny_folder, **EVALUATING)

    expected = tuned(SFTTrainer, tmp_path / "stock", tiny_folder, **EVALUATING)
    for actual in workers(math.prod(sizes.values())).run(script):
        assert_same_training(actual, expected)
    checkpoint = str(tmp_path / "mesh" / "checkpoint-2")
    again = tuned(on_mesh(SFTTrainer), tmp_path / "again", tiny_folder, resume=checkpoint)
    assert_tensors_match(again["weights"], expected["weights"])


@pytest.mark.parametrize(
    "case",
    [
        {"model": {"num_hidden_layers": 1}, "max_steps": 1, "pad_to_multiple_of": 16},
        pytest.param({"packing": True, "max_length": 24, "loss_type": "dft"}, marks=slow),
        pytest.param({"padding_free": True, "max_length": None}, marks=slow),
        pytest.param({"model": {"architecture": "gemma2"}, "max_steps": 1}, marks=slow),
        pytest.param({"model": {"architecture": "mixtral"}, "max_steps": 1}, marks=slow),
    ],
    ids=["plain", "packing", "padding_free", "capped logits", "experts"],
)
def test_trls_own_arguments_are_carried_out(tmp_path, tiny_folder, case):
    actual = tuned(on_mesh(SFTTrainer), tmp_path, tiny_folder, **case)
    assert_same_training(actual, tuned(SFTTrainer, tmp_path, tiny_folder, **case))


@slow
def test_lora_with_metrics_trains_is_saved_and_resumes(workers, tmp_path, tiny_folder):
    def run(make, name, resume=None):
        options = {
            "peft_config": LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm"]),
            "compute_metrics": lambda p: {"first": float(p.predictions[:, 0].std())},
        }
        return tuned(make, tmp_path / name, tiny_folder, None, options, resume, **EVALUATING)

    expected = run(SFTTrainer, "stock")
    for actual in workers(2).run(lambda: run(on_mesh(SFTTrainer, {"tp": 2}), "mesh")):
        assert_same_training(actual, expected)
    again = run(on_mesh(SFTTrainer), "again", str(tmp_path / "mesh" / "checkpoint-2"))
    assert_tensors_match(again["weights"], expected["weights"])


@slow
@pytest.mark.parametrize(("sizes", "options"), [({"tp": 2}, {}), ({"pp": 2}, {"micro_batches": 3})])
def test_the_head_is_divided_and_the_micro_batches_are_kept_past_one_of_trls_tiles(
    workers, tmp_path, tiny_folder, sizes, options
):
    def script():
        with without_telemetry(), mock.patch("trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE", 8):
            trainer = on_mesh(SFTTrainer, sizes, **options)(
                model=tiny_model(),
                args=SFTConfig(str(tmp_path), **ARGUMENTS, max_steps=1),
                train_dataset=Dataset.from_dict({"input_ids": rows(6, VOCABULARY)}),
                processing_class=AutoTokenizer.from_pretrained(tiny_folder),
            )
            trainer.train()
        return trainer.run.dist_main_program()

    last = workers(2).run(script)[-1]
    assert bool(re.search(rf"float32\[[\d, ]*{VOCABULARY}\]", last)) == ("pp" in sizes)
    assert last.count("accumulate lm_head.weight") == options.get("micro_batches", 1)


@slow
def test_another_of_trls_trainers(workers, tmp_path, tiny_folder):
    def run(make):
        pairs = [
            {"prompt": "a b" * n, "chosen": " yes" * n, "rejected": " no"} for n in range(1, 9)
        ]
        with without_telemetry():
            trainer = make(
                model=AutoModelForCausalLM.from_pretrained(tiny_folder),
                args=DPOConfig(str(tmp_path), **ARGUMENTS),
                train_dataset=Dataset.from_list(pairs),
                processing_class=AutoTokenizer.from_pretrained(tiny_folder),
            )
        return trained(trainer)

    expected = run(DPOTrainer)
    for actual in workers(2).run(lambda: run(on_mesh(DPOTrainer, {"dp": 2}))):
        for ours, theirs in zip(actual["gradients"], expected["gradients"], strict=True):
            assert_tensors_match(ours, theirs)
        assert_tensors_match(actual["weights"], expected["weights"])
        for ours, theirs in zip(actual["logs"], expected["logs"], strict=True):
            assert ours.get("loss", 0) == pytest.approx(theirs.get("loss", 0), rel=1e-5)


@slow
def test_the_example_learns_under_torchrun(tmp_path, tiny_folder):
    script = Path(__file__).parents[2] / "examples" / "trainer_sft.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4"]
    command += ["--local-addr=127.0.0.1", str(script), str(tiny_folder), "--no-compile"]
    with without_telemetry():
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=1200
    )
    assert done.returncode == 0, done.stderr
    state = json.loads((tmp_path / "sft-run/checkpoint-7/trainer_state.json").read_text())
    losses = [entry["loss"] for entry in state["log_history"] if "loss" in entry]
    assert done.stdout.count("'grad_norm'") == len(losses) == 7 and losses[-1] < losses[0]
    AutoModelForCausalLM.from_pretrained(tmp_path / "sft-run" / "model")
