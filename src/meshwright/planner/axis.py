"""Planning one mesh axis: which placements are fixed by marks, and which the solver may choose."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from meshwright.errors import ShardingError
from meshwright.ir.call import Call
from meshwright.ir.graph import Input
from meshwright.ir.kernels import PIN
from meshwright.ir.local_function import LOCAL_MAP
from meshwright.layout import cuts
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import (
    REPLICATED,
    SUMMED,
    Layout,
    Pending,
    Placement,
    Shape,
    Split,
)
from meshwright.planner.candidates import Seed, Spread
from meshwright.planner.costs import AxisCosts
from meshwright.planner.decisions import OperationPlan
from meshwright.planner.problem import Problem, Unit
from meshwright.planner.solver import solve
from meshwright.rules.rule import Attending, Choice, Routed

EXPERT_AXIS, CONTEXT_AXIS = "ep", "cp"
DATA_AXES = ("dp", EXPERT_AXIS)
Given = Callable[[Unit], tuple[Layout | None, Layout | None]]
"""For a parameter's unit: its layout and that of its gradient, where they are already decided."""


def placement_on(layout: Layout, name: str, ranks: int) -> Placement | None:
    """The placement on the axis of that name and size, if the layout's mesh has one."""
    mesh = layout.mesh
    return layout.placements[mesh.names.index(name)] if mesh.sizes.get(name) == ranks else None


def pinned_layouts(call: Call, mesh: Mesh) -> tuple[tuple[Layout, ...], tuple[Layout, ...]] | None:
    """The layouts of a call's inputs and outputs, where a mark decides them."""
    if call.op == LOCAL_MAP:
        return call.args[0].inputs, call.args[0].outputs
    if call.op != PIN or isinstance(call.args[1], Mesh):
        return None
    layout = call.args[1] or Layout.replicated(mesh)
    return (layout,), (layout,)


