"""The dispatch mode that writes a model's operations onto a tape, as it runs on fake tensors."""

import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from meshwright._torch import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    TorchDispatchMode,
    composite_kernel,
    outside_dispatch_modes,
    tree_leaves,
    tree_map_only,
)
from meshwright.capture.recording.blanks import Blank, inferred
from meshwright.capture.recording.constants import ConstantFolder
from meshwright.capture.recording.host_values import query_of, reads_only
from meshwright.capture.recording.selections import SELECTIONS, Selections
from meshwright.capture.recording.tape import Tape
from meshwright.capture.trace import PLAIN
from meshwright.errors import CaptureError
from meshwright.introspection.origins import Origins
from meshwright.ir import call as calls
from meshwright.ir.call import DEVICE, Call, TensorType, call_of, tensors_among, tensors_in
from meshwright.ir.graph import Graph, Output
from meshwright.ir.node import Value
from meshwright.ir.schemas import arguments_of, is_only_composite, mutated, op_name, out_of_place
from meshwright.rules.decompositions.table import decomposition_of
from meshwright.rules.decompositions.views import VIEW_NAMES, canonical_views

aten = torch.ops.aten
_CPU = torch.device("cpu")
_IN_NUMBERS = {
    "aten._conj.default": "aten._conj_physical.default",
    "aten._neg_view.default": "aten.neg.default",
    "aten.view.dtype": "mw.view_as_type",
    "aten.view_as_complex.default": "mw.view_as_complex",
}
"""Views that rest on a tensor's flags or strides, which are not part of a value."""
_active = threading.local()


def active_recorder() -> "Recorder | None":
    """The recorder of the capture that this thread is in, if any."""
    return getattr(_active, "recorder", None)


class _Facts(NamedTuple):
    """What the recorder asks about an operation in every call. Torch is slow to answer."""

    name: str
    op: str
    is_query: bool
    is_view: bool
    is_rewritten: bool
    takes_device: bool


@cache
def _facts(func: Any) -> _Facts:
    name, schema = op_name(func), func._schema
    if func.namespace in ("c10d", "_c10d_functional"):
        raise CaptureError("it calls torch.distributed itself. Write it for one device")
    if name.startswith("as_strided"):
        raise CaptureError(
            "it calls `as_strided`, whose result depends on how memory is laid out. "
            "Use reshape, slices or unfold"
        )
    is_query = func.namespace in ("prim", "profiler") or name.startswith(("sym_", "is_"))
    return _Facts(
        name,
        _IN_NUMBERS.get(str(func), str(func)),
        is_query,
        name.rstrip("_") in VIEW_NAMES and func is not aten.view.dtype,
        not is_query
        and bool(
            decomposition_of(func)
            or func in SELECTIONS
            or schema.is_mutable
            or is_only_composite(func)
        ),
        any(argument.name == "device" for argument in schema.arguments),
    )


