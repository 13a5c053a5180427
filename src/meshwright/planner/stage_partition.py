"""Cutting a model into pipeline stages of about equal work, or where `pipeline_cuts` says."""

import difflib
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate, groupby, product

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
_WORTH_A_MOVE = 1.005

StepLength = Callable[[Sequence[float]], float]
"""How long a step takes, given the work of each stage."""


def partition_stages(
    graph: Graph,
    meshes: Sequence[Mesh],
    starts: Sequence[str],
    stored: Mapping[str, ParameterPlan],
    is_static: bool,
    length: StepLength | None = None,
    whole_blocks: bool = False,
) -> dict[Node, int]:
    """The stage of each working node.

    `starts` are the modules that the user wants to begin the later stages. Once parameters are
    `stored`, they decide. In static mode, branches lie side by side, or else a block is cut where
    that evens out the stages. Where a rank has several stages, `length` says which cuts are best.
    """
    runs = runs_of(graph, starts)
    branched = side_by_side(graph, runs, lambda run: work_of([run])[0]) if is_static else None
    runs, cuts_blocks = branched or runs, is_static and not (branched or starts or whole_blocks)
    if stored:
        runs = _halves(runs) if not branched and not starts else runs
        assigned = _as_stored(graph, runs, meshes, stored)
    elif starts:
        assigned = at_named_starts(runs, starts)
        if whole_blocks:
            _refuse_cuts_in_blocks(runs, assigned, starts)
    else:
        runs, assigned, _ = _by_cost(graph, runs, meshes, cuts_blocks, length)
    found = {node: stage for run, stage in zip(runs, assigned) for node in run}
    return never_backwards(graph, found) if branched else found


def cut_work(
    graph: Graph,
    owners: Sequence[int],
    starts: Sequence[str],
    length: StepLength,
    whole_blocks: bool,
) -> list[float]:
    """The work of each stage, about as `partition_stages` would cut them in static mode."""
    runs = runs_of(graph, starts)
    if starts:
        return np.bincount(at_named_starts(runs, starts), work_of(runs, graph)).tolist()
    is_timed = len(owners) > len(set(owners))
    return _by_cost(graph, runs, owners, not whole_blocks, length if is_timed else None)[2]


def _by_cost(
    graph: Graph,
    runs: list[list[Node]],
    owners: Sequence[Hashable],
    cuts_blocks: bool,
    length: StepLength | None,
) -> tuple[list[list[Node]], list[int], list[float]]:
    """The runs or their halves, the stage of each, and the work of each stage."""
    if (stages := len(owners)) > (limit := most_stages(runs)):
        raise ShardingError(
            f"the pipeline has {stages} stages (pp times virtual_stages), but the model has "
            f"only {limit} blocks to divide among them. Make that product at most {limit}."
        )
    options: list[tuple[float, list[list[Node]], list[int], list[float]]] = []
    for each in (runs, _halves(runs)) if cuts_blocks else (runs,):
        work = work_of(each, graph)
        assigned = balanced(work, stages)
        if length is not None:
            assigned = _shifted(assigned, work, length)
        totals = np.bincount(assigned, work).tolist()
        slowest = (
            length(totals) if length else np.bincount([*map(owners.index, owners)], totals).max()
        )
        options.append((slowest * (_WORTH_A_CUT if options else 1), each, assigned, totals))
    return min(options, key=lambda option: option[0])[1:]


def _shifted(assigned: list[int], work: list[float], length: StepLength) -> list[int]:
    """Move neighbouring cuts by one run, for as long as that shortens the step."""
    total, stages = np.cumsum([0, *work]), assigned[-1] + 1
    edges = np.searchsorted(assigned, range(stages + 1))
    best = length(np.diff(total[edges]).tolist())
    spans = [(a, b) for a in range(1, stages) for b in {a + 1, a + 2, stages} if b <= stages]
    while True:
        moves = [edges.copy() for _ in range(2 * len(spans))]
        for move, ((first, stop), by) in zip(moves, product(spans, (-1, 1))):
            move[first:stop] += by
        moves = [move for move in moves if np.diff(move).min() > 0]
        lengths = [length(np.diff(total[move]).tolist()) for move in moves]
        if min(lengths, default=best) * _WORTH_A_MOVE >= best:
            return np.repeat(range(stages), np.diff(edges)).tolist()
        best, edges = min(lengths), moves[lengths.index(min(lengths))]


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


def _refuse_cuts_in_blocks(
    runs: list[list[Node]], stages: list[int], starts: Sequence[str]
) -> None:
    for module, at in zip(starts, map(stages.index, range(1, len(starts) + 1))):
        if (block := runs[at][0].origin.block) and block == runs[at - 1][-1].origin.block:
            raise ShardingError(
                f'pipeline_cuts names "{module}", which is inside a block, and with bitwise each '
                f'block is compiled whole. Name "{block}".'
            )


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


def work_of(runs: list[list[Node]], graph: Graph | None = None) -> list[float]:
    """Of the forward pass. With the `graph`, a frozen module counts for less than a trained one."""
    passes: dict[bool, Counter[tuple[str, int]]] = {False: Counter(), True: Counter()}
    for node in graph.nodes if graph else ():
        passes[node.phase == "backward"][node.origin.block, node.origin.position] += products_of(
            node
        )

    def share(node: Node) -> float:
        place = node.origin.block, node.origin.position
        if graph and place not in passes[True]:
            return 1 / 3
        return (
            min((1 + passes[True][place] / passes[False][place]) / 3, 1)
            if passes[False][place]
            else 1
        )

    return [float(sum(_work(node) * share(node) for node in run)) for run in runs]


def products_of(node: Node) -> int:
    shapes = [tensor.shape for tensor in node.call.inputs]
    return multiply_adds(node.call.name, shapes, node.call.outputs[0].shape)


def _work(node: Node) -> int:
    """Multiply-adds, with each element that is written counted as 32 of them."""
    call, result = node.call, node.call.outputs[0]
    products = products_of(node)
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
