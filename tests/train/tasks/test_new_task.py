"""A task that the trainer has never heard of: one module, and one entry in the registry."""

import json
import shutil
from typing import Annotated

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from train.in_process import configured, logged, train, warned

from meshwright.cli import options
from meshwright.errors import InputError
from meshwright.train.config.keys import DECIDES, Count, Flag, Real
from meshwright.train.config.run_config import TaskConfig
from meshwright.train.tasks.base import TaskData, TrainingTask
from meshwright.train.tasks.local_rows import ALL_ROWS
from meshwright.train.tasks.pretraining import Pretraining, PretrainingConfig
from meshwright.train.tasks.registry import TASKS, TaskClasses, open_task
from meshwright.train.tools.export import export_run


class LineConfig(TaskConfig):
    slope: Annotated[Real, DECIDES, Flag("X", "The slope to learn.")] = 2.0

    @classmethod
    def accepts(cls, model):
        return model == "line"

    def recognises(self, model, data):
        return True


class Line(TrainingTask):
    weights, sample_tokens = None, 1

    @staticmethod
    def forward_fn(model, batch):
        return (model(batch["x"]) - batch["y"]).square().mean()

    def whole_model(self):
        return nn.Linear(1, 1)

    def meta_model(self):
        return nn.Linear(1, 1, device="meta")

    def random_batch(self, rows, seed):
        x = torch.randn(rows, 1, generator=torch.Generator().manual_seed(seed))
        return {"x": x, "y": self._config.task_config.slope * x}

    def blank_batch(self, rows):
        return self.random_batch(rows, 0)

    def read_data(self, own=ALL_ROWS):
        return TaskData("points", lambda step: self.blank_batch(4), {})

    def identity(self):
        return {}

    def write_model_files(self, folder):
        folder.mkdir()

    def smaller(self, layers, tp):
        return {}, {}

    def for_comparison(self, batch, seed):
        return batch


class ChatConfig(PretrainingConfig):
    """It takes the models and the files that pretraining does, and shares its keys."""

    seq_len: Annotated[Count | None, DECIDES] = None
    extra: Annotated[Count, DECIDES] = 1

    def recognises(self, model, data):
        return data is not None and data.stem == self.text_key

    def check(self, config):
        pass


class Chat(Pretraining):
    def meta_model(self):
        model = super().meta_model()
        model.register_buffer(f"extra_{self._keys.extra}", torch.ones(1))
        return model


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(TASKS, "line", TaskClasses(LineConfig, Line))
    monkeypatch.setitem(TASKS, "chat", TaskClasses(ChatConfig, Chat))


def test_it_trains_and_resumes_and_its_key_is_checked(tmp_path):
    keys = {"model": "line", "out": tmp_path, "lr": 0.1, "slope": 3}
    train(**keys, steps=3)
    train(file=tmp_path, steps=6)
    assert logged(tmp_path) == sorted(logged(tmp_path), reverse=True) and len(logged(tmp_path)) == 6
    with pytest.raises(InputError, match=r"its slope is 3\.0, and not 4\.0"):
        train(file=tmp_path, slope=4)


def test_its_key_has_a_flag_and_no_effect_on_other_tasks():
    assert "slope" in dict(options._flags())
    assert list(configured(model="llama2-7b", slope=3).no_effect) == ["slope"]
    with pytest.raises(InputError, match="slope is 'steep'"):
        configured(model="line", slope="steep")


@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_task_is_named_or_recognised_in_any_order_of_the_registry(is_reversed):
    for name in list(TASKS)[:: -1 if is_reversed else 1]:
        TASKS[name] = TASKS.pop(name)
    for keys, task in (
        ({}, "pretraining"),
        ({"model": "dit-s/2"}, "diffusion"),
        ({"model": "line"}, "line"),
        ({"task": "Chat"}, "chat"),
        ({"data": "text.jsonl"}, "chat"),
        ({"data": "text.jsonl", "text_key": "body"}, "pretraining"),
        ({"data": "text.jsonl", "task": "pretraining"}, "pretraining"),
    ):
        config = configured(**{"model": "llama2-7b", **keys})
        assert (config.training.task, type(config.task_config)) == (task, TASKS[task].config)
    assert {"task", "seq_len"} <= dict(options._flags()).keys()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "m", "task": "ppo"}, 'no task "ppo". Choose from chat, diffusion, dpo, line'),
        ({"model": "m", "task": "diffusion"}, "cannot train the model m.*chat or dpo or pre"),
        ({"model": "dit-s/2", "task": "pretraining"}, "cannot train.*--task diffusion"),
        ({"model": "line", "data": "text.jsonl"}, "fits the tasks chat and line.*--task"),
    ],
)
def test_a_task_that_is_wrong_or_in_doubt_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        configured(**keys)


def test_only_the_task_of_the_run_judges_a_shared_key_and_is_named_for_an_unused_one():
    assert configured(model="m", task="chat", seq_len=None).task_config.seq_len is None
    assert configured(model="line").no_effect == {"seq_len": "not used by the task line"}
    with pytest.raises(TypeError, match="another task"):
        configured(model="m").replace(task="chat")


@pytest.mark.parametrize("is_recorded", [True, False])
def test_it_does_not_resume_the_run_of_another_task(tiny_folder, tmp_path, is_recorded):
    (data := tmp_path / "text.txt").write_text("one two three " * 100)
    keys = {"model": str(tiny_folder), "data": data, "held_out": 0, "out": tmp_path / "run"}
    train(**keys, task="pretraining", steps=1)
    if not is_recorded:
        saved = json.loads((file := tmp_path / "run/run.json").read_text())
        del saved["run"]["task"], saved["config"]["task"]
        file.write_text(json.dumps(saved))
    with pytest.raises(InputError, match="its task is 'pretraining', and not 'chat'"):
        train(**keys, steps=2)
    assert configured(tmp_path / "run").training.task == "pretraining"
    keys |= {"out": tmp_path / "fork", "resume_from": tmp_path / "run/checkpoint-1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TASKS, "chat", TaskClasses(ChatConfig, Pretraining))
        assert "a run with another task" in warned(train(**keys, steps=2))


def test_an_export_has_the_model_of_the_recorded_task_and_keys(tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "fresh")
    (model / "model.safetensors").unlink()
    train(model=str(model), task="chat", extra=3, steps=1, held_out=0, out=tmp_path / "run")
    export_run(tmp_path / "run", tmp_path / "out")
    assert "extra_3" in load_file(tmp_path / "out/model.safetensors")


def test_a_batch_for_a_smaller_model_keeps_its_masked_labels_and_positions(tiny_folder):
    task = open_task(configured(model=str(tiny_folder), task="chat"))
    large = task.source.vocab_size + 5
    batch = {"input_ids": [1, large], "labels": [-100, large], "position_ids": [0, large]}
    found = task.for_comparison({name: torch.tensor(ids) for name, ids in batch.items()}, 0)
    assert [ids.tolist() for ids in found.values()] == [[1, 5], [-100, 5], [0, large]]
