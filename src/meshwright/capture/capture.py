"""Running one step of a model's Python on tensors with no numbers, to find the Graph of that step.

tracer        turns each torch call into a request
trie          answers a request that an earlier step has made too
interpreter   runs a new request on fake tensors, with autograd
recording/    writes the ATen operations below autograd down as nodes
"""

import gc
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright import _torch, collector
from meshwright.capture.captured import Captured
from meshwright.capture.interpreter import Interpreter, Subject
from meshwright.capture.proxy import Proxy, clear_caches_of_proxies
from meshwright.capture.trace import Meta, Ref, current_flags, frozen, ref
from meshwright.capture.tracer import Tracer
from meshwright.capture.transformers_experts import routing_experts
from meshwright.capture.trie import Traces
from meshwright.errors import CaptureError, InputError
from meshwright.introspection.callsite import is_users_frame
from meshwright.introspection.original_tensors import Originals, storage_of
from meshwright.introspection.python_state import leaving_no_trace
from meshwright.introspection.structure import Structure
from meshwright.introspection.tensor_swap import Slot, tensor_slots
from meshwright.ir.graph import Graph
from meshwright.ir.node import Origin

Run = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
_Attributes = tuple[nn.Module, dict[str, Any], dict[str, Any]]
"""A module, with copies of its attributes and of its buffers."""


@dataclass(frozen=True, eq=False)
class TracedStep:
    """A step whose Python has run, and whose numbers are still to be computed.

    Attributes:
        inputs: The tensors for the graph's buffers, constants and numbers, as the step found them.
        departure: Where it did what no earlier step with such inputs had done, if it did.
    """

    captured: Captured
    inputs: Mapping[str, Tensor]
    departure: Origin | None
    _kept: Mapping[Ref, Proxy]
    _modules: Sequence[_Attributes]

    @property
    def graph(self) -> Graph:
        """With this step's constants."""
        return replace(self.captured.graph, constants=self.inputs)

    def deliver(self, updates: Mapping[str, Tensor]) -> None:
        """Give their numbers to the tensors that the Python has changed, or has kept."""
        for name in self.captured.written:
            self.inputs[name].detach().copy_(updates[name])
        for reference, name in self.captured.kept.items():
            history = reference in self.captured.with_history
            self._kept[reference].become(updates[name], history)

    def undo(self) -> None:
        """For a step that has failed."""
        _drop_proxies(self._modules)
        self.clear_caches()

    def clear_caches(self) -> None:
        """For a step that is not going to be computed."""
        if self._kept:
            clear_caches_of_proxies()


