"""Carrying out a trace's requests on fake tensors, with autograd, and so recording a Graph.

The interpreter has a thread of its own. So it can begin in the middle of a step, when the Python
leaves the known traces: it is sent the requests so far, and the Python goes on where it was. And
it can wait inside autograd's engine while the Python runs a hook or a custom `backward`.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright import _torch, threads
from meshwright.capture.captured import LOSS_SCALE, Captured, TensorSpec, finished
from meshwright.capture.recording.functions import Functions
from meshwright.capture.recording.recorder import Recorder
from meshwright.capture.scalars import FORMS, Number, with_tensors
from meshwright.capture.trace import (
    COMPUTE,
    DRAW_NUMBER,
    Aside,
    Callback,
    Event,
    Invoke,
    Meta,
    NewNode,
    NumberSlot,
    Raise,
    Read,
    Ref,
    Reshaped,
    frozen,
    ref,
    thawed,
    with_flags,
)
from meshwright.errors import CaptureError
from meshwright.introspection.origins import Origins
from meshwright.ir.call import TensorType
from meshwright.ir.graph import Graph, Output
from meshwright.ir.node import Value

KEPT_BYTES = 64 << 20
"""How much of the tensors that the Python keeps after a step is computed for it, on every rank."""
NUMBER_READS = frozenset(
    {
        *(getattr(Tensor, name) for name in ("item", "tolist", "numpy", "__format__")),
        *(getattr(Tensor, f"__{name}__") for name in ("bool", "int", "float", "index", "array")),
    }
)
"""These give the Python a tensor's numbers. The trace branches only if it then acts otherwise."""


@dataclass(frozen=True)
class Subject:
    """What is captured. The step's first tensors are those of `state`, in that order.

    Attributes:
        around_call: Entered around each call of a torch function.
        on_start: Gets the recorder before it records anything.
        numbers_of: Gives an argument's real tensor, whole, if the step's Python asks for it.
    """

    state: Mapping[str, TensorSpec]
    arguments: Mapping[str, TensorSpec]
    backward: bool
    around_call: Callable[[], AbstractContextManager[None]] = nullcontext
    on_start: Callable[[Recorder], None] | None = None
    numbers_of: Callable[[str], Tensor] | None = None


class _Closed(BaseException):
    """Unwinds the interpreter's thread, through autograd's engine too."""


