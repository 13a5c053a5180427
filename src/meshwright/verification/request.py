"""What `meshwright verify` is asked for, and how this machine can do it. It does not load torch."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.host import memory_bytes
from meshwright.layout.mesh import format_sizes
from meshwright.limits import check_limit
from meshwright.train.config.run_config import RunConfig
from meshwright.train.config_loader import only_steps
from meshwright.train.launch.devices import count_gpus
from meshwright.verification.findings import RUNS

_ALL_STEPS_UP_TO, _FIRST_STEPS = 50, 10
_STEP_KEYS = {"steps", "max_steps"}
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
        as_asked: As for `Case`.
    """

    config: RunConfig
    steps: int
    runs: Mapping[str, bool]
    out: Path | None
    shrink: bool | None = None
    simulate: bool | None = None
    plan: str | None = None
    notes: tuple[str, ...] = ()
    as_asked: Mapping[str, Any] | None = None

    @classmethod
    def of(
        cls,
        config: RunConfig,
        runs: Sequence[str] | None = None,
        shrink: bool | None = None,
        simulate: bool | None = None,
    ) -> "VerifyRequest":
        """`runs` are those that `--runs` names."""
        if "mode" in config.typed:
            if runs is not None:
                raise InputError("--mode and --runs are both given. Keep one.")
            runs = [config.parallel.mode]
        steps = config.training.steps
        if steps > _ALL_STEPS_UP_TO and not config.typed & _STEP_KEYS:
            steps = _FIRST_STEPS
        asked = dict.fromkeys(runs or RUNS, bool(runs))
        out = config.checkpoint.out if "out" in config.typed else None
        return cls(only_steps(config, "verify"), steps, asked, out, shrink, simulate)

    def with_config(self, note: str, **changes: Any) -> "VerifyRequest":
        config = self.config.replace(**changes)
        return dataclasses.replace(self, config=config, notes=(*self.notes, note))


@dataclass(frozen=True)
class VerifyProgress:
    """So many steps of a run have been judged."""

    run: str
    done: int
    steps: int


def fitted_to_this_machine(request: VerifyRequest) -> VerifyRequest:
    """Decide between real processes and simulated ranks, and cut down what is too much for them."""
    config = request.config
    size, gpus = config.parallel.world_size, 0 if config.parallel.device == "cpu" else count_gpus()
    fits = size <= max(gpus, min(_MOST_PROCESSES, memory_bytes() // _PROCESS_BYTES))
    simulate = not fits if request.simulate is None else request.simulate
    request = dataclasses.replace(request, simulate=simulate)
    if (simulate or size > gpus) and (gpus or config.parallel.device == "cuda"):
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
    if simulate and size > _MANY_RANKS and not config.typed & _STEP_KEYS:
        request = dataclasses.replace(request, steps=min(request.steps, _STEPS_OF_MANY))
    if simulate and size > _MOST_SIMULATED and request.shrink is not False:
        request = _with_fewer_replicas(request)
    if simulate:
        ranks = request.config.parallel.world_size
        check_limit("the number of ranks to simulate, once dp is shrunk,", ranks, "simulated ranks")
    return request


def _with_fewer_replicas(request: VerifyRequest) -> VerifyRequest:
    config = request.config
    ranks, degree = config.parallel.mesh.get("dp", 1), config.strategy.sharding_degree
    in_groups = degree is not None and 1 < degree < ranks
    kept = 4 if in_groups else 2
    if ranks <= kept:
        return request
    mesh, rows = (
        config.parallel.mesh | {"dp": kept},
        math.ceil(config.training.batch_size * kept / ranks),
    )
    degree = degree and min(degree, 2)
    return request.with_config(
        f"The mesh {format_sizes(config.parallel.mesh)} was shrunk to {format_sizes(mesh)}, "
        f"and the batch with it to {rows} rows.",
        mesh=mesh,
        batch_size=rows,
        sharding_degree=degree,
    )
