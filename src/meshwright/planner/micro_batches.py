"""Micro-batches, as a split of the one global graph along an axis in time.

The rows of the batch are split over that axis, and the rules carry the split through the graph
just as they do on a mesh. So a loss is normalised over the whole batch without being recognised:

    before    what needs the whole batch but no weight, such as the count of labels
    each      everything split by rows; sums over rows stay partial
    after     what needs those sums complete, such as the loss that is reported

A gradient that would need a complete sum means that the rows are coupled.

A *tower* encodes items that do not go with the rows one to one, such as images of which a row may
have any number. It runs before the micro-batches, and its backward pass after them.
"""

import math
from collections.abc import Collection, Container
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from meshwright.errors import warn
from meshwright.ir import call as calls
from meshwright.ir.call import FIRST, Call
from meshwright.ir.graph import Graph, Output
from meshwright.ir.kernels import COLLECT, SELECT
from meshwright.ir.node import Node, Value, depending_on, needed_for, producers, run_order
from meshwright.layout import cuts
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, SUMMED, Pending, Placement, Split
from meshwright.rules.local import names_split_indices
from meshwright.rules.rule import Choice, Rule, Windows, end_to_end
from meshwright.rules.table import rule_or_whole

_EACH, _BEFORE, _AFTER = "each", "before", "after"
_MOST_ROWS_THAT_MEET = 16
Need = tuple[str, Placement]
"""When a value is needed, and its placement over the micro-batches."""


class RowsCoupledError(Exception):
    """The gradient of one row depends on other rows, through `node`."""

    def __init__(self, node: Node) -> None:
        super().__init__(f"`{node.call.name}` in {node.origin}")


