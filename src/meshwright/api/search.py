"""`search`: the fastest layout that fits, found with no weights and on any machine."""

import dataclasses
import difflib
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from meshwright.api.preview import Predictor, Preview
from meshwright.api.specification import ForwardFunction, LossFunction, Specification
from meshwright.backends.registry import backend_of
from meshwright.errors import CannotFitError, InputError, MeshwrightWarning, ShardingError, warn
from meshwright.job.current import current_size, current_transport
from meshwright.job.launcher import RankInfo
from meshwright.job.process_groups import local_device
from meshwright.layout.mesh import AXES, Mesh, searchable
from meshwright.limits import check_limit
from meshwright.planner.plan import Plan
from meshwright.predict import calibration
from meshwright.predict.block_costs import BlockCosts
from meshwright.predict.candidates import SearchSpace
from meshwright.predict.hardware import LOCAL, Hardware, named
from meshwright.predict.prediction import Prediction
from meshwright.predict.search import Search, Searcher
from meshwright.runtime.optimizer_kinds import Optimizers, as_one, check_optimizer, takes_shards
from meshwright.strategy import SEARCHED, Strategy, fields_where

_NODES_TO_PARTITION = 40_000
"""Finalists times the nodes of the graph."""
_FINALISTS = (3, 8)
_MOST_BYTES_FOR_A_WEIGHT = 32
_PAST_DOUBT = 1.15
"""A prediction this far above all of a device's memory is more than its errors explain."""


def search(
    model: nn.Module,
    example_batch: Any,
    devices: int | None = None,
    *,
    hardware: str | os.PathLike[str] = LOCAL,
    optimizer: Optimizers | None = None,
    loss_fn: LossFunction | None = None,
    forward_fn: ForwardFunction | None = None,
    mode: str = "static",
    **fixed: Any,
) -> Search:
    """Choose the mesh and the strategy. The result has `mesh` and `strategy`, and prints.

    In a job, every rank calls this, and gets rank 0's answer.

    Args:
        model: It may be on the meta device, and is left as it is.
        example_batch: A global batch. No layout changes that.
        devices: Their number. The default is the job's, or this machine's GPUs.
        hardware: "local", a built-in cluster such as "h100-80gb", or a TOML file.
        optimizer: It tells what is trained, and the size of its state. The default is Adam.
        loss_fn: As for `distribute`, and so are `forward_fn` and `mode`.
        fixed: Sizes of mesh axes and fields of `Strategy`, such as `tp=8, precision="bf16"`.
    """
    transport, found = current_transport(), None
    with transport.failing_together():
        devices = max(current_size(), torch.cuda.device_count()) if devices is None else devices
        if type(devices) is not int or devices < 1:
            raise InputError(f"devices is {devices!r}. Give a whole number from 1.")
        check_limit("devices", devices, "ranks")
        if mode not in ("static", "dynamic"):
            raise InputError(f'mode is {mode!r}. Give "static" or "dynamic".')
        fields = [field.name for field in dataclasses.fields(Strategy)]
        for name in (name for name in fixed if name not in (*fields, *AXES, "mp")):
            (nearest,) = difflib.get_close_matches(name, [*fields, *AXES], 1, 0)
            raise InputError(f'search has no option "{name}". Did you mean "{nearest}"?')
        axes = searchable({name: size for name, size in fixed.items() if name not in fields})
        strategy = Strategy(**{name: value for name, value in fixed.items() if name in fields})
        check_optimizer(as_one(optimizer), strategy.sharding_stage, strategy.offload_optimizer)
        described = named(hardware)
        if not transport.rank:
            spec = Specification(
                model, optimizer, loss_fn, forward_fn, strategy, trains_all=not optimizer
            )
            predictor = Predictor.of(spec, example_batch, mode == "dynamic")
            machine = described or measured(devices)
            found = best_layout(predictor, machine, devices, axes, frozenset(fixed))[0]
    shared = transport.broadcast_object(found)
    assert shared is not None
    return shared


def measured(devices: int) -> Hardware:
    """`local`, for a job of this size. On a CPU, all its ranks share this host unless launched."""
    found = calibration.local(local_device(), _ranks_here(devices), backend_of("cpu").matmul_kernel)
    if devices > found.devices_per_host:
        warn(
            f"{devices} devices take several hosts, and the network between them is not measured. "
            f"It counts as {calibration.UNMEASURED_GB_PER_SECOND} GB/s for each device. For other "
            "figures, give a hardware file."
        )
    return found


