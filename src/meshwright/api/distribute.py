"""`distribute`, which plans an unmodified model for a mesh, shards it, and gives its run."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from meshwright.api import bitwise, planning, schedule_choice
from meshwright.api.call import MODES, Mode
from meshwright.api.call_agreement import Agreement, with_spread_masks, with_unpadded
from meshwright.api.dist_model import DistModel
from meshwright.api.dynamic_mode.engine import DynamicEngine
from meshwright.api.dynamic_mode.planning import plan_dynamically, room_to_stay_unsharded
from meshwright.api.engine import Reading
from meshwright.api.precision_advice import check_fp8, warn_of_experts_in_bf16, warn_of_fp32
from meshwright.api.preview import Predictor
from meshwright.api.search import memory_here, warn_if_too_large
from meshwright.api.specification import ForwardFunction, LossFunction, Specification
from meshwright.api.state.binding import ModelBinding, check_free
from meshwright.api.state.initialization import StartingWeights, located, starting_values
from meshwright.api.static_mode import StaticEngine, plan_together, prepare_together, trace_together
from meshwright.backends.registry import backend_of
from meshwright.capture.precision import LOW_TYPES
from meshwright.capture.trie import Traces
from meshwright.comm.transport import Transport
from meshwright.errors import InputError, MeshError, warn
from meshwright.ir.call import TensorType
from meshwright.job.process_mesh import ProcessMesh
from meshwright.layout.mesh import Mesh
from meshwright.planner.plan import Plan
from meshwright.predict.hardware import LOCAL, named
from meshwright.runtime.buckets import Sharding
from meshwright.runtime.inductor import what_compiling_lacks
from meshwright.runtime.optimizer import Updater
from meshwright.runtime.optimizer_kinds import Optimizers, check_optimizer, optimizer_name
from meshwright.runtime.store import Store
from meshwright.semi_auto.optimizer import sharding_of
from meshwright.strategy import Strategy


def distribute(
    model: nn.Module,
    optimizer: Optimizers | None,
    example_batch: Any,
    mesh: ProcessMesh,
    *,
    loss_fn: LossFunction | None = None,
    forward_fn: ForwardFunction | None = None,
    strategy: Strategy | None = None,
    mode: str = "static",
    plan: Plan | None = None,
    weights: StartingWeights = None,
    hardware: str | os.PathLike[str] = LOCAL,
) -> DistModel:
    """Plan a one-device model for a mesh, and give the run that trains it. Every rank calls this.

    Args:
        model: Any module. It starts from rank 0's weights, or is initialised shard by shard if it
            is on the meta device. Afterwards it belongs to the run.
        optimizer: Any torch optimizer on the model's parameters, or a list of them for different
            parameters. With None, the run can only evaluate or predict.
        example_batch: A global batch. A mapping is called as `model(**batch)`, and a tuple or a
            list as `model(*batch)`. Later batches may have other shapes.
        mesh: From `init_mesh`.
        loss_fn: `loss_fn(output, batch, **scalars)` gives a scalar, or a dict of "loss" and
            metrics. The default is `output.loss`, or the output itself.
        forward_fn: `forward_fn(model, batch)` replaces the call of the model.
        strategy: The options.
        mode: "static" compiles the step. "dynamic" runs it eagerly, and may branch on activations.
        plan: A plan to use, such as `Plan.from_json(text)`.
        weights: A hub name or a folder of safetensors. Each rank reads only its own shards.
        hardware: As `search` takes it. A run that is predicted not to fit there gets a warning.
    """
    if not isinstance(mesh, ProcessMesh):
        raise MeshError(f"the mesh is {mesh!r}. Give what meshwright.init_mesh returns.")
    strategy = Strategy() if strategy is None else strategy
    transport = mesh.transport
    with transport.failing_together():
        if mode not in ("static", "dynamic"):
            raise InputError(f'mode is {mode!r}. Give "static" or "dynamic".')
        if len(mesh.process_ids) != transport.world_size:
            raise MeshError(
                f"{mesh} leaves out some of the job's {transport.world_size} ranks. Give "
                "`distribute` a mesh of all of them."
            )
        if not isinstance(strategy, Strategy):
            raise InputError(f"the strategy is {strategy!r}. Give a meshwright.Strategy.")
        spec = Specification(model, optimizer, loss_fn, forward_fn, strategy)
        asked = sharding_of(spec.optimizer)
        if asked is not None and asked.stage != strategy.sharding_stage:
            raise InputError(
                f"the optimizer has {type(asked).__name__}, which is for your own loop or "
                f"to_static. Give the plain optimizer, and Strategy(sharding_stage={asked.stage})."
            )
    modes = MODES[optimizer is None :]
    sharding = Sharding.of(strategy)
    grid, dynamic = mesh.grid, mode == "dynamic"
    return start_run(
        spec,
        example_batch,
        grid,
        transport,
        sharding,
        modes,
        _one_batch,
        plan,
        dynamic=dynamic,
        weights=weights,
        hardware=hardware,
    )


def _one_batch(arguments: tuple[Any, ...], mode: Mode) -> Any:
    if len(arguments) != 1:
        raise InputError(
            f"the run got {len(arguments)} positional arguments. Give it one batch: run(batch)."
        )
    return arguments[0]


@torch.inference_mode(False)
def start_run(
    spec: Specification,
    example: Any,
    mesh: Mesh,
    transport: Transport,
    sharding: Sharding,
    modes: tuple[Mode, ...],
    as_batch: Callable[[tuple[Any, ...], Mode], Any],
    given: Plan | None = None,
    *,
    dynamic: bool = False,
    weights: StartingWeights = None,
    hardware: str | os.PathLike[str] | None = None,
) -> DistModel:
    """The model and the optimizer are not touched until all that could be refused is past."""
    with transport.failing_together():
        check_free(spec.model)
        planning.check_strategy(spec.strategy, mesh, sharding, dynamic)
        check_fp8(spec.strategy, transport.device)
        check_optimizer(spec.optimizer, sharding.stage, spec.strategy.offload_optimizer)
        if given is not None:
            planning.check_given_plan(given, spec, mesh)
        if spec.strategy.bitwise:
            bitwise.check_model(spec, mesh, given)
            backend_of(transport.device.type).make_repeatable()
        described = None if hardware is None else named(hardware)
        call = planning.example_call(spec, modes[0], example)
    seed = _agree_on_setup(spec, mesh, transport)
    spec.take_order_of_rank_0(transport)
    if not dynamic:
        spec.strategy = compiled_if_possible(spec.strategy, transport)
    weights = located(weights, transport)
    call, traces = with_spread_masks(with_unpadded(call), transport, lambda: None), Traces()
    Agreement(call, Reading(spec.setting()), "", None, transport).call()
    if not dynamic:
        call, step = trace_together(spec, call, mesh, traces, transport)
    with transport.failing_together():
        sources = starting_values(spec, weights, seed, transport.device)
    machine = described or memory_here(len(mesh.ranks), transport.device)
    if spec.strategy.schedule == "auto" and mesh.sizes.get("pp", 1) > 1:
        chosen = spec.strategy
        with transport.failing_together():
            if dynamic and given is not None and mesh.names[0] == "pp" and not spec.marks:
                chosen = schedule_choice.options(chosen, mesh, dynamic, given)[0]
            elif not dynamic and not transport.rank:
                predictor = Predictor(spec, step.captured.graph, call.batch.rows)
                usual = machine if call.mode == "train" else None
                chosen = predictor.scheduled(mesh, chosen, given, usual)
        spec.strategy = transport.broadcast_object(chosen)
    if dynamic:
        plan, captured = plan_dynamically(spec, mesh, call, given, transport)
    else:
        prepared = prepare_together(spec, mesh, step, call.batch.rows, given, transport)
        unstaged = prepared.unstaged.get(prepared.graph)
        plan = plan_together(spec, mesh, prepared.graph, given, transport, unstaged)
        spec.draws_on_host = bool(transport.largest(spec.draws_on_host)[0])
        captured = prepared.captured
    with transport.failing_together():
        if hardware is not None and captured and call.mode == "train" and not transport.rank:
            predictor = Predictor(spec, captured, call.batch.rows, dynamic)
            warn_if_too_large(predictor, plan, described, transport.device)

    if call.mode == "train" and not transport.rank:
        warn_of_fp32(spec, transport.device)
        warn_of_experts_in_bf16(spec.strategy, captured)
        _warn_of_offloading_on_cpus(spec.strategy, transport.device)

    buckets = planning.buckets_for(spec, plan, sharding, transport.rank)
    plans = {name: plan.parameters[name] for name in spec.shapes}
    store = Store(plans, buckets, sharding, transport, spec.strategy.compile and transport.compiles)
    updater = Updater(
        store, spec.optimizer, spec.strategy, seed, choose_kernel(spec.strategy, transport)
    )
    if dynamic:
        room = room_to_stay_unsharded(spec, call, captured, plan, sharding, machine, transport)
        binding = ModelBinding(spec, updater, sources)
        eager = DynamicEngine(spec, plan, updater, room)
        return DistModel(spec, plan, updater, binding, eager, modes, as_batch)
    engine = StaticEngine(spec, plan, updater, machine, traces)
    engine.begin_with(call, step, prepared)
    binding = ModelBinding(spec, updater, sources)
    return DistModel(spec, plan, updater, binding, engine, modes, as_batch)


def _warn_of_offloading_on_cpus(strategy: Strategy, device: torch.device) -> None:
    asked = [
        name for name in ("offload_optimizer", "offload_activations") if getattr(strategy, name)
    ]
    if asked and device.type == "cpu":
        warn(f"on CPUs, the copies of {' and '.join(asked)} take time, and save no memory.")


def compiled_if_possible(strategy: Strategy, transport: Transport) -> Strategy:
    """All ranks compile, or none does."""
    if not strategy.compile:
        return strategy
    lack = what_compiling_lacks(transport.device.type)
    if (rank := transport.first_rank(bool(lack))) is None:
        return strategy
    lack = transport.broadcast_object(lack, rank)
    if not transport.rank:
        message = f"compiling needs {lack}, so this run is not compiled, and is slower."
        warn(message)
    return replace(strategy, compile=False)


def _agree_on_setup(spec: Specification, mesh: Mesh, transport: Transport) -> int:
    """Check that the ranks describe one run. Gives its seed, which is rank 0's."""
    optimizer = spec.optimizer
    states = optimizer.state.values() if optimizer is not None else ()
    own = {
        "mesh": str(mesh),
        "strategy": repr(spec.strategy),
        "optimizer": optimizer_name(optimizer),
        "optimizer's state": sum(map(len, states)),
        **{
            f"tensor {name}": (str(TensorType.of(spec.tensor(name))), spec.tensor(name).is_meta)
            for name in spec.slots
        },
    }
    transport.require_alike(own, "Build the same run on every rank.")
    return transport.broadcast_object(torch.initial_seed())


def choose_kernel(strategy: Strategy, transport: Transport) -> str:
    """How the run multiplies matrices. Rank 0 decides, so that all ranks round alike."""
    backend, dtype = backend_of(transport.device.type), LOW_TYPES.get(strategy.precision)
    if strategy.bitwise:  # A measurement could come out otherwise in the next run.
        return "widened" if dtype and transport.device.type == "cpu" else "aten"
    return transport.broadcast_object(
        "" if transport.rank else backend.matmul_kernel(dtype or torch.float32)
    )
