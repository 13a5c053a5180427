"""A run with frozen weights: what its checkpoints hold, and how each command finds the rest."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from cli import harness
from models.folders import VOCABULARY, write_tokenizer
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support.cuda import visible
from support.multimodal import vision_language_model
from support.zoo import tiny_model
from train.in_process import configured, logged, on_rank, train
from train.tasks.with_reference import ANCHORED
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import meshwright as mw
from meshwright.checkpoint.reading import Reader
from meshwright.errors import CheckpointError, InputError, MeshwrightWarning
from meshwright.train.config_loader import load_evaluation_config
from meshwright.train.events import Evaluated
from meshwright.train.tasks.registry import TASKS, open_task
from meshwright.train.tools.export import export_run

IDS = torch.arange(24).view(2, 12)
QUICK = {"steps": 2, "lr": 0.03, "eval_tokens": 64}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(TASKS, "anchored", ANCHORED)


@pytest.fixture(scope="module")
def run(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    train(model=str(tiny_folder), lora_rank=2, **QUICK, save_every=1, out=folder)
    return folder


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def logits(model):
    return model.eval()(input_ids=IDS).logits.detach()


def stored(checkpoint):
    reader = Reader(checkpoint)
    buffers = "inv_freq", "position_ids"
    parameters = (n for n in reader.types if n.startswith("model.") and not n.endswith(buffers))
    return {name.removeprefix("model."): reader.whole(name) for name in parameters}


def as_trained(run):
    """The starting model with the tensors of the run's last checkpoint."""
    model = open_task(configured(run)).whole_model()
    assert not model.load_state_dict(stored(run / "checkpoint-2"), strict=False).unexpected_keys
    return getattr(model, "policy", model)


def evaluated(run, **keys):
    events = on_rank(configured(run, load_evaluation_config, **keys))
    if isinstance(events[-1], Exception):
        raise events[-1]
    return next(event.loss for event in events if isinstance(event, Evaluated))


def last_evaluation(run):
    return pytest.approx(logged(run, name="evaluations.jsonl")[-1], rel=1e-6)


def test_a_checkpoint_holds_the_adapter_alone_and_resumes_bit_for_bit(run, tmp_path):
    names = stored(run / "checkpoint-2")
    assert len(names) == 28 and all("lora_" in n for n in names)
    shutil.rmtree((copy := shutil.copytree(run, tmp_path / "run")) / "checkpoint-2")
    train(file=copy)
    assert logged(copy) == logged(run)
    torch.testing.assert_close(stored(copy / "checkpoint-2"), names, rtol=0, atol=0)
    assert evaluated(run) == last_evaluation(run)


@slow
@pytest.mark.parametrize("keys", [{"mesh": {"tp": 2}}, {"mesh": {"dp": 2}, "sharding_stage": 3}])
def test_it_resumes_on_another_mesh(run, tmp_path, workers, keys):
    shutil.rmtree((copy := shutil.copytree(run, tmp_path / "run")) / "checkpoint-2")
    train(workers, file=copy, **keys)
    assert logged(copy) == pytest.approx(logged(run), rel=1e-6)
    assert stored(copy / "checkpoint-2").keys() == stored(run / "checkpoint-2").keys()


def test_the_adapter_opens_in_peft_and_the_merged_model_in_transformers(run, tiny_folder, tmp_path):
    export_run(run, adapter := tmp_path / "adapter")
    export_run(run, whole := tmp_path / "whole", merge=True)
    expected, theirs = (
        logits(as_trained(run)),
        PeftModel.from_pretrained(opened(tiny_folder), adapter),
    )
    assert not torch.allclose(expected, logits(opened(tiny_folder)), atol=1e-3)
    assert theirs.peft_config["default"].base_model_name_or_path == str(tiny_folder)
    for model in theirs, opened(adapter), opened(whole):
        torch.testing.assert_close(logits(model), expected)
    torch.testing.assert_close(opened(whole).state_dict(), theirs.merge_and_unload().state_dict())
    assert "config.json" not in os.listdir(adapter) and "adapter_config.json" not in os.listdir(
        whole
    )
    assert len(AutoTokenizer.from_pretrained(adapter)) == VOCABULARY


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"target_modules": ["v_proj", "embed_tokens", "lm_head"], "use_rslora": True}),
        pytest.param("llama", {"use_dora": True, "modules_to_save": ["lm_head"]}, marks=slow),
        pytest.param("llama", {"modules_to_save": ["embed_tokens", "mlp"]}, marks=slow),
        pytest.param("gpt2", {"bias": "all", "rank_pattern": {"0.attn.c_attn": 3}}, marks=slow),
        pytest.param("gpt2", {"use_dora": True, "bias": "lora_only"}, marks=slow),
        pytest.param("qwen2", {"lora_bias": True, "layers_to_transform": [1]}, marks=slow),
        pytest.param("mixtral", {}, marks=slow),
    ],
)
def test_a_given_adapter_trains_on_exports_and_merges(tmp_path, architecture, options):
    model = tiny_model(architecture, vocab_size=VOCABULARY, tie_word_embeddings=True)
    model.save_pretrained(base := tmp_path / "base")
    write_tokenizer(base)
    targets = {"target_modules": ["c_attn" if architecture == "gpt2" else "q_proj"]}
    config = LoraConfig(r=2, init_lora_weights=False, **targets | options)
    (start := get_peft_model(opened(base), config)).save_pretrained(given := tmp_path / "given")
    train(model=str(given), **QUICK, out=(run := tmp_path / "run"))
    torch.testing.assert_close(logits(open_task(configured(run)).whole_model()), logits(start))
    expected = logits(as_trained(run))
    shutil.rmtree(given)
    export_run(run, adapter := tmp_path / "adapter")
    export_run(run, whole := tmp_path / "whole", merge=True)
    for model in PeftModel.from_pretrained(opened(base), adapter), opened(whole):
        torch.testing.assert_close(logits(model), expected)
    assert evaluated(run) == last_evaluation(run)