def memory_here(devices: int, device: torch.device) -> Hardware:
    """This machine's memory, with nothing measured."""
    return calibration.with_local_memory(device, _ranks_here(devices))


def _ranks_here(devices: int) -> int:
    place = RankInfo.from_environment()
    return place.local_world_size if place and devices == place.world_size else devices


def best_layout(
    predictor: Predictor,
    hardware: Hardware,
    devices: int,
    axes: Mapping[str, int],
    fixed: frozenset[str],
) -> tuple[Search, Preview]:
    """It keeps `axes`, and the `fixed` fields of the specification's strategy."""
    spec, graph = predictor.spec, predictor.captured
    if spec.marks or spec.loose:
        raise ShardingError(
            "the model has marks, which decide its mesh. Search with the unmarked model."
        )
    if not takes_shards(spec.optimizer):
        fixed |= {"sharding_stage"}
    probes = BlockCosts(
        graph,
        spec.types,
        predictor.rows,
        predictor.as_run(spec.strategy),
        hardware,
        predictor.setting(hardware),
    )
    space = SearchSpace(
        axes,
        spec.strategy,
        fixed.intersection(SEARCHED),
        predictor.is_dynamic,
        predictor.rows,
        probes.couples_rows,
        probes.most_stages,
        probes.experts,
        probes.length,
        hardware.devices_per_host,
    )
    previews: dict[Prediction, Preview] = {}
    remarks: dict[Prediction, list[warnings.WarningMessage]] = {}

    def predict(sizes: Mapping[str, int], strategy: Strategy) -> Prediction:
        with warnings.catch_warnings(record=True, action="always") as caught:
            preview = predictor.preview(Mesh.of(sizes), strategy, hardware=hardware)
        prediction = predictor.predict(preview, hardware)
        previews[prediction], remarks[prediction] = preview, caught or []
        least = min((other.step_seconds for other in previews if other.fits), default=0)
        for other in [p for p in previews if not p.fits or p.step_seconds > 1.01 * least]:
            del previews[other]  # Programs are large
        return prediction

    finalists = min(max(_NODES_TO_PARTITION // len(graph.nodes), _FINALISTS[0]), _FINALISTS[1])
    found = Searcher(space, probes, predict, finalists).best(devices)
    for remark in remarks[found.predictions[0]]:
        warnings.warn(remark.message, stacklevel=1)
    return found, previews[found.predictions[0]]


def warn_if_too_large(
    predictor: Predictor, plan: Plan, hardware: Hardware | None, device: torch.device
) -> None:
    """Before anything is allocated. A run that would fit with nothing ever freed is not walked."""
    devices, spec, graph = len(plan.mesh.ranks), predictor.spec, predictor.captured
    present = calibration.local_memory(device, _ranks_here(devices))
    weights = sum(source.value.type.numel for source in graph.inputs)
    results = sum(value.type.bytes for node in graph.nodes for value in node.outputs)
    room = min(present // 2, hardware.usable_bytes if hardware else present)
    if weights * _MOST_BYTES_FOR_A_WEIGHT + results < room:
        return
    with warnings.catch_warnings(action="ignore", category=MeshwrightWarning):
        preview = predictor.preview(plan.mesh, spec.strategy, plan, device=device.type)
        prediction = predictor.predict(preview, memory_here(devices, device))
        is_hopeless = prediction.peak_memory_bytes > _PAST_DOUBT * present
        if hardware is not None:
            there = predictor.predict(preview, hardware)
            hardware, prediction = (
                (None, prediction) if is_hopeless and there.fits else (hardware, there)
            )
        if prediction.fits:
            return
        del preview
        free = {name: getattr(Strategy, name) for name in (*SEARCHED, *fields_where("per_mesh"))}
        anew = spec.with_strategy(dataclasses.replace(spec.strategy, **free), predictor.is_dynamic)
        try:
            machine, predictor = (
                hardware or measured(devices),
                dataclasses.replace(predictor, spec=anew),
            )
            best = best_layout(predictor, machine, devices, {}, frozenset())[0].predictions[0]
            remedy = f"This layout fits: {best.flags()}."
        except InputError as error:
            remedy = f"{str(error)[0].upper()}{str(error)[1:]}"
    warnings.warn(
        f"the run is predicted to run out of memory: it {prediction.shortfall()}. {remedy}",
        CannotFitError if is_hopeless else MeshwrightWarning,
        stacklevel=1,
    )
