"""The forms that a rule takes. Each answers: if this tensor is split so, how are the others?"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from meshwright.ir.call import Call
from meshwright.layout import cuts
from meshwright.layout.cuts import Cut
from meshwright.layout.placement import (
    REPLICATED,
    SUMMED,
    Pending,
    Placement,
    Reduction,
    Split,
)

Label = Hashable
Dim = Label | list[tuple[Label, int]]
"""A factor; None for a dimension that stays whole; or several factors with their sizes."""


class Choice(NamedTuple):
    """A way to run a call on one mesh axis with no communication."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The rule that splits nothing. Tensors are numbered with the inputs first.

    Attributes:
        linear: Sets of inputs. If a set's inputs are partial sums and the others are replicated,
            the outputs are partial sums.
        heavy: Whether this is matrix work, which the planner must divide.
    """

    call: Call
    linear: tuple[tuple[int, ...], ...] = ()
    heavy: bool = False

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tensor.shape for tensor in (*self.call.inputs, *self.call.outputs)]

    def _choice(self, placements: Sequence[Placement]) -> Choice:
        count = len(self.call.inputs)
        return Choice(tuple(placements[:count]), tuple(placements[count:]))

    def whole(self) -> Choice:
        return self._choice([REPLICATED] * len(self.shapes))

    def passing_sums(self) -> list[Choice]:
        return [
            Choice(
                tuple(SUMMED if i in terms else REPLICATED for i in range(len(self.call.inputs))),
                (SUMMED,) * len(self.call.outputs),
            )
            for terms in self.linear
        ]

    def keeps_zeros(self, zeros: Sequence[bool]) -> bool:
        """Whether the results are zero where those inputs are, and the others are finite."""
        return any(all(zeros[index] for index in terms) for terms in self.linear)

    def following(self, tensor: int, split: Split) -> Choice | None:
        """The choice in which that tensor has that split, if it decides one."""
        return None

    def discourages(self, choice: Choice) -> bool:
        return False

    def admits(self, choice: Choice) -> bool:
        if choice == self.whole() or choice in self.passing_sums():
            return True
        return any(
            isinstance(placement, Split) and self.following(tensor, placement) == choice
            for tensor, placement in enumerate((*choice.inputs, *choice.outputs))
        )


@dataclass(frozen=True, kw_only=True)
class Factors(Rule):
    """Each dimension is named, as in einsum. Splitting a name splits it wherever it stands.

    An input that lacks the name is replicated. An output that lacks it is partial.

    Attributes:
        dims: For each tensor, its dimensions. One of size 1 broadcasts, and has no name.
        addend: An input that is added to the result, and so is partial when the result is.
        discouraged: A factor to split only if that saves an all-reduce of the result.
    """

    dims: Sequence[Sequence[Dim]] = field(default=())
    reduction: Reduction = "sum"
    addend: int | None = None
    discouraged: Label = None

    @cached_property
    def _factors(self) -> list[dict[Label, tuple[int, int, int]]]:
        """For each factor of each tensor: its dimension, its size, and that of what is inside."""
        found: list[dict[Label, tuple[int, int, int]]] = [{} for _ in self.dims]
        for places, dims, shape in zip(found, self.dims, self.shapes, strict=True):
            for dim, (entry, size) in enumerate(zip(dims, shape, strict=True)):
                parts = entry if isinstance(entry, list) else [(entry, size)]
                for position, (label, count) in enumerate(parts):
                    if label is not None and count > 1 and size > 1:
                        places[label] = (dim, count, math.prod(n for _, n in parts[position + 1 :]))
        return found

    def following(self, tensor: int, split: Split) -> Choice | None:
        for label, (dim, size, inner) in self._factors[tensor].items():
            if dim == split.dim and (cut := cuts.narrowed(split.cut, size, inner)):
                return self._splitting(label, cut)
        return None

    def _splitting(self, label: Label, cut: Cut) -> Choice:
        placements: list[Placement] = []
        for tensor in range(len(self.dims)):
            if place := self._factors[tensor].get(label):
                placements.append(Split(place[0], cuts.widened(cut, place[2])))
            elif tensor >= len(self.call.inputs) or tensor == self.addend:
                placements.append(Pending(self.reduction))
            else:
                placements.append(REPLICATED)
        return self._choice(placements)

    def discourages(self, choice: Choice) -> bool:
        place = self._factors[len(self.call.inputs)].get(self.discouraged)
        result = choice.outputs[0]
        return place is not None and isinstance(result, Split) and result.dim == place[0]


@dataclass(frozen=True, kw_only=True)
class Routed(Factors):
    """Products by expert. One axis may split both the rows and the experts: the rows then travel.

    Attributes:
        experts: The tensor whose dimension 0 counts them. Tensor 2 has each row's expert.
    """

    experts: int

    def dispatching(self, choices: Iterable[Choice]) -> Iterator[Choice]:
        """From choices that split the rows, and others that split the experts."""
        placed = [(*choice.inputs, *choice.outputs) for choice in choices]
        for by_rows in (p for p in placed if isinstance(p[2], Split)):
            for experts in (p[self.experts] for p in placed):
                if isinstance(experts, Split) and experts.dim == 0:
                    yield self._choice(
                        [experts if i == self.experts else p for i, p in enumerate(by_rows)]
                    )

    def admits(self, choice: Choice) -> bool:
        placements = (*choice.inputs, *choice.outputs)
        splits = ((tensor, placements[tensor]) for tensor in (2, self.experts))
        parts = (self.following(tensor, p) for tensor, p in splits if isinstance(p, Split))
        return super().admits(choice) or choice in self.dispatching(filter(None, parts))


@dataclass(frozen=True, kw_only=True)
class Attending(Factors):
    """Attention. The axis that splits the queries may split the keys alike, which then travel.

    Attributes:
        keys: The tensors that are keys, values or their gradients. With none, they cannot travel.
    """

    keys: tuple[int, ...]

    def with_split_keys(self, choices: Iterable[Choice]) -> Iterator[Choice]:
        """From the choices that split the queries' rows."""
        for choice in choices if self.keys else ():
            placed = (*choice.inputs, *choice.outputs)
            if isinstance(rows := placed[0], Split) and rows.dim == 2:
                yield self._choice([rows if i in self.keys else p for i, p in enumerate(placed)])

    def admits(self, choice: Choice) -> bool:
        rows = choice.inputs[0]
        by_rows = filter(None, [self.following(0, rows)] if isinstance(rows, Split) else [])
        return super().admits(choice) or choice in self.with_split_keys(by_rows)


