"""What the solver minimises on one mesh axis, as arrays. Units and their choices are numbered.

    the sum over units u of costs[u][choice of u]
    + the sum over values, and over each placement q that some reader of the value wants,
      of conversions[placement that its writer gives, q]

So a conversion is paid for once, however many readers share it.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from meshwright.layout.placement import Placement
from meshwright.planner.problem import Edge, Unit
from meshwright.rules.rule import Choice

Conversion = Callable[[Edge, Placement, Placement, bool], float]
"""The cost of reading a value in another placement, and whether that is on another mesh."""

Key = TypeVar("Key", bound=Hashable)


class End(NamedTuple):
    """A unit that writes or reads a value, and the value's placement under each of its choices."""

    unit: int
    placements: np.ndarray


class Link(NamedTuple):
    """A value. The writer's placements number the rows of `conversions`, the readers' columns."""

    writer: End
    readers: list[End]
    conversions: np.ndarray


@dataclass(frozen=True)
class Objective:
    costs: list[np.ndarray]
    links: list[Link]

    @classmethod
    def of(
        cls,
        choices: Mapping[Unit, Mapping[Choice, float]],
        edges: Mapping[Edge, int],
        convert: Conversion,
    ) -> "Objective":
        """Each choice is given with its cost, and each edge with its multiplicity."""
        numbers = {unit: number for number, unit in enumerate(choices)}
        costs = [np.array(list(priced.values())) * unit.count for unit, priced in choices.items()]
        links = []
        for edge, count in edges.items():
            writer, output = edge.writer
            if writer not in numbers:
                continue
            given: dict[Placement, int] = {}
            wanted: dict[tuple[Placement, bool], int] = {}
            written = _numbered((choice.outputs[output] for choice in choices[writer]), given)
            readers = [
                End(numbers[unit], _numbered(((c.inputs[i], far) for c in choices[unit]), wanted))
                for (unit, i), far in edge.readers
                if unit in numbers
            ]
            if readers:
                prices = np.array([[convert(edge, p, *q) for q in wanted] for p in given])
                links.append(Link(End(numbers[writer], written), readers, prices * count))
        return cls([each - each.min() for each in costs], links)


def _numbered(keys: Iterable[Key], numbers: dict[Key, int]) -> np.ndarray:
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
