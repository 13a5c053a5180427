"""One rank of a benchmark. In each lane it builds the contenders, and times them in turns."""

import gc
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from meshwright.api.distribute import compiled_if_possible
from meshwright.backends.matmul import processor
from meshwright.bench import measuring
from meshwright.bench.contenders import Contender, build_contender
from meshwright.bench.request import BenchRequest
from meshwright.bench.results import SILENT, STOCK, BenchProgress, Lane, Results, Timing
from meshwright.comm.transport import Transport
from meshwright.errors import InputError, UnsupportedError
from meshwright.job.process_mesh import init_mesh
from meshwright.job.process_transport import join_job
from meshwright.planner.plan import model_flops
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.base import count_parameters
from meshwright.train.tasks.registry import open_task
from meshwright.train.trainer import meters

_WARM_UP = 3


def time_lanes(request: BenchRequest, report: Callable[[Any], None]) -> Results:
    request = _as_compilers_allow(request)
    config, notes = request.config, list[str]()
    lanes = [_lane(name, own, request, notes, report) for name, own in request.configs().items()]
    mesh, threads = init_mesh(), torch.get_num_threads()
    on_gpus = mesh.device.type == "cuda"
    device = torch.cuda.get_device_name() if on_gpus else f"{processor()}, {threads} thread(s)"
    return Results(
        config.model.name,
        count_parameters(open_task(config).meta_model()),
        config.strategy.precision,
        f"{len(mesh.process_ids)} x {device}; torch {torch.__version__}",
        lanes,
        list(dict.fromkeys(notes)),
    )


def _as_compilers_allow(request: BenchRequest) -> BenchRequest:
    strategy = compiled_if_possible(request.config.strategy, join_job())
    if strategy == request.config.strategy:
        return request
    if request.contenders.get("compiled"):
        raise InputError('the contender "compiled" needs a compiler. Install one, or leave it out.')
    contenders = {name: asked for name, asked in request.contenders.items() if name != "compiled"}
    config = request.config.replace(strategy=strategy)
    return replace(request, config=config, contenders=contenders)


def _lane(
    lane: str,
    config: RunConfig,
    request: BenchRequest,
    notes: list[str],
    report: Callable[[Any], None],
) -> Lane:
    mesh, task = init_mesh(**config.parallel.mesh), open_task(config)
    transport, contenders, timings, resident = mesh.transport, dict[str, Contender](), {}, {}
    for name, is_required in request.contenders.items():
        if name == SILENT and transport.world_size == 1:
            continue
        report(BenchProgress(lane, name))
        before = measuring.resident_bytes(mesh.device)
        try:
            contender = build_contender(name, task, config, mesh, request.same_kernel)
        except UnsupportedError as error:
            if is_required:
                raise
            notes.append(f"{lane} has no {name} run: {error}")
            continue
        contenders[name], timings[name] = contender, Timing()
        notes += contender.notes
        timings[name].losses += [contender.step() for _ in range(_WARM_UP)]
        resident[name] = measuring.resident_bytes(mesh.device) - before
    if not contenders.keys() - {SILENT}:
        raise InputError(f"no contender can run the lane {lane}. {' '.join(notes)}")

    report(BenchProgress(lane))
    gc.collect()
    gc.freeze()  # or one contender's step would pay for walking all the others' objects
    try:
        order = list(contenders)
        for turn in range(request.steps):
            for name in order[turn % len(order) :] + order[: turn % len(order)]:
                _timed(contenders[name], timings[name], transport)
    finally:
        gc.unfreeze()
    shared_memory = join_job().shared_memory
    for name, contender in contenders.items():
        added = measuring.added_bytes(contender.step, mesh.device)
        shared = 0 if name in STOCK else shared_memory.own_bytes
        peak, count, size = transport.largest(
            0 if added is None else resident[name] + shared + added,
            *measuring.traffic(contender.step, shared_memory),
        )
        timing = timings[name]
        timing.peak_memory_bytes = None if name == SILENT else peak or None
        timing.collectives, timing.collective_bytes = count, size

    plan = next((contenders[name].plan for name in contenders if name not in STOCK), None)
    (flops,) = transport.largest(int(meters.peak_flops(config, mesh.device)))
    ideal = model_flops(plan) / (transport.world_size * flops) if plan else None
    return Lane(
        lane, config.parallel.mesh, config.training.batch_size * task.sample_tokens, ideal, timings
    )


def _timed(contender: Contender, timing: Timing, transport: Transport) -> None:
    """Time one step, from when all ranks are ready to when the slowest has finished."""
    transport.largest(0)
    began = time.perf_counter_ns()
    timing.losses.append(contender.step())
    timing.seconds.append(transport.largest(time.perf_counter_ns() - began)[0] / 1e9)
