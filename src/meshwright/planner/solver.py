"""Picking one choice for each unit on one mesh axis, with a bounded amount of work.

Every bound is a count, and none a time, so the answer does not depend on the machine's speed.
"""

from collections.abc import Mapping

from meshwright.planner.elimination import Elimination
from meshwright.planner.objective import Conversion, Objective
from meshwright.planner.problem import Edge, Unit
from meshwright.planner.relaxation import proven_cheapest
from meshwright.rules.rule import Choice

_MOST_RELAXED_CHOICES = 6000
"""The linear program takes about a second at this size, and grows with about its square."""


def solve(
    choices: Mapping[Unit, Mapping[Choice, float]], edges: Mapping[Edge, int], convert: Conversion
) -> dict[Unit, Choice]:
    """The cheapest choices found. Each is given with its cost, and each edge with its count."""
    objective = Objective.of(choices, edges, convert)
    elimination = Elimination(objective)
    picks = elimination.in_one_pass()
    if picks is None and sum(map(len, objective.costs)) <= _MOST_RELAXED_CHOICES:
        picks = proven_cheapest(objective)
    if picks is None:
        picks = elimination.in_rounds()
    return {unit: list(priced)[pick] for (unit, priced), pick in zip(choices.items(), picks)}
