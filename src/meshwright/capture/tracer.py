"""The torch function mode that turns each torch call of a step into a request of its trace."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from meshwright import _torch
from meshwright.capture import autograd_calls
from meshwright.capture.interpreter import NUMBER_READS, Interpreter, Subject
from meshwright.capture.proxy import Proxy, had_history, use_once
from meshwright.capture.recording.host_values import computed
from meshwright.capture.scalars import FORMS
from meshwright.capture.trace import (
    PLAIN,
    Aside,
    Callback,
    Invoke,
    Meta,
    NewNode,
    NumberSlot,
    Raise,
    Read,
    Ref,
    Reshaped,
    current_flags,
    frozen,
    ref,
    thawed,
)
from meshwright.capture.trie import Cursor, Traces
from meshwright.errors import CaptureError
from meshwright.introspection.structure import Structure
from meshwright.ir.graph import Graph, Input
from meshwright.ir.node import Origin, Value

_active = threading.local()
_SLOTS = {float: NumberSlot("float"), int: NumberSlot("int")}
_NO_TENSORS = (torch.device, _torch.set_grad_enabled, *_torch.profiler_operations())
_READS = NUMBER_READS | {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "__len__")),
}
"""These read a tensor from outside the model itself, as long as the step has not computed on it."""
_REQUIRES_GRAD: Any = Tensor.requires_grad


def active_tracer() -> "Tracer | None":
    """The tracer of the step that this thread is in, if any."""
    return getattr(_active, "tracer", None)


class _NotOurs(Exception):
    """A call has an argument that must see the call first."""


class Tracer(TorchFunctionMode):
    """`state` has the model's real tensors, as `subject.state` lists them."""

    def __init__(
        self, traces: Traces, structure: Structure, subject: Subject, state: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self._traces, self._structure = traces, structure
        self._proxies = traces.proxies
        self._objects: list[Any] = list(state)
        self._refs = {id(tensor): ref(index) for index, tensor in enumerate(state)}
        self._state_ids = frozenset(self._refs)
        self.asides: list[Any] = []
        self.detached: list[Tensor] = []
        self._callbacks: list[Callable[..., Any]] = [self._draw_number, self._compute]
        self._subject, self._state = subject, dict(zip(subject.state, state))
        self._computed: dict[Value, Tensor] = {}
        self._tokens: dict[int, int] = {}
        self._raised: list[BaseException] = []
        self._inside: str | None = None
        self._depth = 0
        traces.local_functions = []
        inputs = tuple(subject.state.items()), tuple(subject.arguments.items()), subject.backward
        interpreter = partial(Interpreter, subject, self.asides, self._state_ids)
        self.cursor = Cursor(traces, inputs, interpreter, self._locate)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        _active.tracer = self
        try:
            with (
                _torch.intercepting_autograd(active_tracer),
                torch.jit.optimized_execution(False),
                _Below(self),
                self,
            ):
                self._depth = _torch.dispatch_mode_count()
                try:
                    yield
                finally:
                    self.cursor.close()
        finally:
            _active.tracer = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _SPECIAL and (result := _SPECIAL[func](self, func, args, kwargs)) is not _ASK:
            return result
        if _torch.dispatch_mode_count() > self._depth or _torch.saved_tensors_hooks(True):
            self._refuse_hidden_code()
        if type(func) is not torch.ScriptMethod:
            try:
                return self._call(func, args, kwargs)
            except _NotOurs as stop:
                (item,) = stop.args
            if not isinstance(item, Tensor):
                with self:
                    return type(item).__torch_function__(func, types, args, kwargs)
        with _torch.without_torch_function():  # `_Below` gets its operations.
            return func(*args, **(kwargs or {}))

    def call(self, func: Any, args: Sequence[Any], kwargs: Any = None) -> Any:
        """A request from outside the mode's own handler."""
        with _torch.without_function_modes():
            return self._call(func, args, kwargs)

    def _call(self, func: Any, args: Sequence[Any], kwargs: Any = None) -> Any:
        form = FORMS.get(func)
        if form is not None and kwargs and kwargs.get("out") is not None:
            form = None
        numbers: list[Any] = []
        keywords = None
        operands = tuple, *self._frozen(args, form, numbers)
        if kwargs:
            keywords = tuple(kwargs), (tuple, *self._frozen(kwargs.values(), form, numbers))
        request = func, current_flags(), operands, keywords
        reply = self.cursor.reply_to(request, numbers)
        if type(reply) is Meta:
            self._objects.append(proxy := self._proxies.take(reply))
            return proxy
        while type(reply) is Invoke:
            reply = self.cursor.reply_to((None, request[1], self._result_of(reply), None), [])
        if type(reply) is Read:
            return self._compute(reply.query, lambda real: func(real, *args[1:], **kwargs or {}))
        if type(reply) is Raise:
            self._raised.append(reply.error)
            raise reply.error
        if type(reply) is Reshaped:
            for meta in reply.changes:
                if type(tensor := self._objects[meta.ref.index]) is Proxy:
                    tensor._meta = meta
            reply = reply.result
        return thawed(reply, self._thaw)

    def _result_of(self, invoke: Invoke) -> Any:
        args = thawed(invoke.args, self._thaw)
        with (
            torch.set_grad_enabled(invoke.grad_enabled),
            _torch.with_torch_function(),
            nullcontext() if self in _torch.function_modes() else self,
        ):
            result = self._callbacks[invoke.callback](*args)
        return frozen((result,), self._freeze)

    def _frozen(self, items: Any, form: Any, numbers: list[Any]) -> list[Any]:
        """The numbers that could be inputs of the graph go into `numbers`, and leave slots."""
        found = []
        for item in items:
            kind = type(item)
            if kind is Proxy and item._owner is self._proxies:
                found.append(item._meta.ref)
            elif form is not None and kind in form.types:
                numbers.append(item)
                found.append(_SLOTS[kind])
            elif kind in PLAIN:
                found.append(item)
            elif (reference := self._refs.get(id(item))) is not None:
                found.append(reference)
            elif kind is bool:
                found.append(frozen(item, self._freeze))
            elif isinstance(item, np.generic):
                found += self._frozen([item.item()], form, numbers)
            elif form is not None and form.in_lists and kind in (list, tuple):
                found.append((kind, *self._frozen(item, form, numbers)))
            else:
                found.append(frozen(item, partial(self._freeze, numbers=numbers)))
        return found

    def _freeze(self, item: Any, numbers: list[Any] | None = None) -> Any:
        if type(item) is Proxy:
            return item._meta.ref if item._owner is self._proxies else item.refuse()
        if type(item) is autograd_calls.GradFn:
            return item.ref if item.tracer is self else item.refuse()
        if isinstance(item, Tensor):
            return self._refs.get(id(item)) or self._outsider(item)
        if isinstance(item, np.generic):
            return frozen(item.item(), self._freeze)
        if isinstance(item, np.ndarray) and numbers is not None and item.dtype.kind in "biufc":
            numbers.append(item.tobytes())
            return NumberSlot(item.dtype.str, item.shape)
        if hasattr(type(item), "__torch_function__"):
            raise _NotOurs(item)
        if not isinstance(item, Hashable):
            raise CaptureError(
                f"it gives one of torch's functions a {type(item).__name__}. "
                "Give it tensors, numbers, lists and tuples"
            )
        return item

    def _thaw(self, item: Any) -> Any:
        kind = type(item)
        if kind is Ref:
            return self._objects[item.index]
        if kind is Meta:
            item = self._proxies.take(item)
        elif kind is NewNode:
            item = autograd_calls.GradFn(self, item.name, item.ref)
        else:
            return item
        self._objects.append(item)
        return item

    def _outsider(self, tensor: Tensor) -> Ref:
        """A real tensor that is not the model's is an input, which each step reads anew."""
        if _torch.is_functorch_wrapper(tensor):
            raise _NotOurs(tensor)
        old = had_history(tensor) or self._structure.originals.lead_to(tensor)
        facts = tensor.shape, tensor.dtype, tensor.requires_grad, old
        proxy = self._call(Interpreter.outsider, (self.aside(tensor), *facts))
        self._refs[id(tensor)] = reference = proxy._meta.ref
        self._objects[reference.index] = tensor
        return reference

    def _refuse_hidden_code(self) -> None:
        """These would get to see, and could change, only what real tensors go through."""
        if _torch.dispatch_mode_count() > self._depth:
            raise CaptureError('it enters a dispatch mode of its own. Use mode="dynamic"')
        pack, _ = _torch.saved_tensors_hooks(True)
        if getattr(pack, "__module__", "") != torch.autograd.graph.__name__:  # as `save_on_cpu`'s
            raise CaptureError('it sets `saved_tensors_hooks` of its own. Use mode="dynamic"')

    def refuse_optimised_scripts(self) -> None:
        """One that has run before detaches its operands, and gives its results a history itself."""
        with _torch.without_function_modes():
            if any(tensor.grad_fn is not None for tensor in self.detached):
                raise CaptureError(
                    "it calls a scripted function that TorchScript has given a backward pass of "
                    "its own. Leave out `torch.jit.script`, or start with PYTORCH_JIT=0"
                )

    def _draw_number(self) -> int:
        # A checkpointed module runs again in the backward pass, from the generator's saved state.
        # A token drawn from that generator is how its second run finds the keys of the first.
        with _torch.on_plain_tensors():
            token = int(torch.randint(1 << 62, (), device="cpu"))
        return self._tokens.setdefault(token, len(self._tokens))

    def _compute(self, query: Graph, function: Callable[..., Any]) -> Any:
        with _torch.without_function_modes(), _torch.outside_dispatch_modes():
            # What the Python gets may be written to, so it shares no memory with the step's inputs.
            result = function(*(t.clone() for t in computed(query, self._real, self._computed)))
        if isinstance(result, np.ndarray):
            result.flags.writeable = False  # a write would not reach the tensor
        return result

    def _real(self, source: Input) -> Tensor:
        """An input of the graph as the step found it."""
        kind, _, number = source.name.partition(" ")
        if source.kind == "buffer":
            return self._state[source.name]
        if source.name in self._subject.arguments:
            assert self._subject.numbers_of is not None
            return self._subject.numbers_of(source.name)
        if kind == "number":
            return torch.from_numpy(np.array(self.cursor.varying_numbers()[int(number)]))
        return self.asides[int(number)]

    def _locate(self, last: Origin) -> Origin:
        return self._structure.locator.after(last, self._inside)

    @contextmanager
    def inside(self, path: str) -> Iterator[None]:
        """Key the random operations by a module whose `forward` is not running."""
        before, self._inside = self._inside, path
        try:
            yield
        finally:
            self._inside = before

    def callback(self, function: Callable[..., Any]) -> Callback:
        self._callbacks.append(function)
        return Callback(len(self._callbacks) - 1)

    def aside(self, item: Any) -> Aside:
        self.asides.append(item)
        return Aside(len(self.asides) - 1)

    def late_bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What calls, in each step, the function that that step gave here."""
        self._traces.local_functions.append(function)
        return _LateBound(self._traces, len(self._traces.local_functions) - 1)

    def stand_in(self, meta: Meta) -> Proxy:
        """A proxy to put into the model, in the place of one of its tensors."""
        self._objects[meta.ref.index] = proxy = self._proxies.take(meta)
        return proxy

    def frozen(self, item: Any) -> Any:
        """`item` with references for its tensors. A request may hold it in their place."""
        with _torch.without_function_modes():
            return thawed(frozen(item, self._freeze), lambda leaf: leaf)

    def let_go(self) -> dict[Ref, "weakref.ref[Proxy]"]:
        """Drop the step's proxies. Gives those that its Python still holds."""
        self._objects.clear()
        self._callbacks.clear()
        self.detached.clear()
        self._computed.clear()
        for error in self._raised:  # The trace keeps an error that the step has caught.
            error.__traceback__ = error.__context__ = None
        return self._proxies.give_up_the_held()

    apply = autograd_calls.apply
    checkpoint = autograd_calls.checkpoint

    def _unseen(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **(kwargs or {}))

    def _opened(self, func: Any, args: Any, kwargs: Any) -> Any:
        """It calls a function of the user's, which must run in every step."""
        with self:
            return _torch.without_override_check(func)(*args, **(kwargs or {}))

    def _is_not_aligned(self, func: Any, args: Any, kwargs: Any) -> bool:
        """`nn.TransformerEncoder` reads its mask in eval mode, for a path that no mode takes."""
        return False

    def _read(self, func: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(args[0], Proxy) or id(args[0]) in self._refs:
            return _ASK
        with _torch.without_dispatch():
            return func(*args, **(kwargs or {}))

    def _requires_grad(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A real tensor's flag is the real one, and a change to it lasts."""
        if isinstance(args[0], Proxy):
            return _ASK
        result = func(*args, **(kwargs or {}))
        if func == _REQUIRES_GRAD.__get__ or _torch.is_functorch_wrapper(args[0]):
            return result
        self._call(func, args, kwargs)
        return result

    def _register_hook(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A hook on a parameter lasts. The backward pass of each step looks for those."""
        if not isinstance(args[0], Proxy):
            return func(*args, **(kwargs or {}))
        return autograd_calls.hooked(self, args[0], "register_hook", *args[1:], **(kwargs or {}))

    def _register_late_hook(self, func: Any, args: Any, kwargs: Any) -> Any:
        return _ASK if isinstance(args[0], Proxy) else func(*args, **(kwargs or {}))


_ASK = object()
_SPECIAL: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_NO_TENSORS, Tracer._unseen),
    **dict.fromkeys(_READS, Tracer._read),
    **dict.fromkeys(
        (_REQUIRES_GRAD.__get__, _REQUIRES_GRAD.__set__, Tensor.requires_grad_),
        Tracer._requires_grad,
    ),
    Tensor.register_hook: Tracer._register_hook,
    Tensor.register_post_accumulate_grad_hook: Tracer._register_late_hook,
    nn.functional.triplet_margin_with_distance_loss: Tracer._opened,
    _torch.is_mask_left_aligned: Tracer._is_not_aligned,
}
"""Calls that are not plain requests. A handler gives `_ASK` to make one after all."""


@dataclass(frozen=True)
class _LateBound:
    traces: Traces = field(repr=False)
    index: int

    def __call__(self, *args: Any) -> Any:
        return self.traces.local_functions[self.index](*args)


class _Below(_torch.TorchDispatchMode):
    """Gets the operations that no function mode sees: those of TorchScript, `vmap` and NumPy."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default and not isinstance(args[0], Proxy):
            with _torch.without_function_modes():
                func, args = torch.tensor, (args[0].numpy(force=True),)
        result = self._tracer.call(func, args, kwargs)
        if func is torch.ops.aten.detach.default:
            self._tracer.detached.append(result)
        use_once(_torch.tree_leaves(result))
        return result