class Recorder(TorchDispatchMode):
    """Sits below autograd, so it sees the backward pass as plain operations too.

    It is also the `Context` of the decompositions. `draw_number` counts the random operations, and
    gives an earlier one's number to one that repeats it. `on_host(query, function)` gives what the
    function makes of this step's results of the query.

    Attributes:
        state_ids: The ids of the model's real tensors.
        on_the_host: The inputs whose numbers the host has in each step.
        on_numbers: Carries out an operation that needs the numbers themselves.
    """

    def __init__(
        self, origins: Origins, draw_number: Callable[[], int], on_host: Callable[..., Any]
    ) -> None:
        super().__init__()

        self.tape = Tape(origins)
        self.known = ConstantFolder(self.tape)
        self.constants: dict[str, Tensor] = {}
        self.checks: list[Output] = []
        self.state_ids: Container[int] = ()
        self.on_numbers: Callable[[Any, Any, dict[str, Any]], Any] = _refuse
        self.on_the_host: set[Value] = set()
        self._draw_number, self._on_host = draw_number, on_host
        self._selections = Selections(self)
        self._outsiders: dict[int, tuple[Tensor, Tensor]] = {}
        self._literals: dict[str, Tensor] = {}
        self._keys: dict[int, Tensor] = {}
        self._draws: Counter[str] = Counter()

    @contextmanager
    def recording(self) -> Iterator[None]:
        _active.recorder = self
        try:
            with self:
                yield
        finally:
            _active.recorder = None
            # Autograd's nodes point back here, in a cycle that Python's collector cannot see.
            self.tape.forget_tensors()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        facts, kwargs = _facts(func), kwargs or {}
        if facts.is_query:
            is_real = func.namespace == "profiler"
            return func(*args, **kwargs) if is_real else inferred(func, args, kwargs)
        self.tape.origins.update()
        if facts.name == "lift_fresh" and not self.tape.knows(args[0]):
            return self._literal(args[0])
        args = tuple(map(self._faked, args))
        if kwargs:
            if kwargs.get("layout") not in (None, torch.strided):
                raise CaptureError("it makes a sparse tensor. Use a dense one (sparse=False)")
            kwargs = {k: _CPU if k == "device" else self._faked(v) for k, v in kwargs.items()}
        if facts.is_view:
            return self._view(func, args, kwargs)
        if func is aten.clone.default or func is aten._to_copy.default:
            return self._copy(func, args, kwargs)
        if facts.is_rewritten:
            with self:
                result = self._decomposed(func, args, kwargs)
            if result is not NotImplemented:
                return result
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise CaptureError(
                f"`{facts.name}` draws random numbers that would depend on the mesh. "
                "Build them from rand, randn, randint or bernoulli"
            )
        return self._plain(func, facts, args, kwargs)

    def _decomposed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result by way of simpler operations, or NotImplemented."""
        selects = func in SELECTIONS and not self._are_known(tensors_among(args, kwargs))
        for decomposition, context in (
            (decomposition_of(func), self),
            (SELECTIONS[func] if selects else None, self._selections),
        ):
            result = decomposition(context, *args, **kwargs) if decomposition else NotImplemented
            if result is not NotImplemented:
                mutates = func._schema.is_mutable
                return result if mutates else self._as_new(result, func, args, kwargs)
        if func._schema.is_mutable:
            return self._mutation(func, args, kwargs)
        return composite_kernel(func, args, kwargs) if is_only_composite(func) else NotImplemented

    def _as_new(self, result: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A decomposition's result, in new tensors with the strides that the operation gives.

        Strides decide whether a later `view` works, and whether a `reshape` shares its memory.
        """
        results = models = result if isinstance(result, tuple | list) else [result]
        tensors = (t for t in tree_leaves((args, result)) if isinstance(t, Tensor))
        # The shape rule of a grouped product refuses all types but bf16.
        if op_name(func) != "_grouped_mm" and not all(tensor.is_contiguous() for tensor in tensors):
            with suppress(DynamicOutputShapeException):
                models = tree_leaves(inferred(func, args, kwargs))

        def new(tensor: Tensor, model: Tensor | None) -> Tensor:
            fits = model is not None and TensorType.of(model) == TensorType.of(tensor)
            return self.tensor_of(self.value_of(tensor), like=model if fits else tensor)

        made = [None if t is None else new(t, model) for t, model in zip(results, models)]
        return tuple(made) if isinstance(result, tuple | list) else made[0]

    def _copy(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Strides and devices are not part of a value, so only a change of type is a node."""
        result, value = inferred(func, args, kwargs), self.tape.read(args[0])
        if result.dtype != value.type.dtype:
            types = (value.type,), (TensorType.of(result),)
            cast = Call(calls.CAST, (calls.FIRST,), {"dtype": result.dtype}, *types)
            (value,) = self.tape.emit(cast, [value])
        self.tape.bind(result, value)
        return result

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        source = self.tape.read(args[0]).type
        result = inferred(func, args, kwargs)
        rest = list(arguments_of(func, args, kwargs).values())
        results = tensors_in(result)
        types = list(map(TensorType.of, results))
        chains = canonical_views(op_name(func).rstrip("_"), source, rest[1:], types)
        for tensor, views in zip(results, chains):
            self.tape.bind_view(tensor, args[0], views)
        return result

    def _mutation(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """`x.op_(...)` and `op(..., out=x)` become `op(...)` and a write."""
        name, written = out_of_place(op_name(func)), list(mutated(func))
        pure = getattr(getattr(torch.ops, func.namespace), name, None)
        target = kwargs.pop("out", args[0])
        if pure is not None and written in (["self"], ["out"]) and isinstance(target, Tensor):
            result = pure(*args, **kwargs) if name != op_name(func) or written == ["out"] else None
            if result is not None and result.shape == target.shape:
                return self.assign(target, result)
            if result is not None and written == ["out"] and not target.numel():
                with outside_dispatch_modes():
                    target.data = self.blank(TensorType(result.shape, target.dtype))
                self.tape.bind(target, self.value_of(result.to(target.dtype)))
                return target
        raise CaptureError(
            f"`{op_name(func)}` changes a tensor in a way that cannot be followed. "
            "Compute a new tensor instead"
        )

    def _plain(self, func: Any, facts: _Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        options = kwargs | {"device": DEVICE} if facts.takes_device else kwargs
        try:
            if torch.Tag.data_dependent_output in func.tags:
                raise DataDependentOutputException(func)
            result = inferred(func, args, kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            return self._from_numbers(func, args, kwargs)
        results = tensors_in(result)
        if not all(isinstance(item, Tensor) for item in results):
            raise CaptureError(
                f"`{op_name(func)}` gives something other than tensors. Leave it out"
            )
        call, inputs = self._call(facts.op, args, options, list(map(TensorType.of, results)))
        if func.is_view:
            self.tape.bind_view(result, args[0], [call])
        else:
            for tensor, value in zip(results, self.tape.emit(call, inputs)):
                self.tape.bind(tensor, value)
        return result

    def _from_numbers(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operation that needs the numbers themselves."""
        tensors = tensors_among(args, kwargs)
        call = call_of(str(func), args, kwargs, ())
        if self._are_known(tensors):
            numbers = list(map(self.numbers, tensors))
            with outside_dispatch_modes():
                result = _called(call, *numbers)
            return tree_map_only(Tensor, self._literal, result)
        if query := self.query(*tensors):
            return self.from_host(query, partial(_called, call))
        return self.on_numbers(func, args, kwargs)

    def _are_known(self, tensors: Sequence[Tensor]) -> bool:
        return all(self.known.has(self.value_of(tensor)) for tensor in tensors)

    def query(self, *tensors: Tensor) -> Graph | None:
        """How the host can compute the tensors in each step; None if it cannot."""
        query = query_of(list(map(self.value_of, tensors)), self.tape, self._literals)
        return query if reads_only(query, self.on_the_host) else None

    def from_host(self, query: Graph, function: Callable[..., Any]) -> Any:
        """`function` of the query's real results. The tensors that it gives become inputs."""
        with outside_dispatch_modes():
            result = self._on_host(query, function)
        return tree_map_only(Tensor, lambda tensor: self.tensor_of(self.value_of(tensor)), result)

    def _call(
        self, op: str, args: Any, kwargs: dict[str, Any], results: Sequence[TensorType]
    ) -> tuple[Call, list[Value]]:
        tensors = tensors_among(args, kwargs)
        return call_of(op, args, kwargs, results), list(map(self.value_of, tensors))

    def _faked(self, item: Any) -> Any:
        """A real tensor that one of torch's functions brings along becomes a constant."""
        if type(item) in PLAIN or self.tape.knows(item):
            return item
        if isinstance(item, list | tuple):
            return type(item)(map(self._faked, item))
        if not isinstance(item, Tensor):
            return item
        if isinstance(item, Blank | FakeTensor):
            raise CaptureError(
                "it uses a tensor that it kept from an earlier call. "
                "Compute it anew, or register it as a buffer"
            )
        if id(item) not in self._outsiders:
            self._outsiders[id(item)] = (item, self._constant(item))
        return self._outsiders[id(item)][1]

    def _constant(self, tensor: Tensor) -> Tensor:
        name = str(len(self.constants))
        self.constants[name] = self._literals[name] = tensor
        fake = self.blank(TensorType.of(tensor))
        self.on_the_host.add(self.tape.add_input("constant", name, fake))
        return fake

    def _literal(self, tensor: Tensor) -> Tensor:
        """A tensor that the model wrote out in numbers."""
        with outside_dispatch_modes():
            numbers = tensor.detach().to(_CPU, copy=True)
            first = numbers.flatten()[0].item() if numbers.numel() == 1 else 0
        if numbers.numel() <= 1:
            return self.tensor_of(self.tape.emit(calls.full(TensorType.of(tensor), first), [])[0])
        fake = self._constant(numbers)
        self.known.add(self.tape.read(fake), numbers)
        return fake

    def blank(self, type: TensorType) -> Tensor:
        """A tensor that is not on the tape yet."""
        return inferred(aten.empty.memory_format, (type.shape,), {"dtype": type.dtype})

    def tensor_of(self, value: Value, like: Tensor | None = None) -> Tensor:
        """A new tensor that holds `value`, with its dimensions in the order of `like`."""
        tensor = (
            self.blank(value.type)
            if like is None
            else inferred(aten.empty_like.default, (like,), {})
        )
        self.tape.bind(tensor, value)
        return tensor

    def set_data(self, tensor: Tensor, source: Tensor) -> None:
        """`tensor.data = source`, which never reaches the dispatcher."""
        tensor, source = self._faked(tensor), self._faked(source)
        tensor.data = source
        self.tape.bind_view(tensor, source, [])

    def value_of(self, tensor: Tensor) -> Value:
        return self.tape.read(self._faked(tensor))

    def numbers(self, tensor: Tensor) -> Tensor | None:
        return self.known(self.value_of(tensor))

    def emit(self, op: str, args: Sequence[Any], results: Sequence[TensorType]) -> list[Tensor]:
        self.tape.origins.update()
        return list(map(self.tensor_of, self.tape.emit(*self._call(op, tuple(args), {}, results))))

    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        source = source.to(target.dtype).expand(target.shape)
        self.tape.write(target, self.value_of(source))
        return target

    def require_none(self, violations: Tensor, message: str) -> None:
        known = self.numbers(violations)
        if known is None:
            where = self.tape.origins.current()[0]
            count = self.value_of(violations.sum())
            self.checks.append(Output("check", f"in {where}, {message}", count))
            return
        with outside_dispatch_modes():
            if known.any():
                raise CaptureError(message.rstrip("."))

    def random_key(self) -> Tensor:
        token = self._draw_number()
        if token not in self._keys:
            module = self.tape.origins.module
            self._keys[token] = self.blank(TensorType((), torch.int64))
            self.tape.add_input("random", f"{module}#{self._draws[module]}", self._keys[token])
            self._draws[module] += 1
        return self._keys[token]


def _called(call: Call, *tensors: Any) -> Any:
    args, kwargs = call.bind(tensors, _CPU)
    return call.target(*args, **kwargs)


def _refuse(func: Any, args: Any, kwargs: dict[str, Any]) -> NoReturn:
    cause = "depends on a weight or on a random number"
    if torch.Tag.data_dependent_output in func.tags:
        raise CaptureError(
            f"it reads the value of a tensor (an `if`, `.item()` or the like) that {cause}. "
            'Use mode="dynamic", or write it with torch.where'
        )
    raise CaptureError(
        f"the shape that `{op_name(func)}` gives {cause}. "
        'Use mode="dynamic", or multiply by a mask instead of selecting with it'
    )
