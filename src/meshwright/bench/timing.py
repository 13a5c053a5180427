"""One rank of a benchmark. In each lane it builds the contenders, and times them in turns."""

import gc
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from meshwright.api.distribute import compiled_if_possible
from meshwright.backends.matmul import processor
from meshwright.bench import measuring
from meshwright.bench.contenders import Contender, build_contender
from meshwright.bench.request import WORKLOAD_SIZES, BenchRequest
from meshwright.bench.results import SILENT, STOCK, BenchProgress, Lane, Results, Timing
from meshwright.bench.workloads import build_variant, variants
from meshwright.comm.transport import Transport
from meshwright.errors import InputError, UnsupportedError
from meshwright.job.process_mesh import ProcessMesh, init_mesh
from meshwright.job.process_transport import join_job
from meshwright.planner.plan import model_flops
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.base import count_parameters
from meshwright.train.tasks.registry import open_task
from meshwright.train.trainer import meters

_WARM_UP = 3


Build = Callable[[str], Contender]
"""Makes the contender of a name."""


def time_lanes(request: BenchRequest, report: Callable[[Any], None]) -> Results:
    request = _as_compilers_allow(request)
    config, notes = request.config, list[str]()
    if request.workloads:
        lanes = [lane for w in request.workloads for lane in _workload(w, request, notes, report)]
        model, parameters = "models of two layers", None
    else:
        lanes = [_lane(n, own, request, notes, report) for n, own in request.configs().items()]
        model, parameters = config.model.name, count_parameters(open_task(config).meta_model())
    mesh, threads = init_mesh(), torch.get_num_threads()
    on_gpus = mesh.device.type == "cuda"
    device = torch.cuda.get_device_name() if on_gpus else f"{processor()}, {threads} thread(s)"
    return Results(
        model,
        parameters,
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
    build = partial(
        build_contender, task=task, config=config, mesh=mesh, same_kernel=request.same_kernel
    )
    tokens = config.training.batch_size * task.sample_tokens
    return _race({lane: (build, tokens)}, config, mesh, request, notes, report)[0]


def _workload(
    workload: str, request: BenchRequest, notes: list[str], report: Callable[[Any], None]
) -> list[Lane]:
    config, mesh = request.config, init_mesh(**request.config.parallel.mesh)
    sizes = (config.values()[key] if key in request.given else None for key in WORKLOAD_SIZES)
    found, ranks = variants(workload, *sizes), config.parallel.mesh.get("dp", 1)
    options: dict[str, Any] = {
        "strategy": config.strategy,
        "mesh": mesh,
        "same_kernel": request.same_kernel,
    }
    entries = {
        each.name: (
            partial(build_variant, variant=each, **options),
            each.rows * each.length * ranks,
        )
        for each in found
    }
    first, *others = _race(entries, config, mesh, request, notes, report)
    if workload == "logits":
        logits = 4 * first.tokens * found[0].vocabulary // mesh.transport.world_size
        first = replace(first, logits_bytes=logits)
    return [first, *(replace(lane, baseline=first.name) for lane in others)]


def _race(
    entries: Mapping[str, tuple[Build, int]],
    config: RunConfig,
    mesh: ProcessMesh,
    request: BenchRequest,
    notes: list[str],
    report: Callable[[Any], None],
) -> list[Lane]:
    """The contenders of all these lanes take turns. Each lane comes with the tokens of a step."""
    transport, resident = mesh.transport, {}
    contenders, timings = dict[tuple[str, str], Contender](), dict[tuple[str, str], Timing]()
    for lane, (build, _) in entries.items():
        for name, is_required in request.contenders.items():
            if name == SILENT and transport.world_size == 1:
                continue
            report(BenchProgress(lane, name))
            before = measuring.resident_bytes(mesh.device)
            try:
                contender = contenders[lane, name] = build(name)
            except UnsupportedError as error:
                if is_required:
                    raise
                notes.append(f"{lane} has no {name} run: {error}")
                continue
            notes += contender.notes
            timings[lane, name] = Timing(losses=[contender.step() for _ in range(_WARM_UP)])
            resident[lane, name] = measuring.resident_bytes(mesh.device) - before
        if not {name for own, name in contenders if own == lane} - {SILENT}:
            raise InputError(f"no contender can run the lane {lane}. {' '.join(notes)}")

    report(BenchProgress(", ".join(entries)))
    gc.collect()
    gc.freeze()  # or one contender's step would pay for walking all the others' objects
    try:
        order = list(contenders)
        for turn in range(request.steps):
            for key in order[turn % len(order) :] + order[: turn % len(order)]:
                _timed(contenders[key], timings[key], transport)
    finally:
        gc.unfreeze()
    for key, contender in contenders.items():
        _measure(key[1], contender, timings[key], resident[key], transport)

    (flops,) = transport.largest(int(meters.peak_flops(config, mesh.device)))
    lanes = []
    for lane, (_, tokens) in entries.items():
        own = {name: timing for (of, name), timing in timings.items() if of == lane}
        plan = next(filter(None, (contenders[lane, name].plan for name in own)), None)
        ideal = model_flops(plan) / (transport.world_size * flops) if plan else None
        lanes.append(Lane(lane, config.parallel.mesh, tokens, ideal, own))
    return lanes


def _measure(
    name: str, contender: Contender, timing: Timing, resident: int, transport: Transport
) -> None:
    """Its memory and its traffic, in steps that are not timed."""
    shared_memory = join_job().shared_memory
    added = measuring.added_bytes(contender.step, transport.device)
    shared = 0 if name in STOCK else shared_memory.own_bytes
    peak, added, timing.collectives, timing.collective_bytes = transport.largest(
        0 if added is None else resident + shared + added,
        added or 0,
        *measuring.traffic(contender.step, shared_memory),
    )
    if name != SILENT:
        timing.peak_memory_bytes, timing.added_memory_bytes = peak or None, added or None


def _timed(contender: Contender, timing: Timing, transport: Transport) -> None:
    """Time one step, from when all ranks are ready to when the slowest has finished."""
    transport.largest(0)
    began = time.perf_counter_ns()
    timing.losses.append(contender.step())
    timing.seconds.append(transport.largest(time.perf_counter_ns() - began)[0] / 1e9)
