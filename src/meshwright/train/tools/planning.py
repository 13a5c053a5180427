"""The layout that a config would train with, found in this process and with no weights."""

import math
from dataclasses import dataclass
from datetime import timedelta

from meshwright.api.preview import Foresight, Preview, check_layout
from meshwright.api.search import best_layout, measured
from meshwright.api.specification import Task
from meshwright.job.process_transport import join_job
from meshwright.layout.mesh import Mesh
from meshwright.planner.plan import Plan
from meshwright.predict.hardware import named
from meshwright.predict.search import Search
from meshwright.predict.text import Length
from meshwright.train.config.run_config import RunConfig
from meshwright.train.launch.watchdog import long_timeout
from meshwright.train.tasks.base import TrainingTask, count_parameters, open_task
from meshwright.train.trainer.optimizer import make_optimizer


@dataclass(frozen=True)
class RunPreview:
    """`config` has the layout that was chosen. The collectives are those of static mode."""

    config: RunConfig
    parameters: int
    sample_tokens: int
    layout: Preview
    search: Search

    @property
    def length(self) -> Length:
        return Length(self.config.steps, self.config.batch_size * self.sample_tokens)


def plan_of(config: RunConfig, known: Plan | None = None) -> Plan:
    """`config` is resolved."""
    return _foresight(config)[1].preview(Mesh.of(config.mesh), config.strategy, known).plan


def preview_run(config: RunConfig) -> RunPreview:
    """`config` is resolved."""
    workload, foresight = _foresight(config)
    devices = math.prod(config.mesh.values())
    hardware = named(config.hardware) or measured(devices)
    if config.auto is None:
        layout = foresight.preview(Mesh.of(config.mesh), config.strategy, hardware=hardware)
        found = Search((foresight.predict(layout, hardware),))
    else:
        found, layout = best_layout(foresight, hardware, devices, *config.auto)
        chosen = {"mesh": found.mesh, "strategy": found.strategy, "auto": None}
        config = config.model_copy(update=chosen)
    parameters = count_parameters(foresight.task.model)
    return RunPreview(config, parameters, workload.sample_tokens, layout, found)


def search_together(config: RunConfig, in_job: bool) -> tuple[RunConfig, str]:
    """The config with its layout, and that as flags. In a job, rank 0 searches for all."""

    def searched() -> tuple[dict[str, object], str]:
        found = preview_run(config).search
        return {"mesh": found.mesh, "strategy": found.strategy}, found.predictions[0].flags()

    if in_job:
        transport = join_job(timedelta(seconds=2 * long_timeout(config.timeout)))
        with transport.failing_together():
            own = ({}, "") if transport.rank else searched()
    chosen, flags = transport.announce(own) if in_job else searched()
    return config.model_copy(update={**chosen, "auto": None}), flags


def _foresight(config: RunConfig) -> tuple[TrainingTask, Foresight]:
    is_dynamic = config.mode == "dynamic"
    if config.auto is None:
        check_layout(Mesh.of(config.mesh), config.strategy, is_dynamic)
    workload = open_task(config)
    model = workload.meta_model()
    optimizer = make_optimizer(model, config)
    task = Task(model, optimizer, workload.loss_fn, workload.forward_fn, config.strategy)
    return workload, Foresight.of(task, workload.blank_batch(config.batch_size), is_dynamic)
