"""Dynamic mode, in which each call runs the model's own code eagerly, on distributed tensors."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.api.call import Mode, RunCall
from meshwright.api.dynamic_mode.boundaries import boundaries_of, holding_to
from meshwright.api.dynamic_mode.parameter_references import LentParameters, in_place_of
from meshwright.api.dynamic_mode.planning import stage_meshes
from meshwright.api.dynamic_mode.recompute import recomputing
from meshwright.api.dynamic_mode.side_effects import SideEffects, WatchingMode
from meshwright.api.dynamic_mode.weights import Weights, copies_of
from meshwright.api.engine import Engine, Outcome, Reading
from meshwright.api.specification import Specification
from meshwright.backends.async_copies import upload
from meshwright.backends.registry import backend_of
from meshwright.capture.capture import TracedStep
from meshwright.capture.transformers_experts import routing_experts
from meshwright.comm.transport import Transport
from meshwright.dynamic import lineage, lockstep, micro_batches
from meshwright.dynamic.micro_batches import MicroPipeline, MicroTransport
from meshwright.dynamic.micro_threads import DIFFERENT_PATHS, MicroThreads, timetable
from meshwright.dynamic.ops import recipes
from meshwright.dynamic.randomness import RandomKeys, rank_0s_host_generators
from meshwright.dynamic.scope import Scope, entered, settle_checks
from meshwright.dynamic.shards import Piece
from meshwright.dynamic.tensors import MeshTensor, copy_in, plain_copy, shards_of, wrap
from meshwright.dynamic.whole import job_mesh
from meshwright.errors import BatchError, InputError, UnsupportedError
from meshwright.introspection.original_tensors import Originals
from meshwright.introspection.python_state import PythonState, rewindable
from meshwright.ir.graph import Graph
from meshwright.layout.placement import REPLICATED, Layout, Shape, Split
from meshwright.planner.axis import DATA_AXES
from meshwright.planner.micro_batches import MicroBatches, warn_of_coupled_rows
from meshwright.planner.plan import Plan
from meshwright.program.program import Program
from meshwright.program.traffic import Traffic
from meshwright.runtime.optimizer import Updater
from meshwright.semi_auto.record_collectives import CollectiveLog, are_alike

_Left = Tensor | tuple[Piece, Shape]
"""A plain tensor, or this rank's piece of a distributed one."""


@dataclass
class _Pass:
    """What one micro-batch leaves behind. `parameters` are the ids of those it was lent.

    `written` are the plain tensors of the batch that it has changed in place.
    """

    checks: list[tuple[str, Tensor]] = field(default_factory=list)
    results: dict[str, _Left] = field(default_factory=dict)
    parameters: set[int] = field(default_factory=set)
    nesting: Any = None
    written: dict[str, _Left] = field(default_factory=dict)


