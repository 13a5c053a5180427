"""Short ways to write the rule of an operation, as a function of its call."""

from collections.abc import Callable, Iterable
from typing import Any

from meshwright.ir.call import Call
from meshwright.rules.rule import Dim, Factors, Rule

Maker = Callable[[Call], Rule | None]
"""It gives None for a call that has no rule."""


def einsum(text: str, kind: type[Factors] = Factors, **options: Any) -> Maker:
    """A rule such as "m k, k n -> m n". `_` stays whole.

    `...` is any leading dimensions, which broadcast.
    """
    terms = [term.split() for term in text.replace("->", ",").split(",")]

    def make(call: Call) -> Rule:
        shapes = [tensor.shape for tensor in (*call.inputs, *call.outputs)]
        dims: list[list[Dim]] = []
        for term, shape in zip(terms, shapes, strict=True):
            names: list[Dim] = [None if name == "_" else name for name in term if name != "..."]
            if len(names) > len(shape):  # an empty tensor, for a result that was not asked for
                names = [None] * len(shape)
            dims.append([*range(len(names) - len(shape), 0), *names])
        batched = [
            tensor
            for tensor in range(len(call.inputs), len(shapes))
            if "..." in terms[tensor] and shapes[tensor] != (0,)
        ]
        whole = _not_shared(dims, shapes, batched)
        dims = [[None if name in whole else name for name in names] for names in dims]
        return kind(call=call, dims=dims, **options)

    return make


def _not_shared(
    dims: list[list[Dim]], shapes: list[tuple[int, ...]], results: Iterable[int]
) -> list[Dim]:
    """The leading dimensions that have two lengths, or that one of these results lacks.

    Such a result is the same for all of that dimension, and is no partial sum.
    """
    lengths = [
        {name: size for name, size in zip(names, shape) if isinstance(name, int) and size != 1}
        for names, shape in zip(dims, shapes)
    ]
    needing = [lengths[tensor] for tensor in results]
    return [
        name
        for own in lengths
        for name, size in own.items()
        if any(other.get(name, size) != size for other in lengths)
        or any(name not in result for result in needing)
    ]


def batched(*whole: int) -> Maker:
    """For each tensor, how many of its last dimensions stay whole. The others are a batch."""
    return einsum(",".join("..." + " _" * count for count in whole))


def broadcast(call: Call, whole: Iterable[int] = ()) -> list[list[Dim]]:
    """Dimensions named by their place from the right, less the `whole` ones."""
    rank = max(len(tensor.shape) for tensor in (*call.inputs, *call.outputs))
    kept = {dim % rank for dim in whole} if rank else set()
    names: list[Dim] = [None if dim in kept else dim for dim in range(rank)]
    return [names[rank - len(tensor.shape) :] for tensor in (*call.inputs, *call.outputs)]


def along(position: int, name: str, default: Any = None, **options: Any) -> Maker:
    """An operation that keeps the number of dimensions, and needs whole those in that argument."""

    def make(call: Call) -> Rule:
        dims = call.argument(position, name, default)
        if dims in (None, ()):
            return Rule(call=call)
        return Factors(
            call=call, dims=broadcast(call, [dims] if isinstance(dims, int) else dims), **options
        )

    return make


def reducing(position: int, default: int | None = None) -> Maker:
    """An operation that needs whole the dimension in that argument, and may drop it."""

    def make(call: Call) -> Rule | None:
        dim, rank = call.argument(position, "dim", default), len(call.inputs[0].shape)
        if dim is None:
            return None
        source: list[Dim] = [None if d == dim % rank else d for d in range(rank)]
        is_kept = len(call.outputs[0].shape) == rank
        result = source if is_kept else [name for name in source if name is not None]
        return Factors(call=call, dims=[source, *[result] * len(call.outputs)])

    return make


def last_whole(count: int) -> Maker:
    """So many last dimensions of every tensor stay whole."""
    return lambda call: Factors(call=call, dims=broadcast(call, range(-count, 0)))
