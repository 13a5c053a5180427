"""Static mode: each kind of call is captured, planned and partitioned once, and then replayed."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright._torch import assert_on_device
from meshwright.api.batch import Part, checksum
from meshwright.api.call import Call, Mode
from meshwright.api.engine import Engine, Outcome
from meshwright.api.planning import Prepared, plan_for, prepare
from meshwright.api.preview import may_stay_unsharded, setting_of
from meshwright.api.task import Task
from meshwright.errors import BatchError, InputError, MeshwrightWarning
from meshwright.graph.capture import LOSS_SCALE
from meshwright.graph.graph import Graph
from meshwright.layout.mesh import Mesh
from meshwright.layout.random import draw_key
from meshwright.layout.transport import Transport
from meshwright.planner.plan import Plan
from meshwright.predict.hardware import Hardware
from meshwright.predict.memory import has_room
from meshwright.program.program import Port, Program
from meshwright.program.text import Traffic
from meshwright.state.optimizer import Updater
from meshwright.static.compiler import Compiler
from meshwright.static.executor import Executor
from meshwright.static.partition import Partitioner
from meshwright.static.rehearsal import compile_ahead

_CAPTURES_BEFORE_WARNING = 8
_CAPTURES_KEPT = 64


def plan_together(
    task: Task, mesh: Mesh, graph: Graph, known: Plan | None, transport: Transport
) -> Plan:
    """Rank 0 solves, since ties could break differently elsewhere. First the graphs must agree."""
    constants = [checksum(graph.constants[i.name]) for i in graph.inputs if i.kind == "constant"]
    if found := transport.disagreement((graph.fingerprint, constants)):
        first, rank, theirs = found
        if theirs[0] != first[0]:
            raise InputError(
                f"the model or the loss computes something else on rank {rank} than on rank 0. "
                "Write both for one device, with nothing in them that depends on the rank."
            )
        raise InputError(
            f"a tensor from outside the model, which the model or the loss reads, differs "
            f"between ranks 0 and {rank}. Make it alike on all, or register it as a buffer."
        )
    plan = None
    with transport.failing_together():
        if transport.rank == 0:
            plan = plan_for(task, mesh, graph, known)
    text = transport.announce(plan.to_json() if plan and transport.world_size > 1 else "")
    return plan or Plan.from_json(text)


@dataclass(eq=False)
class _Entry:
    prepared: Prepared
    executor: Executor
    has_run: bool = False


class _LastCall(NamedTuple):
    """It keeps its `inputs`, since made-up ones may divide by zero or index out of range."""

    key: tuple[object, ...]
    mode: Mode
    entry: _Entry
    inputs: list[Part]


class StaticEngine(Engine):
    """Of `hardware`, only the memory counts."""

    def __init__(self, task: Task, plan: Plan, updater: Updater, hardware: Hardware) -> None:
        self._task, self._plan, self._updater, self._hardware = task, plan, updater, hardware
        self._last: _LastCall | None = None
        self._store, self._transport = updater.store, updater.store.transport
        compiles = task.strategy.compile and self._transport.compiles
        self.compiler = Compiler(self._transport.device, compiles)
        self.captures = 0
        self._entries: dict[tuple[object, ...], _Entry] = {}

    def _program(self, prepared: Prepared, plan: Plan) -> Program:
        task, transport, hardware = self._task, self._transport, self._hardware
        buckets = [storage.bucket for storage in self._store.storages]
        unsharded, lacks_room = (
            may_stay_unsharded(task.strategy, self._store.sharding, plan.mesh),
            0,
        )
        with transport.failing_together():
            partitioner = Partitioner(prepared.graph, plan, prepared.stages, task.strategy)
            program = partitioner.program(buckets, transport.rank, unsharded)
            if unsharded:
                setting = setting_of(task, task.strategy, hardware)
                lacks_room = not has_room(program, buckets, setting, hardware)
        if unsharded and transport.largest(lacks_room)[0]:
            return partitioner.program(buckets, transport.rank)
        return program

    def install(self, call: Call, setting: str, prepared: Prepared, plan: Plan) -> None:
        executor = Executor(self._program(prepared, plan), self._store, self.compiler)
        self._entries[_key(call, setting)] = _Entry(prepared, executor)
        self.captures += 1
        if len(self._entries) > _CAPTURES_KEPT:
            del self._entries[next(iter(self._entries))]
        if self.captures == _CAPTURES_BEFORE_WARNING:
            warnings.warn(
                f"the model has been captured {self.captures} times, last for {call.outline()}. "
                "Each new shape, or plain value in the batch or on the model, costs a capture. Pad "
                "batches to a few lengths, and pass changing numbers as tensors or as keywords.",
                MeshwrightWarning,
                stacklevel=1,
            )

    def _entry(self, call: Call, setting: str) -> _Entry:
        key, task, mesh = _key(call, setting), self._task, self._plan.mesh
        if key not in self._entries:
            with self._transport.failing_together():
                prepared = prepare(task, mesh, call, self._plan.parameters)
            plan = plan_together(task, mesh, prepared.graph, self._plan, self._transport)
            self.install(call, setting, prepared, plan)
        self._entries[key] = self._entries.pop(key)  # the last used is the last to be dropped
        return self._entries[key]

    def compiled(self) -> tuple[Graph, Program]:
        entry = next(reversed(self._entries.values()))
        return entry.prepared.captured.graph, entry.executor.program

    def traffic(self) -> Traffic:
        return Traffic.of(self.compiled()[1])

    def repeats(self, call: Call, setting: str) -> bool:
        return self._last is not None and self._last.key == _key(call, setting)

    def repeat_last(self) -> None:
        assert self._last is not None
        self._execute(self._last.mode, self._last.entry, self._last.inputs)
        self._store.finish_sums()

    def _execute(
        self, mode: Mode, entry: _Entry, parts: list[Part]
    ) -> tuple[list[Tensor], frozenset[str]]:
        program, transport = entry.executor.program, self._transport
        if mode == "train":
            self._store.begin_step()
        # On one stage of CPUs there is nothing to gain, and the walk takes time.
        is_worth_it = transport.device.type == "cuda" or entry.prepared.stages > 1
        if not entry.has_run and self.compiler.compiles and is_worth_it:
            with transport.failing_together():
                compile_ahead(program, self.compiler)
        entry.has_run = True
        pieces = [
            part.in_layout(port.layout, transport) for port, part in zip(program.inputs, parts)
        ]
        return entry.executor.run(
            {port.slot: t for port, t in zip(program.inputs, pieces) if port.slot is not None}
        )

    def run(self, call: Call, setting: str, confirm: Callable[[], None]) -> Outcome:
        seed, step, loss_scale = (
            self._updater.seed,
            self._updater.attempts,
            self._updater.loss_scale,
        )
        self.compiler.kernel = self._updater.kernel
        entry, parts = self._entry(call, setting), call.parts()
        program, constants = entry.executor.program, entry.prepared.graph.constants

        def source(port: Port) -> Part:
            if port.kind == "random":
                return Part.of(torch.tensor(draw_key(seed, step, port.name), device="cpu"))
            if port.kind == "buffer":
                return Part.of(self._task.tensor(port.name))
            if port.kind == "constant":
                return Part.of(constants[port.name])
            if port.name == LOSS_SCALE:
                return Part.of(torch.tensor(loss_scale, dtype=port.type.dtype, device="cpu"))
            return parts[port.name]

        inputs = list(map(source, program.inputs))
        self._last = None  # Its batch makes room for this one's activations.
        tensors, used = self._execute(call.mode, entry, inputs)
        self._last = _LastCall(_key(call, setting), call.mode, entry, inputs)
        outputs: dict[str, dict[str, Tensor]] = {"check": {}, "update": {}, "result": {}}
        try:
            confirm()
            for port, tensor in zip(program.outputs, tensors):
                if port.kind == "check":
                    _check(tensor, port.name)
                # It may be a view of a weight or a buffer.
                outputs[port.kind][port.name] = tensor.clone()
        except Exception:
            self._store.finish_sums()
            raise
        for name, tensor in outputs["update"].items():
            self._task.tensor(name).detach().copy_(tensor)
        for (table, key), value in entry.prepared.captured.effects:
            table[key] = value
        return Outcome(outputs["result"], entry.prepared.nesting, used)


def _check(violations: Tensor, message: str) -> None:
    if violations.is_cuda:
        assert_on_device(violations == 0, message)
    elif violations.item():
        raise BatchError(message)


def _key(call: Call, setting: str) -> tuple[object, ...]:
    return call.outline(), call.batch.unpadded, setting
