"""A smaller model or batch with the same plan, where one device cannot check the real one."""

import dataclasses
import math
import warnings
from typing import Any

import torch

from meshwright.errors import InputError, MeshwrightWarning
from meshwright.layout.placement import Split
from meshwright.planner.plan import Plan
from meshwright.train.config import RunConfig
from meshwright.train.devices import memory_bytes
from meshwright.train.preview import preview_run
from meshwright.train.workload import count_parameters, open_workload
from meshwright.verification.request import Request

_JUDGE_BYTES, _REPLICA_BYTES = 80, 24
"""For each parameter: two models with their optimizers and gradients, and each replica's."""
_FLOPS = {"cpu": 1e12, "cuda": 2e14, "shrunk": 2e10}
_LENGTH = 32


def shrunk(request: Request, device: torch.device) -> Request:
    workload = open_workload(request.config)
    parameters, tokens = count_parameters(workload.meta_model()), workload.sample_tokens
    needed = parameters * (_JUDGE_BYTES + _REPLICA_BYTES * request.config.mesh.get("dp", 1))
    room = memory_bytes() // 2
    if device.type == "cuda":
        room = min(room, torch.cuda.get_device_properties(device).total_memory)
    if request.shrink is False:
        return request
    if not request.shrink and needed <= room:
        too_slow = 6 * parameters * tokens * request.config.batch_size > _FLOPS[device.type]
        return _with_smaller_batch(request) if too_slow else request

    config, strategy = request.config, request.config.strategy
    stages = config.mesh.get("pp", 1) * strategy.virtual_stages
    shallow, narrow = workload.smaller(max(2, stages), config.mesh.get("tp", 1))
    changes = {"pretrained": False, "strategy": dataclasses.replace(strategy, pipeline_cuts=())}
    full_width = config.model_copy(update=changes | shallow)
    left = count_parameters(open_workload(full_width.model_copy(update=narrow)).meta_model())
    request = request.with_config(
        f"The model was shrunk from {parameters:,} to {left:,} parameters, with fresh weights: "
        f"{', '.join(f'{key}={size}' for key, size in (shallow | narrow).items())}."
        + " The pipeline is cut by cost."
        * bool(strategy.pipeline_cuts),
        **changes | shallow | narrow,
    )
    is_large = 6 * left * tokens * config.batch_size > _FLOPS["shrunk"]
    if is_large or strategy.micro_batches > 2 * stages:
        request = _with_smaller_batch(request)
    return _planned_alike(request, full_width)


def _with_smaller_batch(request: Request) -> Request:
    """What did not divide among the ranks still does not."""
    config, mesh = request.config, request.config.mesh
    count = min(config.strategy.micro_batches, 2 * mesh.get("pp", 1))
    pieces, tp = mesh.get("dp", 1) * count, mesh.get("tp", 1)
    rows = min(config.batch_size, pieces + config.batch_size % mesh.get("dp", 1))
    changes: dict[str, Any] = {"batch_size": rows}
    if not config.is_diffusion:
        changes["seq_len"] = min(config.seq_len, math.ceil(_LENGTH / tp) * tp + config.seq_len % tp)
    was = {**config.model_dump(include={*changes}), "micro_batches": config.strategy.micro_batches}
    now = {**changes, "micro_batches": count}
    words = [f"{key} from {was[key]} to {size}" for key, size in now.items() if size != was[key]]
    if not words:
        return request
    strategy = dataclasses.replace(config.strategy, micro_batches=count)
    note = f"The batch was shrunk: {', '.join(words)}."
    return request.with_config(note, **changes, strategy=strategy)


def _planned_alike(request: Request, full_width: RunConfig) -> Request:
    """Whether the sequence is split depends on sizes, so the choice at full size is pinned."""
    config = request.config
    if config.mesh.get("tp", 1) == 1:
        return request
    try:
        with warnings.catch_warnings(action="ignore", category=MeshwrightWarning):
            full = preview_run(full_width.model_copy(update={"mode": "static"})).layout.plan
            wish = config.strategy.sequence_parallel
            wish = _splits_sequence(full) if wish is None else wish
            strategy = dataclasses.replace(config.strategy, sequence_parallel=wish)
            ours = config.model_copy(update={"mode": "static", "strategy": strategy})
            small = preview_run(ours).layout.plan
    except InputError as error:
        return request.with_config(f"Its plan was not compared with the full one: {error}")
    wanted, found = _split_dimensions(full), _split_dimensions(small)
    note = "Every weight is split as it is at full width."
    if other := [name for name in wanted if wanted[name] != found.get(name)]:
        note = (
            f"{len(other)} weights are split otherwise than at full width, {other[0]} among them."
        )
    return request.with_config(note, strategy=strategy)


def _splits_sequence(plan: Plan) -> bool:
    """Then the ranks of `tp` hold partial gradients of the weights that they all have."""
    return any(
        parameter.gradient.placements[-1] != parameter.stored.placements[-1]
        for parameter in plan.parameters.values()
    )


def _split_dimensions(plan: Plan) -> dict[str, list[tuple[int, int] | None]]:
    return {
        name: [(p.dim, len(p.cut)) if isinstance(p, Split) else None for p in own.stored.placements]
        for name, own in plan.parameters.items()
    }
