"""Choosing how to run one canonical operation, given the layouts that its operands arrive in.

Each mesh axis picks among the choices that the operation's rule admits. A choice that moves
nothing always wins. Otherwise activations move and weights stay, and a partial sum is finished at
the first operation that does more than add to it. For a transformer with split weights, that
gives Megatron's collectives.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from meshwright.dynamic import micro_batches
from meshwright.errors import warn
from meshwright.ir.call import ADD, EXPAND, Call
from meshwright.layout import cuts
from meshwright.layout.placement import (
    REPLICATED,
    SUMMED,
    Layout,
    Pending,
    Placement,
    Split,
    interned,
)
from meshwright.layout.routes import hop_kinds
from meshwright.rules.local import local_call
from meshwright.rules.rule import Choice, Rule, Windows, end_to_end
from meshwright.rules.table import rule_for, rule_or_whole

Prices = tuple[float, ...] | None

# An all-to-all sends least, but leaves a split that the next operations seldom want.
_PASSES = {"all_reduce": 2.0, "all_gather": 1.0, "reduce_scatter": 1.0, "all_to_all": 1.01}
_UNDIVIDED_MATRIX_WORK = 8.0
_MOST_SEGMENTS = 64


@dataclass(frozen=True)
class OpSharding:
    """The layouts in which a call reads its operands and leaves its results.

    It `moves` if an operand arrives in another.
    """

    call: Call
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    moves: bool
    _local: dict[int, Call] = field(default_factory=dict, compare=False)

    def evaluate(
        self, inputs: Sequence[Tensor], rank: int, device: torch.device, kernel: str = "aten"
    ) -> list[Tensor]:
        if (local := self._local.get(rank)) is None:
            if rank not in self.outputs[0].mesh:
                return [torch.empty(0, dtype=t.dtype, device=device) for t in self.call.outputs]
            sides = ((self.inputs, self.call.inputs), (self.outputs, self.call.outputs))
            regions = ([at.region(t.shape, rank) for at, t in zip(*side)] for side in sides)
            local = self._local[rank] = local_call(self.call, *regions)
        return local.evaluate(inputs, device, kernel)


@lru_cache(maxsize=16384)
def choose(
    call: Call,
    layouts: tuple[Layout, ...],
    prices: tuple[Prices, ...],
    hint: Layout | None = None,
    recipes: tuple[bool, ...] = (),
) -> OpSharding:
    """`hint` is a layout that the result should have, where that costs nothing.

    `recipes` says which operands a micro-batch can compute for the whole batch by itself.
    """
    mesh, rule = layouts[0].mesh, rule_or_whole(call)
    if rule_for(call) is None and any(layout.axes(Split) for layout in layouts):
        warn(f"{call.op} has no sharding rule, so every rank computes it whole.")
    choices = []
    for axis, ranks in enumerate(mesh.shape):
        arriving = [layout.placements[axis] for layout in layouts]
        weights = [1.0 if own is None else own[axis] for own in prices]
        options = list(_options(rule, arriving, ranks, hint.placements[axis] if hint else None))
        if mesh.names[axis] == micro_batches.AXIS:
            options += rule.passing_sums() if SUMMED in arriving else ()
            if call.name == "reshape" and isinstance(arriving[0], Pending):  # a maximum too
                options.append(Choice((arriving[0],), (arriving[0],)))
            choices.append(min(options, key=lambda choice: _meetings(choice, arriving, recipes)))
        else:
            choices.append(min(options, key=lambda choice: _cost(rule, choice, arriving, weights)))
    inputs = tuple(
        interned(Layout(mesh, tuple(c.inputs[i] for c in choices))) for i in range(len(layouts))
    )
    outputs = tuple(
        interned(Layout(mesh, tuple(c.outputs[i] for c in choices)))
        for i in range(len(call.outputs))
    )
    return OpSharding(call, inputs, outputs, inputs != layouts)


def _options(
    rule: Rule, arriving: Sequence[Placement], ranks: int, hint: Placement | None
) -> Iterator[Choice]:
    """Among equally cheap ones, the first is taken."""
    splits = [(len(arriving), hint), *enumerate(arriving)]
    if isinstance(rule, Windows) and rule.parent:
        splits.append((rule.parent, _joined_split(rule, arriving, ranks)))
    for tensor, split in splits:
        if isinstance(split, Split) and (choice := rule.following(tensor, split)):
            yield choice
    for choice in rule.passing_sums() if rule.call.op != EXPAND else ():
        if _should_pass(rule.call, choice, arriving):
            yield choice
    yield rule.whole()


def _should_pass(call: Call, choice: Choice, arriving: Sequence[Placement]) -> bool:
    """Whether to leave a sum unfinished. That must not make it larger, or fork it in two."""
    if choice.inputs == tuple(arriving):
        return all(t.numel == 1 for t, p in zip(call.inputs, arriving) if p == REPLICATED)
    if call.op != ADD or set(arriving) != {SUMMED, REPLICATED}:
        return False
    # A bias or a residual becomes a term on one rank. A 16-bit residual would be rounded twice.
    terms, addend = (call.inputs[arriving.index(p)] for p in (SUMMED, REPLICATED))
    return terms == call.outputs[0] and (addend.numel < terms.numel or terms.dtype.itemsize > 2)


def _joined_split(rule: Windows, arriving: Sequence[Placement], ranks: int) -> Split | None:
    """For padding and concatenation along a split dimension: each part stays a segment."""
    own = {
        rule.windows[part]: placement.cut
        for part, placement in enumerate(arriving)
        if isinstance(placement, Split) and placement.dim == rule.dim
    }
    if not own:
        return None
    size = rule.shapes[rule.parent][rule.dim]
    edges = sorted({0, size, *(edge for span in rule.windows.values() for edge in span)})
    parts = [(own.get((a, b), cuts.chunked(b - a, ranks)), b - a) for a, b in pairwise(edges)]
    cut = end_to_end(parts)
    return Split(rule.dim, cut) if len(cut) <= _MOST_SEGMENTS else None


def _meetings(
    choice: Choice, arriving: Sequence[Placement], recipes: Sequence[bool]
) -> tuple[int, int]:
    """How many operands need other micro-batches' parts: those with no recipe, and all."""
    needy = [i for i, own in enumerate(arriving) if own not in (REPLICATED, choice.inputs[i])]
    return sum(not (recipes and recipes[i]) for i in needy), len(needy)


def _cost(
    rule: Rule, choice: Choice, arriving: Sequence[Placement], prices: Sequence[float]
) -> float:
    call = rule.call
    traffic = sum(
        _PASSES.get(kind, 0.0) * max(tensor.bytes, 1) * price
        for tensor, source, target, price in zip(call.inputs, arriving, choice.inputs, prices)
        for kind in hop_kinds(source, target)
    )
    if not traffic:
        return 0.0
    for tensor, placement in zip(call.outputs, choice.outputs):
        if isinstance(placement, Pending):
            traffic += _PASSES["all_reduce"] * tensor.bytes
    if rule.heavy and choice == rule.whole():
        traffic += _UNDIVIDED_MATRIX_WORK * sum(t.bytes for t in (*call.inputs, *call.outputs))
    return traffic