@dataclass(frozen=True)
class MicroBatches:
    """How the rows of a batch are cut into `count` micro-batches, in both modes."""

    rows: Split
    count: int

    @classmethod
    def of(
        cls, rows: int, mesh: Mesh, axes: Collection[str], most: int, parts: int = 1, group: int = 1
    ) -> "MicroBatches":
        """Each takes the same stretch of the rows of every rank along the data `axes`.

        It also takes the same stretch of each of `parts` equal parts of the batch, and never
        divides a `group` of neighbouring rows.
        """
        ranks = math.prod(size for name, size in mesh.sizes.items() if name in axes)
        ((_, share),) = cuts.chunked(rows, math.lcm(ranks, parts))
        piece = -(-share // (most * group)) * group
        lengths = (min(share, rows - start) for start in range(0, rows, share))
        cut = cuts.shortest(tuple((length, min(piece, length)) for length in lengths))
        return cls(Split(0, cut), -(-share // piece))


def warn_of_coupled_rows(cause: object, instead: str) -> None:
    warn(
        f"{cause} couples the rows of a batch, so micro-batches would change the result. "
        f"{instead}, which takes more memory."
    )


def in_micro_batches(graph: Graph, micro: MicroBatches) -> Graph:
    """The graph with each value's `micro` placement, and with "before" and "after" phases."""
    return graph if micro.count == 1 else _Splitter(graph, micro.rows, micro.count).rebuilt()


def keeping_rows_together(
    graph: Graph, rows: int, mesh: Mesh, axes: Collection[str], most: int
) -> Graph:
    """`in_micro_batches`, by the first cut that leaves the rows which meet in one micro-batch.

    DPO compares row i of the first half with row i of the second, and other losses compare
    neighbours. No loss is recognised: a cut serves if the rules can carry it through.
    """
    cut = partial(MicroBatches.of, rows, mesh, axes, most)
    try:
        return in_micro_batches(graph, cut())
    except RowsCoupledError:
        sizes = [size for size in range(2, _MOST_ROWS_THAT_MEET + 1) if rows % size == 0]
        for other in dict.fromkeys(each for n in sizes for each in (cut(parts=n), cut(group=n))):
            if other != cut() and 2 * other.count >= cut().count and other.count > 1:
                with suppress(RowsCoupledError):
                    return in_micro_batches(graph, other)
        raise


def coupled_nodes(graph: Graph, micro: MicroBatches) -> tuple[list[Node], set[Value]]:
    """The forward nodes that need all rows before some gradient can be computed.

    Gives also the values that micro-batches can compute for them, each its rows or its term, and
    the sums over rows that the backward pass reads.
    """
    splitter = _Splitter(graph, micro.rows, micro.count)
    needed = needed_for((o.value for o in graph.outputs if o.kind == "gradient"), graph.nodes)
    nodes = [n for n in needed if n.phase == "forward" and n.outputs[0] in splitter.late]
    read = {value for node in nodes for value in node.inputs}
    forward = {value for node in needed if node.phase == "forward" for value in node.outputs}
    saved = forward & {value for node in needed if node.phase != "forward" for value in node.inputs}
    read |= {value for value in saved if isinstance(splitter.natural.get(value), Pending)}
    return nodes, read & splitter.learned & splitter.natural.keys()


def _tower(graph: Graph, rows: Container[Value]) -> tuple[set[Value], list[Node]]:
    """What the forward pass makes of items and not of `rows`, and the nodes that return to it."""
    items = [source.value for source in graph.inputs if source.has_items]
    forward = (node for node in graph.nodes if node.phase == "forward")
    tower = {value for value in depending_on(items, forward) if value not in rows}
    backward = [node for node in graph.nodes if node.phase != "forward"]
    ends = (v for node in backward if not tower.isdisjoint(node.inputs) for v in node.outputs)
    return tower, needed_for(ends, backward)


def _following(rule: Rule, tensor: int, split: Split) -> Choice | None:
    """Micro-batches of one size share their instructions, so no call may name its own indices."""
    choice = rule.following(tensor, split)
    return None if choice is None or names_split_indices(rule, choice) else choice


class _Splitter:
    def __init__(self, graph: Graph, rows: Split, count: int) -> None:
        self.graph, self.count = graph, count
        self.producer = producers(graph.nodes)
        self.learned = graph.computed_from("parameter")
        self.natural: dict[Value, Placement] = {i.value: rows for i in graph.inputs if i.rows}
        self.choices: dict[Node, Choice] = {}
        self.late: dict[Value, Node] = {}
        self.deferred: set[Value] = set()
        self.back_in_tower: set[Node] = set()
        for node in (node for node in graph.nodes if node.phase == "forward"):
            self._follow(node)
        self.tower, returning = _tower(graph, self.natural.keys() | self.late.keys())
        self.back_in_tower.update(returning)
        for node in (node for node in graph.nodes if node.phase != "forward"):
            self._follow(node)

    def _follow(self, node: Node) -> None:
        """Carry the split forward, or find that the node has to wait for the whole batch."""
        given = [self.natural.get(value) for value in node.inputs]
        causes = [self.late[value] for value in node.inputs if value in self.late]
        if not causes and not any(given):
            return
        if self._is_deferred(node):
            self.deferred.update(node.outputs)
            self.late.update(dict.fromkeys(node.outputs, causes[0] if causes else node))
            return
        choice = None if causes else self._choice_for(node, given)
        learned = node.outputs[0] in self.learned
        if choice is not None and (learned or all(isinstance(p, Split) for p in choice.outputs)):
            self.choices[node] = choice
            self.natural.update(zip(node.outputs, choice.outputs))
        elif learned:
            self.late.update(dict.fromkeys(node.outputs, causes[0] if causes else node))

    def _is_deferred(self, node: Node) -> bool:
        """Whether the node is part of a tower's backward pass, and reads no row's activations."""
        learned = self.learned.intersection(node.inputs)
        return (
            (node in self.back_in_tower or not self.deferred.isdisjoint(learned))
            and all(value in self.deferred or value not in self.late for value in learned)
            and all(self.natural.get(value) in (None, SUMMED) for value in learned)
            and any(value in self.deferred or value in self.natural for value in learned)
        )

    def _choice_for(self, node: Node, given: list[Placement | None]) -> Choice | None:
        rule = rule_or_whole(node.call)
        bound = {i: p for i, p in enumerate(given) if p and node.inputs[i] in self.learned}
        splits = {i: p for i, p in enumerate(given) if isinstance(p, Split)}
        options = [_following(rule, i, p) for i, p in splits.items()]
        if isinstance(rule, Windows) and len(splits) == rule.parent > 1:
            parts = [(p.cut, rule.shapes[i][p.dim]) for i, p in splits.items()]
            options.append(rule.following(rule.parent, Split(rule.dim, end_to_end(parts))))
        if SUMMED in bound.values():
            options += rule.passing_sums()
        return next(
            (
                choice
                for choice in options
                if choice is not None
                and all(choice.inputs[i] == p for i, p in bound.items())
                and all(
                    p != SUMMED or i in bound or node.inputs[i].type.dtype.is_floating_point
                    for i, p in enumerate(choice.inputs)
                )
            ),
            None,
        )

    def _recipe(self, value: Value, need: Need) -> Choice | Need:
        """How to have a value as needed: by its node with a choice, or from another form of it."""
        when, placement = need
        node = self.producer.get(value)
        natural = self.natural.get(value)
        if when == _EACH and value in self.late:
            raise RowsCoupledError(self.late[value])
        if when == _AFTER and natural is not None and value in self.learned:
            return _EACH, natural
        if when == _EACH and node is not None and natural == placement:
            return self.choices[node]
        if when == _EACH and placement == SUMMED:
            return _EACH, REPLICATED
        if when == _EACH and isinstance(placement, Split):
            choice = None
            if node is not None:
                tensor = len(node.inputs) + node.outputs.index(value)
                choice = _following(rule_or_whole(node.call), tensor, placement)
            return choice or (_BEFORE, REPLICATED)
        if node is None:
            return Choice((), ())
        is_early = value in self.tower or (value in self.from_batch and value not in self.learned)
        if when != _BEFORE and is_early:
            return _BEFORE, REPLICATED
        return rule_or_whole(node.call).whole()

    def rebuilt(self) -> Graph:
        graph = self.graph
        self.from_batch = graph.computed_from("batch")
        needs: dict[Value, dict[Need, Choice | Need]] = {}

        def require(value: Value, need: Need) -> None:
            if need not in needs.setdefault(value, {}):
                recipe = needs[value][need] = self._recipe(value, need)
                if not isinstance(recipe, Choice):
                    require(value, recipe)

        for output in graph.outputs:
            require(output.value, self._need_of(output))
        runs: dict[Node, dict[tuple[str, Choice], None]] = {}
        for node in reversed(graph.nodes):
            for value in node.outputs:
                for (when, _), recipe in needs.get(value, {}).items():
                    if isinstance(recipe, Choice):
                        runs.setdefault(node, {})[when, recipe] = None
            for when, choice in runs.get(node, ()):
                for value, placement in zip(node.inputs, choice.inputs):
                    require(value, (when, placement))

        made: dict[tuple[Value, Need], Value] = {}
        nodes: list[Node] = []
        last = max(node.stage for node in graph.nodes)

        def have(value: Value, need: Need, reader: Node | None) -> Value:
            if (value, need) not in made:
                recipe = needs[value][need]
                if isinstance(recipe, Choice):
                    return value  # an input of the graph
                source = have(value, recipe, reader)
                maker = self.producer.get(value)
                beside = (reader or maker) if need[0] == _EACH else (maker or reader)
                made[value, need] = self._convert(source, need, beside, nodes)
            return made[value, need]

        for node in graph.nodes:
            for when, choice in runs.get(node, ()):
                reads = tuple(have(v, (when, p), node) for v, p in zip(node.inputs, choice.inputs))
                writes = tuple(Value(v.type, p) for v, p in zip(node.outputs, choice.outputs))
                phase = node.phase if when == _EACH else when
                # What runs once goes by rising stage, and a gradient goes back.
                crosses = when == _AFTER or (when == _BEFORE and node.outputs[0] in self.learned)
                is_returning = crosses and node.phase == "backward"
                stage = 2 * last + 1 - node.stage if is_returning else node.stage
                nodes.append(replace(node, inputs=reads, outputs=writes, phase=phase, stage=stage))  # type: ignore[arg-type]
                for old, new in zip(node.outputs, writes):
                    made.setdefault((old, (when, new.micro)), new)
        outputs = [replace(o, value=have(o.value, self._need_of(o), None)) for o in graph.outputs]
        nodes.sort(key=run_order)
        return replace(graph.rebuilt(nodes, outputs), micro_batches=self.count)

    def _need_of(self, output: Output) -> Need:
        if output.kind != "gradient" or output.value in self.deferred:
            return _AFTER, REPLICATED
        if self.natural.get(output.value, SUMMED) != SUMMED:
            raise RowsCoupledError(self.producer[output.value])
        return _EACH, SUMMED

    def _convert(self, source: Value, need: Need, beside: Node | None, nodes: list[Node]) -> Value:
        placement = need[1]
        if placement == source.micro:
            return source  # computed before the micro-batches, and read by all of them
        assert beside is not None
        call = calls.identity(SELECT if isinstance(placement, Split) else COLLECT, source.type)
        if placement == SUMMED:
            call = Call("aten.div.Scalar", (FIRST, self.count), {}, call.inputs, call.outputs)
        result = Value(source.type, placement)
        node = replace(beside, call=call, inputs=(source,), outputs=(result,))
        if call.op == COLLECT:
            node = replace(node, phase=_AFTER, origin=replace(node.origin, block=""))  # type: ignore[arg-type]
        nodes.append(node)
        return result