class DynamicEngine(Engine):
    """For batches of up to `room` elements, ZeRO's shards stay whole between micro-batches."""

    def __init__(self, spec: Specification, plan: Plan, updater: Updater, room: int) -> None:
        self._room = room
        self._spec, self._mesh, self._updater = spec, plan.mesh, updater
        self._store, self._transport = updater.store, updater.store.transport
        self._boundaries = {} if spec.marks else boundaries_of(spec.model, plan)
        self._copies, self._stages = copies_of(spec.model, plan), stage_meshes(spec, plan)
        self._traffic, self._calls = Traffic(), Counter[str]()
        self._latest: dict[Mode, tuple[Traffic, bool]] = {}

    def traffic(self) -> Traffic:
        return self._traffic

    def compiled(self, mode: Mode | None = None) -> tuple[Graph, Program]:
        raise UnsupportedError('a dynamic run has no Program. Give mode="static" to see one.')

    def trace(self, call: RunCall) -> TracedStep:
        raise UnsupportedError(
            "dynamic mode has no graph of the loss, from which `accumulate` could tell how to "
            'weight the batches. Give it `weights`, or give `distribute` mode="static".'
        )

    def read(self, call: RunCall) -> Reading:
        return Reading(self._spec.setting())

    def run(self, call: RunCall, confirm: Callable[[], None]) -> Outcome:
        spec, transport, training = self._spec, self._transport, call.mode == "train"
        micro = MicroBatches.of(call.batch.rows, self._mesh, DATA_AXES, spec.strategy.micro_batches)
        rows, count = micro.rows, micro.count
        earlier, is_steady = self._latest.get(call.mode, (None, False))
        log = CollectiveLog(transport, self._mesh, spec.model, earlier if is_steady else None)
        self._originals = Originals(spec.model)
        # A hook must see the whole gradient, and not that of one stage's copy.
        copies = {n: c for n, c in self._copies.items() if not self._originals.has_hooks(n)}
        trained, unsharded = spec.trained() if training else (), call.batch.elements <= self._room
        recomputes = training and spec.strategy.recompute != "none"
        weights = Weights(
            self._store, spec.parameters, trained, log, copies, count, unsharded, recomputes
        )
        is_early = self._calls[call.mode] < lockstep.FIRST_STEPS
        with (
            lockstep.of(transport).step_of_a_run(is_early),
            torch.inference_mode(False),
            torch.random.fork_rng(devices=[]),
            rank_0s_host_generators(transport),
            log.recording() as self._traffic,
            self._lending(weights),
            routing_experts(spec.model.modules()),
            holding_to(spec.model, self._boundaries),
            self._snapshot(count > 1 or spec.strategy.recompute != "none") as state,
        ):
            inputs = self._inputs(call)
            if training:
                self._store.begin_batch(call.turn.number == 0, call.turn.is_last)
            if count == 1:
                passes = [self._pass(call, inputs, weights, transport, state)]
            else:
                passes = self._micro_batches(call, inputs, weights, log, rows, count, state)
            lockstep.of(transport).confirm()
            if training:
                weights.finish_gradients()
            self._check([check for done in passes for check in done.checks])
            if weights.unfrozen:
                self._store.finish_sums()
                spec.refuse_unfrozen(weights.unfrozen)
            for name in spec.buffers:
                if isinstance(buffer := spec.tensor(name), MeshTensor):
                    spec.put(name, self._whole([_left_of(buffer)]))
            # Metrics and outputs may have been listed from a set.
            results = dict.fromkeys(passes[0].results, torch.empty(0))
            for name in sorted(results):
                results[name] = self._whole([done.results[name] for done in passes])
            for name in passes[0].written:
                call.batch.write({name: self._whole([done.written[name] for done in passes])})
        if weights.writes.commit():
            self._updater.reload()
        self._calls[call.mode] += 1
        repeats = earlier is not None and are_alike(self._traffic, earlier)
        self._latest[call.mode] = self._traffic, repeats
        return Outcome(results, passes[0].nesting, frozenset(weights.used))

    def _snapshot(self, repeats: bool) -> AbstractContextManager[PythonState]:
        """Of the Python state. If some of the step's code `repeats`, it has to go back to that."""
        roots = self._spec.model, self._spec.loss_fn, self._spec.forward_fn
        return rewindable(*roots) if repeats else nullcontext(PythonState(*roots))

    @contextmanager
    def _lending(self, weights: Weights) -> Iterator[None]:
        try:
            self._updater.access.in_step = True
            yield
        finally:
            self._updater.access.in_step = False
            for name, parameter in self._spec.parameters.items():
                self._spec.put(name, parameter)
            weights.release()

    def _pass(
        self,
        call: RunCall,
        inputs: dict[str, Tensor],
        weights: Weights,
        transport: Transport,
        state: PythonState,
    ) -> _Pass:
        """The forward and backward pass of one micro-batch, or of the whole batch."""
        spec, training, device = self._spec, call.mode == "train", transport.device.type
        draws = RandomKeys(self._updater.seed + call.sample, spec.model)
        scope = Scope(draws, self._updater.kernel, is_of_a_run=True)
        if isinstance(transport, MicroTransport):
            scope.states.append(state)
        draws.begin(self._updater.attempts)
        plain = {name: part for name, part in call.batch.parts.items() if part.layout is None}
        writes = {name: _writes_to(inputs[name]) for name in plain}
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(training))
            stack.enter_context(torch.autocast(device, enabled=False))
            stack.enter_context(torch.jit.optimized_execution(False))
            stack.enter_context(entered(scope, transport))
            lent = stack.enter_context(weights.lent(transport))
            stack.enter_context(in_place_of(spec.parameters, lent, state))
            if training:
                stack.enter_context(recomputing(spec.model, spec.strategy, scope, device))
            stack.enter_context(WatchingMode(transport, scope.states))
            with LentParameters({id(spec.parameters[name]): lent[name] for name in lent}):
                results, nesting = spec.run(call, inputs, device)
            if training:
                self._hand_over_hooks(lent, weights)
                self._backward(results["loss"], call.turn.weight, transport)
                with _torch.without_function_modes():
                    self._originals.refuse_gradients()
            weights.writes.collect(lent, spec.tensor, transport)
            written = {
                name: inputs[name]
                for name, part in plain.items()
                if _writes_to(inputs[name]) != writes[name] and inputs[name].shape == part.shape
            }
            buffers = {name: spec.tensor(name) for name in spec.buffers}
            _announce_gathers(results | buffers | written)
            return _Pass(
                scope.checks,
                {name: _left_of(result) for name, result in results.items()},
                set(map(id, lent.values())),
                nesting,
                {name: _left_of(tensor) for name, tensor in written.items()},
            )

    def _hand_over_hooks(self, lent: Mapping[str, Tensor], weights: Weights) -> None:
        """After the forward pass, which may have added some."""
        with _torch.without_function_modes():
            if late := next(filter(self._originals.has_hooks, weights.copies), None):
                raise UnsupportedError(
                    f"the step puts a hook on {late}, of which several stages hold a copy. "
                    "Register the hook before the call."
                )
            self._originals.hand_hooks_to({n: p for n, p in lent.items() if p.requires_grad})

    def _backward(self, loss: Tensor, weight: float, transport: Transport) -> None:
        if not loss.requires_grad:
            raise InputError(
                "the loss does not depend on any parameter that the optimizer trains. "
                "Look for detach(), no_grad() and requires_grad=False."
            )
        if isinstance(transport, MicroTransport):
            transport.wait_for_backward()
        with self._spec.in_backward(transport.device.type):
            loss.backward(torch.full_like(loss, self._updater.loss_scale * weight))

    def _micro_batches(
        self,
        call: RunCall,
        inputs: dict[str, Tensor],
        weights: Weights,
        log: CollectiveLog,
        rows: Split,
        count: int,
        state: PythonState,
    ) -> list[_Pass]:
        """Each starts from `state`. What the first one changes in it is kept."""
        threads = MicroThreads(count, timetable(self._spec.strategy, len(self._stages)))
        pipeline, device = (
            MicroPipeline(self._transport, threads, self._stages),
            self._transport.device,
        )
        adopt_stream = backend_of(device.type).stream_of_this_thread(device)
        adopt_modes = _torch.modes_of_this_thread()
        effects, passes = SideEffects(state, self._transport), dict[int, _Pass]()

        def work(index: int) -> None:
            transport = MicroTransport(pipeline, index)
            log.follow_this_thread()
            torch.init_num_threads()
            adopt_stream()
            # Autograd's one thread for a GPU could not wait between stages for each micro-batch.
            with (
                adopt_modes(),
                torch.autograd.set_multithreading_enabled(False),
                transport.in_this_thread(),
            ):
                own = {
                    name: _share_of(tensor, rows if _has_rows(call, name) else None, transport)
                    for name, tensor in inputs.items()
                }
                effects.begin(transport)
                passes[index] = self._pass(call, own, weights, transport, state)
                effects.end(transport, passes[index].parameters)

        try:
            with pipeline.flowing():
                threads.run(work, effects.turn_of)
        finally:
            effects.keep_first()
        differ = len(set(pipeline.paths)) > 1 or not effects.are_alike()
        passes[0].checks.append((DIFFERENT_PATHS, torch.tensor(differ)))
        if not differ:
            effects.join()
        if pipeline.meetings:
            instead = "They wait for each other there and run as one instead"
            warn_of_coupled_rows(f"the code {pipeline.meetings[0]}", instead)
        return [passes[index] for index in range(count)]

    def _inputs(self, call: RunCall) -> dict[str, Tensor]:
        """Tensors with a row for each sample are split on the data axes. The others stay plain."""
        transport, inputs = self._transport, {}
        by_rows = tuple(0 if name in DATA_AXES else REPLICATED for name in self._mesh.names)
        for name, part in call.parts().items():
            layout = part.mark
            if layout is None and _has_rows(call, name):
                layout = Layout.chunked(self._mesh, part.shape, by_rows)
            if layout is None:
                inputs[name] = upload(part.local, transport.device).clone()
            else:
                local = part.in_layout(layout, transport).clone()
                with lineage.making(name, (), transport):
                    inputs[name] = wrap(local, part.shape, layout, transport)
        return inputs

    def _whole(self, parts: Sequence[_Left]) -> Tensor:
        """A plain tensor in memory of its own, from what each micro-batch has of it."""
        if isinstance(parts[0], Tensor):
            return parts[0].clone()
        (local, layout), shape = parts[0]
        if micro_batches.has_axis(layout.mesh):
            locals_ = [part[0].local for part in parts if not isinstance(part, Tensor)]
            local = micro_batches.joined(locals_, shape, layout, self._transport.rank)
            layout = micro_batches.real_layout(layout)
        return plain_copy(wrap(local, shape, layout, self._transport)).clone()

    def _check(self, checks: Sequence[tuple[str, Tensor]]) -> None:
        try:
            settle_checks(checks, self._transport)
        except BatchError:
            self._store.finish_sums()
            raise