@slow
def test_starting_weights_that_are_gone_or_changed_are_refused_and_can_be_named(
    tiny_folder, tmp_path
):
    base, run, out = (
        shutil.copytree(tiny_folder, tmp_path / "base"),
        tmp_path / "run",
        tmp_path / "a",
    )
    train(model=str(base), lora_rank=2, **QUICK, out=run)
    commands = [
        lambda **keys: evaluated(run, **keys),
        lambda base_model=None: export_run(run, out, merge=True, base=base_model),
        lambda **keys: train(
            file=run, out=tmp_path / "b", resume_from=run / "checkpoint-2", **keys
        ),
        lambda **keys: train(file=run, steps=3, **keys),
    ]
    weights = load_file(file := base / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in weights.items()}, file)
    for command in commands:
        with pytest.raises(InputError, match=f"then in {base}.*--base-model"):
            command()
    file.unlink()
    for command in commands:
        with pytest.raises(InputError, match=f"{base}.*--base-model"):
            command()
    with pytest.warns(MeshwrightWarning, match="gone or have changed"):
        export_run(run, tmp_path / "adapter")
    for command in commands:
        command(base_model=str(tiny_folder))
    assert Reader(run / "checkpoint-3").omitted.model == str(tiny_folder)


def test_frozen_weights_that_came_from_a_checkpoint_are_saved(tiny_folder, tmp_path):
    keys = {"model": str(tiny_folder), **QUICK, "held_out": 0, "load_optimizer": False}
    train(**keys, freeze="mlp", out=(first := tmp_path / "first"))
    second = tmp_path / "second"
    train(**keys, freeze="layers", resume_from=first / "checkpoint-2", out=second)
    omitted = Reader(second / "checkpoint-2").omitted.names
    assert len(omitted) == 6 and all(".mlp." in name for name in omitted)
    export_run(second, tmp_path / "out")
    expected = opened(tiny_folder).state_dict() | stored(first / "checkpoint-2")
    found = opened(tmp_path / "out").state_dict()
    assert all(torch.equal(found[name], expected[name]) for name in found if "layers" in name)


@slow
@pytest.mark.parametrize("keys", [{}, {"lora_rank": 2}, {"precision": "bf16", "freeze": "mlp"}])
def test_a_reference_model_is_not_saved_and_is_found_again(tiny_folder, tmp_path, keys):
    train(model=str(tiny_folder), task="anchored", **QUICK, **keys, out=(run := tmp_path / "run"))
    assert all(name.startswith("policy.") for name in stored(run / "checkpoint-2"))
    assert evaluated(run) == last_evaluation(run)
    export_run(run, tmp_path / "out", merge="lora_rank" in keys)
    if "precision" not in keys:
        torch.testing.assert_close(logits(opened(tmp_path / "out")), logits(as_trained(run)))


@slow
def test_an_adapter_on_fresh_weights_is_saved_with_them_and_only_merges(tiny_folder, tmp_path):
    run = tmp_path / "run"
    train(model=str(tiny_folder), pretrained=False, lora_rank=2, **QUICK, out=run)
    assert Reader(run / "checkpoint-2").omitted is None and evaluated(run) == last_evaluation(run)
    with pytest.raises(InputError, match="--merge"):
        export_run(run, tmp_path / "out")
    export_run(run, tmp_path / "out", merge=True)
    torch.testing.assert_close(logits(opened(tmp_path / "out")), logits(as_trained(run)))


