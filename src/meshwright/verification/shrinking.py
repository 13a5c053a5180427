"""If one device cannot check the real model or batch, this makes a smaller one, planned alike."""

import dataclasses
import warnings

import torch

from meshwright.errors import InputError, MeshwrightWarning
from meshwright.host import memory_bytes
from meshwright.layout import cuts
from meshwright.layout.placement import Layout, Placement, Shape, Split
from meshwright.planner.decisions import ParameterPlan
from meshwright.planner.plan import Plan
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks.base import TrainingTask, count_parameters
from meshwright.train.tasks.registry import open_task
from meshwright.train.tools.planning import plan_of, scheduled
from meshwright.verification.request import VerifyRequest

_JUDGE_BYTES, _REPLICA_BYTES = 80, 24
"""For each parameter: two models with their optimizers and gradients, and each replica's."""
_FLOPS = {"cpu": 1e12, "cuda": 2e14, "shrunk": 2e10}


def shrunk(request: VerifyRequest, device: torch.device) -> VerifyRequest:
    task = open_task(request.config)
    parameters, tokens = count_parameters(task.meta_model()), task.sample_tokens
    needed = parameters * (
        _JUDGE_BYTES + _REPLICA_BYTES * request.config.parallel.mesh.get("dp", 1)
    )
    room = memory_bytes() // 2
    if device.type == "cuda":
        room = min(room, torch.cuda.get_device_properties(device).total_memory)
    if request.shrink is False:
        return request
    if not request.shrink and needed <= room:
        too_slow = (
            6 * parameters * tokens * request.config.training.batch_size > _FLOPS[device.type]
        )
        if not too_slow or _with_smaller_batch(request, task) is request:
            return request
        request = _scheduled_alike(request)
        return _planned_alike(_with_smaller_batch(request, task), request.config)

    request = _scheduled_alike(request)
    config, strategy = request.config, request.config.strategy
    stages = config.parallel.mesh.get("pp", 1) * strategy.stages_per_rank
    shallow, narrow = task.smaller(max(2, stages), config.parallel.mesh.get("tp", 1))
    changes = {"pretrained": False, "pipeline_cuts": ()}
    full_width = config.replace(**changes | shallow)
    left = count_parameters(open_task(full_width.replace(**narrow)).meta_model())
    request = request.with_config(
        f"The model was shrunk from {parameters:,} to {left:,} parameters, with fresh weights: "
        f"{', '.join(f'{key}={size}' for key, size in (shallow | narrow).items())}."
        + " The pipeline is cut by cost."
        * bool(strategy.pipeline_cuts),
        **changes | shallow | narrow,
    )
    is_large = 6 * left * tokens * config.training.batch_size > _FLOPS["shrunk"]
    if is_large or strategy.micro_batches > 2 * stages:
        request = _with_smaller_batch(request, task)
    return _planned_alike(request, full_width)


def _scheduled_alike(request: VerifyRequest) -> VerifyRequest:
    """Static mode would choose another schedule for a small step than for the real one."""
    asked = request.config.strategy
    chooses = asked.schedule == "auto" and request.config.parallel.mesh.get("pp", 1) > 1
    if not chooses or "static" not in request.runs:
        return request
    try:
        chosen = scheduled(request.config.replace(mode="static"))
    except InputError:  # Static mode's own run will say why.
        return request
    if chosen.schedule == "1f1b":
        return request
    note = f'Static mode has the schedule "{chosen.schedule}", which it chooses at full size.'
    as_asked = {"schedule": asked.schedule, "virtual_stages": asked.virtual_stages}
    return dataclasses.replace(request.with_config(note, strategy=chosen), as_asked=as_asked)


def _with_smaller_batch(request: VerifyRequest, task: TrainingTask) -> VerifyRequest:
    """Shrink the batch. A size that did not divide among the ranks still does not."""
    config, mesh = request.config, request.config.parallel.mesh
    count = min(config.strategy.micro_batches, 2 * mesh.get("pp", 1))
    pieces, tp = mesh.get("dp", 1) * count, mesh.get("tp", 1)
    rows = min(config.training.batch_size, pieces + config.training.batch_size % mesh.get("dp", 1))
    now, was = {"batch_size": rows, **task.shorter(tp), "micro_batches": count}, config.values()
    words = [f"{key} from {was[key]} to {size}" for key, size in now.items() if size != was[key]]
    return (
        request.with_config(f"The batch was shrunk: {', '.join(words)}.", **now)
        if words
        else request
    )


def _planned_alike(request: VerifyRequest, full_width: RunConfig) -> VerifyRequest:
    """The planner weighs sizes, so the small model is held to its choices at full size."""
    config = request.config
    if config.parallel.world_size == config.parallel.mesh.get("dp", 1):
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
        plan = _plan(config.replace(strategy=strategy), Plan(full.mesh, parameters))
    except InputError as error:
        return request.with_config(f"It has a plan of its own, and not that of full width: {error}")
    note = "Every weight is placed as it is at full width, with the full batch."
    return dataclasses.replace(request.with_config(note, strategy=strategy), plan=plan.to_json())


def _plan(config: RunConfig, known: Plan | None) -> Plan:
    with warnings.catch_warnings(action="ignore", category=MeshwrightWarning):
        return plan_of(config.replace(mode="static"), known)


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
    """Whether the plan has sequence parallelism, which shows as partial gradients over `tp`."""
    return plan.mesh.sizes.get("tp", 1) > 1 and any(
        parameter.gradient.placements[-1] != parameter.stored.placements[-1]
        for parameter in plan.parameters.values()
    )