class Interpreter:
    """`asides` is the step's own list, which grows. `state_ids` are those of the real tensors."""

    def __init__(self, subject: Subject, asides: Sequence[Any], state_ids: frozenset[int]) -> None:
        self._subject, self._asides = subject, asides
        self._origins = Origins()
        self._recorder = Recorder(
            self._origins, partial(self._invoke, DRAW_NUMBER), partial(self._invoke, COMPUTE)
        )
        self._recorder.state_ids = state_ids
        self._functions = Functions(self._recorder)
        self._objects: list[Any] = []
        self._known: dict[int, Meta | NewNode] = {}
        self._inputs: dict[str, tuple[Tensor, Value]] = {}
        self._outsiders: dict[str, Aside] = {}
        self._with_history: list[Tensor] = []
        self._gradients: list[Output] = []
        self._checkpoints: list[Generator[None, None, None]] = []
        self._numbers = 0
        self._requests: SimpleQueue[Event | None] = SimpleQueue()
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._join = threads.start(self._main)

    def answer(self, events: Sequence[Event]) -> Any:
        """Carry out the requests. Gives the reply to the last."""
        for event in events:
            self._requests.put(event)
        return [self._replies.get() for _ in events][-1]

    def close(self) -> None:
        self._requests.put(None)
        self._join()
        # Autograd's nodes refer back to this, in a cycle that Python's collector cannot see.
        for tensors in self._objects, self._inputs, self._with_history:
            tensors.clear()
        self._functions.sinks.forget_tensors()

    def _main(self) -> None:
        torch.set_autocast_cache_enabled(False)
        try:
            with _torch.quiet_fake_tensors(), _torch.replaying_views(), self._recorder.recording():
                if self._subject.on_start is not None:
                    self._subject.on_start(self._recorder)
                for name, spec in self._subject.state.items():
                    fake = self._input(name, spec)
                    if spec.kind == "parameter":
                        fake._is_param = True
                    self._entered(fake.requires_grad_(self._subject.backward and spec.trained))
                try:
                    self._serve()
                finally:
                    while self._checkpoints:
                        with suppress(Exception):
                            self._checkpoints.pop().close()
        except _Closed:
            pass
        except BaseException as error:
            while self._requests.get() is not None:
                self._replies.put(Raise(error))

    def _serve(self) -> Any:
        """Until the Python gives a callback's result."""
        while (event := self._requests.get()) is not None:
            func, _, args, _ = event.request
            if func is None:
                return thawed(args, self._thaw)[0]
            self._origins.call = event.origin
            try:
                reply = self._carry_out(event)
            except Exception as error:
                reply = Raise(error)
            self._replies.put(reply)
        self._requests.put(None)
        raise _Closed

    def _invoke(self, index: int, *args: Any) -> Any:
        origin = self._origins.call
        self._replies.put(Invoke(index, frozen(args, self._freeze), torch.is_grad_enabled()))
        try:
            return self._serve()
        finally:
            self._origins.call = origin

    def _carry_out(self, event: Event) -> Any:
        func, flags, *_ = event.request
        values = iter(enumerate(event.numbers))

        def thaw(item: Any) -> Any:
            if not isinstance(item, NumberSlot):
                return self._thaw(item)
            index, value = next(values)
            value = item.value_of(value)
            return self._number(value, index in event.varying) if event.varying else value

        self._origins.update()
        args, kwargs = event.arguments(thaw)
        if func in _OWN:
            with with_flags(flags):
                return frozen(func(self, *args), self._freeze)
        query = self._recorder.query(args[0]) if func in NUMBER_READS else None
        if query and (query.inputs or func in (Tensor.numpy, Tensor.__array__)):
            return Read(query)
        call = partial(FORMS[func].call if func in FORMS else with_tensors, func, args, kwargs)
        is_autograd = func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
        with (
            nullcontext() if is_autograd else self._functions,
            nullcontext() if is_autograd else self._subject.around_call(),
            with_flags(flags),
        ):
            result = call() if event.varying else func(*args, **kwargs)
        reply = frozen(result, self._freeze)
        changes = tuple(filter(None, map(self._reshaped, (*args[:1], kwargs.get("out")))))
        return Reshaped(reply, changes) if changes else reply

    def _thaw(self, item: Any) -> Any:
        if isinstance(item, Ref):
            return self._objects[item.index]
        return partial(self._invoke, item.index) if isinstance(item, Callback) else item

    def _freeze(self, item: Any) -> Any:
        if id(item) in self._known:
            return self._known[id(item)].ref
        is_node = callable(getattr(item, "register_prehook", None))
        return self._entered(item) if is_node or isinstance(item, Tensor) else item

    def _entered(self, item: Any) -> Meta | NewNode:
        new = ref(len(self._objects))
        reply = Meta.of(new, item) if isinstance(item, Tensor) else NewNode(new, item.name())
        self._known[id(item)] = reply
        self._objects.append(item)
        return reply

    def _reshaped(self, item: Any) -> Meta | None:
        before = self._known.get(id(item))
        if not isinstance(before, Meta) or (now := Meta.of(before.ref, item)) == before:
            return None
        self._known[id(item)] = now
        return now

    def _input(self, name: str, spec: TensorSpec) -> Tensor:
        if spec.ones:
            return torch.ones(spec.type.shape, dtype=spec.type.dtype, device="cpu")
        fake = self._recorder.blank(spec.type)
        value = self._recorder.tape.add_input(spec.kind, name, fake, spec.rows, spec.mark)
        self._inputs[name] = fake, value
        if self._subject.numbers_of and spec.kind != "parameter" and name != LOSS_SCALE:
            self._recorder.on_the_host.add(value)
        return fake

    def _number(self, value: Any, varies: bool) -> Number:
        with _torch.outside_dispatch_modes():
            real = torch.from_numpy(np.array(value))
        if not varies:
            return Number(value, torch.tensor(value, dtype=real.dtype), False)
        self._numbers += 1
        spec = TensorSpec("scalar", TensorType.of(real))
        return Number(value, self._input(f"number {self._numbers - 1}", spec), True)

    # The requests that are not calls of torch's functions.

    def arguments(self) -> list[Tensor]:
        return [self._input(name, spec) for name, spec in self._subject.arguments.items()]

    def outsider(self, aside: Aside, shape: Any, dtype: Any, trained: bool, old: bool) -> Tensor:
        """A real tensor from outside the model. An `old` one leads back to parameters."""
        name = f"outsider {aside.index}"
        self._outsiders[name] = aside
        fake = self._input(name, TensorSpec("constant", TensorType(tuple(shape), dtype)))
        self._recorder.constants[name] = real = self._asides[aside.index]
        if isinstance(real, torch.nn.Parameter):  # another model is too much work for the host
            self._recorder.on_the_host.discard(self._inputs[name][1])
        if not (trained or old):
            return fake
        self._with_history += [fake] * old
        with torch.enable_grad():  # Unlike a leaf, it may be changed in place.
            return fake.requires_grad_().clone() if old else fake.requires_grad_()

    def ask(self, item: Any, name: str, *args: Any) -> Any:
        """An attribute of an autograd node, or what its method of that name gives."""
        found = getattr(item, name)
        return None if args and found(*args) else found

    def apply(self, name: str, forward: Any, backward: Any, *tensors: Tensor) -> Any:
        return _custom(name).apply(forward, backward, *tensors)

    def begin_checkpoint(self, recompute: Any, early_stop: bool, modes: Aside) -> None:
        def contexts() -> Any:
            return self._asides[modes.index]

        generator = _torch.begin_checkpoint(
            recompute, False, contexts, "default", False, early_stop
        )
        next(generator)
        self._checkpoints.append(generator)

    def end_checkpoint(self) -> None:
        next(self._checkpoints.pop(), None)

    def backward(self, results: Sequence[Tensor], hooks: Sequence[tuple[Tensor, Any]]) -> None:
        """By `backward` and not `grad`, since a recomputing layer may call `backward` in its own.

        The loss is the first result.
        """
        loss, state = results[0], self._subject.state
        trained = {name: self._inputs[name][0] for name, spec in state.items() if spec.trained}
        trained = {name: fake for name, fake in trained.items() if fake.requires_grad}
        for tensor in (*results, *(fake for fake, _ in self._inputs.values())):
            self._recorder.value_of(tensor)  # A view that is read late belongs to the forward pass.
        for tensor, hook in hooks:
            if tensor.requires_grad:
                tensor.register_hook(hook)
        self._functions.sinks.refuse_late_hooks()
        self._origins.in_backward = True
        if loss.requires_grad and trained:
            scale = self._input(LOSS_SCALE, TensorSpec("scalar", TensorType((), loss.dtype)))
            torch.autograd.backward([loss], [scale])
        gradients = {name: fake.grad for name, fake in trained.items() if fake.grad is not None}
        if any(fake.grad is not None for fake in self._with_history):
            raise CaptureError(
                "it reaches the parameters through a tensor that it kept from before the call, so "
                "that part of the gradient would be lost. Read the parameter from its module, in "
                "`forward`, and `detach()` what is kept"
            )
        if not gradients:
            raise CaptureError(
                "the loss does not depend on any parameter that the optimizer trains. "
                "Look for detach(), no_grad() and requires_grad=False"
            )
        value_of = self._recorder.value_of
        self._gradients = [Output("gradient", name, value_of(g)) for name, g in gradients.items()]

    def finish(
        self, results: Mapping[str, Tensor], replaced: Mapping[str, Tensor], kept: Sequence[Tensor]
    ) -> Captured:
        """`replaced` has the buffers' new tensors, and `kept` all that the Python still holds."""
        recorder, tape = self._recorder, self._recorder.tape
        outputs = [Output("result", name, recorder.value_of(t)) for name, t in results.items()]
        for name, (fake, start) in self._inputs.items():
            spec = self._subject.state.get(name)
            end = recorder.value_of(replaced.get(name, fake))
            is_changed = end is not start or name in replaced
            if not is_changed or (spec is None and name not in self._outsiders):
                continue
            if spec is not None and spec.kind == "parameter":
                raise CaptureError(
                    f"it changes the parameter {name} in `forward`. Do that between calls, or "
                    "register it as a buffer"
                )
            if end.type != start.type and name not in replaced:
                raise CaptureError(
                    f"it changes the shape or type of {name if spec else 'a tensor'} in place. "
                    "Assign a new tensor instead"
                )
            outputs.append(Output("update", name, end))
        names = {self._known[id(fake)].ref: name for name, fake in replaced.items()}
        lost: dict[Ref, str] = {}
        for fake, fate in self._fates([t for t in kept if self._known[id(t)].ref not in names]):
            reference = self._known[id(fake)].ref
            if fate:
                lost[reference] = fate
            else:
                names[reference] = f"kept {reference.index}"
                outputs.append(Output("update", names[reference], recorder.value_of(fake)))
        with_history = frozenset(r for r in names if self._objects[r.index].requires_grad)
        written = {o.name for o in outputs if o.kind == "update"} - {*names.values(), *replaced}
        for name, (fake, start) in self._inputs.items():
            spec, end = self._subject.arguments.get(name), recorder.value_of(fake)
            if spec and spec.is_callers and end is not start and end.type == start.type:
                outputs.append(Output("update", name, end))
        outputs += (*self._gradients, *recorder.checks)
        constants = {n: t for n, t in recorder.constants.items() if n not in self._outsiders}
        graph = Graph(tuple(tape.inputs), (), tuple(outputs), constants).rebuilt(tape.nodes)
        with _torch.outside_dispatch_modes():
            return finished(graph, self._outsiders, written, names, with_history, lost)

    def _fates(self, kept: Sequence[Tensor]) -> list[tuple[Tensor, str]]:
        """For each tensor, why it is not computed, or "". Those of one size share a fate."""
        recorder, found = self._recorder, []
        lasting = [self._inputs[name][0] for name in (*self._subject.state, *self._outsiders)]
        values = {id(fake): recorder.value_of(fake) for fake in kept}
        sizes = [v.type.bytes for v in values.values() if not recorder.known.has(v)]
        for fake in kept:
            value, fate = values[id(fake)], ""
            if recorder.tape.shares_memory(fake, lasting):
                fate = (
                    "in which it was a view of a tensor that lasts, such as a parameter, and it "
                    "would not follow that. Keep a `clone()`, or take the view anew"
                )
            elif (
                not recorder.known.has(value)
                and sum(size for size in sizes if size <= value.type.bytes) > KEPT_BYTES
            ):
                fate = (
                    f"that kept over {KEPT_BYTES >> 20} MiB. Give it as an entry of what loss_fn "
                    "returns, or keep it in a buffer of the model"
                )
            found.append((fake, fate))
        return found


_OWN = frozenset(
    {
        Interpreter.arguments,
        Interpreter.outsider,
        Interpreter.ask,
        Interpreter.apply,
        Interpreter.begin_checkpoint,
        Interpreter.end_checkpoint,
        Interpreter.backward,
        Interpreter.finish,
    }
)


class _Custom(torch.autograd.Function):
    """The place of a user's `Function` in autograd's graph. Its code runs with the rest."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *tensors: Tensor) -> Any:
        outputs, saved, dirty, constant, materialize = forward(ctx.needs_input_grad[2:])
        ctx.backward_callback = backward
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(*dirty)
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(materialize)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *ctx.backward_callback(ctx.saved_tensors, gradients)


@cache
def _custom(name: str) -> Any:
    """Torch finds the nodes of a module's backward hooks by their name."""
    return type(name, (_Custom,), {})
