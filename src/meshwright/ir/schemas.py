"""What torch's schemas and tags say about an ATen operation, such as `aten.add_.Tensor`.

Capture, dynamic mode and stored tensors all ask these questions, and must get the same answers.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

_NOT_IN_PLACE = ("__int__", "__index__", "__invert__", "__iter__", "__init__")


@cache
def op_name(op: Any) -> str:
    """The name without namespace and overload: "add_"."""
    return str(op).split(".")[1]


@cache
def mutated(op: Any) -> dict[str, int]:
    """The names and positions of the arguments that the schema marks as written to."""
    arguments = enumerate(op._schema.arguments)
    return {a.name: at for at, a in arguments if a.alias_info and a.alias_info.is_write}


@cache
def _written(op: Any) -> dict[str, int]:
    """The schemas of batch norm do not say that it updates its running statistics."""
    if "batch_norm" not in op.name() or "backward" in op.name():
        return mutated(op)
    arguments = enumerate(op._schema.arguments)
    return mutated(op) | {a.name: at for at, a in arguments if a.name.startswith("running_")}


def may_write(op: Any) -> bool:
    return bool(_written(op))


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    """The tensors that a call is about to write to."""
    for name, position in _written(op).items():
        item = args[position] if position < len(args) else kwargs.get(name)
        yield from filter(torch.is_tensor, item if isinstance(item, list | tuple) else [item])


def arguments_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call by its name, with the defaults filled in."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, default) in enumerate(_defaults(op))
    }


@cache
def _defaults(op: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in op._schema.arguments]


def draws_numbers(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call is random. Attention has the tag even where it has no dropout."""
    return _is_seeded(op) and bool(arguments_of(op, args, kwargs).get("dropout_p", True))


@cache
def _is_seeded(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def is_only_composite(op: Any) -> bool:
    """Whether the operation has no kernel of its own, and torch writes it with others."""
    has, keys = op.has_kernel_for_dispatch_key, torch.DispatchKey
    has_kernel = has(keys.CPU) or has(keys.CompositeExplicitAutograd)
    return has(keys.CompositeImplicitAutograd) and not has_kernel


def out_of_place(name: str) -> str:
    """The form of an operation or a method that gives a new tensor: "add" for "add_"."""
    if name.endswith("__"):
        return f"__{name[3:]}" if name.startswith("__i") and name not in _NOT_IN_PLACE else name
    return name.removesuffix("_")


def is_in_place(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Whether a torch function writes to its first argument. Those have a name and no schema."""
    return out_of_place(name) != name or name == "__setitem__" or bool(kwargs.get("inplace"))


@cache
def is_elementwise_op(name: str) -> bool:
    """Whether each element of the result follows from those at the same place in the operands."""
    name = name.removeprefix("_foreach_")
    if name.removesuffix("_") in ("zero", "fill", "copy", "clip"):
        return True
    # Of these two, only the overloads with a second tensor are elementwise.
    packet = None if name in ("max", "min") else getattr(torch.ops.aten, name, None)
    tags = (
        {tag for each in packet.overloads() for tag in getattr(packet, each).tags} if packet else ()
    )
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def foreach_row(item: Any, index: int, count: int) -> Any:
    """An argument of a `_foreach_` call on `count` tensors, for the call on one of them."""
    is_list = isinstance(item, list | tuple)
    is_column = is_list or (isinstance(item, Tensor) and item.shape == (count,))
    return item[index : index + 1] if is_column else item
