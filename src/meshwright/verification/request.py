"""What `meshwright verify` is asked for, and how this machine can do it. It does not load torch."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.host import memory_bytes
from meshwright.job.launcher import Place
from meshwright.layout.mesh import format_sizes
from meshwright.limits import check_limit
from meshwright.train.config.run_config import RunConfig
from meshwright.train.config_loader import load_config, only_steps, typed_keys
from meshwright.train.events import NoEffect
from meshwright.train.launch.devices import count_gpus
from meshwright.train.resolving import laid_out, resolved
from meshwright.train.start import check_data, job_devices, result_of_job
from meshwright.verification.findings import RUNS
from meshwright.verification.report import Report

_ALL_STEPS_UP_TO, _FIRST_STEPS = 50, 10
_MANY_RANKS, _STEPS_OF_MANY = 16, 3
_MOST_PROCESSES, _PROCESS_BYTES, _MOST_SIMULATED = 8, 1 << 30, 64


@dataclass(frozen=True)
class VerifyRequest:
    """`config` is the run, of which the first `steps` are verified.

    Attributes:
        runs: For each, whether it was asked for by name.
        out: Where the report goes. That of a config file is for training.
        shrink, simulate: None leaves it to the size of the model, and of the mesh.
        plan: As JSON, for a model that was shrunk.
    """

    config: RunConfig
    steps: int
    steps_are_asked: bool
    runs: Mapping[str, bool]
    out: Path | None
    shrink: bool | None = None
    simulate: bool | None = None
    plan: str | None = None
    notes: tuple[str, ...] = ()

    def with_config(self, note: str, **changes: Any) -> "VerifyRequest":
        config = self.config.model_copy(update=changes)
        return dataclasses.replace(self, config=config, notes=(*self.notes, note))


@dataclass(frozen=True)
class VerifyProgress:
    """So many steps of a run have been judged."""

    run: str
    done: int
    steps: int


def load_request(
    file: Path | None, flags: Mapping[str, Any], assignments: Iterable[str]
) -> VerifyRequest:
    assignments = list(assignments)
    config, typed = load_config(file, flags, assignments), typed_keys(flags, assignments)
    asked = bool(typed & {"steps", "max_steps"})
    runs = {str(config.mode): True} if "mode" in typed else dict.fromkeys(RUNS, False)
    return VerifyRequest(
        only_steps(config, "verify"),
        config.steps if asked or config.steps <= _ALL_STEPS_UP_TO else _FIRST_STEPS,
        asked,
        runs,
        config.out if "out" in typed else None,
    )


def carry_out(
    request: VerifyRequest, place: Place | None, devices: int | None, report: Callable[[Any], None]
) -> Report:
    """`place` is that of this process, if it belongs to a job already."""
    if place is not None and request.simulate:
        raise InputError("in a job, verify runs on its ranks. Leave out --simulate.")
    config = laid_out(resolved(request.config, job_devices(place, devices)), place, report)
    report(NoEffect(config.no_effect))
    check_data(config)
    request = dataclasses.replace(request, config=config)
    request = request if place else _on_this_machine(request)
    if request.simulate:
        ranks = math.prod(request.config.mesh.values())
        check_limit("the number of ranks to simulate, once dp is shrunk,", ranks, "simulated ranks")
    processes = 1 if request.simulate else math.prod(config.mesh.values())
    return result_of_job(partial(_on_rank, request), request.config, place, processes, report)


def _on_rank(request: VerifyRequest, report: Callable[[Any], None]) -> Report:
    from meshwright.verification.from_config import verify_request

    return verify_request(request, report)


def _on_this_machine(request: VerifyRequest) -> VerifyRequest:
    config = request.config
    size, gpus = math.prod(config.mesh.values()), 0 if config.device == "cpu" else count_gpus()
    fits = size <= max(gpus, min(_MOST_PROCESSES, memory_bytes() // _PROCESS_BYTES))
    simulate = not fits if request.simulate is None else request.simulate
    request = dataclasses.replace(request, simulate=simulate)
    if (simulate or size > gpus) and (gpus or config.device == "cuda"):
        note = f"It ran on the CPU: the mesh has {size} ranks, and this machine {gpus} GPUs."
        request = request.with_config(note, device="cpu")
    if simulate and request.runs.get("manual"):
        raise InputError(
            "the manual run needs real processes. Give --no-simulate, or other --runs."
        )
    if simulate and "manual" in request.runs:
        runs = {name: False for name in request.runs if name != "manual"}
        note = "There is no manual run: stock PyTorch needs real processes."
        request = dataclasses.replace(request, runs=runs, notes=(*request.notes, note))
    if simulate and size > _MANY_RANKS and not request.steps_are_asked:
        request = dataclasses.replace(request, steps=min(request.steps, _STEPS_OF_MANY))
    if simulate and size > _MOST_SIMULATED and request.shrink is not False:
        return _with_fewer_replicas(request)
    return request


def _with_fewer_replicas(request: VerifyRequest) -> VerifyRequest:
    config = request.config
    ranks, degree = config.mesh.get("dp", 1), config.strategy.sharding_degree
    in_groups = degree is not None and 1 < degree < ranks
    kept = 4 if in_groups else 2
    if ranks <= kept:
        return request
    mesh, rows = config.mesh | {"dp": kept}, math.ceil(config.batch_size * kept / ranks)
    degree = degree and min(degree, 2)
    return request.with_config(
        f"The mesh {format_sizes(config.mesh)} was shrunk to {format_sizes(mesh)}, and the batch "
        f"with it to {rows} rows.",
        mesh=mesh,
        batch_size=rows,
        strategy=dataclasses.replace(config.strategy, sharding_degree=degree),
    )
