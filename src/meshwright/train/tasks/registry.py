"""The tasks that the trainer knows. A new one is a module in this folder, and an entry here."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from meshwright.errors import InputError
from meshwright.train.config.run_config import RunConfig, TaskConfig
from meshwright.train.tasks.base import TrainingTask
from meshwright.train.tasks.diffusion import Diffusion, DiffusionConfig
from meshwright.train.tasks.preference import Preference, PreferenceConfig
from meshwright.train.tasks.pretraining import Pretraining, PretrainingConfig
from meshwright.train.tasks.supervised import Supervised, SupervisedConfig


class TaskClasses(NamedTuple):
    config: type[TaskConfig]
    training: type[TrainingTask]


TASKS = {
    "diffusion": TaskClasses(DiffusionConfig, Diffusion),
    "dpo": TaskClasses(PreferenceConfig, Preference),
    "pretraining": TaskClasses(PretrainingConfig, Pretraining),
    "sft": TaskClasses(SupervisedConfig, Supervised),
}
"""By the names that `--task` takes and run folders record. Their order decides nothing."""

DEFAULT_TASK = "pretraining"


def choose_task(
    named: str | None, model: str, data: Path | None, keys_of: Callable[[str], TaskConfig]
) -> str:
    """The task that is `named`, or else the one that recognises the run, or else the default.

    If the default recognises the run, no other is asked.
    """
    able = sorted(name for name, task in TASKS.items() if task.config.accepts(model))
    if not named and DEFAULT_TASK in able and keys_of(DEFAULT_TASK).recognises(model, data):
        return DEFAULT_TASK
    found = [named] if named else [name for name in able if keys_of(name).recognises(model, data)]
    if len(found) > 1:
        raise InputError(f"this run fits the tasks {' and '.join(found)}. Choose one with --task.")
    (name,) = found or [DEFAULT_TASK]
    if name not in TASKS:
        raise InputError(f'there is no task "{name}". Choose from {", ".join(sorted(TASKS))}.')
    if name not in able:
        raise InputError(
            f"the task {name} cannot train the model {model}. Give another --model, or --task "
            f"{' or '.join(able)}."
        )
    return name


def open_task(config: RunConfig) -> TrainingTask:
    assert config.training.task is not None
    return TASKS[config.training.task].training(config)
