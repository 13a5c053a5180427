"""The loop against plain PyTorch, and what it reports."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from data.tokens import reference_order
from data.tokens.reference_order import random_documents, write_pair
from models.folders import write_config, write_tokenizer, write_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode
from train.in_process import configured, logged, on_rank, train, warned
from transformers import AutoModelForCausalLM, GPT2Config

from meshwright.errors import InputError
from meshwright.train.config_loader import load_evaluation_config
from meshwright.train.events import Evaluated
from meshwright.train.tasks.registry import open_task
from meshwright.train.tools.export import export_run
from meshwright.train.trainer import build


def token_loss(model, rows):
    rows = torch.tensor(rows)
    return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


@pytest.mark.parametrize("static", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_paddlenlp_config_trains_as_its_page_says(workers, tmp_path, static):
    model, documents = write_weights(tmp_path / "model"), random_documents(0)
    write_pair(tmp_path / "tokens", documents)
    keys = {
        "model_name_or_path": str(tmp_path / "model"),
        "input_dir": str(tmp_path),
        "output_dir": str(tmp_path / "out"),
        "continue_training": 1,
        "split": "8,1,1",
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "max_steps": 6,
        "max_seq_length": 16,
        "learning_rate": 0.01,
        "min_learning_rate": 0.001,
        "warmup_steps": 2,
        "weight_decay": 0.5,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-6,
        "max_grad_norm": 0.5,
        "do_train": 1,
        "do_eval": 1,
        "do_predict": static,
        "eval_steps": 4,
        "per_device_eval_batch_size": 1,
        "sharding": "stage2",
        "to_static": static,
        "device": "cpu",
    }
    (tmp_path / "config.json").write_text(json.dumps(keys))
    train(workers, file=tmp_path / "config.json", mesh={"dp": 2}, compile=False)

    samples = reference_order.samples(documents[:80], 16, 4 * 6, 42)
    validation = reference_order.samples(documents[80:90], 16, 2 * 10 * 2, 42)[:20]
    norms = [p for name, p in model.named_parameters() if "norm" in name]
    others = [p for name, p in model.named_parameters() if "norm" not in name]
    groups = [{"params": others}, {"params": norms, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.9), eps=1e-6, weight_decay=0.5)
    rates, losses = [0.005, 0.01, 0.00775, 0.0055, 0.00325, 0.001], []
    held_out = [token_loss(model, validation).item()]
    for step, rate in enumerate(rates):
        for group in optimizer.param_groups:
            group["lr"] = rate
        loss = token_loss(model, samples[4 * step : 4 * step + 4])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        held_out += [token_loss(model, validation).item()] if step in (3, 5) else []
    if static:
        test = reference_order.samples(documents[90:], 16, 200, 42)[:200]
        held_out.append(token_loss(model, test).item())

    out = tmp_path / "out"
    assert logged(out, "lr") == pytest.approx(rates)
    assert logged(out) == pytest.approx(losses, rel=1e-5)
    assert logged(out, name="evaluations.jsonl") == pytest.approx(held_out, rel=1e-5)
    assert logged(out, "perplexity", "evaluations.jsonl") == pytest.approx(np.exp(held_out), 1e-4)
    export_run(out, tmp_path / "exported")
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)

    again = on_rank(configured(out, load_evaluation_config))[-1]
    assert (again.step, again.loss) == (6, pytest.approx(held_out[2], rel=1e-5))


def test_new_data_is_evaluated_whole(tmp_path):
    model, tokens = write_weights(tmp_path), np.arange(100)
    write_pair(tmp_path / "tokens", [tokens])
    keys = {"model": str(tmp_path), "data": tmp_path / "tokens"}
    found = on_rank(configured(None, load_evaluation_config, **keys))[-1]
    expected = token_loss(model, [tokens[i : i + 17].tolist() for i in range(0, 84, 16)]).item()
    loss, perplexity = pytest.approx(expected, rel=1e-5), pytest.approx(math.exp(found.loss))
    assert found == Evaluated(0, loss, "validation", 96, perplexity)


def test_it_reports_mfu_memory_tensorboard_a_plot_and_a_trace(tmp_path):
    write_config(tmp_path / "model")
    keys = {"model": str(tmp_path / "model"), "out": tmp_path / "out", "micro_batches": 2}
    train(**keys, steps=4, tensorboard=True, profile=True, peak_tflops=1e-3)
    model = AutoModelForCausalLM.from_config(write_config(tmp_path), attn_implementation="eager")
    ids = torch.zeros(4, 16, dtype=torch.int64)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    out = tmp_path / "out"
    flops = logged(out, "mfu")[0] * logged(out, "seconds")[0] * 1e9
    assert flops == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert 2**26 < logged(out, "peak_memory_bytes")[0] < 2**34
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx(logged(out))
    assert [point.step for point in board.Scalars("validation/perplexity")] == [0, 4]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    events = json.loads((out / "trace-rank-0.json").read_text())["traceEvents"]
    assert any(event.get("name") == "aten::mm" for event in events)


def test_weights_that_cannot_go_into_shards_are_loaded_whole_if_they_fit(tmp_path, monkeypatch):
    model = write_weights(tmp_path / "model")
    keys = {"model": str(tmp_path / "model"), "tokenizer": "bytes", "steps": 1, "held_out": 0}
    train(**keys, out=tmp_path / "a")
    (tmp_path / "model/model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "model/pytorch_model.bin")
    train(**keys, out=tmp_path / "b")
    assert logged(tmp_path / "a") == logged(tmp_path / "b")
    monkeypatch.setattr(build, "memory_bytes", lambda: 100_000)
    with pytest.raises(InputError, match=r"no safetensors file.*whole"):
        train(**keys, out=tmp_path / "c")


def test_a_sample_longer_than_the_position_table_is_refused(tmp_path):
    GPT2Config(n_positions=16).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="--seq-len 16 or less"):
        train(model=str(tmp_path), seq_len=17)


def test_a_token_past_the_vocabulary_is_refused(tmp_path):
    write_config(tmp_path, vocab_size=122)
    (tmp_path / "a.txt").write_text("xyz")
    with pytest.raises(InputError, match=r"id 122.*vocabulary of 122"):
        train(model=str(tmp_path), tokenizer="bytes", data=tmp_path / "a.txt")


def test_a_fresh_model_grows_to_its_tokenizer_and_its_samples(tmp_path):
    write_config(tmp_path, vocab_size=10, max_position_embeddings=8)
    write_tokenizer(tmp_path)
    config = open_task(configured(model=str(tmp_path), fit_vocabulary=True)).source.config
    assert (config.vocab_size, config.max_position_embeddings) == (384, 16)


def test_an_empty_validation_part_is_an_error_only_where_it_was_asked_for(tmp_path):
    write_config(tmp_path)
    write_pair(tmp_path / "tokens", random_documents(0, count=10))
    keys = {"model": str(tmp_path), "data": tmp_path / "tokens", "steps": 1, "out": tmp_path / "o"}
    with pytest.raises(InputError, match="no sample in the validation part"):
        train(**keys, do_eval=True)
    assert "nothing is evaluated" in warned(train(**keys))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("config", "about the lr: it is 0.003 on rank 0 and 0.5 on rank 1"),
        ("data", "about the checksum of the training tokens"),
        ("version", "about the version of meshwright"),
    ],
)
def test_ranks_that_disagree_are_stopped_at_the_start(workers, tmp_path, fault, message):
    write_config(tmp_path)
    for seed in 0, 1:
        write_pair(tmp_path / str(seed), random_documents(seed))
    config = configured(
        model=str(tmp_path), data=tmp_path / "0", mesh={"dp": 2}, out=tmp_path / "o"
    )

    def rank():
        from contextlib import nullcontext
        from unittest import mock

        odd = torch.distributed.get_rank() == 1
        changes = {"config": {"lr": 0.5}, "data": {"data": tmp_path / "1"}}.get(fault)
        other = mock.patch("meshwright.train.trainer.agreement.VERSION", "0.0")
        with other if odd and fault == "version" else nullcontext():
            return on_rank(config.replace(**changes or {}) if odd else config)[-1]

    for error in workers(2).run(rank):
        assert isinstance(error, InputError) and message in str(error)
    assert not (tmp_path / "o").exists()
