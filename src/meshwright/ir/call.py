"""A call: an operation with its constant arguments and the types of its tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.backends import matmul
from meshwright.ir.kernels import KERNELS
from meshwright.layout.placement import Shape


class TensorType(NamedTuple):
    shape: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorType":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True)
class Operand:
    """Stands, among the arguments, for the call's tensor number `index`."""

    index: int

    def __repr__(self) -> str:
        return f"${self.index}"


class _Device:
    def __repr__(self) -> str:
        return "device"

    def __reduce__(self) -> str:
        return "DEVICE"


DEVICE = _Device()
"""Stands, among the arguments, for the device that the call will run on."""

FIRST = Operand(0)

RESHAPE = "aten.reshape.default"
PERMUTE = "aten.permute.default"
EXPAND = "aten.expand.default"
SLICE = "aten.slice.Tensor"
FULL = "aten.full.default"
CAST = "aten._to_copy.default"
ADD = "aten.add.Tensor"
VIEWS = frozenset({RESHAPE, PERMUTE, EXPAND, SLICE})
"""The operations that copy nothing. Every other view of torch's is written with these."""


@dataclass(frozen=True, eq=False)
class Call:
    """`op` is an ATen overload such as "aten.mm.default", or one of our kernels such as "mw.pad".

    Calls are equal when they print alike, which tells 1 from 1.0 and 0.0 from -0.0.
    """

    op: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]

    @cached_property
    def key(self) -> str:
        return f"{self.op}{self.args}{self.kwargs or ''} {self.inputs} -> {self.outputs}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    def __reduce__(self) -> tuple[Any, ...]:
        """Without `target`, since torch's operations cannot be pickled."""
        return Call, (self.op, self.args, self.kwargs, self.inputs, self.outputs)

    @cached_property
    def name(self) -> str:
        """The operation without namespace and overload: "mm"."""
        return self.op.split(".")[1]

    @cached_property
    def target(self) -> Callable[..., Any]:
        if self.op in KERNELS:
            return KERNELS[self.op]
        namespace, name, overload = self.op.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), overload)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def bind(self, tensors: Sequence[Any], device: torch.device) -> tuple[Any, dict[str, Any]]:
        """The arguments, with the tensors and the device in their places."""
        kwargs = {name: _filled(item, tensors, device) for name, item in self.kwargs.items()}
        return _filled(self.args, tensors, device), kwargs

    def target_with(self, kernel: str) -> Callable[..., Any]:
        """`kernel` is a name from `products`."""
        if kernel == "aten" or not self.inputs:
            return self.target
        return matmul.replacement(kernel, self.name, self.inputs[0].dtype, self.target)

    def evaluate(
        self, tensors: Sequence[Tensor], device: torch.device, kernel: str = "aten"
    ) -> list[Tensor]:
        if (constants := self._constants) is not None:
            return tensors_in(self.target_with(kernel)(*tensors, *constants))
        args, kwargs = self.bind(tensors, device)
        return tensors_in(self.target_with(kernel)(*args, **kwargs))

    @cached_property
    def _constants(self) -> tuple[Any, ...] | None:
        """Where the tensors come first, and the other arguments need no filling: those."""
        count = len(self.inputs)
        is_simple = self.args[:count] == tuple(map(Operand, range(count))) and not self.kwargs
        return (
            self.args[count:] if is_simple and all(map(_is_constant, self.args[count:])) else None
        )


def _is_constant(item: Any) -> bool:
    if type(item) in (tuple, list):
        return all(map(_is_constant, item))
    return not isinstance(item, Operand) and item is not DEVICE


def _filled(item: Any, tensors: Sequence[Any], device: torch.device) -> Any:
    # Not a closure: one that calls itself is a cycle, and would keep the tensors alive.
    if isinstance(item, Operand):
        return tensors[item.index]
    if type(item) in (tuple, list):
        return type(item)([_filled(element, tensors, device) for element in item])
    return device if item is DEVICE else item


def tensors_in(result: Any) -> list[Tensor]:
    """The outputs of an operation, less those that it left out."""
    if isinstance(result, (tuple, list)):
        return [item for item in result if item is not None]
    return [] if result is None else [result]


def tensors_among(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for item in (*args, *kwargs.values()):
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_among(item, {})
    return found


_IGNORED_OPTIONS = ("layout", "pin_memory", "memory_format", "non_blocking")


def call_of(op: str, args: Any, kwargs: dict[str, Any], results: Sequence[TensorType]) -> Call:
    """The call that a dispatch mode has seen. Its operands are in the order of `tensors_among`."""
    inputs: list[TensorType] = []

    def frozen(item: Any) -> Any:
        if isinstance(item, Tensor):
            inputs.append(TensorType.of(item))
            return Operand(len(inputs) - 1)
        if isinstance(item, torch.device):
            return DEVICE
        return tuple(map(frozen, item)) if isinstance(item, tuple | list) else item

    positional = frozen(args)
    options = {name: frozen(item) for name, item in kwargs.items() if name not in _IGNORED_OPTIONS}
    return Call(op, positional, options, tuple(inputs), tuple(results))


@lru_cache(maxsize=4096)
def reshape(source: TensorType, shape: Shape) -> Call:
    return Call(RESHAPE, (FIRST, shape), {}, (source,), (TensorType(shape, source.dtype),))


@lru_cache(maxsize=4096)
def expand(source: TensorType, shape: Shape) -> Call:
    return Call(EXPAND, (FIRST, shape), {}, (source,), (TensorType(shape, source.dtype),))


def permute(source: TensorType, order: Sequence[int]) -> Call:
    result = TensorType(tuple(source.shape[dim] for dim in order), source.dtype)
    return Call(PERMUTE, (FIRST, tuple(order)), {}, (source,), (result,))


@lru_cache(maxsize=4096)
def slice_of(source: TensorType, dim: int, start: int, stop: int, step: int = 1) -> Call:
    shape = (*source.shape[:dim], len(range(start, stop, step)), *source.shape[dim + 1 :])
    result = TensorType(shape, source.dtype)
    return Call(SLICE, (FIRST, dim, start, stop, step), {}, (source,), (result,))


def full(result: TensorType, fill: Any) -> Call:
    return Call(
        FULL, (result.shape, fill), {"dtype": result.dtype, "device": DEVICE}, (), (result,)
    )


def identity(op: str, source: TensorType, *args: Any) -> Call:
    return Call(op, (FIRST, *args), {}, (source,), (source,))
