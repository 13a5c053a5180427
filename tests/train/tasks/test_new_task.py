"""A task that the trainer has never heard of: one module, and one entry in the registry."""

from typing import Annotated

import pytest
import torch
from torch import nn
from train.in_process import configured, logged, train

from meshwright.cli import options
from meshwright.errors import InputError
from meshwright.train.config.keys import DECIDES, Flag, Real
from meshwright.train.config.run_config import TaskConfig
from meshwright.train.tasks.base import TaskData, TrainingTask
from meshwright.train.tasks.local_rows import ALL_ROWS
from meshwright.train.tasks.registry import TASKS


class LineConfig(TaskConfig):
    slope: Annotated[Real, DECIDES, Flag("X", "The slope to learn.")] = 2.0

    @classmethod
    def accepts(cls, model, data):
        return model == "line"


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
        return {"x": x, "y": self._config.task.slope * x}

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


@pytest.fixture(autouse=True)
def registered():
    known = dict(TASKS)
    TASKS.clear()
    TASKS.update({LineConfig: Line, **known})
    yield
    del TASKS[LineConfig]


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