@dataclass(frozen=True, kw_only=True)
class Reshape(Rule):
    """A split is kept where the same elements, counted flat, are a split of the other shape."""

    def following(self, tensor: int, split: Split) -> Choice | None:
        here, there = self.shapes[tensor], self.shapes[1 - tensor]
        if 0 in here or here[split.dim] == 1:
            return None
        flat = cuts.widened(split.cut, math.prod(here[split.dim + 1 :]))
        for dim, size in enumerate(there):
            if size > 1 and (cut := cuts.narrowed(flat, size, math.prod(there[dim + 1 :]))):
                pair = [split, Split(dim, cut)]
                return self._choice(pair[::-1] if tensor else pair)
        return None


@dataclass(frozen=True, kw_only=True)
class Windows(Factors):
    """Slicing, padding and concatenation: along `dim`, the other tensors are parts of one.

    That dimension can be split where its segments end at the edges of the parts.

    Attributes:
        parent: The tensor that the others are parts of.
        windows: For each of the others, where it starts and stops in the parent.
    """

    dim: int
    parent: int
    windows: dict[int, tuple[int, int]]

    def following(self, tensor: int, split: Split) -> Choice | None:
        if split.dim != self.dim:
            return super().following(tensor, split)
        if tensor != self.parent:
            return None
        placements: list[Placement] = [split] * len(self.shapes)
        for part, (start, stop) in self.windows.items():
            cut = cuts.window(split.cut, self.shapes[tensor][self.dim], start, stop)
            if cut is None:
                return None
            placements[part] = Split(self.dim, cut)
        return self._choice(placements)


def end_to_end(parts: Sequence[tuple[Cut, int]]) -> Cut:
    """The cut of a dimension that is made of these parts, each given with its size."""
    return cuts.shortest(tuple(s for cut, size in parts for s in cuts.unrolled(cut, size)))
