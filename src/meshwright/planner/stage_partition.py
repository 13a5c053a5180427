"""Cutting a model into pipeline stages of about equal work, or where `pipeline_cuts` says."""

import difflib
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby

import numpy as np

from meshwright.errors import ShardingError, warn
from meshwright.ir.call import VIEWS
from meshwright.ir.flops import multiply_adds
from meshwright.ir.graph import Graph
from meshwright.ir.node import Node
from meshwright.layout.mesh import Mesh
from meshwright.planner.branches import never_backwards, side_by_side
from meshwright.planner.decisions import ParameterPlan
from meshwright.planner.stages import working_nodes
from meshwright.rules.table import rule_or_whole

_WORTH_A_CUT = 1.05
"""How much faster the slowest rank must get."""


def partition_stages(
    graph: Graph,
    meshes: Sequence[Mesh],
    starts: Sequence[str],
    stored: Mapping[str, ParameterPlan],
    is_static: bool,
) -> dict[Node, int]:
    """The stage of each working node.

    `starts` are the modules that the user wants to begin the later stages. Once parameters are
    `stored`, they decide. In static mode, branches lie side by side, or else a block is cut where
    that evens out the stages.
    """
    runs, stages = runs_of(graph, starts), len(meshes)
    branched = side_by_side(graph, runs, lambda run: work_of([run])[0]) if is_static else None
    runs, cuts_blocks = branched or runs, is_static and not branched and not starts
    if stored:
        runs = _halves(runs) if not branched and not starts else runs
        assigned = _as_stored(graph, runs, meshes, stored)
    elif starts:
        assigned = at_named_starts(runs, starts)
    else:
        if stages > (limit := most_stages(runs)):
            raise ShardingError(
                f"the pipeline has {stages} stages (pp times virtual_stages), but the model has "
                f"only {limit} blocks to divide among them. Make that product at most {limit}."
            )
        options: list[tuple[float, list[list[Node]], list[int]]] = []
        for each in (runs, _halves(runs)) if cuts_blocks else (runs,):
            work = work_of(each)
            assigned = balanced(work, stages)
            slowest = np.bincount([meshes.index(meshes[stage]) for stage in assigned], work).max()
            options.append((slowest * (_WORTH_A_CUT if options else 1), each, assigned))
        _, runs, assigned = min(options, key=lambda option: option[0])
    found = {node: stage for run, stage in zip(runs, assigned) for node in run}
    return never_backwards(graph, found) if branched else found


def warn_of_undivided_weights(graph: Graph) -> None:
    """A stage keeps a copy of each weight that it reads, which in this staged graph may be all."""
    held: dict[Mesh | None, set[str]] = {}
    for source in graph.inputs:
        if source.kind == "parameter":
            held.setdefault(source.mesh, set()).add(source.name)
    names = set().union(*held.values())
    if len(held) > 1 and names in held.values():
        warn(
            "one pipeline stage reads every weight of the model, so it has to hold them all. Give "
            "a penalty on the weights as the optimizer's weight_decay. If the model is called on "
            "its own output, give those ranks to another axis."
        )


def _is_in(node: Node, module: str) -> bool:
    return f"{node.origin.module}.".startswith(f"{module}.")


def most_stages(runs: list[list[Node]]) -> int:
    blocks = len({node.origin.block for run in runs for node in run} - {""})
    return blocks if blocks > 1 else len(runs)


def runs_of(graph: Graph, starts: Sequence[str] = ()) -> list[list[Node]]:
    """What stays together: a repeated module, or what lies between two of them.

    Without repeated modules, or with named starts, any module with weights can begin a run.
    """
    nodes = working_nodes(graph)
    if len({node.origin.block for node in nodes} - {""}) > 1 and not starts:
        return [list(run) for _, run in groupby(nodes, lambda node: node.origin.block)]
    runs: list[list[Node]] = []
    for _, group in groupby(nodes, lambda node: node.origin.position):
        run = list(group)
        if runs and not starts and not any(rule_or_whole(node.call).heavy for node in run):
            runs[-1] += run
        else:
            runs.append(run)
    return runs


def _halves(runs: list[list[Node]]) -> list[list[Node]]:
    """Blocks cut where no more is passed on than between them, as before a feed-forward part."""
    nodes = [node for run in runs for node in run]
    last = {value: number for number, node in enumerate(nodes) for value in node.inputs}
    changes = [0] * (len(nodes) + 1)
    for number, node in enumerate(nodes):
        for value in filter(last.__contains__, node.outputs):
            changes[number + 1] += value.type.bytes
            changes[last[value] + 1] -= value.type.bytes
    passed_on = dict(zip(nodes, accumulate(changes)))
    found: list[list[Node]] = []
    for run in runs:
        found.append([])
        heavy = [rule_or_whole(node.call).heavy for node in run]
        for number, node in enumerate(run):
            if (
                node.origin.block
                and passed_on[node] <= passed_on[run[0]]
                and node.origin.position != run[number - 1].origin.position
                and any(heavy[number - len(found[-1]) : number])
                and any(heavy[number:])
            ):
                found.append([])
            found[-1].append(node)
    return found


def at_named_starts(runs: list[list[Node]], starts: Sequence[str]) -> list[int]:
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
    plans = {value: stored[name] for value, name in graph.parameter_names().items()}
    assigned = [0]
    for run in runs:
        read = [plans[value] for node in run for value in node.inputs if value in plans]
        first = min(max([assigned[-1], *(plan.stage for plan in read)]), len(meshes) - 1)
        later = range(first, len(meshes))
        holding = (s for s in later if all(meshes[s].ranks[0] in p.stored.mesh for p in read))
        assigned.append(next(holding, first))
    return assigned[1:]


def work_of(runs: list[list[Node]]) -> list[float]:
    return [float(sum(map(_work, run))) for run in runs]


def _work(node: Node) -> int:
    """Multiply-adds, with each element that is written counted as 32 of them."""
    call, result = node.call, node.call.outputs[0]
    products = multiply_adds(call.name, [tensor.shape for tensor in call.inputs], result.shape)
    is_causal = call.name == "attention" and call.args[-2]
    return products // (2 if is_causal else 1) + result.numel * (0 if call.op in VIEWS else 32)


def balanced(work: list[float], stages: int) -> list[int]:
    """Consecutive shares, none empty, whose fourth powers add up to the least."""
    total = np.cumsum([0, *work])
    costs = (total[None, :] - total[:, None]) ** 4
    costs[np.tril_indices(len(total))] = np.inf
    best, starts = costs[0], []
    for _ in range(1, stages):
        sums = best[:, None] + costs
        starts.append(len(work) - sums[::-1].argmin(0))  # among equals, earlier stages get more
        best = sums.min(0)
    edges = [len(work)]
    for start in reversed(starts):
        edges.append(start[edges[-1]])
    return [sum(int(edge <= run) for edge in edges) for run in range(len(work))]
