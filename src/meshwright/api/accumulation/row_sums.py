"""Where a step sums over the rows of its batch, and what it does with those sums.

It reads the graph of a *probe*: a batch repeated `times` over. That is a prime which divides no
size of the batch's own graph, so the dimensions that it divides are those that grow with the rows.
The rules carry the split into the repeats through the graph, as they do for micro-batches:

    count = sum(labels != -100)     needs no weight, so its total over all batches can come first
    total = sum(losses)             each batch has a term of it
    loss = total / count + decay    still a sum of terms, if each batch adds its share of `decay`
    perplexity = exp(loss)          late: it needs the complete sum

A result may be late. A gradient that is late means that the rows are coupled.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from meshwright.api.accumulation.sites import DRAWS, Site, Sites, refusal
from meshwright.capture.captured import LOSS_SCALE
from meshwright.ir.call import CAST, EXPAND, FULL, RESHAPE, SLICE, VIEWS
from meshwright.ir.node import Node, Value, depending_on, producers
from meshwright.layout.cuts import Cut
from meshwright.layout.placement import REPLICATED, SUMMED, Pending, Placement, Reduction, Split
from meshwright.rules.rule import Choice, Windows, end_to_end
from meshwright.rules.table import rule_or_whole

Edge = tuple[Site, int]
"""A node, and the number of one of its tensors. An output has just the number 0."""


@dataclass(frozen=True, eq=False)
class RowSums:
    """
    Attributes:
        counts: The reductions over rows that depend on the batch alone.
        shared: The terms with no rows that are added to a sum over rows, or are a gradient.
        late: The operands that have to be complete over all batches.
        results: How each result lies over the batches. Those that are late are left out.
        after_sums: The nodes that compute with sums over rows, or with single learned numbers.
    """

    counts: dict[Site, Reduction]
    shared: frozenset[Edge]
    late: dict[Edge, Reduction]
    results: dict[str, Placement]
    after_sums: frozenset[Site]


def row_sums(probe: Sites, times: int, with_rows: Collection[Value]) -> RowSums:
    """`with_rows` are the inputs that have been repeated along dimension 0."""
    return _Follower(probe, times, with_rows).found()


class _Follower:
    """
    Attributes:
        placed: For each value that differs between the repeats, how it lies over them.
        alike: Values that grow with the rows and do not read them, such as ones or noise. They
            can be cut in any way.
        positions: Values that hold each row's own index.
        late: For each value that needs all batches at once, the first node on its way that does.
    """

    def __init__(self, probe: Sites, times: int, with_rows: Collection[Value]) -> None:
        self.probe, self.times = probe, times
        nodes = list(probe.nodes.values())
        self.producer = producers(nodes)
        roots = (i.value for i in probe.inputs if i.kind == "parameter" or i.name == LOSS_SCALE)
        self.learned = depending_on(roots, nodes)
        self.drawn = depending_on((n.outputs[0] for n in nodes if n.call.op in DRAWS), nodes)
        self.placed: dict[Value, Placement] = {v: self._in_order(v, 0) for v in with_rows}
        self.alike: set[Value] = set()
        self.positions: set[Value] = set()
        self.late: dict[Value, Site] = {}
        self.counts: dict[Site, Reduction] = {}
        self.shared: set[Edge] = set()
        for site, node in probe.nodes.items():
            causes = [self.late[value] for value in node.inputs if value in self.late]
            if causes or not self._follow(site, node):
                self.late.update(dict.fromkeys(node.outputs, causes[0] if causes else site))

    def _growing(self, value: Value) -> list[int]:
        return [dim for dim, size in enumerate(value.shape) if size and size % self.times == 0]

    def _in_order(self, value: Value, dim: int) -> Split:
        size = value.shape[dim]
        return Split(dim, ((size, size // self.times),))

    def _follow(self, site: Site, node: Node) -> bool:
        """False if the node cannot be computed for each batch by itself."""
        given = {i: self.placed[v] for i, v in enumerate(node.inputs) if v in self.placed}
        result, op = node.outputs[0], node.call.op
        if node.call.name == "arange" or not self.positions.isdisjoint(node.inputs):
            return self._follow_positions(node)
        is_alike = all(node.inputs[i] in self.alike for i in given)
        growing = self._growing(result)
        if is_alike and len(growing) == 1 and (op in (FULL, EXPAND, RESHAPE) or op in DRAWS):
            self.placed[result] = self._in_order(result, growing[0])
            self.alike.add(result)
            return True
        if not given:
            return not any(map(self._growing, node.outputs))
        if is_alike and op == SLICE and not growing and result not in self.drawn:
            return result.shape[node.call.args[1]] == 1  # One row stands for all.
        choice = self._choice(node, given)
        if choice is None:
            return False
        terms = [
            i for i, p in enumerate(choice.inputs) if isinstance(p, Pending) and i not in given
        ]
        terms = [i for i in terms if not self._is_zero(node.inputs[i])]
        if not all(node.inputs[i].type.dtype.is_floating_point for i in terms):
            return False
        self.shared.update((site, i) for i in terms)
        if isinstance(first := choice.outputs[0], Pending) and result not in self.learned:
            self.counts[site] = first.reduction
            return len(node.outputs) == 1
        self.placed.update(zip(node.outputs, choice.outputs))
        self.alike.update(v for v in node.outputs if is_alike and isinstance(self.placed[v], Split))
        return all(
            self._growing(value) == ([p.dim] if isinstance(p, Split) else [])
            for value, p in zip(node.outputs, choice.outputs)
        )

    def _choice(self, node: Node, given: dict[int, Placement]) -> Choice | None:
        if node.call.op in VIEWS and isinstance(given[0], Pending):
            return Choice((given[0],), (given[0],))
        rule = rule_or_whole(node.call)
        splits = {i: p for i, p in given.items() if isinstance(p, Split)}
        by_need = sorted(splits, key=lambda i: node.inputs[i] in self.alike)
        options = [rule.following(i, splits[i]) for i in by_need] or [*rule.passing_sums()]
        if isinstance(rule, Windows) and len(splits) == rule.parent > 1:
            parts: list[tuple[Cut, int]] = [
                (p.cut, rule.shapes[i][p.dim]) for i, p in splits.items()
            ]
            options.append(rule.following(rule.parent, Split(rule.dim, end_to_end(parts))))

        def fits(index: int, wanted: Placement) -> bool:
            has = given.get(index)
            if node.inputs[index] in self.alike and isinstance(has, Split):
                return isinstance(wanted, Split) and wanted.dim == has.dim
            return wanted == has if has else not isinstance(wanted, Split)

        return next(
            (c for c in options if c and all(map(fits, range(len(c.inputs)), c.inputs))), None
        )

    def _follow_positions(self, node: Node) -> bool:
        """`x[arange(rows), j]` takes from each row, and no other use of a row's index is known."""
        call, result = node.call, node.outputs[0]
        growing = self._growing(result)
        if call.name == "arange" and not growing:
            return True
        if call.name == "arange":
            (numbers,) = call.evaluate([], torch.device("cpu"))
            self.positions.add(result)
            return torch.equal(numbers.long(), torch.arange(len(numbers)))
        if (call.op in VIEWS and call.op != SLICE) or call.op == CAST:
            self.positions.add(result)
            return len(growing) == 1
        if call.name not in ("index", "index_put") or len(growing) != 1:
            return False
        source, *others = node.inputs
        indexed = [dim for dim, index in enumerate(call.args[1]) if index is not None]
        by_position = [(dim, v) for dim, v in zip(indexed, others) if v in self.positions]
        split = self.placed.get(source)
        if not isinstance(split, Split) or [dim for dim, _ in by_position] != [split.dim]:
            return False
        index = by_position[0][1]
        size, along = source.shape[split.dim], self._growing(index)[0] - len(index.shape)
        for value in (v for v in others if v in self.placed):
            other = self.placed[value]
            if not isinstance(other, Split) or (other.cut != split.cut and value not in self.alike):
                return False
            if value in others[: len(indexed)] and other.dim - len(value.shape) != along:
                return False
        self.placed[result] = Split(growing[0], split.cut)
        return index.shape[along] == size

    def _is_zero(self, value: Value) -> bool:
        node = self.producer.get(value)
        return node is not None and node.call.op == FULL and node.call.args[1] == 0

    def found(self) -> RowSums:
        results, nodes = {}, self.probe.nodes
        for site, output in self.probe.outputs.items():
            value = output.value
            placement = self.placed.get(value, REPLICATED)
            if output.kind == "gradient":
                if value in self.late or placement not in (REPLICATED, SUMMED):
                    raise self._coupled(self.late.get(value, site), "a gradient")
                if placement == REPLICATED:
                    self.shared.add((site, 0))
            elif value in self.positions or (
                isinstance(placement, Split) and placement != self._in_order(value, placement.dim)
            ):
                raise refusal(f"{site} does not have the rows in their order", "Leave it out")
            elif value not in self.late:
                results[output.name] = (
                    Split(placement.dim, ()) if isinstance(placement, Split) else placement
                )
        late = {}
        for site, node in nodes.items():
            for index, value in enumerate(node.inputs if node.outputs[0] in self.late else ()):
                if value not in self.late and isinstance(each := self.placed.get(value), Pending):
                    late[site, index] = each.reduction
            if node.outputs[0] in self.late and any(map(self._growing, node.inputs + node.outputs)):
                raise self._coupled(self.late[node.outputs[0]], "a result")
        counted = depending_on((nodes[site].outputs[0] for site in self.counts), nodes.values())
        after_sums = frozenset(
            site
            for site, node in nodes.items()
            if isinstance(self.placed.get(value := node.outputs[0]), Pending)
            or value in self.late
            or (value not in self.placed and value in counted)
            or (value not in self.placed and value in self.learned and not value.shape)
        )
        return RowSums(self.counts, frozenset(self.shared), late, results, after_sums)

    def _coupled(self, cause: Site, what: str) -> Exception:
        return refusal(
            f"{cause} couples the rows of a batch, and {what} depends on it",
            "Pad and join the batches into one",
        )
