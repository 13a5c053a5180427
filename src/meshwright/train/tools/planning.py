"""`meshwright plan` and `--mesh auto`: a config's layout and cost, found with no weights."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from meshwright.api.preview import Predictor, Preview, check_layout
from meshwright.api.search import best_layout, measured, memory_here
from meshwright.api.specification import Specification
from meshwright.job.process_groups import local_device
from meshwright.job.process_transport import join_job
from meshwright.layout.mesh import Mesh
from meshwright.planner.plan import Plan
from meshwright.predict.hardware import named
from meshwright.predict.prediction import Prediction
from meshwright.predict.search import Search
from meshwright.predict.text import Length
from meshwright.strategy import Strategy
from meshwright.train.config.run_config import RunConfig
from meshwright.train.launch.watchdog import long_timeout
from meshwright.train.tasks.base import TrainingTask, Workload, count_parameters
from meshwright.train.tasks.registry import open_task
from meshwright.train.trainer.optimizer import make_optimizer


@dataclass(frozen=True)
class PlannedRun:
    """`config` has the layout that was chosen. The collectives are those of static mode.

    Attributes:
        uncompiled: Where batches change their shape, the step before the compiler has caught up.
    """

    config: RunConfig
    parameters: int
    sample_tokens: int
    layout: Preview
    search: Search

    length: Length
    uncompiled: Prediction | None = None


def plan_of(config: RunConfig, known: Plan | None = None) -> Plan:
    """The plan of a resolved config. It keeps the placements of a `known` plan."""
    *_, predictor = task_and_predictor(config, reads_data=known is None)
    return predictor.preview(Mesh.of(config.parallel.mesh), config.strategy, known).plan


def scheduled(config: RunConfig) -> Strategy:
    """Its strategy, with the pipeline's schedule that a run would choose."""
    *_, predictor = task_and_predictor(config)
    parallel = config.parallel
    hardware = named(parallel.hardware) or memory_here(parallel.world_size, local_device())
    return predictor.scheduled(Mesh.of(config.parallel.mesh), config.strategy, None, hardware)


def plan_run(config: RunConfig) -> PlannedRun:
    """Predict the layout of a resolved config, or search for one if its mesh is `auto`.

    A new shape runs uncompiled at first, in more memory. A search must leave room for that.
    """
    found = _planned(config)
    if found.length.share == 1 or not config.strategy.compile or config.parallel.mode != "static":
        return found
    early = _planned(found.config.replace(compile=False))
    if config.auto is not None and not early.search.predictions[0].fits:
        early = _planned(config.replace(compile=False))
        found = _planned(early.config.replace(compile=True))
    return replace(found, uncompiled=early.search.predictions[0])


def _planned(config: RunConfig) -> PlannedRun:
    task, work, predictor = task_and_predictor(config)
    devices = config.parallel.world_size
    hardware = named(config.parallel.hardware) or measured(devices)
    if config.auto is None:
        layout = predictor.preview(
            Mesh.of(config.parallel.mesh), config.strategy, hardware=hardware
        )
        found = Search((predictor.predict(layout, hardware),))
    else:
        found, layout = best_layout(predictor, hardware, devices, *config.auto)
        config = config.replace(mesh=found.mesh, strategy=found.strategy, auto=None)
    parameters = count_parameters(predictor.spec.model)
    length = Length(work.steps, work.step_tokens, work.share)
    return PlannedRun(config, parameters, task.sample_tokens, layout, found, length)


def search_together(config: RunConfig, in_job: bool) -> tuple[RunConfig, str]:
    """The config with its layout, and that as flags. In a job, rank 0 searches for all."""

    def searched() -> Any:
        found = plan_run(config).search
        return found.mesh, found.strategy, found.predictions[0].flags()

    if in_job:
        transport = join_job(timedelta(seconds=2 * long_timeout(config.parallel.timeout)))
        with transport.failing_together():
            own: Any = None if transport.rank else searched()
    mesh, strategy, flags = transport.broadcast_object(own) if in_job else searched()
    return config.replace(mesh=mesh, strategy=strategy, auto=None), flags


def task_and_predictor(
    config: RunConfig, reads_data: bool = True
) -> tuple[TrainingTask, Workload, Predictor]:
    """A model that `verify` has shrunk may have too small a vocabulary to read the data."""
    is_dynamic = config.parallel.mode == "dynamic"
    if config.auto is None:
        check_layout(Mesh.of(config.parallel.mesh), config.strategy, is_dynamic)
    task, rows = open_task(config), config.training.batch_size
    model = task.meta_model()
    optimizer = make_optimizer(model, config)
    step = Specification(model, optimizer, task.loss_fn, task.forward_fn, config.strategy)
    work = task.workload() if reads_data else Workload(task.blank_batch(rows), 0, 0)
    return task, work, Predictor.of(step, work.batch, is_dynamic)