def trace_step(
    traces: Traces,
    structure: Structure,
    slots: Mapping[str, Sequence[Slot]],
    subject: Subject,
    run: Run,
    around_backward: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> TracedStep:
    """Run `run(arguments)`, which calls the model and names its results, and the backward pass.

    That starts from the result "loss". `slots` say where the model has its tensors. Nothing is
    recorded as long as the step does what one of `traces` did.
    """
    originals = structure.originals
    state = {name: slots[name][0].tensor for name in subject.state}
    tracer = Tracer(traces, structure, subject, list(state.values()))
    modules = [(m, vars(m).copy(), m._buffers.copy()) for m in structure.modules]
    try:
        with (
            _explaining_failures(),
            collector.paused(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.set_grad_enabled(subject.backward),
            routing_experts(structure.modules),
            tracer.tracing(),
        ):
            with _standing_in(tracer, subject, state, slots) as held:
                results = _passes(tracer, subject, run, around_backward, originals, held)
                replaced = tracer.frozen(_replaced(held, slots))
            held.clear()
            captured, kept = _finish(tracer, results, replaced)
        with _explaining_failures():
            inputs = _inputs(tracer, captured)
            inputs |= {n: t for n, t in state.items() if subject.state[n].kind == "buffer"}
            if tracer.cursor.has_recorded:
                originals.refuse_aliases_in(captured.graph, inputs)
            _refuse_shared_writes(captured, inputs)
    except BaseException:
        if tracer.let_go():
            clear_caches_of_proxies()
        _drop_proxies(modules)
        raise
    tracer.cursor.keep()
    tracer.asides.clear()
    return TracedStep(captured, inputs, tracer.cursor.departure, kept, modules)


def capture(model: nn.Module, subject: Subject, run: Run) -> Graph:
    """The graph of one step. The model is left as it was."""
    with leaving_no_trace(model):
        step = trace_step(Traces(), Structure(model), tensor_slots(model), subject, run)
    step.clear_caches()
    return step.graph


@contextmanager
def _standing_in(
    tracer: Tracer,
    subject: Subject,
    state: Mapping[str, Tensor],
    slots: Mapping[str, Sequence[Slot]],
) -> Iterator[dict[str, Tensor]]:
    """Gives what the model holds. A marked tensor gives way to a proxy, which has no mark."""
    held, swapped = dict(state), []
    for index, (name, (_, type, *_)) in enumerate(subject.state.items()):
        if hasattr(state[name].__class__, "placements"):
            with _torch.on_plain_tensors():
                meta = Meta.of(ref(index), torch.empty(type.shape, dtype=type.dtype, device="meta"))
            held[name] = tracer.stand_in(meta)
            vars(held[name])["_is_param"] = isinstance(state[name], nn.Parameter)
            swapped += [(slot, name) for slot in slots[name]]
    for slot, name in swapped:
        slot.put(held[name])
    try:
        yield held
    finally:
        for slot, name in swapped:
            if slot.tensor is held[name]:
                slot.put(state[name])


def _passes(
    tracer: Tracer,
    subject: Subject,
    run: Run,
    around_backward: Callable[[], AbstractContextManager[None]],
    originals: Originals,
    held: Mapping[str, Tensor],
) -> dict[str, Ref]:
    results = run(dict(zip(subject.arguments, tracer.call(Interpreter.arguments, ()))))
    tracer.refuse_optimised_scripts()
    if subject.backward:
        trained = {name for name, spec in subject.state.items() if spec.trained}
        with _torch.without_function_modes():
            hooks = [(held[name], tracer.callback(hook)) for name, hook in originals.hooks(trained)]
        with around_backward():
            tracer.call(Interpreter.backward, ([results["loss"], *results.values()], hooks))
    return tracer.frozen(dict(results))


def _replaced(held: Mapping[str, Tensor], slots: Mapping[str, Sequence[Slot]]) -> dict[str, Any]:
    """The tensors that the step has computed, and put in the place of the model's own."""
    now = {name: slots[name][0].tensor for name in held}
    return {name: t for name, t in now.items() if t is not held[name] and isinstance(t, Proxy)}


def _finish(
    tracer: Tracer, results: Mapping[str, Ref], replaced: Mapping[str, Ref]
) -> tuple[Captured, dict[Ref, Proxy]]:
    """Whether garbage has been collected must not decide what the graph computes."""
    alive, end = tracer.let_go(), tracer.cursor.at
    args = results, replaced, [reference for reference in alive if reference not in end.garbage]
    request = Interpreter.finish, current_flags(), frozen(args, lambda leaf: leaf), None
    if alive and request not in end.following:
        gc.collect(0)  # The collector has been paused, so this finds the step's own cycles.
        if any(weak() is not None for weak in alive.values()):
            gc.collect()
        dead = {reference for reference, weak in alive.items() if weak() is None}
        end.garbage = end.garbage.difference(alive) | dead
        args = results, replaced, [reference for reference in alive if reference not in end.garbage]
    kept = {reference: proxy for reference, weak in alive.items() if (proxy := weak()) is not None}
    captured = tracer.call(Interpreter.finish, args)
    for reference, fate in captured.lost.items():
        kept[reference]._fate = fate
    return captured, kept


def _inputs(tracer: Tracer, captured: Captured) -> dict[str, Tensor]:
    numbers = tracer.cursor.varying_numbers()
    return {
        **captured.graph.constants,
        **{name: tracer.asides[aside.index] for name, aside in captured.outsiders.items()},
        **{name: torch.from_numpy(np.array(numbers[n])) for name, n in captured.numbers.items()},
    }


def _refuse_shared_writes(captured: Captured, inputs: Mapping[str, Tensor]) -> None:
    """To the graph, two tensors from outside the model are unrelated."""
    if written := captured.written.intersection(captured.outsiders):
        owners = Counter(map(storage_of, inputs.values()))
        if any(owners[storage_of(inputs[name])] > 1 for name in written):
            raise CaptureError(
                "it changes a tensor from outside the model, and reads another that shares its "
                "memory. Take both views from one tensor, inside the step"
            )


def _drop_proxies(modules: Sequence[_Attributes]) -> None:
    """A module that holds a tensor which will get no numbers goes back to what it was."""
    for module, *contents in modules:
        tables = vars(module), module._buffers
        if any(isinstance(leaf, Proxy) for leaf in _torch.tree_leaves(tables)):
            for table, content in zip(tables, contents):
                table.clear()
                table.update(content)


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) and not isinstance(error, CaptureError):
            raise
        frames = [
            each for each in traceback.walk_tb(error.__traceback__) if is_users_frame(each[0])
        ]
        where = ""
        for last in traceback.StackSummary.extract(frames[-1:]):
            where = f"\n  at {last.filename}:{last.lineno}: {last.line}"
        cause = str(error)
        if not isinstance(error, CaptureError):
            cause = (
                f"it raises {type(error).__name__}: {cause.strip().rstrip('.')}. Check that it "
                'runs on one device with this batch. If it does, use mode="dynamic"'
            )
        raise CaptureError(f"cannot capture the model: {cause}.{where}") from error
