"""What `meshwright bench` is asked for. This module does not load torch."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from meshwright.bench.results import CONTENDERS, Results
from meshwright.errors import InputError
from meshwright.job.launcher import Place
from meshwright.train.config.run_config import RunConfig
from meshwright.train.config_loader import load_config, only_steps, typed_keys
from meshwright.train.events import NoEffect
from meshwright.train.resolving import laid_out, resolved
from meshwright.train.start import job_devices, result_of_job

LLAMA = {
    "model": "llama2-7b",
    "hidden_size": 512,
    "intermediate_size": 1408,
    "vocab_size": 4096,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "batch_size": 8,
    "seq_len": 128,
}
"""The model where none is named."""

LANES: Mapping[str, tuple[str, dict[str, Any]]] = {
    "dp": ("dp", {}),
    "zero2": ("dp", {"sharding_stage": 2}),
    "zero3": ("dp", {"sharding_stage": 3}),
    "tp": ("tp", {}),
    "pp": ("pp", {"micro_batches": 4}),
}
"""The mesh axis that takes all ranks, and what the lane needs of the strategy."""

_STEPS = 15


@dataclass(frozen=True)
class BenchRequest:
    """With no `lanes`, there is one: the config's own layout.

    Attributes:
        steps: Timed steps of each contender.
        contenders: For each, whether it was asked for by name.
        same_kernel: Stock PyTorch gets our matrix kernel, where that is not its own.
    """

    config: RunConfig
    steps: int
    typed: frozenset[str]
    lanes: tuple[str, ...]
    contenders: Mapping[str, bool]
    same_kernel: bool | None = None

    def configs(self) -> dict[str, RunConfig]:
        config, ranks = self.config, math.prod(self.config.mesh.values())
        found = {}
        for lane in self.lanes:
            axis, needs = LANES[lane]
            own = {key: value for key, value in needs.items() if key not in self.typed}
            strategy = dataclasses.replace(config.strategy, **own)
            found[lane] = config.model_copy(update={"mesh": {axis: ranks}, "strategy": strategy})
        return found or {"as given": config}


def load_request(
    file: Path | None, flags: Mapping[str, Any], assignments: Iterable[str]
) -> BenchRequest:
    assignments = list(assignments)
    typed = typed_keys(flags, assignments)
    if file is None and not typed & {"model", "model_name_or_path", "config_file"}:
        flags = {**LLAMA, **flags}
    config = only_steps(load_config(file, flags, assignments), "bench")
    idle = {key: "bench trains on one random batch" for key in ("data",) if getattr(config, key)}
    idle |= {"out": "bench writes no files"} if "out" in typed else {}
    config = config.model_copy(update={"data": None, "no_effect": config.no_effect | idle})
    has_layout = file is not None or bool(config.mesh) or "sharding_stage" in typed
    contenders = dict.fromkeys(CONTENDERS, False)
    if "mode" in typed:
        del contenders["dynamic" if config.mode == "static" else "static"]
    if not config.strategy.compile:
        del contenders["compiled"]
    steps = config.steps if typed & {"steps", "max_steps"} else _STEPS
    return BenchRequest(config, steps, typed, () if has_layout else tuple(LANES), contenders)


def carry_out(
    request: BenchRequest, place: Place | None, devices: int | None, report: Callable[[Any], None]
) -> Results:
    if request.lanes and request.typed & {"mesh", "sharding_stage"}:
        raise InputError("a lane has its own mesh and sharding_stage. Give those, or --lanes.")
    config = laid_out(resolved(request.config, job_devices(place, devices)), place, report)
    ranks = math.prod(config.mesh.values())
    report(NoEffect(config.no_effect))
    lanes = request.lanes if ranks > 1 else ()
    task = partial(_on_rank, dataclasses.replace(request, config=config, lanes=lanes))
    return result_of_job(task, config, place, ranks, report)


def _on_rank(request: BenchRequest, report: Callable[[Any], None]) -> Results:
    from meshwright.bench.timing import time_lanes

    return time_lanes(request, report)
