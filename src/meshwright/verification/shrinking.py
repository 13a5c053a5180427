"""A smaller model or batch with the same plan, where one device cannot check the real one."""

import dataclasses
import math
import warnings
from typing import Any

import torch

from meshwright.errors import InputError, MeshwrightWarning
from meshwright.host import memory_bytes
from meshwright.layout import cuts
from meshwright.layout.placement import Layout, Placement, Shape, Split
from meshwright.planner.plan import ParameterPlan, Plan
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.base import count_parameters, open_task
from meshwright.train.tools.planning import plan_of
from meshwright.verification.request import VerifyRequest

_JUDGE_BYTES, _REPLICA_BYTES = 80, 24
"""For each parameter: two models with their optimizers and gradients, and each replica's."""
_FLOPS = {"cpu": 1e12, "cuda": 2e14, "shrunk": 2e10}
_LENGTH = 32


def shrunk(request: VerifyRequest, device: torch.device) -> VerifyRequest:
    workload = open_task(request.config)
    parameters, tokens = count_parameters(workload.meta_model()), workload.sample_tokens
    needed = parameters * (_JUDGE_BYTES + _REPLICA_BYTES * request.config.mesh.get("dp", 1))
    room = memory_bytes() // 2
    if device.type == "cuda":
        room = min(room, torch.cuda.get_device_properties(device).total_memory)
    if request.shrink is False:
        return request
    if not request.shrink and needed <= room:
        too_slow = 6 * parameters * tokens * request.config.batch_size > _FLOPS[device.type]
        smaller = _with_smaller_batch(request) if too_slow else request
        return request if smaller is request else _planned_alike(smaller, request.config)

    config, strategy = request.config, request.config.strategy
    stages = config.mesh.get("pp", 1) * strategy.virtual_stages
    shallow, narrow = workload.smaller(max(2, stages), config.mesh.get("tp", 1))
    changes = {"pretrained": False, "strategy": dataclasses.replace(strategy, pipeline_cuts=())}
    full_width = config.model_copy(update=changes | shallow)
    left = count_parameters(open_task(full_width.model_copy(update=narrow)).meta_model())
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


def _with_smaller_batch(request: VerifyRequest) -> VerifyRequest:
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


def _planned_alike(request: VerifyRequest, full_width: RunConfig) -> VerifyRequest:
    """The planner weighs sizes, so the small model is held to its choices at full size."""
    config = request.config
    if math.prod(config.mesh.values()) == config.mesh.get("dp", 1):
        return request
    try:
        full = _plan(full_width, None)
        strategy = config.strategy
        if strategy.sequence_parallel is None and _splits_sequence(full):
            strategy = dataclasses.replace(strategy, sequence_parallel=True)
        parameters = {
            name: _scaled(name, full.parameters[name], tuple(weight.shape))
            for name, weight in open_task(config).meta_model().named_parameters()
        }
        plan = _plan(config.model_copy(update={"strategy": strategy}), Plan(full.mesh, parameters))
    except InputError as error:
        return request.with_config(f"It has a plan of its own, and not that of full width: {error}")
    note = "Every weight is placed as it is at full width, with the full batch."
    return dataclasses.replace(request.with_config(note, strategy=strategy), plan=plan.to_json())


def _plan(config: RunConfig, known: Plan | None) -> Plan:
    with warnings.catch_warnings(action="ignore", category=MeshwrightWarning):
        return plan_of(config.model_copy(update={"mode": "static"}), known)


def _scaled(name: str, full: ParameterPlan, shape: Shape) -> ParameterPlan:
    """The same dimensions are split, in the same segments and proportions."""

    def scaled(placement: Placement, ranks: int) -> Placement:
        if not isinstance(placement, Split):
            return placement
        was, size = full.shape[placement.dim], shape[placement.dim]
        if placement.cut == cuts.chunked(was, ranks):
            return Split(placement.dim, cuts.chunked(size, ranks))
        cut = ((length * size // was, -(-piece * size // was)) for length, piece in placement.cut)
        return Split(placement.dim, tuple(cut))

    stored, gradient = (
        Layout(at.mesh, tuple(map(scaled, at.placements, at.mesh.shape)))
        for at in (full.stored, full.gradient)
    )
    stored.check(shape, name)
    return dataclasses.replace(full, shape=shape, stored=stored, gradient=gradient)


def _splits_sequence(plan: Plan) -> bool:
    """Then the ranks of `tp` hold partial gradients of the weights that they all have."""
    return plan.mesh.sizes.get("tp", 1) > 1 and any(
        parameter.gradient.placements[-1] != parameter.stored.placements[-1]
        for parameter in plan.parameters.values()
    )
