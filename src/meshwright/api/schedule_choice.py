"""`schedule="auto"`: the pipeline schedule that is predicted to be fastest, memory allowing.

It must never make a run too large that would fit under 1F1B. So another schedule is taken only if
it needs no more memory than that, or leaves plenty of room.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from meshwright.errors import MeshwrightWarning, ShardingError
from meshwright.ir.graph import Graph
from meshwright.layout.mesh import Mesh
from meshwright.planner import parameter_meshes
from meshwright.planner.plan import Plan
from meshwright.planner.stage_partition import cut_work, products_of
from meshwright.predict.memory import is_comfortable
from meshwright.predict.prediction import Prediction
from meshwright.program import schedules
from meshwright.strategy import Strategy

T = TypeVar("T")
_LEAST_MULTIPLY_ADDS = 1e9
"""Of a rank and a micro-batch. With fewer, launches outweigh what any schedule saves."""
_WORTH_IT = 1.02
_FINALISTS = 2


def options(strategy: Strategy, mesh: Mesh, is_dynamic: bool, known: Plan | None) -> list[Strategy]:
    """Those that agree with what the user has named and with a known plan, the plainest first."""
    ranks, cuts, count = mesh.sizes["pp"], strategy.pipeline_cuts, strategy.virtual_stages
    pairs = list(schedules.WORTH_TRYING)
    if count or (known and (count := _stages_per_rank(known, ranks))):
        pairs = [("1f1b", count), *((name, count) for name, v in pairs if (v > 1) == (count > 1))]
    found = [
        schedules.with_schedule(strategy, name, virtual)
        for name, virtual in dict.fromkeys(pairs)
        if schedules.takes(name, ranks, strategy.micro_batches)
        and (name != "zbv" or virtual == 2)
        and not (is_dynamic and name in schedules.SPLITTING)
        and len(cuts) in (0, ranks * virtual - 1)
    ]
    found = [each for each in found if known is None or _lies_as_planned(each, mesh, known)]
    return found or [schedules.with_schedule(strategy, "1f1b", strategy.stages_per_rank)]


def _stages_per_rank(plan: Plan, ranks: int) -> int:
    return max((each.stage for each in plan.parameters.values()), default=0) // ranks + 1


def _lies_as_planned(strategy: Strategy, mesh: Mesh, plan: Plan) -> bool:
    layers = parameter_meshes.layers(mesh)
    firsts = [layers[owner].ranks[0] for owner in schedules.stage_owners(strategy, len(layers))]
    return all(
        each.stage < len(firsts) and firsts[each.stage] in each.stored.mesh
        for each in plan.parameters.values()
    )


def fastest(
    choices: list[Strategy], graph: Graph, mesh: Mesh, predict: Callable[[Strategy], Prediction]
) -> Strategy:
    """The work of the stages shows which are worth a prediction from their Programs."""
    plain, ranks = choices[0], mesh.sizes["pp"]
    work = sum(map(products_of, graph.nodes))
    is_small = work < _LEAST_MULTIPLY_ADDS * len(mesh.ranks) * plain.micro_batches
    if len(choices) == 1 or plain.micro_batches == 1 or is_small:
        return plain

    def rough(strategy: Strategy) -> float:
        length, owners = (
            schedules.step_length(strategy, ranks),
            schedules.stage_owners(strategy, ranks),
        )
        return length(cut_work(graph, owners, strategy.pipeline_cuts, length, strategy.bitwise))

    with warnings.catch_warnings(action="ignore", category=MeshwrightWarning):
        lengths = _those_that_work(rough, choices)
        faster = [each for each in lengths if lengths[each] * _WORTH_IT < lengths.get(plain, 0)]
        faster.sort(key=lambda each: lengths[each] * _WORTH_IT ** (each.stages_per_rank - 1))
        base = _those_that_work(predict, [plain] * bool(faster)).get(plain)
        if base is None:
            return plain
        while faster:
            finalists, faster = faster[:_FINALISTS], faster[_FINALISTS:]
            good = {
                each: found.step_seconds
                for each, found in _those_that_work(predict, finalists).items()
                if found.step_seconds * _WORTH_IT < base.step_seconds
                and (
                    found.peak_memory_bytes <= base.peak_memory_bytes
                    or is_comfortable(found.peak_memory_bytes, found.hardware)
                )
            }
            if good:
                return min(good, key=good.__getitem__)
    return plain


def _those_that_work(
    function: Callable[[Strategy], T], choices: list[Strategy]
) -> dict[Strategy, T]:
    """A model may have too few blocks for a schedule's stages."""
    found = {}
    for each in choices:
        with suppress(ShardingError):
            found[each] = function(each)
    return found
