"""Sums that do not depend on the order of their terms, because they add integers.

Gradients are summed in 64-bit fixed point, which any all-reduce can carry. A few sums of
non-negative numbers, such as a norm, need no scale: they keep one integer for each exponent.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from meshwright.backends.registry import backend_of
from meshwright.comm.transport import Transport

ROW = 64
"""Parameters and their shards begin at multiples of this, so no layout divides such a row."""
_EXPONENTS, _MANTISSA_BITS = 256, 23
_FULL, _AIMED_AT, _TOO_COARSE = 63, 58, 46
"""The bits that the largest possible sum may fill, should fill, and must fill."""
_FIRST_EXPONENT, _MOST_EXPONENT = 48, 120


def exact_total(numbers: Iterable[Tensor], transport: Transport) -> Tensor:
    """The sum over all ranks of these non-negative fp32 numbers. Every rank calls this."""
    bins = torch.zeros(_EXPONENTS, dtype=torch.int64, device=transport.device)
    for bits in (each.reshape(-1).view(torch.int32).long() for each in numbers):
        exponents = (bits >> _MANTISSA_BITS) & (_EXPONENTS - 1)
        leading = exponents.clamp(max=1) << _MANTISSA_BITS
        bins.index_add_(0, exponents, (bits & ((1 << _MANTISSA_BITS) - 1)) | leading)
    bins = transport.all_reduce(bins)
    total = (bins[:-1] * _units(transport.device)).sum()
    return torch.where(bins[-1] > 0, math.nan, total)


@cache
def _units(device: torch.device) -> Tensor:
    """What the last bit of a mantissa is worth, for each exponent of a finite number."""
    exponents = torch.arange(_EXPONENTS - 1, device=device).clamp(min=1) - 127 - _MANTISSA_BITS
    return ((exponents + 1023) << 52).view(torch.float64)


def exact_norm(shards: Iterable[Tensor], transport: Transport) -> Tensor:
    """In float64, of flat buffers whose elements each count on one rank. Every rank calls this."""

    def squares(rows: Tensor) -> Tensor:
        if backend_of(rows.device.type).is_deterministic:
            return torch.linalg.vector_norm(rows, dim=1).square_()
        rows = rows.square()  # A GPU's reduction picks its order by the number of rows.
        while rows.shape[1] > 1:
            rows = torch.add(*rows.chunk(2, 1))
        return rows

    sums = (squares(shard.view(-1, ROW).float()) for shard in shards)
    return exact_total(sums, transport).sqrt()


def checksum(shares: Iterable[tuple[int, Tensor]], transport: Transport) -> str:
    """Of tensors that are cut in any way, each with a number for its name. Every rank calls this.

    It has the sum of the elements' bits and that of their squares, so any one flipped bit shows.
    """
    sums, low = torch.zeros(2, dtype=torch.int64, device=transport.device), (1 << 32) - 1
    for number, share in shares:
        bits = share.reshape(-1).view(torch.int16 if share.itemsize == 2 else torch.int32)
        for part in bits.split(backend_of(bits.device.type).fill_elements):
            part = part.int()
            own = torch.stack([part.sum(dtype=torch.int32), (part * part).sum(dtype=torch.int32)])
            sums = (sums + own.long() * (number % (1 << 30) | 1)) & low
    return "".join(f"{each & low:08x}" for each in transport.all_reduce(sums).tolist())


class FixedPoint:
    """The scale of a run's gradient sums: a term is multiplied by `2 ** exponent`, and truncated.

    The largest elements of all of a step's terms add up to a bound for every sum. That is the same
    on every layout, and it sets the exponent for the next step.

    Attributes:
        used: The exponent of the sums that are in the buckets.
        is_finite: Whether all of their terms were.
    """

    def __init__(self, device: torch.device, compiles: bool = False) -> None:
        self.exponent = self.used = _FIRST_EXPONENT
        self.is_finite, self._largest = True, list[Tensor]()
        self._device, self._stretch = device, backend_of(device.type).cached_elements
        self._set, self._add, self._as_floats = _set, _add, _as_floats
        if compiles:  # Each is then one pass over memory. Every operation in them is exact.
            self._set, self._add, self._as_floats = _fused()
            self._stretch = None

    def begin_step(self) -> None:
        self.used, self.is_finite, self._largest = self.exponent, True, []
        self._factor = torch.full((), 2.0**self.used, dtype=torch.float32, device=self._device)

    def add(self, total: Tensor, term: Tensor, adds: bool) -> None:
        """`total` is set to the term, or grows by it."""
        if not term.numel():
            return
        parts = (t.reshape(-1).split(self._stretch or term.numel()) for t in (total, term))
        kernel = self._add if adds else self._set
        largest = [kernel(sums.data, part.data, self._factor) for sums, part in zip(*parts)]
        self.note(torch.stack(largest).amax())

    def of(self, term: Tensor) -> Tensor:
        return _as_integers(term, self._factor)

    def note(self, largest: Tensor) -> None:
        """A term has added no more than this to any element."""
        self._largest.append(largest.float())

    def holds(self, transport: Transport) -> bool:
        """After the passes, on every rank. If not, they must run again, with the new exponent."""
        own = [torch.stack(self._largest)] if self._largest else []
        bound = exact_total(own, transport).item()
        self.is_finite = math.isfinite(bound)
        if not (self.is_finite and bound):
            return True
        bits = math.frexp(bound)[1]
        self.exponent = max(min(_AIMED_AT - bits, _MOST_EXPONENT), -_MOST_EXPONENT)
        return _TOO_COARSE < bits + self.used <= _FULL or self.exponent == self.used

    def as_floats(self, sums: Tensor, dtype: torch.dtype) -> Tensor:
        factor = 2.0**-self.used if self.is_finite else math.nan
        wide = torch.promote_types(dtype, torch.float32)
        return self._as_floats(sums.data, sums.new_full((), factor, dtype=wide)).to(dtype)


def _as_integers(term: Tensor, factor: Tensor) -> Tensor:
    return (term.to(torch.promote_types(term.dtype, torch.float32)) * factor).long()


def _set(total: Tensor, term: Tensor, factor: Tensor) -> Tensor:
    total.copy_(_as_integers(term, factor))
    return term.abs().amax()


def _add(total: Tensor, term: Tensor, factor: Tensor) -> Tensor:
    total.add_(_as_integers(term, factor))
    return term.abs().amax()


def _as_floats(sums: Tensor, factor: Tensor) -> Tensor:
    return sums.to(factor.dtype).mul_(factor)


@cache
def _fused() -> list[Any]:
    return [torch.compile(function, dynamic=True) for function in (_set, _add, _as_floats)]