@slow
def test_muon_resumes_with_a_moving_average_of_the_adapter(tiny_folder, tmp_path, workers):
    keys = {"model": str(tiny_folder), "optimizer": "muon", "use_ema": True, "lora_rank": 2}
    keys |= {"mesh": {"dp": 2}, "sharding_stage": 1, "held_out": 0}
    train(workers, **keys, steps=3, out=tmp_path / "whole")
    for steps in 2, 3:
        train(workers, **keys, steps=steps, out=tmp_path / "parts")
    for name in "whole", "parts":
        export_run(tmp_path / name, tmp_path / name / "out")
    last, averaged = (
        [load_file(tmp_path / n / part / "adapter_model.safetensors") for n in ("whole", "parts")]
        for part in ("out", "out/ema")
    )
    for pair in last, averaged:
        torch.testing.assert_close(*pair, rtol=0, atol=0)
    assert not any(torch.equal(last[0][key], averaged[0][key]) for key in last[0])


def test_a_script_is_told_that_a_checkpoint_of_the_trainer_is_not_whole(run):
    model = open_task(configured(run)).whole_model()
    batch, strategy = {"input_ids": IDS, "labels": IDS}, mw.Strategy(compile=False)
    ours = mw.distribute(model, None, batch, mw.init_mesh(), strategy=strategy)
    with pytest.raises(CheckpointError, match=r"only what was trained.*meshwright export"):
        ours.load(run / "checkpoint-2")


def test_a_checkpoint_of_version_2_still_opens(tmp_path):
    fixture = Path(__file__).parents[2] / "fixtures/checkpoint-v2"
    export_run(fixture / "run", tmp_path, merge=True, base=str(fixture / "base"))
    expected = load_file(fixture / "merged-by-peft.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected)


@pytest.mark.cuda
def test_on_a_gpu_a_bf16_run_omits_its_base_and_resumes(tiny_folder, tmp_path):
    keys = ["--model", tiny_folder, "--lora-rank", 2, "--precision", "bf16", "--seq-len", 16]
    keys += ["--mesh", "dp=1", "--no-compile", "--out", tmp_path]
    for steps in 1, 2:
        result = harness.run("train", *keys, "--steps", steps, gpus=visible(1))
        assert result.returncode == 0 and "on cuda" in result.stdout, result.stderr
    assert len(logged(tmp_path)) == 2 and len(stored(tmp_path / "checkpoint-2")) == 28
    result = harness.run(
        "sample", tmp_path, "--prompt", "a", "--max-new-tokens", 3, gpus=visible(1)
    )
    assert result.returncode == 0 and len(result.stdout.strip()) > 1, result.stderr


@slow
def test_a_base_that_cannot_go_into_shards_is_omitted_and_merged_too(run, tiny_folder, tmp_path):
    base = shutil.copytree(tiny_folder, tmp_path / "base")
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    train(model=str(base), lora_rank=2, **QUICK, out=tmp_path / "run")
    assert logged(tmp_path / "run") == logged(run)
    assert stored(tmp_path / "run/checkpoint-2").keys() == stored(run / "checkpoint-2").keys()
    export_run(tmp_path / "run", tmp_path / "out", merge=True)
    torch.testing.assert_close(logits(opened(tmp_path / "out")), logits(as_trained(run)))


@slow
@pytest.mark.parametrize("architecture", ["llava", "idefics3"])
def test_a_vision_language_model_is_adapted_and_merged(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(ANCHORED.training, "_processor", None)
    vision_language_model(architecture).save_pretrained(base := tmp_path / "base")
    run, load = tmp_path / "run", AutoModelForImageTextToText.from_pretrained
    train(model=str(base), task="anchored", tokenizer="bytes", lora_rank=2, **QUICK, out=run)
    export_run(run, adapter := tmp_path / "adapter")
    export_run(run, whole := tmp_path / "whole", merge=True)
    theirs = PeftModel.from_pretrained(load(base), adapter)
    torch.testing.assert_close(logits(theirs), logits(as_trained(run)))
    torch.testing.assert_close(load(whole).state_dict(), theirs.merge_and_unload().state_dict())


@slow
@pytest.mark.parametrize(
    ("options", "runs"),
    [
        (("--mesh", "dp=2", "--sharding-stage", 3, "--precision", "bf16"), {"manual", "static"}),
        (("--mesh", "pp=2", "--optimizer", "muon", "--shrink"), {"static"}),
    ],
)
def test_an_exported_adapter_is_verified(run, tmp_path, options, runs):
    export_run(run, tmp_path)
    small = "--seq-len", 16, "--steps", 2, "--no-compile", "--json"
    result = harness.run("verify", "--model", tmp_path, *small, *options)
    assert result.returncode == 0, result.stderr
    answer = json.loads(result.stdout)
    assert answer["same"] and answer["runs"].keys() & {"manual", "static"} == runs