@dataclass
class AxisPlanner:
    problem: Problem
    name: str
    ranks: int
    batch_axes: Collection[str]
    sequence_parallel: bool | None
    given: Given
    taken: Mapping[Unit, OperationPlan] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """An axis that carries the batch divides its rows, or else its sequences."""
        self.divides_rows = self.name in self.batch_axes
        self.divides_sequences = self.name == CONTEXT_AXIS and not self.divides_rows
        self.carries_batch = self.divides_rows or self.divides_sequences

    def plan(self) -> None:
        """Enter the axis in `chosen` of each unit whose mesh has it."""
        units = [
            u for u in self.problem.units.values() if u.mesh.sizes.get(self.name) == self.ranks
        ]
        pinned = {unit: choices for unit in units if (choices := self._pinned(unit))}
        seeds, of_items = self._items(units, pinned)
        offered = self._offered(units, pinned, seeds)
        wish = self.sequence_parallel
        if wish is None and any(map(_splits_an_activations_tokens, pinned.items())):
            wish = True

        costs = AxisCosts(
            self.problem, self.ranks, self.carries_batch, wish, self.divides_sequences, of_items
        )
        priced = {u: {c: costs.of_choice(u, c) for c in offered[u]} for u in units}
        for unit, choice in solve(priced, self.problem.edges, costs.of_conversion).items():
            unit.chosen[self.name] = choice

    def _items(
        self, units: list[Unit], pinned: dict[Unit, list[Choice]]
    ) -> tuple[list[Seed], set[Seed]]:
        """Seeds for the work on images or other items, and the splits that only those lead to.

        A tower may reorder its patches, which ends a split. Its next product begins another.
        """
        seeds: dict[bool, list[Seed]] = {True: [], False: []}
        for unit in (unit for unit in pinned if unit.source and self.divides_rows):
            seeds[bool(unit.source and unit.source.has_items)] += _splits(unit, pinned[unit][0])
        if not seeds[True]:
            return [], set()
        spread = Spread(units, self.problem.edges)
        offered, of_rows = spread.choices(seeds[False])
        of_items: set[Seed] = set()

        def follow(seed: Seed) -> None:
            choices, reached = spread.choices([seed])
            of_items.update(reached - of_rows)
            offered.update((unit, found) for unit, found in choices.items() if found)

        for seed in seeds[True]:
            follow(seed)
        for unit in units:
            is_work = unit.rule and unit.rule.call.name == "mm" and unit.learned
            if is_work and not offered[unit]:
                split = self._share_of_rows(unit.mesh, unit.inputs[0].shape)
                if isinstance(split, Split):
                    seeds[True].append(((unit, 0), split))
                    follow(seeds[True][-1])
        return seeds[True], of_items

    def _on_axis(self, layout: Layout | None) -> Placement | None:
        return None if layout is None else placement_on(layout, self.name, self.ranks)

    def _pinned(self, unit: Unit) -> list[Choice]:
        """The only choices of a unit that is marked, an input or an output; none for the rest."""
        source = unit.source
        if unit.rule is not None:
            sides = pinned_layouts(unit.rule.call, unit.mesh)
            if unit in self.taken:
                sides = self.taken[unit].inputs, self.taken[unit].outputs
            if sides is None:
                return []
            return [Choice(*(tuple(self._on_axis(at) or REPLICATED for at in s) for s in sides))]
        if source is None:
            return [Choice((REPLICATED,), ()), Choice((SUMMED,), ())]
        if source.kind != "parameter":
            placement = self._on_axis(source.mark) or REPLICATED
            if source.mark is None and source.rows and self.divides_rows:
                placement = self._share_of_rows(unit.mesh, source.value.shape)
            if source.mark is None and source.has_items and self.divides_rows:
                share = self._share_of_rows(unit.mesh, source.value.shape)
                return [Choice((), (each,)) for each in dict.fromkeys((share, placement))]
            return [Choice((), (placement,))]
        stored, gradient = map(self._on_axis, self.given(unit))
        if stored is None and self.carries_batch:
            stored = self._experts(source) if self.name == EXPERT_AXIS else REPLICATED
        if stored is None:
            return []
        if gradient is not None:
            return [Choice((gradient,), (stored,))]
        if stored != REPLICATED:
            return [Choice((stored,), (stored,))]
        gradients: list[Placement] = [SUMMED] if self.carries_batch else [REPLICATED, SUMMED]
        return [Choice((placement,), (stored,)) for placement in gradients]

    def _rows(self, shape: Shape) -> Placement:
        return Split(0, cuts.chunked(shape[0], self.ranks)) if shape[0] > 1 else REPLICATED

    def _share_of_rows(self, mesh: Mesh, shape: Shape) -> Placement:
        """Each data axis cuts the pieces of those before it."""
        wanted = tuple(0 if name in self.batch_axes else REPLICATED for name in mesh.names)
        layout = Layout.chunked(mesh, shape, wanted)
        return layout.placements[mesh.names.index(self.name)] if shape[0] > 1 else REPLICATED

    def _experts(self, source: Input) -> Placement:
        shape = source.value.shape
        if len(shape) != 3 or self.problem.experts.get(source.name) != shape[0]:
            return REPLICATED
        cut = cuts.chunked(shape[0], self.ranks)
        if not cuts.held(cut, shape[0], self.ranks - 1):
            raise ShardingError(
                f"the {shape[0]} experts of {source.name} leave the last of the {self.ranks} ranks "
                f'of "{self.name}" with none. Give that axis a size that divides {shape[0]}.'
            )
        return Split(0, cut)

    def _sequences(self, units: list[Unit]) -> list[Seed]:
        """Those that attention runs along. With none fused, those of the batch."""
        attending = [u for u in units if u.rule and u.rule.call.name == "attention"]
        places = [(unit, 2, unit.inputs[0]) for unit in attending] + [
            (unit, 1, unit.outputs[0])
            for unit in units
            if unit.source and unit.source.rows
            if len(unit.outputs[0].shape) == 2 + unit.outputs[0].dtype.is_floating_point
        ]
        if not places:
            raise ShardingError(
                f'"{self.name}" splits sequences, and this model has no attention, and its batch '
                'no sequence. Give those ranks to "dp".'
            )
        return [
            ((unit, 0), Split(dim, cuts.striped(type.shape[dim], self.ranks)))
            for unit, dim, type in places
            if type.shape[dim] > 1
        ]

    def _offered(
        self, units: list[Unit], pinned: dict[Unit, list[Choice]], seeds: list[Seed]
    ) -> dict[Unit, list[Choice]]:
        spread = Spread(units, self.problem.edges)
        marked = [seed for unit, choices in pinned.items() for seed in _splits(unit, choices[0])]
        offered, _ = spread.choices(
            marked + (self._sequences(units) if self.divides_sequences else seeds)
        )
        if not self.carries_batch:
            # This axis is for the model. Were it free to split the rows, it would be a second `dp`.
            rows = [
                ((unit, 0), placement)
                for unit in units
                if unit.source and unit.source.rows
                if isinstance(placement := self._rows(unit.outputs[0].shape), Split)
            ]
            taken = spread.choices(rows)[1]
            for unit, choices in spread.choices([*marked, *self._chunks(units)])[0].items():
                offered[unit] += [
                    choice
                    for choice in choices
                    if choice not in offered[unit]
                    and taken.isdisjoint(_splits(unit, choice))
                    and self._divides_evenly(unit, choice)
                ]
        for unit in units:
            if unit in pinned:
                offered[unit] = pinned[unit]
            elif unit.rule is not None:
                if isinstance(unit.rule, Routed) and self.name == EXPERT_AXIS:
                    offered[unit] += list(unit.rule.dispatching(offered[unit]))
                if isinstance(unit.rule, Attending) and self.divides_sequences:
                    offered[unit] = [*unit.rule.with_split_keys(offered[unit])] or offered[unit]
                offered[unit].insert(0, unit.rule.whole())
            else:
                offered[unit][:0] = [Choice((g,), (REPLICATED,)) for g in (REPLICATED, SUMMED)]
        self._offer_sums(offered, pinned)
        return offered

    def _chunks(self, units: list[Unit]) -> Iterator[Seed]:
        for unit in units:
            for tensor, type in enumerate(unit.outputs, len(unit.inputs)):
                for dim, size in enumerate(type.shape):
                    if size > 1 and unit.learned:
                        yield (unit, tensor), Split(dim, cuts.chunked(size, self.ranks))

    def _divides_evenly(self, unit: Unit, choice: Choice) -> bool:
        """Whether the splits divide what the earlier axes have left on the first rank."""
        types = (*unit.inputs, *unit.outputs)
        for (_, tensor), split in _splits(unit, choice):
            size = types[tensor].shape[split.dim]
            mine = cuts.held(split.cut, size, 0)
            for earlier in unit.chosen.values():
                other = (*earlier.inputs, *earlier.outputs)[tensor]
                if isinstance(other, Split) and other.dim == split.dim:
                    theirs = cuts.held(other.cut, size, 0)
                    both = cuts.count(cuts.common(mine, theirs))
                    if both * size != cuts.count(mine) * cuts.count(theirs):
                        return False
        return True

    def _offer_sums(
        self, offered: dict[Unit, list[Choice]], pinned: dict[Unit, list[Choice]]
    ) -> None:
        """Let linear operations pass a partial sum through, wherever one can arrive."""
        readers: dict[tuple[Unit, int], list[tuple[Unit, int]]] = {}
        for edge in self.problem.edges:
            readers.setdefault(edge.writer, []).extend(port for port, _ in edge.readers)
        pending = list(offered)
        while pending:
            writer = pending.pop()
            for output in range(len(writer.outputs)):
                if not any(choice.outputs[output] == SUMMED for choice in offered[writer]):
                    continue
                for unit, index in readers.get((writer, output), []):
                    if unit not in offered or unit in pinned or unit.rule is None:
                        continue
                    for choice in unit.rule.passing_sums():
                        if (
                            isinstance(choice.inputs[index], Pending)
                            and choice not in offered[unit]
                        ):
                            offered[unit].append(choice)
                            pending.append(unit)


def _splits(unit: Unit, choice: Choice) -> list[Seed]:
    placements = enumerate((*choice.inputs, *choice.outputs))
    return [((unit, tensor), p) for tensor, p in placements if isinstance(p, Split)]


def _splits_an_activations_tokens(pin: tuple[Unit, list[Choice]]) -> bool:
    """Such a mark asks for sequence parallelism."""
    unit, (choice, *_) = pin
    if unit.rule is None or unit.rule.call.op != PIN or not isinstance(choice.inputs[0], Split):
        return False
    return len(unit.inputs[0].shape) >= 3 and choice.inputs[0].dim < len(unit.inputs[0].shape) - 1
