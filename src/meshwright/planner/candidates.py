"""The placements that the solver is offered on one mesh axis. The rules spread them from seeds."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from meshwright.layout import cuts
from meshwright.layout.placement import Shape, Split
from meshwright.planner.problem import Edge, Port, Unit
from meshwright.rules.rule import Choice, Windows, end_to_end

Seed = tuple[Port, Split]
"""A split of one tensor of a unit, with tensors numbered inputs first."""

_MOST_TILINGS = 8
_MOST_WAYS = 8
"""To cut up one dimension. More come from an edge that moves in a loop, and none is offered: the
solver's problem grows with the square of their number."""


class Spread:
    def __init__(self, units: Iterable[Unit], edges: Iterable[Edge]) -> None:
        self._linked: dict[Port, dict[Port, None]] = defaultdict(dict)
        self._tilings: list[tuple[Port, int, list[Port]]] = []
        self._units = dict.fromkeys(units)
        for edge in edges:
            writer = (edge.writer[0], len(edge.writer[0].inputs) + edge.writer[1])
            readers = [port for port, _ in edge.readers if port[0] in self._units]
            if writer[0] in self._units:
                for reader in readers:
                    self._linked[writer][reader] = self._linked[reader][writer] = None
            self._add_tilings(readers)
        self._add_tilings((unit, len(unit.inputs)) for unit in self._units if len(unit.inputs) > 1)
        ways: dict[tuple[Shape, int], set[tuple[Shape, ...]]] = defaultdict(set)
        for parent, dim, parts in self._tilings:
            ways[_shape(parent), dim].add(tuple(map(_shape, parts)))
        self._tilings = [t for t in self._tilings if len(ways[_shape(t[0]), t[1]]) <= _MOST_WAYS]

    def _add_tilings(self, ports: Iterable[Port]) -> None:
        """Note where these ports, which hold one value, are cut into parts that cover it."""
        found: dict[tuple[int, Port | None], dict[tuple[int, int], Port]] = defaultdict(dict)
        parents = {}
        for unit, tensor in ports:
            rule = unit.rule
            if isinstance(rule, Windows) and rule.parent == tensor:
                key = (rule.dim, (unit, tensor) if tensor else None)
                parents[key] = ((unit, tensor), rule.shapes[tensor][rule.dim])
                found[key].update({span: (unit, part) for part, span in rule.windows.items()})
        for key, parts in found.items():
            parent, size = parents[key]
            spans = sorted(parts)
            if [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), size]:
                self._tilings.append((parent, key[0], [parts[span] for span in spans]))

    def choices(self, seeds: Iterable[Seed]) -> tuple[dict[Unit, list[Choice]], set[Seed]]:
        """Each unit's choices with a split in them, and every split that reached a tensor."""
        found: dict[Unit, dict[Choice, None]] = {unit: {} for unit in self._units}
        reached: dict[Port, dict[Split, None]] = defaultdict(dict)
        pending = list(seeds)
        while pending:
            while pending:
                port, split = pending.pop()
                if split in reached[port]:
                    continue
                reached[port][split] = None
                pending += [(other, split) for other in self._linked[port]]
                unit, tensor = port
                choice = _following(unit, tensor, split)
                if choice is not None and choice not in found[unit]:
                    found[unit][choice] = None
                    pending += [
                        ((unit, other), placement)
                        for other, placement in enumerate((*choice.inputs, *choice.outputs))
                        if isinstance(placement, Split)
                    ]
            pending = [seed for seed in self._segmented(reached) if seed[1] not in reached[seed[0]]]
        splits = {(port, split) for port in reached for split in reached[port]}
        return {unit: list(choices) for unit, choices in found.items()}, splits

    def _segmented(self, reached: dict[Port, dict[Split, None]]) -> Iterable[Seed]:
        """Splits of a whole that cut each of its parts in one piece per rank."""
        for parent, dim, parts in self._tilings:
            options = []
            for part in parts:
                size = _shape(part)[dim]
                splits = [s for s in reached[part] if s.dim == dim]
                plain = [s.cut for s in splits if cuts.period(s.cut) == size]
                options.append([(cut, size) for cut in sorted(plain, key=cuts.largest_share)])
            for combination in itertools.islice(itertools.product(*options), _MOST_TILINGS):
                cut = end_to_end(combination)
                if len(cut) <= 4 * len(parts):
                    yield parent, Split(dim, cut)


def _shape(port: Port) -> Shape:
    unit, tensor = port
    return (*unit.inputs, *unit.outputs)[tensor].shape


def _following(unit: Unit, tensor: int, split: Split) -> Choice | None:
    if unit.rule is not None:
        return unit.rule.following(tensor, split)
    return Choice((split,) * len(unit.inputs), (split,)) if unit.source else None
