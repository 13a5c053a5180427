"""The Python that autograd calls, in a trace: hooks, custom `Function`s and checkpoints.

Each is a callback of the step. The trace says when autograd called it, and with what, so it runs
in every step although autograd does not.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from meshwright import _torch
from meshwright.capture.interpreter import Interpreter
from meshwright.capture.proxy import use_once
from meshwright.capture.trace import Aside, Callback, Ref, current_flags, with_flags
from meshwright.errors import CaptureError


class Requests(Protocol):
    """What these calls need of the tracer."""

    def call(self, func: Any, args: Sequence[Any]) -> Any: ...

    def callback(self, function: Callable[..., Any]) -> Callback: ...

    def aside(self, item: Any) -> Aside: ...


def hooked(tracer: Requests, owner: Any, method: str, hook: Callable[..., Any]) -> RemovableHandle:
    """`owner.method(hook)`, for a proxy or a node."""
    hooks: OrderedDict[int, Callable[..., Any]] = OrderedDict()
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook

    def unless_removed(*args: Any) -> Any:
        return hooks[handle.id](*args) if hooks else None

    tracer.call(Interpreter.ask, (owner, method, tracer.callback(unless_removed)))
    return handle


class GradFn:
    """A proxy's `grad_fn`. A module's backward hooks are registered on such nodes."""

    def __init__(self, tracer: Requests, name: str, ref: Ref) -> None:
        self.tracer, self._name, self.ref = tracer, name, ref

    def name(self) -> str:
        return self._name

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return hooked(self.tracer, self, "register_hook", hook)

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return hooked(self.tracer, self, "register_prehook", hook)

    @property
    def next_functions(self) -> Any:
        return self.tracer.call(Interpreter.ask, (self, "next_functions"))

    def refuse(self) -> NoReturn:
        raise CaptureError("it uses a `grad_fn` that it kept from an earlier call. Read it anew")


class _Context(torch.autograd.function.FunctionCtx):
    needs_input_grad: tuple[bool, ...] = ()
    saved_tensors: tuple[Any, ...] = ()
    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True


def apply(tracer: Requests, function: Any, *args: Any, **kwargs: Any) -> Any:
    """`function.apply(*args)`. Of its arguments, the trace has only the tensors."""
    ctx, given = _Context(), []
    positions = [index for index, item in enumerate(args) if isinstance(item, Tensor)]

    def forward(needs: tuple[bool, ...]) -> Any:
        wanted = dict(zip(positions, needs))
        ctx.needs_input_grad = tuple(wanted.get(index, False) for index in range(len(args)))
        if function.setup_context is torch.autograd.Function.setup_context:
            output = function.forward(ctx, *args, **kwargs)
        else:
            function.setup_context(ctx, args, output := function.forward(*args, **kwargs))
        given.append(output)
        outputs = output if isinstance(output, tuple) else (output,)
        tensors = [item if isinstance(item, Tensor) else None for item in outputs]
        marked = ctx.dirty_tensors, ctx.non_differentiable, ctx.materialize_grads
        return tensors, ctx.to_save, *marked

    def backward(saved: tuple[Any, ...], gradients: tuple[Any, ...]) -> Any:
        ctx.saved_tensors = saved
        has_backward = function.backward is not torch.autograd.Function.backward
        found = (function.backward if has_backward else function.vjp)(ctx, *gradients)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(args):
            raise RuntimeError(
                f"{function.__name__}.backward gives {len(found)} gradients for {len(args)} inputs"
            )
        return [found[index] for index in positions]

    callbacks = tracer.callback(forward), tracer.callback(backward)
    name = function.__name__
    tensors = tracer.call(Interpreter.apply, (name, *callbacks, *(args[i] for i in positions)))
    use_once(tensors)
    if not isinstance(output := given.pop(), tuple):
        return output if tensors[0] is None else tensors[0]
    return tuple(item if tensor is None else tensor for item, tensor in zip(output, tensors))


def checkpoint(
    tracer: Requests,
    function: Callable[..., Any],
    keeps_random_state: bool,
    context_fn: Callable[[], Any],
    _check: str,
    _debug: bool,
    early_stop: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Iterator[None]:
    """It pauses while `function` runs for the first time, as `_torch.begin_checkpoint` does."""
    if not torch.is_grad_enabled():
        yield
        return
    flags, random_state = current_flags(), torch.get_rng_state()
    # Selective checkpointing is a pair of dispatch modes, which belong where the operations are.
    pairs = [
        (nullcontext(), each)
        if isinstance(each, _torch.TorchDispatchMode)
        else (each, nullcontext())
        for each in context_fn()
    ]
    contexts: tuple[AbstractContextManager[Any], ...]
    contexts, modes = zip(*pairs)

    def recompute() -> None:
        with torch.random.fork_rng([], keeps_random_state), with_flags(flags), contexts[1]:
            if keeps_random_state:
                torch.set_rng_state(random_state)
            with suppress(_torch.StopRecomputation):
                function(*args, **kwargs)

    tracer.call(
        Interpreter.begin_checkpoint, (tracer.callback(recompute), early_stop, tracer.aside(modes))
    )
    try:
        with contexts[0]:
            yield
    finally:
        tracer.call(Interpreter.end_checkpoint, ())
