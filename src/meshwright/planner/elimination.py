"""Minimising the objective by dynamic programming, in a time that is linear in its size.

The objective is a sum of *tables*, each with an axis for each of a few variables. To *eliminate* a
variable, its tables are added up and minimised over it, which leaves one table over its neighbours.
When all are gone, they take their best values in the reverse order. This is exact.

Where every such sum would be too large, as across the skip connections of a UNet, some variables
are held at the best answer so far, and the rest are solved exactly. Each round holds other ones, so
the cost falls or stays.
"""

import heapq
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from meshwright.planner.objective import Link, Objective

Scope = tuple[int, ...]
"""The variables of a table, in ascending order. Each has at least two values."""
Table = tuple[Scope, np.ndarray]

_LARGEST_LINK = 1 << 12
_LARGEST_FIRST_SUM = 1 << 13
"""Sums of up to this many entries are taken once, for all rounds."""
_LARGEST_SUM = 1 << 18
_MOST_ROUNDS, _MOST_IDLE_ROUNDS = 12, 5
_NO_GAIN = 1e-9


class _Tables:
    """A sum of tables, from which variables are removed one by one."""

    def __init__(self, sizes: Sequence[int], tables: Iterable[Table]) -> None:
        self.sizes = sizes
        self.left: dict[Scope, np.ndarray] = {}
        self.neighbours: dict[int, set[int]] = {}
        self._scopes: dict[int, dict[Scope, None]] = {}
        self._removed: list[tuple[int, list[Table]]] = []
        for scope, table in tables:
            self._add(scope, table)
        self._queue = sorted((self._sum_size(v), v) for v in self.neighbours)

    def _add(self, scope: Scope, table: np.ndarray) -> None:
        if scope in self.left:
            self.left[scope] = self.left[scope] + table
        elif scope:
            self.left[scope] = table
            for variable in scope:
                self._scopes.setdefault(variable, {})[scope] = None
                self.neighbours.setdefault(variable, set()).update(scope)

    def _sum_size(self, variable: int) -> float:
        """The entries of the sum of its tables. A variable counts among its own neighbours."""
        around = self.neighbours[variable]
        if len(around) >= _LARGEST_SUM.bit_length():
            return math.inf
        return math.prod([self.sizes[v] for v in around])

    def _remove(self, variable: int) -> tuple[list[Table], Scope]:
        """Its tables, and the other variables in them."""
        tables = [(scope, self.left.pop(scope)) for scope in self._scopes.pop(variable)]
        self._removed.append((variable, tables))
        for scope, _ in tables:
            for other in _without(scope, variable):
                del self._scopes[other][scope]
        others = tuple(sorted(self.neighbours.pop(variable) - {variable}))
        for other in others:
            self.neighbours[other].remove(variable)
        return tables, others

    def _requeue(self, variables: Iterable[int]) -> None:
        for variable in variables:
            heapq.heappush(self._queue, (self._sum_size(variable), variable))

    def eliminate_up_to(self, largest: int) -> int | None:
        """Eliminate the variables with the smallest sums. Gives the first whose sum is larger."""
        while self._queue:
            size, variable = self._queue[0]
            if variable not in self.neighbours or size != self._sum_size(variable):
                heapq.heappop(self._queue)
            elif size > largest:
                return variable
            else:
                self._eliminate(variable)
        return None

    def _eliminate(self, variable: int) -> None:
        tables, others = self._remove(variable)
        terms = []
        for scope, table in sorted(tables, key=lambda pair: pair[1].size):
            axis = scope.index(variable)
            first = table.transpose(axis, *range(axis), *range(axis + 1, len(scope)))
            terms.append(first.reshape(-1, *[self.sizes[v] if v in scope else 1 for v in others]))
        self._add(others, reduce(np.add, terms).min(0))
        self._requeue(others)

    def hold(self, variable: int, value: int | None) -> None:
        """With no value to hold it at, each of its tables takes the one that suits it best."""
        tables, others = self._remove(variable)
        for scope, table in tables:
            axis = scope.index(variable)
            rest = table.min(axis) if value is None else table.take(value, axis)
            self._add(_without(scope, variable), rest)
        self._requeue(others)

    def completed(self, values: Sequence[int]) -> list[int]:
        """With the best value for each removed variable, given those of the others."""
        found = list(values)
        for variable, tables in reversed(self._removed):
            lines = (
                table[tuple(slice(None) if v == variable else found[v] for v in scope)]
                for scope, table in tables
            )
            found[variable] = int(reduce(np.add, lines).argmin())
        return found


