"""Summaries of the plain tensors that meet distributed ones, for the ranks to compare.

A plain tensor must be the same on all ranks, but only up to rounding: a GPU kernel that adds
atomically, or a sum in another order, gives other last bits. So numbers are not hashed. They are
projected on a few fixed directions.
"""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.introspection import callsite

_MOST_READ = 1 << 18
_DIRECTIONS = 3
_GRID = 256
"""Steps to the unit, where a projection is rounded for a hash."""


class Fingerprint(NamedTuple):
    """Of one plain tensor.

    Attributes:
        exact: A checksum of its integers, or of where it is not finite.
        numbers: The logarithm of its norm, and its projections divided by that norm.
        rounding: How far those may move between two right results.
    """

    place: str
    shape: tuple[int, ...]
    exact: int
    numbers: tuple[float, ...]
    rounding: float

    def digest(self) -> int:
        return hash((self.exact, *(math.floor(n * _GRID + 0.3) for n in self.numbers)))

    def is_near(self, other: "Fingerprint") -> bool:
        return (self.shape, self.exact) == (other.shape, other.exact) and all(
            abs(a - b) <= self.rounding for a, b in zip(self.numbers, other.numbers)
        )


def summary_of(tensor: Tensor) -> Fingerprint:
    """A large tensor is read at even steps. One on a GPU is waited for."""
    place, shape = callsite.source_line(), tuple(tensor.shape)
    with _torch.on_plain_tensors(), _torch.without_autocast():
        flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
        flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
        flat = flat[:: len(flat) // _MOST_READ * 2 + 1].cpu()
        if not flat.is_floating_point():
            return Fingerprint(place, shape, zlib.crc32(flat.numpy().tobytes()), (), 0.0)
        rounding, flat = max(8 * torch.finfo(flat.dtype).eps, 1e-4), flat.double()
        finite = flat.isfinite()
        flat = torch.where(finite, flat, 0)
        norm = flat.norm().item() or 1.0
        projections = (_directions()[:, : len(flat)] @ (flat / norm).float()).tolist()
        exact = zlib.crc32(finite.numpy().tobytes())
    return Fingerprint(place, shape, exact, (min(math.log(norm), 1e3), *projections), rounding)


@cache
def _directions() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(
        _DIRECTIONS, _MOST_READ, generator=generator, dtype=torch.float32, device="cpu"
    )


def first_unlike(own: Sequence[Fingerprint], theirs: Sequence[Fingerprint]) -> Fingerprint | None:
    """One that is like none of theirs, though they have come to its line of code as often."""
    known, left = set(theirs), Counter(summary.place for summary in theirs)
    for summary in own:
        left[summary.place] -= 1
        is_new = left[summary.place] >= 0 and summary not in known
        if is_new and not any(map(summary.is_near, theirs)):
            return summary
    return None


def rounds_apart(own: Sequence[Fingerprint], theirs: Sequence[Fingerprint]) -> bool:
    """Whether one differs from theirs by rounding alone, and yet has another digest."""
    digests = {summary.digest() for summary in theirs}
    return any(s.digest() not in digests and any(map(s.is_near, theirs)) for s in own)
