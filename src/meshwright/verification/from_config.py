"""One rank of `meshwright verify`: the trainer's model, data and optimizer as a `Case`."""

import dataclasses
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

from meshwright.errors import ShardLoadError
from meshwright.job.process_mesh import init_mesh
from meshwright.planner.plan import Plan
from meshwright.strategy import measuring_norm
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.base import open_task
from meshwright.train.trainer.optimizer import make_optimizer, prepare_update
from meshwright.verification.case import Case
from meshwright.verification.comparison import compare
from meshwright.verification.report import Report
from meshwright.verification.request import VerifyProgress, VerifyRequest
from meshwright.verification.shrinking import shrunk
from meshwright.verification.verify import simulated


def verify_request(request: VerifyRequest, report: Callable[[Any], None]) -> Report:
    """Every rank calls this."""
    mesh = init_mesh(**{} if request.simulate else request.config.mesh)
    transport, original = mesh._transport, request.config

    def progress(run: str, done: int) -> None:
        report(VerifyProgress(run, done, request.steps))

    with transport.failing_together():
        if mesh.is_main:
            request = shrunk(request, mesh.device)
    request = transport.announce(request)
    with transport.failing_together():
        case, notes = _case(request, original)

    def run(case: Case) -> Report:
        if request.simulate:
            gc.set_threshold(100_000)  # or the collector walks all ranks' graphs again and again
            return simulated(case, request.runs, request.config.mesh, progress)
        return compare(case, mesh, request.runs, progress)

    try:
        found = run(case)
    except ShardLoadError:  # as in the trainer, each rank then holds the whole model at first
        whole = open_task(request.config).whole_model
        found = run(dataclasses.replace(case, make_model=whole, weights=None))
    return dataclasses.replace(found.noting(*request.notes, *notes), model=original.model)


def _case(request: VerifyRequest, original: RunConfig) -> tuple[Case, list[str]]:
    """The data is read as the model before shrinking would read it."""
    config, notes = request.config, []
    workload, steps = open_task(config), range(1, request.steps + 1)
    if config.is_diffusion and config.data is None:
        notes.append("No --data was given, so the latents and the labels are random.")
        batches = [workload.random_batch(config.batch_size, config.seed + step) for step in steps]
    else:
        sizes = config.model_dump(include={"batch_size", "seq_len"})
        batches = list(map(open_task(original.model_copy(update=sizes)).read_data().batch, steps))
    case = Case(
        workload.meta_model,
        partial(make_optimizer, config=config),
        [workload.for_comparison(batch, config.seed + step) for step, batch in zip(steps, batches)],
        measuring_norm(config.strategy),
        config.seed,
        loss_fn=workload.loss_fn,
        forward_fn=workload.forward_fn,
        plan=Plan.from_json(request.plan) if request.plan else None,
        weights=workload.weights,
        before_update=lambda optimizer, update: prepare_update(optimizer, config, update),
        make_whole=workload.whole_model if workload.weights else None,
    )
    return case, notes
