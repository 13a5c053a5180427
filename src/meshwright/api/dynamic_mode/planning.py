"""The Plan of a dynamic run. It needs only to place the weights well, so any model gets one."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from meshwright.api import planning
from meshwright.api.batch import Part
from meshwright.api.call import RunCall
from meshwright.api.dynamic_mode.example_values import follow_example
from meshwright.api.preview import Predictor, may_stay_unsharded
from meshwright.api.specification import Specification
from meshwright.capture.trie import Traces
from meshwright.comm.transport import Transport
from meshwright.errors import CaptureError, MeshwrightWarning, ShardingError, warn
from meshwright.ir.graph import Graph, Input
from meshwright.layout.mesh import Mesh
from meshwright.planner import parameter_meshes
from meshwright.planner.axis import DATA_AXES
from meshwright.planner.plan import Plan
from meshwright.planner.planning import unplanned
from meshwright.predict.hardware import Hardware
from meshwright.program import schedules
from meshwright.runtime.buckets import Sharding
from meshwright.strategy import Strategy


def stage_meshes(spec: Specification, plan: Plan) -> list[Mesh]:
    """The mesh of each pipeline stage, in the order of the forward pass."""
    if plan.mesh.names[:1] == ("pp",) and not spec.marks:
        layers = parameter_meshes.layers(plan.mesh)
        return [layers[owner] for owner in schedules.stage_owners(spec.strategy, len(layers))]
    by_size = sorted(plan.parameters.values(), key=lambda p: -len(p.stored.mesh.ranks))
    smallest = {parameter.stage: parameter.stored.mesh for parameter in by_size}
    return [smallest[stage] for stage in sorted(smallest)] or [plan.mesh]


def plan_dynamically(
    spec: Specification, mesh: Mesh, call: RunCall, given: Plan | None, transport: Transport
) -> tuple[Plan, Graph | None]:
    """Rank 0 plans: the path through the model depends on the weights, and the run takes its.

    That rank also gets the capture, if there is one.
    """
    if given is not None:
        return given, None
    plan = captured = None
    with transport.failing_together():
        if transport.rank == 0:
            plan, captured = _plan(spec, mesh, call)
            _check_schedule(spec.strategy, stage_meshes(spec, plan))
    return planning.plan_of_rank_0(plan, transport), captured


def _check_schedule(strategy: Strategy, stages: Sequence[Mesh]) -> None:
    schedules.check_micro_batches(strategy, len(set(stages)))
    if strategy.schedule == "zbv" and len(stages) > 1 and list(stages) != list(stages[::-1]):
        raise ShardingError(
            'the schedule "zbv" goes through the meshes and back again, and the marks do not. '
            'Give "zero_bubble".'
        )


def room_to_stay_unsharded(
    spec: Specification,
    call: RunCall,
    captured: Graph | None,
    plan: Plan,
    sharding: Sharding,
    hardware: Hardware,
    transport: Transport,
) -> int:
    """The example's elements, if with so many ZeRO can stay whole between micro-batches, or 0."""
    if call.mode != "train" or not may_stay_unsharded(spec.strategy, sharding, plan.mesh):
        return 0
    fits = False
    with transport.failing_together():
        if captured is not None:
            predictor = Predictor(spec, captured, call.batch.rows, is_dynamic=True)
            with warnings.catch_warnings(action="ignore", category=MeshwrightWarning):
                fits = predictor.preview(plan.mesh, spec.strategy, plan, hardware).unsharded
    return call.batch.elements if transport.broadcast_object(fits) else 0


def _plan(spec: Specification, mesh: Mesh, call: RunCall) -> tuple[Plan, Graph | None]:
    real = {name: spec.tensor(name) for name in spec.slots}
    parts = {name: Part.of(tensor) for name, tensor in real.items() if isinstance(tensor, Tensor)}

    traced = spec.with_strategy(replace(spec.strategy, micro_batches=1), is_dynamic=True)
    follow = partial(follow_example, numbers_of=partial(_numbers, parts, call))
    try:
        _, step = planning.trace_example(traced, call, Traces(), follow)
        prepared = planning.arranged(traced, mesh, step.captured.graph, call.batch.rows, {})
    except CaptureError as error:
        if any(size > 1 for name, size in mesh.sizes.items() if name not in DATA_AXES):
            warn(
                f"every rank holds the whole of each unmarked weight, since there is no graph to "
                f"plan from. Mark them with parallelize or shard_layer to split them. ({error})"
            )
        whole = {name: unplanned(s, mesh, spec.marks.get(name)) for name, s in spec.shapes.items()}
        return Plan(mesh, whole), None
    return planning.plan_for(spec, mesh, prepared.graph, None), prepared.captured


def _numbers(state: Mapping[str, Part], call: RunCall, source: Input) -> Tensor:
    """An input's values. Where this rank does not have them all, any will lead down some path."""
    part = (state if source.kind in ("parameter", "buffer") else call.parts()).get(source.name)
    if part is not None and part.layout is None and not part.local.is_meta:
        return part.local
    shape, dtype = source.value.type
    if not dtype.is_floating_point:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
