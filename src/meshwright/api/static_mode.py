"""Static mode, in which a compiled Program computes each step.

The model's Python runs in every call, on tensors with no numbers, to find out which Graph the step
is. Each new Graph gets its Program once, which is then replayed. One that differs from an earlier
one only in its sizes takes over that one's Plan and its compiled code.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import collector
from meshwright._torch import assert_on_device
from meshwright.api.batch import Part
from meshwright.api.bitwise import refuse_accumulation, what_decides_bits
from meshwright.api.call import Mode, RunCall, Turn
from meshwright.api.call_agreement import Agreement, Gatherer, computes_otherwise, reads_otherwise
from meshwright.api.engine import Engine, Outcome, Reading
from meshwright.api.planning import (
    Prepared,
    arranged,
    partitioner_for,
    plan_for,
    plan_of_rank_0,
    trace_call,
    trace_example,
)
from meshwright.api.preview import may_stay_unsharded, setting_of
from meshwright.api.program_inputs import given_ports, local_inputs
from meshwright.api.specification import Specification
from meshwright.backends.registry import backend_of
from meshwright.capture.capture import TracedStep
from meshwright.capture.captured import LOSS_SCALE
from meshwright.capture.trie import Traces
from meshwright.comm.checksums import checksum
from meshwright.comm.transport import Transport, digest
from meshwright.dynamic.randomness import rank_0s_host_generators
from meshwright.errors import BatchError, InputError, warn
from meshwright.ir.graph import Graph
from meshwright.ir.local_function import LOCAL_MAP
from meshwright.layout.mesh import Mesh
from meshwright.layout.random import draw_key
from meshwright.planner.plan import Plan
from meshwright.planner.resizing import KnownPlans
from meshwright.predict.hardware import Hardware
from meshwright.predict.memory import has_room
from meshwright.program.program import Port, Program
from meshwright.program.traffic import Traffic
from meshwright.runtime.background_compiler import BackgroundCompiler
from meshwright.runtime.cuda_graphs import GraphReplay
from meshwright.runtime.executor import Executor
from meshwright.runtime.inductor import Compiler, compile_ahead, is_worth_compiling
from meshwright.runtime.optimizer import Updater

_DEPARTURES_BEFORE_WARNING = 7
_PROGRAMS_THAT_WAIT = 3
"""The first Programs are compiled before they run, so a run of fixed shapes repeats to the bit."""
_NODES_KEPT = 500_000


def trace_together(
    spec: Specification, call: RunCall, mesh: Mesh, traces: Traces, transport: Transport
) -> tuple[RunCall, TracedStep]:
    """Trace the example on every rank. If one fails, all raise."""
    gather = Gatherer(call, mesh, transport, lambda: None)
    request: RunCall | Exception = call
    try:
        traced = trace_example(spec, replace(call, gather=gather), traces)
    except Exception as error:
        request = error
    gather.raise_if_settled()
    Agreement(request, Reading(""), "", None, transport).call()
    return traced


def prepare_together(
    spec: Specification,
    mesh: Mesh,
    step: TracedStep,
    rows: int,
    known: Plan | None,
    transport: Transport,
) -> Prepared:
    """All ranks get the same graph, in its stages and micro-batches."""
    captured = _graph_of_rank_0(step, transport)
    with transport.failing_together():
        return arranged(spec, mesh, captured, rows, known.parameters if known else {})


def plan_together(
    spec: Specification,
    mesh: Mesh,
    graph: Graph,
    known: Plan | None,
    transport: Transport,
    unstaged: Graph | None,
) -> Plan:
    with transport.failing_together():
        plan = None if transport.rank else plan_for(spec, mesh, graph, known, unstaged)
    return plan_of_rank_0(plan, transport)


def _graph_of_rank_0(step: TracedStep, transport: Transport) -> Graph:
    """The ranks' graphs may differ in the order of their work, and in nothing else."""
    captured = step.captured
    if transport.world_size == 1:
        return captured.graph
    parts = {name: Part.of(step.inputs[name]) for name in sorted(captured.outsiders)}
    outsiders = [checksum(part.local) for part in parts.values() if part.layout is None]
    if found := transport.disagreement((captured.likeness, outsiders)):
        first, rank, theirs = found
        raise (computes_otherwise if theirs[0][0] != first[0][0] else reads_otherwise)(rank)
    if transport.same_everywhere(digest(captured.identity)):
        return captured.graph
    if any(node.call.op == LOCAL_MAP for node in captured.graph.nodes):
        raise InputError(
            "the ranks do the model's work in different orders, and it has a local_map. Loop over "
            "`sorted(names)` and not over a set, or give every rank the same PYTHONHASHSEED."
        )
    return transport.broadcast_object(captured.graph)


