"""From a call to its Graph and its Plan. No weight is touched, so this works with no devices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright.api.call import Mode, RunCall
from meshwright.api.specification import Specification
from meshwright.capture.capture import TracedStep, trace_step
from meshwright.capture.marks import mesh_of_mark
from meshwright.capture.precision import check_op_names
from meshwright.capture.recording.recorder import Recorder
from meshwright.capture.trie import Traces
from meshwright.comm.transport import Transport
from meshwright.compiler.partition import Partitioner
from meshwright.compiler.whole_micro_batches import AXIS
from meshwright.dynamic.randomness import host_generators
from meshwright.errors import (
    CaptureError,
    InputError,
    MeshError,
    ShardingError,
    UnsupportedError,
    warn,
)
from meshwright.introspection.origins import repeated_modules
from meshwright.introspection.python_state import leaving_no_trace
from meshwright.ir.graph import Graph
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout
from meshwright.planner import parameter_meshes
from meshwright.planner.boundaries import with_fixed_boundaries
from meshwright.planner.decisions import ParameterPlan
from meshwright.planner.micro_batches import (
    MicroBatches,
    RowsCoupledError,
    keeping_rows_together,
    warn_of_coupled_rows,
)
from meshwright.planner.plan import Plan
from meshwright.planner.planning import (
    PlanRequest,
    data_axes,
    fits,
    make_plan,
    warn_of_missing_rules,
)
from meshwright.planner.stage_partition import partition_stages, warn_of_undivided_weights
from meshwright.planner.stages import by_marks, staged
from meshwright.planner.two_passes import in_two_passes
from meshwright.predict.calibration import with_usual_speeds
from meshwright.predict.context_exchange import faster_exchange
from meshwright.predict.hardware import Hardware
from meshwright.program import schedules
from meshwright.runtime.buckets import Bucket, Sharding, make_buckets
from meshwright.strategy import Strategy, changed_fields

IN_DYNAMIC_MODE = {
    *("micro_batches", "sharding_stage", "sharding_degree", "sequence_parallel", "schedule"),
    *("virtual_stages", "pipeline_cuts", "recompute", "precision", "autocast", "loss_scale"),
    *("high_precision_ops", "low_precision_ops", "clip_grad_norm", "compile"),
    "offload_optimizer",
}
"""The fields of `Strategy` that dynamic mode takes. It refuses any other that is set."""


@dataclass(frozen=True, eq=False)
class Prepared:
    """A call's graph as it was `captured`, and in its stages and micro-batches.

    `passes` has what runs: that `graph`, or two, for which it only places the parameters.
    In a bitwise pipeline, `unstaged` has for each of those the graph of a run with no pipeline.
    """

    captured: Graph
    graph: Graph
    stages: int
    passes: tuple[Graph, ...]
    unstaged: Mapping[Graph, Graph] = field(default_factory=dict)


def check_strategy(strategy: Strategy, mesh: Mesh, sharding: Sharding, is_dynamic: bool) -> None:
    """Refuse, before anything is captured, what this mesh cannot carry out."""
    if is_dynamic:
        _check_for_dynamic_mode(strategy)
    sizes = mesh.sizes
    check_op_names(strategy)
    schedules.check_micro_batches(strategy, sizes.get("pp", 1))
    ranks = sizes.get(sharding.axis, 1)
    if ranks % (sharding.degree or 1):
        divisors = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
        raise MeshError(
            f"sharding_degree is {sharding.degree}, which does not divide the {ranks} ranks of "
            f'"{sharding.axis}". Give one of {divisors}.'
        )
    stages = len(schedules.stage_owners(strategy, sizes.get("pp", 1)))
    if strategy.pipeline_cuts and len(strategy.pipeline_cuts) != stages - 1:
        raise ShardingError(
            f"pipeline_cuts names {len(strategy.pipeline_cuts)} modules, and the pipeline has "
            f"{stages} stages (pp times virtual_stages). Name {stages - 1}."
        )


def _check_for_dynamic_mode(strategy: Strategy) -> None:
    if strategy.precision == "fp8":
        raise UnsupportedError(
            'dynamic mode does not carry out precision="fp8". Give "bf16", or mode="static".'
        )
    for name in sorted(changed_fields(strategy).keys() - IN_DYNAMIC_MODE):
        raise UnsupportedError(
            f'dynamic mode does not carry out {name}. Leave it out, or give mode="static".'
        )


def example_call(spec: Specification, mode: Mode, batch: Any) -> RunCall:
    """The call that the plan is made for. Keywords of `loss_fn` with no default are numbers."""
    return RunCall.of(mode, batch, dict.fromkeys(spec.required_keywords(), 1.0), spec.real)


def trace_call(
    spec: Specification,
    call: RunCall,
    traces: Traces,
    on_start: Callable[[Recorder], None] | None = None,
) -> tuple[TracedStep, Any]:
    """Run the call's Python. Gives also how the outputs are nested, in predict mode."""
    nesting = []

    def run(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        results, tree = spec.run(call, tensors, "cpu")
        nesting.append(tree)
        return results

    subject = replace(spec.subject(call), on_start=on_start)
    in_backward = partial(spec.in_backward, "cpu")
    step = trace_step(traces, spec.structure, spec.slots, subject, run, in_backward)
    return step, nesting[0]


def trace_example(
    spec: Specification,
    call: RunCall,
    traces: Traces,
    on_start: Callable[[Recorder], None] | None = None,
) -> tuple[RunCall, TracedStep]:
    """The example is no step of the run, so all that its Python does is undone.

    A `loss_fn(output, batch, **scalars)` shows which keywords it wants only by missing them.
    """
    while True:
        try:
            with leaving_no_trace(spec.model, spec.loss_fn, spec.forward_fn):
                before = host_generators()
                step, _ = trace_call(spec, call, traces, on_start)
                spec.draws_on_host = host_generators() != before
            step.clear_caches()
            return call, step
        except CaptureError as error:
            missed = error.__cause__.args[0] if isinstance(error.__cause__, KeyError) else None
            if (
                not isinstance(missed, str)
                or missed in call.scalars
                or not spec.takes_any_keyword()
            ):
                raise
            scalars = {**call.scalars, missed: torch.ones((), dtype=spec.real, device="cpu")}
            call = replace(call, scalars=dict(sorted(scalars.items())))


def arranged(
    spec: Specification, mesh: Mesh, captured: Graph, rows: int, fixed: Mapping[str, ParameterPlan]
) -> Prepared:
    """A capture holds for every mesh. This puts it into stages and micro-batches.

    `fixed` are the parameters' plans, once they are stored.
    """
    found = _arranged(spec, mesh, captured, rows, fixed)
    has_choices = any(size > 1 for name, size in mesh.sizes.items() if name not in ("pp", AXIS))
    if not (spec.strategy.bitwise and has_choices and found.stages > 1):
        return found
    uncut = spec.with_strategy(replace(spec.strategy, pipeline_cuts=()), is_dynamic=False)
    alone = _arranged(uncut, parameter_meshes.layers(mesh)[0], captured, rows, {})
    pairs = zip((found.graph, *found.passes), (alone.graph, *alone.passes))
    return replace(found, unstaged=dict(pairs))


def _arranged(
    spec: Specification, mesh: Mesh, captured: Graph, rows: int, fixed: Mapping[str, ParameterPlan]
) -> Prepared:
    strategy = spec.strategy
    if strategy.bitwise and (_is_marked(captured) or spec.loose or spec.data_axis != AXIS):
        raise UnsupportedError(
            "bitwise does not take a model with marks. Leave out one or the other."
        )
    graph = with_fixed_boundaries(captured) if strategy.bitwise else captured
    meshes, graph = _in_stages(graph, mesh, spec, fixed)
    if len(mesh.ranks) > 1:
        warn_of_missing_rules(graph)
    axes, count = data_axes(graph, spec.data_axis), strategy.micro_batches
    if strategy.bitwise:
        axes, count = axes - {AXIS}, count * mesh.sizes.get(AXIS, 1)
    if count > 1:
        cut = rows, meshes[0], axes, count
        try:
            graph = keeping_rows_together(graph, *cut)
        except RowsCoupledError as cause:
            if spec.is_static and (passes := in_two_passes(graph, MicroBatches.of(*cut))):
                return Prepared(captured, graph, len(meshes), passes)
            if strategy.bitwise:
                raise UnsupportedError(
                    f"{cause} couples the rows of a batch inside the network, so bitwise cannot "
                    'divide them. Give micro_batches=1 and no "dp", or leave out bitwise.'
                ) from None
            warn_of_coupled_rows(cause, "The batch runs as one micro-batch instead")
    return Prepared(captured, graph, len(meshes), (graph,))


def _is_marked(graph: Graph) -> bool:
    pins = (mesh_of_mark(node.call) for node in graph.nodes)
    return any(pins) or any(i.mark for i in graph.inputs if i.kind == "parameter")


def is_cut_by_cost(graph: Graph, mesh: Mesh) -> bool:
    """Whether there is a pipeline whose stages no marks decide."""
    return mesh.names[:1] == ("pp",) and mesh.shape[0] > 1 and not _is_marked(graph)


def _in_stages(
    graph: Graph, mesh: Mesh, spec: Specification, fixed: Mapping[str, ParameterPlan]
) -> tuple[Sequence[Mesh], Graph]:
    strategy, marked = spec.strategy, _is_marked(graph)
    layers = parameter_meshes.layers(mesh) if mesh.names[:1] == ("pp",) else []
    if not marked and mesh.names != ("all",):
        # Where a batch happens to lie does not decide where an unmarked model runs.
        inputs = (
            i if i.mark and i.mark.mesh in (mesh, *layers) else replace(i, mark=None)
            for i in graph.inputs
        )
        graph = replace(graph, inputs=tuple(inputs))
    if layers and not marked:
        meshes = [layers[owner] for owner in schedules.stage_owners(strategy, len(layers))]
        is_timed = len(meshes) > len(layers) and not fixed
        length = schedules.step_length(strategy, len(layers)) if is_timed else None
        cuts = strategy.pipeline_cuts
        stages = partition_stages(
            graph, meshes, cuts, fixed, spec.is_static, length, strategy.bitwise
        )
        graph = staged(graph, meshes, stages, by_position=True, stored=fixed)
        if len(layers) > 1 and not fixed:
            warn_of_undivided_weights(graph)
        return meshes, graph
    meshes, stages = by_marks(graph, mesh)
    distinct = list(dict.fromkeys(meshes))
    if not fixed and (idle := [r for r in mesh.ranks if all(r not in m for m in distinct)]):
        warn(
            f"the marks put no work on the ranks {idle}: what is not marked stays on the mesh of "
            "its inputs. To use those ranks, move the later layers there with `reshard`."
        )
    if not fixed and len(layers) > 1 and distinct == [mesh]:
        warn(
            'the marks hold the model to the whole mesh, so "pp" splits tensors as "tp" does and '
            "there is no pipeline. For one, mark on the stages' meshes, mesh[0], mesh[1], ..."
        )
    if strategy.pipeline_cuts:
        raise ShardingError("the marks decide the stages of this model. Leave out pipeline_cuts.")
    if len(meshes) > 1 and (
        strategy.stages_per_rank > 1 or strategy.schedule not in ("auto", "1f1b", "gpipe")
    ):
        schedules.check_micro_batches(strategy, len(distinct))
        found, wanted = (
            list(map(distinct.index, meshes)),
            schedules.stage_owners(strategy, len(distinct)),
        )
        if found != wanted:
            raise ShardingError(
                f"the marks visit their meshes in the order {found}, and the schedule "
                f'"{strategy.schedule}" with virtual_stages={strategy.stages_per_rank} needs '
                f'{wanted}. Mark it so, or give schedule="1f1b" and virtual_stages=1.'
            )
    return meshes, staged(graph, meshes, stages, by_position=False, stored=fixed)


def plan_for(
    spec: Specification, mesh: Mesh, graph: Graph, known: Plan | None, unstaged: Graph | None = None
) -> Plan:
    """The plan of a graph. The parameters stay as `known` has them.

    It makes the choices that are made for the `unstaged` graph, where cuts might tip a tie.
    """
    idle = AXIS if spec.strategy.bitwise else ""
    if known is not None and fits(known, graph) and not _splits_along(known, idle):
        return known
    fixed = known.parameters if known is not None else {}
    wish = spec.strategy.sequence_parallel
    request = PlanRequest(
        mesh, spec.shapes, spec.marks, fixed, wish, spec.loose, spec.data_axis, idle
    )
    if unstaged is None:
        return make_plan(graph, request)
    stage = parameter_meshes.layers(mesh)[0]

    def there(layout: Layout) -> Layout:
        return Layout(stage, layout.placements[-len(stage.shape) :])

    fixed = {
        n: replace(p, stored=there(p.stored), gradient=there(p.gradient)) for n, p in fixed.items()
    }
    model = make_plan(unstaged, replace(request, mesh=stage, fixed=fixed))
    return make_plan(graph, replace(request, following=(unstaged, model)))


def _splits_along(plan: Plan, axis: str) -> bool:
    layouts = {at for operation in plan.operations for at in operation.outputs} if axis else set()
    return any(
        dict(zip(at.mesh.names, at.placements)).get(axis, REPLICATED) != REPLICATED
        for at in layouts
    )


def partitioner_for(
    spec: Specification,
    prepared: Prepared,
    plans: Sequence[Plan],
    device: str,
    hardware: Hardware | None,
) -> Partitioner:
    """`plans` has one for each pass."""
    last, strategy = None, spec.strategy
    # The choice follows the network, and the two exchanges round differently.
    if strategy.context_exchange == "auto" and hardware is not None and not strategy.bitwise:
        faster = faster_exchange(prepared.passes[-1], plans[-1], with_usual_speeds(hardware))
        strategy = replace(strategy, context_exchange=faster)
    for graph, plan in zip(prepared.passes, plans, strict=True):
        last = Partitioner(graph, plan, prepared.stages, strategy, device, prepared.captured, last)
    assert last is not None
    return last


def plan_of_rank_0(plan: Plan | None, transport: Transport) -> Plan:
    """Rank 0 solves, since ties could break differently elsewhere."""
    text = transport.broadcast_object(plan.to_json() if plan and transport.world_size > 1 else "")
    return plan or Plan.from_json(text)


def check_given_plan(plan: Plan, spec: Specification, mesh: Mesh) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"the plan is a {type(plan).__name__}. Give a Plan: see Plan.from_json.")
    remedy = "Leave out `plan` to have a new one made."
    if plan.mesh != mesh:
        raise ShardingError(f"the plan is for the mesh {plan.mesh}, and not for {mesh}. {remedy}")
    for name in (*spec.shapes, *plan.parameters):
        planned = plan.parameters.get(name)
        theirs, ours = planned and planned.shape, spec.shapes.get(name)
        if theirs != ours:
            raise ShardingError(
                f"the plan is for another model: the shape of {name} is {theirs} there and {ours} "
                f"here. {remedy}"
            )
        if planned and spec.marks.get(name, planned.stored) != planned.stored:
            raise ShardingError(f"the plan contradicts the mark on {name}. {remedy}")


def buckets_for(spec: Specification, plan: Plan, sharding: Sharding, rank: int) -> list[Bucket]:
    in_order = {name: plan.parameters[name] for name in spec.shapes}
    return make_buckets(in_order, spec.types, repeated_modules(spec.model), sharding, rank)
