"""The objective as a linear program, in which a unit may take fractions of its choices.

    x[u, c]       the share of unit u that takes choice c   sum over c of x[u, c] = 1
    y[r, p, q]    a value written as p is read as q by r    its margins match the two units' x
    z[p, q]       the value is converted from p to q        z[p, q] >= y[r, p, q] for every r

If no unit does take fractions, its answer is the cheapest there is. That is usual for transformers.
"""

from collections.abc import Iterable

import numpy as np

from meshwright.planner.objective import End, Link, Objective

_ROUNDING = 1e-6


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

    def minimise(self) -> np.ndarray | None:
        # SciPy is slow to import, and many plans need none of it.
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csr_array

        rows, columns, numbers = zip(*self.entries)
        matrix = csr_array((numbers, (rows, columns)), shape=(len(self.bounds), len(self.costs)))
        constraints = LinearConstraint(matrix, *map(np.array, zip(*self.bounds)))
        result = milp(self.costs, constraints=constraints, bounds=Bounds(0, 1))
        return np.asarray(result.x) if result.success else None


def proven_cheapest(objective: Objective) -> list[int] | None:
    """Each unit's choice in the linear program's answer; None if that has fractions."""
    program = _Program()
    x = [[program.variable(cost) for cost in costs.tolist()] for costs in objective.costs]
    for variables in x:
        program.constrain(variables, (), 1, 1)
    for link in objective.links:
        _add_link(program, x, link)
    shares = program.minimise()
    if shares is None or any(shares[variables].max() < 1 - _ROUNDING for variables in x):
        return None
    return [int(shares[variables].argmax()) for variables in x]


def _add_link(program: _Program, x: list[list[int]], link: Link) -> None:
    def by_placement(end: End) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for placement, variable in zip(end.placements.tolist(), x[end.unit]):
            found.setdefault(placement, []).append(variable)
        return found

    written, is_shared = by_placement(link.writer), len(link.readers) > 1
    conversions = link.conversions.tolist()
    z: dict[tuple[int, int], int] = {}
    for read in map(by_placement, link.readers):
        y = {}
        for p in written:
            for q in read:
                cost = conversions[p][q]
                y[p, q] = program.variable(0 if is_shared else cost)
                if cost and is_shared:
                    if (p, q) not in z:
                        z[p, q] = program.variable(cost)
                    program.constrain([z[p, q]], [y[p, q]], 0, 1)
        for p, variables in written.items():
            program.constrain([y[p, q] for q in read], variables, 0, 0)
        for q, variables in read.items():
            program.constrain([y[p, q] for p in written], variables, 0, 0)
