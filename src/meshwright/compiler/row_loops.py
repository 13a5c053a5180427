"""Running a head and its loss on a chunk of rows at a time, so that whole logits never exist.

    Before:  forward: z = mm(h, w); e = loss_of_rows(z); loss = sum(e)
             backward: dz = slope(z, g); dh = mm(dz, w); dw = mm(permute(dz), h)
    After:   backward: e, dh, dw = loop(h, w, g); loss = sum(e)

No loss is recognised. The loop takes all work on the logits, provided that each step treats the
rows apart or adds them up. Where `g` needs the losses of other rows, as in DPO, the forward and the
backward pass have a loop each, and the second computes the logits again.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from meshwright.backends.interface import Backend
from meshwright.compiler.redistributions import LOOP, Placed, is_transfer
from meshwright.compiler.row_steps import RowStep, Sizes, row_steps
from meshwright.compiler.uncounted_rows import guards_of, picks_a_class
from meshwright.ir.call import CAST, PERMUTE, VIEWS, Call
from meshwright.ir.chunks import FEWEST_CLASSES
from meshwright.ir.kernels import PIN_GRADIENT
from meshwright.ir.node import Node, Value, consumers, depending_on, needed_for, producers
from meshwright.layout.placement import Split

_TILE_ELEMENTS = 1 << 18
"""With few classes a tile gets more rows, up to this size, so that it is worth its call."""
_NORMALISING = ("amax", "_softmax")


@dataclass(frozen=True, eq=False)
class Loop:
    """The argument of a `LOOP` node, whose operands and results stand for those named here.

    Attributes:
        views: The nodes that make the steps' whole operands from `inputs`, such as a transposition.
        guards: Inputs with a number for each row. A row is skipped if all of these say so: an
            integer by being negative, and any other number by being zero.
        as_floats: Labels and class indices that are only compared. A CPU does that much faster in
            fp32, and the whole loss then takes less than half the time.
        chunk: The most rows that a rank should take at once.
        tile: How many of those the elementwise work takes at once, if not all.
    """

    sizes: Sizes
    inputs: tuple[Value, ...]
    views: tuple[Node, ...]
    steps: tuple[RowStep, ...]
    outputs: tuple[Value, ...]
    guards: tuple[Value, ...]
    as_floats: frozenset[Value]
    chunk: int
    tile: int | None


def with_row_loops(placed: Placed, backend: Backend) -> Placed:
    scores = (node.inputs[0].type for node in placed.nodes if node.call.name in _NORMALISING)
    wide = (t for t in scores if len(t.shape) > 1 and FEWEST_CLASSES <= t.shape[-1] < t.numel)
    for sizes in dict.fromkeys(Sizes(t.numel // t.shape[-1], t.shape[-1]) for t in wide):
        done: set[Node] = set()
        # A rewrite moves nodes, so the next head is looked for in its result.
        while head := next((h for h in _heads(placed, sizes) if h[0].node not in done), None):
            done.add(head[0].node)
            placed = _Rewriter(placed, sizes, head, backend).rewritten()
    return placed


def _heads(placed: Placed, sizes: Sizes) -> Iterator[list[RowStep]]:
    """The connected sets of steps that make logits, normalise them, and let none of them out."""
    steps = {step.node: step for step in row_steps(placed.nodes, sizes)}
    on_logits = (n for n in steps if any(_is_as_large(v, sizes) for v in n.inputs + n.outputs))
    members = needed_for((value for node in on_logits for value in node.outputs), list(steps))
    producer, readers = producers(members), consumers(placed.nodes)
    leaving, unseen = {output.value for output in placed.outputs}, set(members)
    for first in members:
        found, pending = set[Node](), [first]
        while pending:
            if (node := pending.pop()) in unseen:
                unseen.remove(node)
                found.add(node)
                pending += [producer[value] for value in node.inputs if value in producer]
                pending += readers.get(node.outputs[0], ())
        head = [steps[node] for node in members if node in found] if found else []
        logits = (s.result for s in head if s.kind != "total" and _is_as_large(s.result, sizes))
        if (
            any(step.kind == "product" and sizes.is_wide(step.result) for step in head)
            and any(node.call.name in _NORMALISING for node in found)
            and all(node.phase in ("forward", "backward") for node in found)
            and len({(node.mesh, node.stage) for node in found}) == 1
            and all(v not in leaving and found.issuperset(readers.get(v, ())) for v in logits)
        ):
            yield head


def _is_as_large(value: Value, sizes: Sizes) -> bool:
    """Whether it is wide, or the transposition of a wide value."""
    return value.type.numel == sizes.rows * sizes.classes


class _Rewriter:
    def __init__(
        self, placed: Placed, sizes: Sizes, head: Sequence[RowStep], backend: Backend
    ) -> None:
        self._placed, self._sizes, self._backend = placed, sizes, backend
        self._producer, self._readers = producers(placed.nodes), consumers(placed.nodes)
        self._leaving = {output.value for output in placed.outputs}
        self._steps = {step.node: step for step in head}
        for step in head:
            if step.kind == "total" and step.node.call.name == "mm":
                self._steps.update((n, RowStep(n, "after", ())) for n in self._to_gradient(step))

    def _to_gradient(self, total: RowStep) -> list[Node]:
        """What lies between a product and the gradient that it is, if that changes no number."""
        value, chain = total.result, list[Node]()
        while value not in self._leaving and len(readers := self._readers[value]) == 1:
            (node,) = readers
            widens = node.call.op == CAST and node.outputs[0].type.bytes > value.type.bytes
            is_same = node.call.op in (PERMUTE, PIN_GRADIENT) and len(node.inputs) == 1
            if not (widens or is_same) or node.stage != total.node.stage:
                return []
            value, chain = node.outputs[0], [*chain, node]
        kinds = [output.kind for output in self._placed.outputs if output.value is value]
        return chain if kinds == ["gradient"] and value not in self._readers else []

    def rewritten(self) -> Placed:
        steps, placed = self._steps, self._placed
        results = {
            step.result: node.phase
            for node, step in steps.items()
            if step.result in self._leaving
            or any(reader not in steps for reader in self._readers.get(step.result, ()))
        }
        apart = [[v for v in results if results[v] == phase] for phase in ("forward", "backward")]
        for parts in ([list(results)], apart):
            loops = [self._loop(part) for part in parts if part]
            nodes: Sequence[Node] | None = placed.nodes
            for loop in loops:
                nodes = nodes and _with_loop(nodes, loop, steps, self._producer)
            if nodes:
                if self._rows_of_a_rank() <= loops[0].chunk and not all(x.guards for x in loops):
                    return placed
                return replace(placed, nodes=tuple(n for n in nodes if n not in steps))
        return placed

    def _rows_of_a_rank(self) -> float:
        logits = next(step.result for step in self._steps.values() if step.kind == "product")
        layout = self._placed.layouts[logits]
        parts = self._placed.micro_batches if isinstance(logits.micro, Split) else 1
        return layout.local_shape(logits.shape, layout.mesh.ranks[0])[0] / parts

    def _loop(self, outputs: Sequence[Value]) -> Loop:
        steps = tuple(self._steps[node] for node in needed_for(outputs, list(self._steps)))
        made, inputs, views = {step.result for step in steps}, dict[Value, None](), list[Node]()
        for value, role in (pair for step in steps for pair in zip(step.node.inputs, step.roles)):
            if value not in made:
                chain = list(self._views_behind(value)) if role == "whole" else []
                views += [node for node in reversed(chain) if node not in views]
                inputs[chain[-1].inputs[0] if chain else value] = None
        backend, guards = self._backend, tuple[Value, ...]()
        if not backend.is_asynchronous:  # The host would have to wait for the count of rows.
            guards = guards_of(steps, outputs, self._sizes, self._producer, self._placed.layouts)
        parts = tuple(inputs), tuple(views), steps, tuple(outputs), guards, self._compared(steps)
        tile = backend.tile_rows
        while (
            tile and tile < backend.chunk_rows and 2 * tile * self._sizes.classes <= _TILE_ELEMENTS
        ):
            tile *= 2
        return Loop(self._sizes, *parts, backend.chunk_rows, tile)

    def _compared(self, steps: Sequence[RowStep]) -> frozenset[Value]:
        nodes = [step.node for step in steps]
        picks = {n for n in nodes if any(picks_a_class(n, v, self._producer) for v in n.inputs)}
        return frozenset(v for v, readers in consumers(nodes).items() if picks.issuperset(readers))

    def _views_behind(self, value: Value) -> Iterable[Node]:
        """The loop takes these itself, so that no view of a gathered weight is kept for it."""
        while (node := self._producer.get(value)) and node.call.op in VIEWS:
            yield node
            value = node.inputs[0]


def _with_loop(
    nodes: Sequence[Node], loop: Loop, own: Container[Node], producer: Mapping[Value, Node]
) -> list[Node] | None:
    """The loop runs where its last result was made, and earlier readers of the others follow it.

    Gives None if the loop needs one of those, or if one cannot wait. `own` are the head's nodes.
    """
    makers = {producer[value] for value in loop.outputs}
    places = [at for at, node in enumerate(nodes) if node in makers]
    if all(step.kind != "product" for step in loop.steps):
        return None
    last, earlier = nodes[places[-1]], [node for node in nodes[: places[-1]] if node not in own]
    late = depending_on(loop.outputs, earlier)
    moved = [node for node in earlier if node.outputs[0] in late]
    place = last.mesh, last.stage, last.origin.block
    if not late.isdisjoint(loop.inputs) or any(
        is_transfer(node) or (node.mesh, node.stage, node.origin.block) != place for node in moved
    ):
        return None
    sides = loop.inputs, loop.outputs
    call = Call(LOOP, (loop,), {}, *(tuple(value.type for value in side) for side in sides))
    waiting = set(moved)
    return [
        *(node for node in nodes[: places[-1]] if node not in waiting),
        replace(last, call=call, inputs=loop.inputs, outputs=loop.outputs),
        *(replace(node, phase=last.phase) for node in moved),
        *nodes[places[-1] + 1 :],
    ]
