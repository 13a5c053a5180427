"""One tensor as the ranks hold it: in shards, and in replicas that ought to be identical."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from meshwright.checkpoint.boxes import Box
from meshwright.layout.placement import Shape

BoxesByName = dict[str, list[Box]]
"""One rank's own numbers of each tensor. No collective has touched them on the way."""


def within(box: Box, whole: Tensor) -> Tensor:
    return whole[tuple(slice(at, at + size) for at, size in zip(box.corner, box.data.shape))]


def numbers(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def distance(first: Tensor, second: Tensor) -> float:
    """The 2-norm of the difference. A number that is not finite must be matched exactly."""
    first, second = numbers(first), numbers(second)
    found = float((first - second).norm())
    if math.isfinite(found):
        return found
    alike = (first == second) | (first.isnan() & second.isnan())
    found = float((first - second).masked_fill(alike, 0).norm())
    return found if math.isfinite(found) else math.inf


def magnitude(tensor: Tensor) -> float:
    """The 2-norm of what is finite. A mask's "minus infinity" would drown the rest."""
    values = numbers(tensor)
    return float(values.where(values.abs() < 1e30, 0).norm())


@dataclass(frozen=True)
class ObservedShards:
    shape: Shape
    parts: Mapping[int, Sequence[Box]]

    @classmethod
    def of(cls, name: str, shape: Sequence[int], ranks: Sequence[BoxesByName]) -> "ObservedShards":
        return cls(tuple(shape), {r: held[name] for r, held in enumerate(ranks) if held.get(name)})

    def scaled(self, factors: Sequence[float]) -> "ObservedShards":
        """Each rank's numbers, times its own factor."""
        if set(factors) == {1}:
            return self
        parts = {
            rank: [
                Box(corner, data.to(torch.promote_types(data.dtype, torch.float64)) * factors[rank])
                for corner, data in boxes
            ]
            for rank, boxes in self.parts.items()
        }
        return ObservedShards(self.shape, parts)

    @cached_property
    def fits(self) -> bool:
        like = torch.empty(self.shape, device="meta")
        boxes = (box for own in self.parts.values() for box in own)
        return all(
            box.data.ndim == like.ndim and within(box, like).shape == box.data.shape
            for box in boxes
        )

    @cached_property
    def whole(self) -> Tensor:
        """Each element as the lowest rank has it, and 0 where no rank has it."""
        boxes = [box for rank in sorted(self.parts, reverse=True) for box in self.parts[rank]]
        found = torch.zeros(self.shape, dtype=boxes[0].data.dtype if boxes else None)
        for box in boxes if self.fits else ():
            within(box, found).copy_(box.data)
        return found

    def distances(self, whole: Tensor) -> dict[int, float]:
        """How far each rank's shards are from the same places in `whole`."""
        return {
            rank: math.hypot(*(_apart(box.data, within(box, whole)) for box in boxes))
            for rank, boxes in self.parts.items()
        }

    @cached_property
    def drift(self) -> dict[int, float]:
        """The ranks whose replica is not the lowest rank's, and how far off each is."""
        found = self.distances(self.whole) if self.fits else {}
        return {rank: apart for rank, apart in found.items() if apart}


def _apart(first: Tensor, second: Tensor) -> float:
    return 0.0 if torch.equal(first, second) else distance(first, second)