def _has_rows(call: RunCall, name: str) -> bool:
    return name in call.batch.parts and call.batch.has_rows(name)


def _share_of(tensor: Tensor, rows: Split | None, transport: MicroTransport) -> Tensor:
    """A micro-batch's own copy of an input, or of its rows."""
    if not isinstance(tensor, MeshTensor):
        return tensor.clone()
    local, layout = shards_of(tensor).piece
    whole = wrap(local, tuple(tensor.shape), transport.lift(layout), transport)
    shards_of(whole).lineage = shards_of(tensor).lineage
    own = copy_in(whole, transport.lift(layout, rows or REPLICATED), transport)
    recipes.note_input(own, whole)
    return own


def _writes_to(tensor: Tensor) -> int:
    is_distributed = isinstance(tensor, MeshTensor)
    return shards_of(tensor).changes if is_distributed else _torch.write_count(tensor)


def _announce_gathers(tensors: Mapping[str, Tensor]) -> None:
    """They come after the ranks' last comparison, and must join pieces of the same tensors."""
    for _, tensor in sorted(tensors.items()):
        if isinstance(tensor, MeshTensor):
            layout = shards_of(tensor).layout
            shards_of(tensor).meet(layout, Layout.replicated(job_mesh(shards_of(tensor).transport)))


def _left_of(tensor: Tensor) -> _Left:
    if isinstance(tensor, MeshTensor):
        return shards_of(tensor).piece, shards_of(tensor).shape
    return tensor.detach()
