"""What local graphs of different sizes have in common, so that one compiled function serves them.

A graph is a *form* and its *numbers*: the sizes of its inputs, and the integers and factors in its
calls. From a few graphs of one form, each number gets a formula in a few free ones:

    samples    [4, 100, 400, 99, 64]   [4, 128, 512, 127, 64]
    formulas    4   s+1  4(s+1)  s   64

A formula is a guess, but no harm comes from a wrong one. Code is used only for a graph whose
numbers are exactly what the formulas give, and which meets the compiler's own conditions.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

from meshwright.ir.call import Call
from meshwright.program.program import LocalGraph

Numbers = tuple[Any, ...]
_MOST_FACTORS, _MOST_CANDIDATES = 3, 24


def with_numbers(graph: LocalGraph, new: Callable[[Any], Any]) -> tuple[list[Any], list[Call]]:
    """The inputs' shapes and the calls, with each number replaced. Integers below 2 stay."""

    def replaced(item: Any) -> Any:
        if type(item) is int and item > 1:
            return new(item)
        return tuple(map(replaced, item)) if type(item) in (tuple, list) else item

    def call_of(call: Call) -> Call:
        args = replaced(call.args)
        if call.name in ("mul", "div") and type(args[1]) is float and math.isfinite(args[1]):
            args = (args[0], new(args[1]), *args[2:])  # such as one over the count of a mean
        return replace(call, args=args, kwargs={k: replaced(v) for k, v in call.kwargs.items()})

    shapes = [replaced(value.shape) for value in graph.inputs]
    return shapes, [call_of(node.call) for node in graph.nodes]


def form_and_numbers(graph: LocalGraph) -> tuple[Hashable, Numbers]:
    numbers: list[Any] = []
    shapes, calls = with_numbers(graph, lambda number: numbers.append(number) or type(number))  # type: ignore[func-returns-value]
    _, wiring, results, *_ = graph.key
    dtypes = [value.type.dtype for value in graph.inputs]
    described = [
        (call.op, call.args, call.kwargs, reads) for call, (_, reads) in zip(calls, wiring)
    ]
    return repr((shapes, dtypes, described, results, graph.on_host)), tuple(numbers)


class Formula(NamedTuple):
    """`scale` times the product of the numbers at the positions `factors`, plus `offset`."""

    scale: int
    factors: tuple[int, ...]
    offset: int


class Formulas(NamedTuple):
    """The positions of the `free` numbers, and the formula of each other, after its factors'."""

    free: tuple[int, ...]
    others: dict[int, Formula]

    @classmethod
    def fitted(cls, samples: Sequence[Numbers]) -> "Formulas":
        columns = list(zip(*samples))
        first: dict[Numbers, int] = {}
        free, others = list[int](), dict[int, Formula]()
        for position in sorted(range(len(columns)), key=lambda at: sum(columns[at])):
            column = columns[position]
            if len(set(column)) == 1:
                others[position] = Formula(0, (), column[0])
            elif type(column[0]) is float:
                free.append(position)
            elif column in first:
                others[position] = Formula(1, (first[column],), 0)
            else:
                if formula := next(_explaining(column, first), None):
                    others[position] = formula
                else:
                    free.append(position)
                first[column] = position
        return cls(tuple(free), others)

    def numbers(self, free: Sequence[Any]) -> tuple[Any, ...]:
        """All numbers, from integers or from symbols for the free ones."""
        found = dict(zip(self.free, free))
        for position, (scale, factors, offset) in self.others.items():
            found[position] = scale * math.prod(found[at] for at in factors) + offset
        return tuple(found[position] for position in range(len(found)))


def _explaining(column: Numbers, smaller: dict[Numbers, int]) -> Iterator[Formula]:
    """Multiples of products first, as a reshape gives; then sums, as a slice or a pad gives."""
    candidates = list(smaller)[:_MOST_CANDIDATES]
    for count in range(1, _MOST_FACTORS + 1):
        for factors in combinations_with_replacement(candidates, count):
            products = list(map(math.prod, zip(*factors)))
            scale = column[0] // products[0]
            if all(own == scale * product for own, product in zip(column, products)):
                yield Formula(scale, tuple(smaller[factor] for factor in factors), 0)
    for other in candidates:
        if len(offsets := {own - theirs for own, theirs in zip(column, other)}) == 1:
            yield Formula(1, (smaller[other],), offsets.pop())
