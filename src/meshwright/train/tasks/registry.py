"""The tasks that the trainer knows. A new one is a module in this folder, and an entry here."""

from meshwright.train.config.run_config import RunConfig, TaskConfig
from meshwright.train.tasks.base import TrainingTask
from meshwright.train.tasks.diffusion import Diffusion, DiffusionConfig
from meshwright.train.tasks.pretraining import Pretraining, PretrainingConfig

TASKS: dict[type[TaskConfig], type[TrainingTask]] = {
    DiffusionConfig: Diffusion,
    PretrainingConfig: Pretraining,
}
"""A run has the first task whose `TaskConfig.accepts` its model and data. The last accepts all."""


def open_task(config: RunConfig) -> TrainingTask:
    return TASKS[type(config.task_config)](config)
