"""What the tasks of language models share: a reference model, and vision-language models."""

import pytest
import torch
from models.folders import write_config
from safetensors.torch import load_file
from support.compare import assert_same_run
from support.multimodal import vision_language_model
from train.in_process import configured, train
from train.tasks.with_reference import ANCHORED, alone, on_simulated_ranks
from transformers import AutoModelForCausalLM, AutoProcessor

from meshwright.checkpoint.reading import Reader
from meshwright.errors import InputError
from meshwright.models.reference import WithReference
from meshwright.train.events import Started
from meshwright.train.tasks.registry import TASKS, open_task
from meshwright.train.tools.export import export_run

SMOOTH = {"task": "anchored", "adam_epsilon": 1e-4}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(TASKS, "anchored", ANCHORED)


@pytest.mark.parametrize(
    ("sizes", "keys"),
    [
        ({"dp": 2}, {"sharding_stage": 3}),
        pytest.param({"tp": 2}, {}, marks=pytest.mark.slow),
        pytest.param({"pp": 2}, {"micro_batches": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_reference_stays_the_pretrained_model(tiny_folder, sizes, keys):
    config = configured(model=str(tiny_folder), **SMOOTH, **keys)
    policy, reference = (AutoModelForCausalLM.from_pretrained(tiny_folder) for _ in range(2))
    plain = WithReference(policy.train(), reference.requires_grad_(False))
    torch.testing.assert_close(open_task(config).whole_model().state_dict(), plain.state_dict())
    assert_same_run(on_simulated_ranks(config, sizes), alone(config, plain))


def test_a_fresh_reference_equals_the_policy_and_has_no_dropout(tmp_path):
    write_config(tmp_path)
    config = configured(model=str(tmp_path), **SMOOTH)
    start = on_simulated_ranks(config, {"tp": 2})[0].seen
    for name in (name for name in start if name.startswith("policy.")):
        assert torch.equal(start[name], start[name.replace("policy", "reference")]), name
    model = open_task(config).meta_model().train()
    assert model.policy.training and not any(part.training for part in model.reference.modules())


def test_the_policy_is_what_is_counted_and_exported(tiny_folder, tmp_path):
    events = train(model=str(tiny_folder), **SMOOTH, steps=1, held_out=0, out=tmp_path / "run")
    export_run(tmp_path / "run", tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    (started,) = (event for event in events if isinstance(event, Started))
    assert started.parameters == sum(map(torch.numel, exported.values()))
    reader = Reader(tmp_path / "run/checkpoint-1")
    torch.testing.assert_close(exported, {n: reader.whole(f"model.policy.{n}") for n in exported})


@pytest.mark.parametrize("architecture", ["idefics3", "gemma3"])
def test_a_vision_language_model_is_built_whole_and_shrinks(tmp_path, architecture):
    (plain := vision_language_model(architecture)).save_pretrained(tmp_path)
    config = configured(model=str(tmp_path), task="anchored")
    task = open_task(config)
    assert task.source.sees_images and type(task.meta_model().policy) is type(plain)
    torch.testing.assert_close(task.whole_model().policy.state_dict(), plain.state_dict())
    shallow, narrow = task.smaller(1, 1)
    smaller = open_task(config.replace(**shallow | narrow)).source.config
    assert smaller.vision_config.num_hidden_layers == 1
    assert smaller.text_config.num_hidden_layers == shallow["num_hidden_layers"]
    with pytest.raises(InputError, match="hidden_size cannot be changed"):
        open_task(config.replace(hidden_size=32))


@pytest.mark.slow
def test_the_files_of_a_processor_are_kept(tmp_path):
    task = open_task(configured(model="HuggingFaceTB/SmolVLM-256M-Instruct", task="anchored"))
    task.write_model_files(tmp_path)
    kept = AutoProcessor.from_pretrained(tmp_path)
    assert kept.image_processor.to_dict() == task._processor.image_processor.to_dict()
    assert kept.chat_template == task._processor.chat_template
