"""This module guesses at the cause of a wrong tensor, from how it relates to the right one.

For example: "it is half the reference, and dp is 2" points to a mean that should be a sum.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from meshwright.layout.mesh import Mesh
from meshwright.verification.shards import ObservedShards, distance, magnitude, within

_TIMES = {2: "twice", 3: "three times", 4: "four times"}
_PARTS = {2: "half", 3: "a third of", 4: "a quarter of"}


@dataclass(frozen=True)
class Mismatch:
    """`before` is the tensor's value before the step, where it is a weight or a buffer."""

    found: ObservedShards
    right: Tensor
    tolerance: float
    mesh: Mesh
    micro_batches: int
    before: Tensor | None = None

    def ranks(self) -> tuple[int, ...]:
        """The ranks that differ from the reference, or else those that differ from rank 0's
        replica.
        """
        found = self.found
        if not found.fits:
            return tuple(found.parts)
        off = []
        for rank, apart in found.distances(self.right).items():
            share = sum(box.data.numel() for box in found.parts[rank]) / self.right.numel()
            if apart > self.tolerance * math.sqrt(share):
                off.append(rank)
        return tuple(off or found.drift)

    def pattern(self) -> str:
        """The first guess that fits, in words, or an empty string."""
        if not self.found.fits:
            return f"it does not have the reference's shape, {list(self.right.shape)}"
        if not self.found.parts:
            return "no rank has it"
        if not self.right.is_floating_point():
            return next(self._drifted(), "")
        guesses = (self._not_finite, self._stale, self._unsummed, self._drifted)
        others = (self._scaled, self._repeated, self._shuffled)
        return next((text for guess in (*guesses, *others) for text in guess()), "")

    def _not_finite(self) -> Iterator[str]:
        if self.right.isfinite().all() and not self.found.whole.isfinite().all():
            yield "it is not finite"

    def _stale(self) -> Iterator[str]:
        if self.before is not None and distance(self.before, self.right):
            unchanged = self.found.distances(self.before)
            if (ranks := self.ranks()) and not any(unchanged[rank] for rank in ranks):
                others = ", while the other ranks updated it" if len(ranks) < len(unchanged) else ""
                yield f"it is stale: those ranks still have the value from before the step{others}"

    def _unsummed(self) -> Iterator[str]:
        if not self.found.drift:
            return
        axes = [axis for axis, size in enumerate(self.mesh.shape) if size > 1]
        first = min(self.found.parts)
        for count in range(1, len(axes) + 1):
            for chosen in itertools.combinations(axes, count):
                terms = [self.found.parts.get(r, ()) for r in self.mesh.group(first, *chosen)]
                places = {tuple((b.corner, b.data.shape) for b in boxes) for boxes in terms}
                if len(places) > 1:
                    continue
                names = " and ".join(self.mesh.names[axis] for axis in chosen)
                stacks = [torch.stack([b.data.double() for b in same]) for same in zip(*terms)]
                right = [within(box, self.right) for box in terms[0]]
                for word, joined, cause in (
                    ("sum", lambda t: t.sum(0), "an all-reduce is missing"),
                    ("mean", lambda t: t.mean(0), "an all-reduce is missing"),
                    ("2-norm", lambda t: t.norm(dim=0), "each has the norm of a part"),
                ):
                    apart = math.hypot(*map(distance, map(joined, stacks), right))
                    if apart <= min(self.tolerance * 2, 0.1 * math.hypot(*map(magnitude, right))):
                        yield f"the ranks' {word} over {names} is the reference, so {cause}"

    def _drifted(self) -> Iterator[str]:
        if self.found.drift:
            yield "its replicas differ, and they should be identical"

    def _scaled(self) -> Iterator[str]:
        start = 0 if self.before is None else self.before.double()
        found, right = self.found.whole.double() - start, self.right.double() - start
        what = "it" if self.before is None else "its update"
        if not found.any():
            yield f"{what} is zero"
        elif right.any():
            factor = float((found * right).sum() / right.square().sum())
            slack = self.tolerance / magnitude(right)
            if distance(found, factor * right) <= self.tolerance * max(abs(factor), 1):
                for words, wanted in self._factors():
                    if abs(factor / wanted - 1) <= min(2 * slack + 1e-4, 0.1):
                        yield f"{what} is {words}"
                if right.numel() > 1:
                    yield f"{what} is {factor:.4g} times the reference"

    def _factors(self) -> Iterator[tuple[str, float]]:
        sizes = {**self.mesh.sizes, "micro_batches": self.micro_batches}
        sizes = {name: size for name, size in sizes.items() if size > 1}
        for count in range(1, len(sizes) + 1):
            products: dict[int, list[str]] = {}
            for names in itertools.combinations(sizes, count):
                products.setdefault(math.prod(map(sizes.__getitem__, names)), []).append(
                    " x ".join(names)
                )
            for size, causes in products.items():
                cause = f"and {' and '.join(causes)} {'are' if len(causes) > 1 else 'is'} {size}"
                yield f"{_TIMES.get(size, f'{size} times')} the reference, {cause}", size
                yield f"{_PARTS.get(size, f'1/{size} of')} the reference, {cause}", 1 / size
        yield "the reference with the other sign", -1

    def _repeated(self) -> Iterator[str]:
        def repeats(tensor: Tensor, dim: int, count: int) -> bool:
            first, *others = (tensor == 0).chunk(count, dim)
            return bool(first.any()) and all(torch.equal(first, other) for other in others)

        for (axis, count), dim in itertools.product(
            self.mesh.sizes.items(), range(self.right.ndim)
        ):
            if repeats(self.found.whole, dim, count) and not repeats(self.right, dim, count):
                yield (
                    f"its {count} parts along dimension {dim} have their zeros in the same places, "
                    f"and {axis} is {count}: the shards share one random mask"
                )

    def _shuffled(self) -> Iterator[str]:
        """Any two large samples of one distribution are close once sorted, so lines are matched."""
        found, right = self.found.whole.double(), self.right.double()
        for dim in (dim for dim, size in enumerate(right.shape) if 1 < size <= 4096):
            ours, theirs = (t.movedim(dim, 0).reshape(t.shape[dim], -1) for t in (found, right))
            nearest = torch.cdist(ours, theirs).argmin(1)
            if len(nearest.unique()) == len(nearest) and ours.shape[1] > 1:  # noqa: SIM102
                if distance(ours, theirs[nearest]) <= self.tolerance:
                    yield (
                        f"it has the reference's numbers in another order along dimension {dim}, "
                        "as when a fused weight is cut straight through"
                    )
