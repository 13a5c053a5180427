"""The integer program that picks one choice for each unit on one mesh axis.

    x[u, c] = 1   unit u takes choice c                     sum over c of x[u, c] = 1
    y[r, p, q]    a value written as p is read as q by r    its margins match the two units' x
    z[p, q]       the value is converted from p to q        z[p, q] >= y[r, p, q] for every r

The objective is the cost of the choices plus the cost of the conversions. Through z, a conversion
is paid for once, however many readers share it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from meshwright.errors import MeshwrightError
from meshwright.layout.placement import Placement
from meshwright.planner.problem import Edge, Unit
from meshwright.rules.rule import Choice

Conversion = Callable[[Edge, Placement, Placement, bool], float]
"""The cost of reading a value in another placement, and whether that is on another mesh."""


class _Program:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self.entries: list[tuple[int, int, float]] = []
        self.bounds: list[tuple[float, float]] = []

    def variable(self, cost: float) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def constrain(self, plus: Iterable[int], minus: Iterable[int], low: float, high: float) -> None:
        row = len(self.bounds)
        self.entries += [(row, v, 1.0) for v in plus] + [(row, v, -1.0) for v in minus]
        self.bounds.append((low, high))

    def minimise(self, integers: int) -> np.ndarray:
        from scipy.optimize import (
            Bounds,
            LinearConstraint,
            milp,
        )  # slow, and a cached plan needs none
        from scipy.sparse import csr_array

        rows, columns, numbers = zip(*self.entries)
        matrix = csr_array((numbers, (rows, columns)), shape=(len(self.bounds), len(self.costs)))
        result = milp(
            self.costs,
            constraints=LinearConstraint(matrix, *map(np.array, zip(*self.bounds))),
            integrality=np.arange(len(self.costs)) < integers,
            bounds=Bounds(0, 1),
            options={"mip_rel_gap": 1e-6, "time_limit": 120},
        )
        if result.x is None:
            raise MeshwrightError(f"the planner found no plan: {result.message}")
        return np.asarray(result.x)


def solve(
    choices: Mapping[Unit, Mapping[Choice, float]], edges: Mapping[Edge, int], convert: Conversion
) -> dict[Unit, Choice]:
    """The cheapest choices. Each is given with its cost, and each edge with its multiplicity."""
    program = _Program()
    x: dict[Unit, dict[Choice, int]] = {}
    for unit, costs in choices.items():
        least = min(costs.values())
        x[unit] = {c: program.variable((cost - least) * unit.count) for c, cost in costs.items()}
        program.constrain(x[unit].values(), (), 1, 1)
    integers = len(program.costs)
    if integers > len(choices):
        for edge, count in edges.items():
            if edge.writer[0] in x:
                _add_edge(program, x, edge, count, convert)
        solution = program.minimise(integers)
    else:
        solution = np.ones(integers)
    return {unit: max(x[unit], key=lambda choice: solution[x[unit][choice]]) for unit in x}


def _add_edge(
    program: _Program,
    x: Mapping[Unit, Mapping[Choice, int]],
    edge: Edge,
    count: int,
    convert: Conversion,
) -> None:
    def by_placement(unit: Unit, side: int, index: int) -> dict[Placement, Sequence[int]]:
        found = defaultdict(list)
        for choice, variable in x[unit].items():
            found[choice[side][index]].append(variable)
        return dict(found)

    written = by_placement(edge.writer[0], 1, edge.writer[1])
    readers = [(port, far) for port, far in edge.readers if port[0] in x]
    z: dict[tuple[Placement, Placement, bool], int] = {}
    for (unit, index), far in readers:
        read = by_placement(unit, 0, index)
        y = {}
        for p in written:
            for q in read:
                cost = convert(edge, p, q, far) * count
                y[p, q] = program.variable(cost if len(readers) == 1 else 0)
                if cost and len(readers) > 1:
                    if (p, q, far) not in z:
                        z[p, q, far] = program.variable(cost)
                    program.constrain([z[p, q, far]], [y[p, q]], 0, 1)
        for p, variables in written.items():
            program.constrain([y[p, q] for q in read], variables, 0, 0)
        for q, variables in read.items():
            program.constrain([y[p, q] for p in written], variables, 0, 0)
