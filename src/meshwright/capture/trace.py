"""Traces: the torch calls that a step's Python made, and what each of them gave.

A trace is a dialogue. The Python sends requests, such as "linear of tensors 3 and 7", and gets
replies, such as "a new tensor of this shape". The traces of a run share their beginnings in a
trie, so a step that does what an earlier one did is answered from there, with no shape inference.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright._torch import is_any_autocast_on
from meshwright.ir.graph import Graph
from meshwright.ir.node import Origin

DRAW_NUMBER, COMPUTE = 0, 1
"""The callbacks that number the random operations, and that compute a query on the host."""


@dataclass(frozen=True, eq=False, slots=True)
class Ref:
    """Stands for the step's tensor, or autograd node, number `index`. Get one from `ref`."""

    index: int


ref = cache(Ref)


class Meta(NamedTuple):
    """In a reply, a new tensor."""

    ref: Ref
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, ref: Ref, tensor: Tensor) -> "Meta":
        return cls(ref, tensor.shape, tensor.stride(), tensor.dtype)


class NewNode(NamedTuple):
    """In a reply, a node of autograd's graph: some tensor's `grad_fn`."""

    ref: Ref
    name: str


@dataclass(frozen=True, slots=True)
class Callback:
    """In a request, the step's function number `index`, which autograd may call."""

    index: int


@dataclass(frozen=True, slots=True)
class Aside:
    """In a request, the step's object number `index`, which need not be the same in each step."""

    index: int


class NumberSlot(NamedTuple):
    """In a request, the place of a number, or of an array of that NumPy type and shape."""

    dtype: str
    shape: tuple[int, ...] | None = None

    def value_of(self, number: Any) -> Any:
        """An event has an array as its bytes, which can be compared."""
        if self.shape is None:
            return number
        return np.frombuffer(number, self.dtype).reshape(self.shape).copy()


class Invoke(NamedTuple):
    """A reply that asks for a callback's result. The next request at this depth gives it."""

    callback: int
    args: Any
    grad_enabled: bool


class Read(NamedTuple):
    """The reply to a call such as `item`: make it on the numbers that this query gives."""

    query: Graph


class Raise(NamedTuple):
    error: BaseException


class Reshaped(NamedTuple):
    """The reply to a call that changed the shape, strides or type of some of its arguments."""

    result: Any
    changes: tuple[Meta, ...]


Flags = tuple[bool, torch.dtype | None, torch.dtype | None, torch.dtype]
"""Whether autograd is on, the types of autocast for the CPU and for CUDA, and the default type."""


def current_flags() -> Flags:
    if not is_any_autocast_on():
        return torch.is_grad_enabled(), None, None, torch.get_default_dtype()
    return (
        torch.is_grad_enabled(),
        torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
        torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None,
        torch.get_default_dtype(),
    )


@contextmanager
def with_flags(flags: Flags) -> Iterator[None]:
    def put(flags: Flags) -> None:
        torch.set_grad_enabled(flags[0])
        for device, dtype in zip(("cpu", "cuda"), flags[1:3]):
            torch.set_autocast_enabled(device, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(device, dtype)
        if flags[3] != torch.get_default_dtype():
            torch.set_default_dtype(flags[3])

    before, dtypes = current_flags(), list(map(torch.get_autocast_dtype, ("cpu", "cuda")))
    put(flags)
    try:
        yield
    finally:
        put(before)
        for device, dtype in zip(("cpu", "cuda"), dtypes):
            torch.set_autocast_dtype(device, dtype)


Request = tuple[Callable[..., Any] | None, Flags, Any, Any]
"""A function, the flags, the frozen arguments, and the keywords with their frozen values or None.

With no function, the argument is a callback's result.
"""

PLAIN = frozenset({int, str, type(None), type(...), torch.dtype, torch.device})


def frozen(item: Any, leaf: Callable[[Any], Any]) -> Any:
    """Nested values as nested tuples, which are equal only if the types are: 1 is not 1.0."""
    kind = type(item)
    if kind in PLAIN:
        return item
    if kind is bool or kind is float or kind is complex:
        return kind, repr(item)
    if kind is slice:
        item = item.start, item.stop, item.step
    elif isinstance(item, dict):
        kind, item = dict, item.items()
    elif not isinstance(item, tuple | list):
        return leaf(item)
    return kind, *[part if type(part) is int else frozen(part, leaf) for part in item]


def thawed(item: Any, leaf: Callable[[Any], Any]) -> Any:
    if type(item) is not tuple:
        return item if type(item) in PLAIN else leaf(item)
    kind, *parts = item
    if kind is bool:
        return parts[0] == "True"
    if kind is float or kind is complex:
        return kind(parts[0])
    parts = [thawed(part, leaf) for part in parts]
    return kind(*parts) if kind is slice or hasattr(kind, "_fields") else kind(parts)


@dataclass(eq=False, slots=True)
class Event:
    """A request with its reply, and the requests that have followed it.

    Attributes:
        numbers: What filled the request's slots.
        varying: Which of those are inputs of the graph. Any value of theirs matches.
        garbage: Where the Python ends here, the tensors that only cycles of garbage held.
    """

    request: Any = None
    numbers: Sequence[Any] = ()
    varying: tuple[int, ...] = ()
    origin: Origin = field(default_factory=Origin)
    reply: Any = None
    garbage: frozenset[Ref] = frozenset()
    following: dict[Hashable, list["Event"]] = field(default_factory=dict)

    def arguments(self, leaf: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, (names, values) = self.request[2], self.request[3] or ((), (tuple,))
        return thawed(args, leaf), dict(zip(names, thawed(values, leaf)))

    def slots(self) -> list[NumberSlot]:
        found: list[NumberSlot] = []
        self.arguments(lambda item: found.append(item) if type(item) is NumberSlot else None)
        return found

    def matches(self, numbers: Sequence[Any]) -> bool:
        pairs = enumerate(zip(self.numbers, numbers))
        return all(own == given or index in self.varying for index, (own, given) in pairs)