class Elimination:
    """The variables are the objective's units, and after them one for each widely read value."""

    def __init__(self, objective: Objective) -> None:
        self._units = len(objective.costs)
        self._sizes = [len(costs) for costs in objective.costs]
        tables: list[Table] = [(self._scope(u), costs) for u, costs in enumerate(objective.costs)]
        for link in objective.links:
            tables += self._tables_of(link)
        self._reduced = _Tables(self._sizes, tables)
        self._reduced.eliminate_up_to(_LARGEST_FIRST_SUM)

    def _scope(self, *variables: int) -> Scope:
        return tuple(sorted({v for v in variables if self._sizes[v] > 1}))

    def _tables_of(self, link: Link) -> Iterator[Table]:
        """With many readers, a new variable names the one conversion that they share, and each
        reader that wants another pays for its own."""
        writer, readers, conversions = link
        targets = np.arange(conversions.shape[1])
        scope = self._scope(writer.unit, *(reader.unit for reader in readers))
        if len(targets) == 1:
            scope = self._scope(writer.unit)
            yield scope, conversions[_along(scope, *writer), 0]
        elif math.prod(self._sizes[v] for v in scope) <= _LARGEST_LINK:
            wanted = (_along(scope, *reader)[..., None] == targets for reader in readers)
            prices = conversions[_along(scope, *writer)]
            yield scope, (prices * reduce(np.logical_or, wanted)).sum(-1)
        else:
            shared = len(self._sizes)
            self._sizes.append(len(targets))
            scope = self._scope(writer.unit, shared)
            yield scope, conversions[_along(scope, *writer), _along(scope, shared, targets)]
            for reader in readers:
                scope = self._scope(writer.unit, reader.unit, shared)
                target = _along(scope, *reader)
                is_own = target != _along(scope, shared, targets)
                yield scope, conversions[_along(scope, *writer), target] * is_own

    def _core(self) -> _Tables:
        return _Tables(self._sizes, self._reduced.left.items())

    def _choices(self, core_values: Sequence[int]) -> list[int]:
        return self._reduced.completed(core_values)[: self._units]

    def in_one_pass(self) -> list[int] | None:
        """Each unit's choice; None if some variable would have to be held."""
        core = self._core()
        if core.eliminate_up_to(_LARGEST_SUM) is not None:
            return None
        return self._choices(core.completed([0] * len(self._sizes)))

    def in_rounds(self) -> list[int]:
        """Each unit's choice. The draws are seeded, so it is the same on every run."""
        draws = random.Random(0)
        best = self._round(None, [1.0] * len(self._sizes))
        least, idle = self._cost(best), 0
        for _ in range(_MOST_ROUNDS - 1):
            found = self._round(best, [draws.random() for _ in self._sizes])
            if (cost := self._cost(found)) < least - _NO_GAIN:
                best, least, idle = found, cost, 0
            elif (idle := idle + 1) == _MOST_IDLE_ROUNDS:
                break
        return self._choices(best)

    def _round(self, best: Sequence[int] | None, weights: Sequence[float]) -> list[int]:
        """Where it is stuck, it holds the variable with the most neighbours, by these weights."""
        core = self._core()
        while (stuck := core.eliminate_up_to(_LARGEST_SUM)) is not None:
            around = sorted(core.neighbours[stuck])
            held = max(around, key=lambda v: len(core.neighbours[v]) * weights[v])
            core.hold(held, None if best is None else best[held])
        return core.completed([0] * len(self._sizes))

    def _cost(self, values: Sequence[int]) -> float:
        tables = self._reduced.left.items()
        return math.fsum(table[tuple(values[v] for v in scope)] for scope, table in tables)


def _without(scope: Scope, variable: int) -> Scope:
    return tuple([v for v in scope if v != variable])


def _along(scope: Scope, variable: int, entries: np.ndarray) -> np.ndarray:
    """An entry for each value of a variable, in a shape that broadcasts over a table."""
    return entries.reshape([-1 if v == variable else 1 for v in scope])