@dataclass(eq=False)
class _Entry:
    """`generation` is the background compiler's when the code was chosen, or None before that."""

    number: int
    captured: Graph
    stages: int
    executor: Executor
    generation: int | None = None


class _LastCall(NamedTuple):
    """It keeps its `inputs`, since made-up ones may divide by zero or index out of range."""

    mode: Mode
    entry: _Entry
    inputs: list[Part]
    local_functions: list[Callable[..., Any]]
    is_last: bool


class StaticEngine(Engine):
    """`hardware` decides whether ZeRO stays unsharded, and how attention runs under `cp`."""

    def __init__(
        self, spec: Specification, plan: Plan, updater: Updater, hardware: Hardware, traces: Traces
    ) -> None:
        self._spec, self._plan, self._updater, self._hardware = spec, plan, updater, hardware
        self._traces = traces
        self._read: tuple[TracedStep, Any] | None = None
        self._last: _LastCall | None = None
        self._store, self._transport = updater.store, updater.store.transport
        compiles = spec.strategy.compile and self._transport.compiles
        self.compiler = Compiler(self._transport.device, compiles)
        self._background, self._plans = BackgroundCompiler(self._transport), KnownPlans()
        self._programs_that_wait = math.inf if spec.strategy.bitwise else _PROGRAMS_THAT_WAIT
        self._replay = GraphReplay(self._store)
        self.captures = self._departures = self._nodes = 0
        self._entries: dict[tuple[object, ...], _Entry] = {}
        self._latest: dict[Mode, _Entry] = {}

    def _plan_of(self, graph: Graph, unstaged: Graph | None) -> Plan:
        # A plan that is taken over depends on which shapes have come first.
        is_anew = self._spec.strategy.bitwise and self.captures
        if (plan := None if is_anew else self._plans.resized(graph)) is None:
            plan = plan_together(
                self._spec, self._plan.mesh, graph, self._plan, self._transport, unstaged
            )
            self._plans.add(graph, plan)
        return plan

    def _program(self, prepared: Prepared) -> Program:
        spec, transport, hardware = self._spec, self._transport, self._hardware
        buckets, lacks_room = self._store.buckets, False
        unsharded = may_stay_unsharded(spec.strategy, self._store.sharding, self._plan.mesh)
        plans = [self._plan_of(graph, prepared.unstaged.get(graph)) for graph in prepared.passes]
        with transport.failing_together():
            partitioner = partitioner_for(spec, prepared, plans, transport.device.type, hardware)
            program = partitioner.program(buckets, transport.rank, unsharded)
            if unsharded:
                setting = setting_of(spec, spec.strategy, hardware)
                lacks_room = not has_room(program, buckets, setting, hardware)
        if unsharded and transport.largest(lacks_room)[0]:
            return partitioner.program(buckets, transport.rank)
        return program

    def begin_with(self, call: RunCall, step: TracedStep, prepared: Prepared) -> None:
        """The example, which the run's Plan is for."""
        self._plans.add(prepared.graph, self._plan)
        self._install(call, step, prepared)
        if self._spec.strategy.bitwise:
            example = prepared.passes[-1], call.batch.rows, self.compiled()[1]
            found = what_decides_bits(self._spec, self._plan.mesh, *example, self._transport)
            self._updater.decide_bits = found

    def _install(self, call: RunCall, step: TracedStep, prepared: Prepared) -> None:
        executor = Executor(self._program(prepared), self._store, self.compiler)
        entry = _Entry(self.captures, prepared.captured, prepared.stages, executor)
        self._entries[_key(call, step)] = self._latest[call.mode] = entry
        self.captures += 1
        self._nodes += len(entry.captured.nodes)
        self._departures += step.departure is not None
        if step.departure is not None and self._departures == _DEPARTURES_BEFORE_WARNING:
            warn(
                f"the model has been captured {self.captures} times, last since it did something "
                f"new in {step.departure}. If a number changes there, change it less often, or "
                "compute with it as a tensor."
            )
        while self._nodes > _NODES_KEPT and len(self._entries) > _PROGRAMS_THAT_WAIT:
            if len(self._entries) == self.captures:
                warn(
                    f"the run has met {self.captures} shapes, and now forgets the longest unused. "
                    "Each new one costs a capture. Pad to fewer lengths, such as multiples of 64."
                )
            self._nodes -= len(self._entries.pop(next(iter(self._entries))).captured.nodes)

    def _entry(self, call: RunCall, step: TracedStep) -> _Entry:
        key, spec, plan = _key(call, step), self._spec, self._plan
        if key not in self._entries:
            with collector.paused():
                rows, transport = call.batch.rows, self._transport
                self._install(
                    call, step, prepare_together(spec, plan.mesh, step, rows, plan, transport)
                )
        self._entries[key] = self._entries.pop(key)  # the last used is the last to be dropped
        self._latest[call.mode] = self._entries[key]
        return self._entries[key]

    def _choose_code(self, entry: _Entry) -> None:
        program, compiler, background = entry.executor.program, self.compiler, self._background
        if compiler.compiles and entry.number >= self._programs_that_wait:
            if entry.generation != background.generation:
                blocks = sorted({"", *(node.origin.block for node in entry.captured.nodes)})
                routed = {e: compiler.function(e.graph) for e in program.computes() if e.graph.rows}
                entry.executor.functions = background.functions(program, blocks) | routed
        elif entry.generation is None:
            entry.executor.functions = compiler.functions(program)
            for graph in filter(is_worth_compiling, program.graphs() if compiler.compiles else ()):
                background.sample(graph)
            # On one stage of CPUs there is nothing to gain, and the walk takes time.
            is_worth_it = (
                backend_of(self._transport.device.type).is_asynchronous or entry.stages > 1
            )
            if compiler.compiles and is_worth_it:
                with self._transport.failing_together():
                    compile_ahead(program, compiler)
        entry.generation = background.generation

    def compiled(self, mode: Mode | None = None) -> tuple[Graph, Program]:
        entry = next(reversed(self._entries.values())) if mode is None else self._latest.get(mode)
        if entry is None:
            raise InputError(
                f"the run has no Program for {mode} mode yet. Call run.{mode}(), and then the run."
            )
        return entry.captured, entry.executor.program

    def traffic(self) -> Traffic:
        return Traffic.of(self.compiled()[1])

    @contextmanager
    def calling(self) -> Iterator[None]:
        draws = self._spec.draws_on_host
        try:
            with rank_0s_host_generators(self._transport) if draws else nullcontext():
                yield
        except BaseException:
            if self._read is not None:
                self._read[0].undo()
            raise
        finally:
            self._read = None

    def trace(self, call: RunCall) -> TracedStep:
        return trace_call(self._spec, call, self._traces)[0]

    def read(self, call: RunCall) -> Reading:
        trained, last = self._spec.trained(), self._last
        if self._spec.strategy.bitwise and call.mode == "train" and not call.turn.is_last:
            refuse_accumulation()
        step, nesting = self._read = trace_call(self._spec, call, self._traces)
        step, _ = self._read = call.turn.rewrite(step), nesting
        self._spec.refuse_unfrozen(self._spec.shapes.keys() - trained)
        captured, entry = step.captured, self._entries.get(_key(call, step))
        inputs = {name: step.inputs[name] for name in (*captured.outsiders, *captured.numbers)}
        if entry is None:
            return Reading(captured.likeness[0], inputs)
        repeats = last is not None and last.entry is entry and last.is_last == call.turn.is_last
        return Reading(entry.number, inputs, repeats)

    def repeat_last(self) -> None:
        assert self._last is not None
        self._traces.local_functions = self._last.local_functions
        turn = Turn(is_last=self._last.is_last)
        self._execute(self._last.mode, turn, self._last.entry, self._last.inputs)
        self._store.finish_sums()

    def _execute(
        self, mode: Mode, turn: Turn, entry: _Entry, parts: list[Part]
    ) -> tuple[list[Tensor], frozenset[str]]:
        program, transport = entry.executor.program, self._transport
        if mode == "train":
            self._store.begin_batch(turn.number == 0, turn.is_last)
        self._choose_code(entry)
        is_changing = self.compiler.compiles and self.captures > self._programs_that_wait
        end_call = self._background.begin_call() if is_changing else lambda: None
        inputs = local_inputs(program, parts, transport)
        if self._spec.strategy.cuda_graphs and mode == "train":
            is_whole_step = turn.number == 0 and turn.is_last
            version = entry.generation, self.compiler.kernel
            found = self._replay.run(entry.executor, inputs, version, is_whole_step)
        else:
            found = entry.executor.run(inputs)
        end_call()
        return found

    def run(self, call: RunCall, confirm: Callable[[], None]) -> Outcome:
        assert self._read is not None
        (step, nesting), updater = self._read, self._updater
        self.compiler.kernel = self._background.kernel = updater.kernel
        entry, parts = self._entry(call, step), call.parts()
        program, seed = entry.executor.program, updater.seed + call.sample

        def source(port: Port) -> Part:
            if port.kind == "random":
                key = draw_key(seed, updater.attempts, port.name)
                return Part.of(torch.tensor(key, device="cpu"))
            if port.name == LOSS_SCALE:
                scale = updater.loss_scale * call.turn.weight
                return Part.of(torch.tensor(scale, dtype=port.type.dtype, device="cpu"))
            is_given = port.kind in ("batch", "scalar") and port.name in parts
            return parts[port.name] if is_given else Part.of(step.inputs[port.name])

        inputs = list(map(source, given_ports(program)))
        self._last = None  # Its batch makes room for this one's activations.
        tensors, used = self._execute(call.mode, call.turn, entry, inputs)
        self._last = _LastCall(
            call.mode, entry, inputs, self._traces.local_functions, call.turn.is_last
        )
        outputs: dict[str, dict[str, Tensor]] = {"check": {}, "update": {}, "result": {}}
        try:
            confirm()
            if self._spec.strategy.bitwise and call.mode == "train":
                while not self._store.scale.holds(self._transport):
                    tensors, used = self._execute(call.mode, call.turn, entry, inputs)
            for port, tensor in zip(program.outputs, tensors):
                if port.kind == "check":
                    _check(tensor, port.name)
                # It may be a view of a weight or a buffer.
                outputs[port.kind][port.name] = tensor.clone()
        except Exception:
            self._store.finish_sums()
            raise
        step.deliver(outputs["update"])
        call.batch.write(outputs["update"])
        return Outcome(outputs["result"], nesting, used)


def _check(violations: Tensor, message: str) -> None:
    if backend_of(violations.device.type).is_asynchronous:
        assert_on_device(violations == 0, message)
    elif violations.item():
        raise BatchError(message)


def _key(call: RunCall, step: TracedStep) -> tuple[object, ...]:
    return call.batch.rows, step.captured.identity
