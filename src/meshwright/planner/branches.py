"""Laying a step's independent branches side by side, so that each pipeline stage has part of each.

A step may call its model twice, or call a teacher and then a student. Cut in the order of those
calls, one stage would read every weight of the second call, or would hold only the teacher.

    the calls    embed A0 A1 head    embed A0 A1 head    loss
    the stages   embed embed A0 A0 | A1 A1 head head loss
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import groupby

from meshwright.ir.graph import Graph
from meshwright.ir.node import Node, Value, depending_on, producers

Run = list[Node]


def side_by_side(
    graph: Graph, runs: Sequence[Run], work: Callable[[Run], float]
) -> list[Run] | None:
    """The runs in the order of how far along their branch they are. None if there is one branch.

    Runs that read the same weights become one.
    """
    if not _has_branches(runs):
        return None
    runs = list(_without_beginnings(runs))
    number = {value: n for n, run in enumerate(runs) for node in run for value in node.outputs}
    reads = [
        {number[v] for node in run for v in node.inputs if v in number} - {own}
        for own, run in enumerate(runs)
    ]
    half = [(work(run) + 1) / 2 for run in runs]
    before, after = list(half), list(half)
    for own, sources in enumerate(reads):
        before[own] += max((before[n] + half[n] for n in sources), default=0)
    for own, sources in reversed(list(enumerate(reads))):
        for n in sources:
            after[n] = max(after[n], half[n] + half[own] + after[own])
    merged: dict[Hashable, Run] = {}
    names = graph.parameter_names()
    for n in sorted(range(len(runs)), key=lambda n: before[n] / (before[n] + after[n])):
        weights = frozenset(names[v] for node in runs[n] for v in node.inputs if v in names)
        merged.setdefault(weights or n, []).extend(runs[n])
    return list(merged.values())


def never_backwards(graph: Graph, stages: Mapping[Node, int]) -> dict[Node, int]:
    """A node that reads a later stage's value, as a recurrence does, moves to that stage."""
    producer, found = producers(stages), dict(stages)
    for node in (node for node in graph.nodes if node in stages):
        earlier = (found[producer[value]] for value in node.inputs if value in producer)
        found[node] = max(found[node], *earlier, 0)
    return found


def _has_branches(runs: Sequence[Run]) -> bool:
    """Whether some block does not depend on the one before it."""
    nodes = (node for run in runs for node in run)
    reached: set[Value] | None = None
    for block, group in groupby(nodes, lambda node: node.origin.block):
        own = list(group)
        made = {value for node in own for value in node.outputs}
        if reached is not None:
            reached = depending_on(reached, own)
            if block and reached.isdisjoint(made):
                return True
        reached = made if block else reached
    return False


def _without_beginnings(runs: Sequence[Run]) -> Iterator[Run]:
    """Between two blocks, one call may end and the next begin. That beginning becomes a run."""
    earlier: set[Value] = set()
    for run in runs:
        following = depending_on(earlier.intersection(v for n in run for v in n.inputs), run)
        begins = [n for n in run if not n.origin.block and n.outputs[0] not in following]
        ends = [n for n in run if n.origin.block or n.outputs[0] in following]
        yield from filter(None, (begins, ends))
        earlier.update(value for node in run for value in node.outputs)
