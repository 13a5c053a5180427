"""One rank of `meshwright verify`. It makes a `Case` of a run's config, and verifies it."""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from meshwright.errors import InputError, ShardLoadError
from meshwright.job.process_mesh import init_mesh
from meshwright.planner.plan import Plan
from meshwright.strategy import measuring_norm
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.base import TrainingTask
from meshwright.train.tasks.registry import open_task
from meshwright.train.trainer.optimizer import make_optimizer, prepare_update
from meshwright.verification.case import Case
from meshwright.verification.comparison import compare
from meshwright.verification.report import Report
from meshwright.verification.request import VerifyProgress, VerifyRequest
from meshwright.verification.shrinking import shrunk
from meshwright.verification.verify import simulated


def verify_request(request: VerifyRequest, report: Callable[[Any], None]) -> Report:
    """Every rank calls this."""
    mesh = init_mesh(**{} if request.simulate else request.config.parallel.mesh)
    transport, original = mesh.transport, request.config

    def progress(run: str, done: int) -> None:
        report(VerifyProgress(run, done, request.steps))

    with transport.failing_together():
        if mesh.is_main:
            request = shrunk(_with_possible_runs(request), mesh.device)
    request = transport.broadcast_object(request)
    with transport.failing_together():
        case, notes = _case(request, original)

    def run(case: Case) -> Report:
        if request.simulate:
            gc.set_threshold(100_000)  # or the collector walks all ranks' graphs again and again
            return simulated(case, request.runs, request.config.parallel.mesh, progress)
        return compare(case, mesh, request.runs, progress)

    try:
        found = run(case)
    except ShardLoadError:  # as in the trainer, each rank then holds the whole model at first
        whole = open_task(request.config).whole_model
        found = run(dataclasses.replace(case, make_model=whole, weights=None))
    return dataclasses.replace(found.noting(*request.notes, *notes), model=original.model.name)


def _with_possible_runs(request: VerifyRequest) -> VerifyRequest:
    if "manual" not in request.runs or open_task(request.config).has_manual_run:
        return request
    fact = f"There is no manual run of the task {request.config.training.task}."
    if request.runs["manual"]:
        raise InputError(f"{fact} Give --runs static,dynamic.")
    runs = {name: is_asked for name, is_asked in request.runs.items() if name != "manual"}
    return dataclasses.replace(request, runs=runs, notes=(*request.notes, fact))


def case_of(task: TrainingTask, config: RunConfig, batches: Sequence[Any]) -> Case:
    """The run that the trainer would make of `config`, on these batches."""
    return Case(
        task.meta_model,
        partial(make_optimizer, config=config),
        batches,
        config.strategy,
        config.training.seed,
        loss_fn=task.loss_fn,
        forward_fn=task.forward_fn,
        weights=task.starting_weights(),
        before_update=lambda optimizer, update: prepare_update(optimizer, config, update),
    )


def _case(request: VerifyRequest, original: RunConfig) -> tuple[Case, list[str]]:
    """The data is read as the model before shrinking would read it."""
    config, seed, notes = request.config, request.config.training.seed, []
    task, steps = open_task(config), range(1, request.steps + 1)
    if task.random_inputs and config.data.path is None:
        notes.append(f"No --data was given, so {task.random_inputs} are random.")
        batches = [task.random_batch(config.training.batch_size, seed + step) for step in steps]
    else:
        shrunk_keys = ("batch_size", *open_task(original).shorter(1))
        sizes = {key: config.values()[key] for key in shrunk_keys}
        batches = list(map(open_task(original.replace(**sizes)).read_data().batch, steps))
    batches = [task.for_comparison(batch, seed + step) for step, batch in zip(steps, batches)]
    case = dataclasses.replace(
        case_of(task, config, batches),
        strategy=measuring_norm(config.strategy),
        plan=Plan.from_json(request.plan) if request.plan else None,
        as_asked=request.as_asked,
        make_whole=task.whole_model if task.weights else None,
    )
    return case, notes
