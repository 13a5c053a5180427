"""The costs that the solver minimises on one mesh axis. The unit is one typical activation sent."""

import math
from collections.abc import Container
from dataclasses import dataclass
from statistics import median

from meshwright.ir.call import VIEWS, TensorType
from meshwright.ir.kernels import COLLECT
from meshwright.layout import cuts
from meshwright.layout.placement import REPLICATED, Pending, Placement, Split
from meshwright.layout.routes import hop_kinds
from meshwright.planner.candidates import Seed
from meshwright.planner.problem import Edge, Problem, Unit
from meshwright.rules.rule import Choice

MATRIX = 8.0
"""For each byte of a matrix operation or matrix left on a rank. It outweighs any traffic, since
whoever asks for an axis wants the work and the weights divided."""
UNWANTED = 100.0
"""Times the traffic of moving a weight over `tp`, which would turn it into ZeRO-3, or rows over
`dp`."""
ELEMENTWISE = 0.02
"""For each byte that other operations write."""
LAUNCH_BOUND_BYTES = 4 << 20
"""Below this size an elementwise kernel takes no less time for being split."""
TOLERATED_IMBALANCE = 1.34
"""The fullest rank may have this much of an even share, as with 3 KV heads on 2 ranks. Evening
that out would take four times the collectives."""
LATENCY = 0.02
TIE_BREAK = 1e-4


def _share(placement: Placement) -> float:
    return cuts.largest_share(placement.cut) if isinstance(placement, Split) else 1.0


@dataclass
class AxisCosts:
    """`carries_batch` is true of a data axis and of `cp`. `sequence_parallel` is a wish.

    Rows should stay on their rank, but the splits `of_items` have to be gathered for their rows.
    """

    problem: Problem
    ranks: int
    carries_batch: bool
    sequence_parallel: bool | None
    divides_sequences: bool
    of_items: Container[Seed] = ()

    def __post_init__(self) -> None:
        units = self.problem.units.values()
        heavy = [self._bytes(u, 0) for u in units if u.rule and u.rule.heavy and u.learned]
        self._typical = max(median(heavy or [1.0]), 1.0)
        # Activations grow with the batch, and weights do not. A typical matrix counts as at least
        # one of them, or with many tokens it would be cheapest to split those and keep it whole.
        matrices = [self._bytes(u, len(u.inputs)) for u in units if self._is_matrix(u)]
        self._matrix_scale = 1.0
        if matrices and not self.carries_batch:
            self._matrix_scale = max(self._typical / max(median(matrices), 1.0), 1.0)

    def _is_matrix(self, unit: Unit) -> bool:
        named = unit.source is not None and unit.source.name in self.problem.matrices
        return named and len(unit.outputs[0].shape) > 1

    def _bytes(self, unit: Unit, tensor: int) -> float:
        """The size of one of a unit's tensors, after the axes that have been planned."""
        types: tuple[TensorType, ...] = (*unit.inputs, *unit.outputs)
        shares = (_share((*c.inputs, *c.outputs)[tensor]) for c in unit.chosen.values())
        return types[tensor].bytes * math.prod(shares)

    def of_choice(self, unit: Unit, choice: Choice) -> float:
        placements = (*choice.inputs, *choice.outputs)
        result = len(unit.inputs)
        share = min(map(_share, placements), default=1.0)
        if share * self.ranks <= TOLERATED_IMBALANCE:
            share = (1 + (share * self.ranks - 1) * TIE_BREAK) / self.ranks
        cost = TIE_BREAK * any(isinstance(p, Pending) for p in choice.inputs)
        if unit.rule is not None and unit.rule.call.op == COLLECT and not cost:
            cost = LATENCY  # better to reduce once, after the micro-batches
        size = 0.0
        if unit.source is None and unit.rule is None and cost:
            # A partial result is reduced at the end of the step, together with the others.
            cost = LATENCY / 2 + self._bytes(unit, 0) / self._typical
        elif unit.source is not None:
            if self._is_matrix(unit):
                size = MATRIX * self._matrix_scale * share * self._bytes(unit, result)
            if choice.inputs and isinstance(choice.inputs[0], Pending):
                size += 2 * self._bytes(unit, result) * (self.ranks - 1) / self.ranks
        elif unit.rule is not None and unit.rule.heavy and unit.learned:
            size = MATRIX * share * sum(self._bytes(unit, i) for i in range(len(placements)))
            if unit.rule.discourages(choice) and not self.divides_sequences:
                size += MATRIX * self._bytes(unit, result)
        elif unit.rule is not None and unit.rule.call.op not in VIEWS:
            size = ELEMENTWISE * self._elementwise_bytes(unit, divided=share < 1)
        elif self.divides_sequences and unit.learned and share == 1:
            cost += LATENCY / 10  # so that keys are gathered last, and not kept whole as a view
        return cost + size / self._typical

    def _elementwise_bytes(self, unit: Unit, divided: bool) -> float:
        size = self._bytes(unit, len(unit.inputs)) / (self.ranks if divided else 1)
        # What depends on no weight always pays, or the loss would compare labels with every class.
        if self.carries_batch or self.sequence_parallel or not unit.learned:
            return size
        if self.sequence_parallel is None:
            return max(size, LAUNCH_BOUND_BYTES * self.problem.graph.micro_batches)
        return 0.0

    def of_conversion(self, edge: Edge, source: Placement, target: Placement, far: bool) -> float:
        kinds = hop_kinds(source, target)
        if far and isinstance(source, Pending):  # only whole numbers cross between meshes
            kinds = (*hop_kinds(source, REPLICATED), *hop_kinds(REPLICATED, target))
        unit, output = edge.writer
        size = self._bytes(unit, len(unit.inputs) + output) / self._typical
        if edge.weight:
            size *= self._matrix_scale
        passes = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
        cost = 0.0
        for kind in kinds:
            if kind in passes:
                cost += LATENCY + size * passes[kind] * (self.ranks - 1) / self.ranks
            else:
                cost += TIE_BREAK * (1 if kind == "slice" else 3)
        moves = any(kind in passes for kind in kinds)
        unwanted = (edge.weight and moves) or (
            self.sequence_parallel is False and "reduce_scatter" in kinds
        )
        if self.carries_batch:
            unwanted = not edge.weight and moves and isinstance(source, Split)
            is_of_items = ((unit, len(unit.inputs) + output), source) in self.of_items
            unwanted = unwanted and not self.divides_sequences and not is_of_items
        return cost * UNWANTED if unwanted else cost
