"""Dealing a model's blocks to pipeline stages."""

import difflib
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby

from meshwright.errors import MeshwrightWarning, ShardingError
from meshwright.graph.graph import Graph
from meshwright.ir.call import VIEWS
from meshwright.ir.node import Node
from meshwright.layout.mesh import Mesh
from meshwright.planner.plan import ParameterPlan
from meshwright.planner.stages import working_nodes


def deal(
    graph: Graph, meshes: Sequence[Mesh], starts: Sequence[str], stored: Mapping[str, ParameterPlan]
) -> dict[Node, int]:
    """The stage of each working node.

    `starts` are the modules that the user wants to begin the later stages. Once parameters are
    `stored`, they decide.
    """
    nodes = working_nodes(graph)
    runs, stages = _runs(nodes, starts), len(meshes)
    if stored:
        dealt = _as_stored(graph, runs, meshes, stored)
    elif starts:
        dealt = _at_named_starts(runs, starts)
    else:
        blocks = len({node.origin.block for node in nodes} - {""})
        limit = blocks if blocks > 1 else len(runs)
        if stages > limit:
            raise ShardingError(
                f"the pipeline has {stages} stages (pp times virtual_stages), but the model has "
                f"only {limit} blocks to deal out. Make that product at most {limit}."
            )
        dealt = _balanced([sum(map(_work, run)) for run in runs], stages)
    return {node: stage for run, stage in zip(runs, dealt) for node in run}


def warn_of_undivided_weights(graph: Graph) -> None:
    """A stage keeps a copy of each weight that it reads, which in this staged graph may be all."""
    held: dict[Mesh | None, set[str]] = {}
    for source in graph.inputs:
        if source.kind == "parameter":
            held.setdefault(source.mesh, set()).add(source.name)
    names = set().union(*held.values())
    if len(held) > 1 and names in held.values():
        warnings.warn(
            "one pipeline stage reads every weight of the model, so it has to hold them all. Run "
            "the model once, on its inputs joined along the rows, and give a penalty on the "
            "weights as the optimizer's weight_decay.",
            MeshwrightWarning,
            stacklevel=1,
        )


def _is_in(node: Node, module: str) -> bool:
    return f"{node.origin.module}.".startswith(f"{module}.")


def _runs(nodes: list[Node], starts: Sequence[str]) -> list[list[Node]]:
    """What stays together: a repeated module, or what lies between two of them.

    Without repeated modules, or with named starts, any module with weights can begin a run.
    """
    if len({node.origin.block for node in nodes} - {""}) > 1 and not starts:
        return [list(run) for _, run in groupby(nodes, lambda node: node.origin.block)]
    runs: list[list[Node]] = []
    for _, group in groupby(nodes, lambda node: node.origin.position):
        run = list(group)
        if runs and not starts and not any(map(_is_matrix_work, run)):
            runs[-1] += run
        else:
            runs.append(run)
    return runs


def _at_named_starts(runs: list[list[Node]], starts: Sequence[str]) -> list[int]:
    firsts = [0]
    for module in starts:
        inside = [i for i, run in enumerate(runs) if any(_is_in(node, module) for node in run)]
        if not inside:
            known = {node.origin.block or node.origin.module for run in runs for node in run}
            near = difflib.get_close_matches(module, sorted(known), 1, 0)
            raise ShardingError(
                f'pipeline_cuts names "{module}", which is no module that the forward pass runs. '
                f'The nearest is "{near[0]}".'
            )
        if inside[0] <= firsts[-1]:
            raise ShardingError(
                f'pipeline_cuts leaves the stage before "{module}" empty. Name the first module '
                "of each stage but the first, in the order in which they run."
            )
        firsts.append(inside[0])
    return [sum(first <= i for first in firsts) - 1 for i in range(len(runs))]


def _as_stored(
    graph: Graph,
    runs: list[list[Node]],
    meshes: Sequence[Mesh],
    stored: Mapping[str, ParameterPlan],
) -> list[int]:
    """Each run goes to the first stage, from that of the run before, that has all its weights."""
    plans = {i.value: stored[i.name] for i in graph.inputs if i.kind == "parameter"}
    working = {node for run in runs for node in run}
    for node in graph.nodes:
        if node not in working and node.inputs and node.inputs[0] in plans:
            plans[node.outputs[0]] = plans[node.inputs[0]]
    dealt = [0]
    for run in runs:
        read = [plans[value] for node in run for value in node.inputs if value in plans]
        first = min(max([dealt[-1], *(plan.stage for plan in read)]), len(meshes) - 1)
        later = range(first, len(meshes))
        holding = (s for s in later if all(meshes[s].ranks[0] in p.stored.mesh for p in read))
        dealt.append(next(holding, first))
    return dealt[1:]


def _is_matrix_work(node: Node) -> bool:
    return node.call.name in ("mm", "bmm", "attention", "convolution", "lookup")


def _work(node: Node) -> float:
    """Multiply-adds, with each element that is written counted as 32 of them."""
    inputs, result = node.call.inputs, node.call.outputs[0]
    depth = 0
    if node.call.name in ("mm", "bmm"):
        depth = inputs[0].shape[-1]
    elif node.call.name == "attention":
        depth = inputs[1].shape[2] * (1 if node.call.args[-2] else 2)
    elif node.call.name == "convolution":
        depth = math.prod(inputs[1].shape[1:])
    return result.numel * (depth + (0 if node.call.op in VIEWS else 32))


def _balanced(work: list[float], stages: int) -> list[int]:
    """Consecutive shares, none empty, whose fourth powers add up to the least."""
    total = list(accumulate(work, initial=0.0))
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for stage in range(stages):
        best = {
            stop: min(
                (cost + (total[stop] - total[start]) ** 4, [*dealt, *[stage] * (stop - start)])
                for start, (cost, dealt) in best.items()
                if start < stop
            )
            for stop in range(stage + 1, len(work) + 1)
        }
    return best[len(work)][1]
