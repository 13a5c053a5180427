"""The keys that each query sees, worked out from a mask's formula without making the mask.

Causality, windows, padding and documents each compare a number of the key with one of the query.
Where the keys' numbers are sorted, a binary search gives the interval for which that holds. So the
cost grows with the length, and not with its square. Any other mask gives None.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

Interval = tuple[np.ndarray, np.ndarray]
"""Each query's first key, and the one after its last, as `(batch, heads, queries, 1)`."""

_ZERO = np.zeros((1, 1, 1, 1), np.int64)
_LARGEST = 1 << 31
_MARGINS = {"le": (1, 0), "lt": (1, 1), "ge": (-1, 0), "gt": (-1, 1)}


class _UnknownError(Exception):
    """The formula is of another kind, or some query's keys are no interval."""


class _Sum(NamedTuple):
    """`key + query`, of which each varies along its own dimension. As a test: that is at most 0."""

    key: np.ndarray
    query: np.ndarray

    def times(self, sign: int, plus: int = 0) -> "_Sum":
        return _Sum(sign * self.key, sign * self.query + plus)


class _Joined(NamedTuple):
    """Tests of which all must hold, or else any."""

    needs_all: bool
    tests: list["_Sum | _Joined"]


class _Test(NamedTuple):
    """A boolean step. It is no number, though a `_Sum` stands for both."""

    holds: _Sum | _Joined


class _Magnitude(NamedTuple):
    of: _Sum


def intervals(steps: Sequence[Any], factors: Sequence[Tensor]) -> Interval | None:
    """`steps` has the name and the arguments of each, and the factors are on the host."""
    shape = np.broadcast_shapes((1, 1, 1, 1), *(tuple(x.shape) for x in factors))
    if any(
        x.is_floating_point() or x.is_complex() or min((1, 1, *x.shape)[-2:]) > 1 for x in factors
    ):
        return None
    known: list[Any] = [x.numpy()[(None,) * (4 - x.ndim)] for x in factors]
    try:
        for name, args in steps:
            known.append(_step(name, *(known[a[0]] if isinstance(a, list) else a for a in args)))
        first = np.zeros((*shape[:3], 1), np.int64)
        return _narrowed(_test(known[-1]), first, first + shape[3])
    except _UnknownError:
        return None


def _step(name: str, *args: Any) -> Any:
    match name.removeprefix("bitwise_").removeprefix("logical_"), args:
        case ("and" | "or") as how, _:
            return _Test(_Joined(how == "and", list(map(_test, args))))
        case "not", (operand,):
            return _Test(_negated(_test(operand)))
        case "abs", (_Sum() as operand,):
            return _Magnitude(operand)
        case ("add" | "sub") as how, (a, b) if all(
            getattr(x, "dtype", "int64") == "int64" for x in args
        ):
            return _plus(a, b, 1 if how == "add" else -1)
        case ("le" | "lt") as how, (_Magnitude(operand), limit):
            sides = (_test(_step(how, operand.times(sign), limit)) for sign in (1, -1))
            return _Test(_Joined(True, list(sides)))
        case "eq", (a, b):
            return _step("and", _step("le", a, b), _step("ge", a, b))
        case "ne", (a, b):
            return _step("not", _step("eq", a, b))
        case how, (a, b) if how in _MARGINS:
            return _Test(_plus(a, b, -1).times(*_MARGINS[how]))
    raise _UnknownError


def _plus(first: Any, second: Any, sign: int) -> _Sum:
    return _Sum(*(a + sign * b for a, b in zip(_number(first), _number(second))))


def _number(item: Any) -> _Sum:
    if isinstance(item, _Sum):
        return item
    if type(item) is int and abs(item) < _LARGEST:
        return _Sum(_ZERO, _ZERO + item)
    if not isinstance(item, np.ndarray):
        raise _UnknownError
    if item.min() <= -_LARGEST or item.max() >= _LARGEST:
        raise _UnknownError
    item = item.astype(np.int64)
    return _Sum(item, _ZERO) if item.shape[3] > 1 else _Sum(_ZERO, item)


def _test(item: Any) -> _Sum | _Joined:
    if isinstance(item, _Test):
        return item.holds
    if not isinstance(item, np.ndarray) or item.dtype != bool:
        raise _UnknownError
    # Padding at both ends is two sorted tests: a key up to this one is kept, and one from it on.
    since, until = (np.maximum.accumulate(item[..., ::way], 3)[..., ::way] for way in (1, -1))
    parts = (since, until) if np.array_equal(since & until, item) else (item,)
    return _Joined(True, [_number(part).times(-1, 1) for part in parts])


def _negated(test: _Sum | _Joined) -> _Sum | _Joined:
    if isinstance(test, _Sum):
        return test.times(-1, 1)
    return _Joined(not test.needs_all, list(map(_negated, test.tests)))


def _narrowed(test: _Sum | _Joined, first: np.ndarray, stop: np.ndarray) -> Interval:
    """The part of each interval in which the test holds."""
    if isinstance(test, _Sum):
        return _searched(test, first, stop)
    if not test.needs_all:
        return _union([_narrowed(each, first, stop) for each in test.tests])
    # Positions are sorted only inside a document, so a test may have to wait for another.
    pending = _conjuncts(test)
    while pending:
        left = []
        for each in pending:
            try:
                first, stop = _narrowed(each, first, stop)
            except _UnknownError:
                left.append(each)
        if len(left) == len(pending):
            raise _UnknownError
        pending = left
    return first, stop


def _conjuncts(test: _Sum | _Joined) -> list[_Sum | _Joined]:
    if isinstance(test, _Joined) and test.needs_all:
        return [each for part in test.tests for each in _conjuncts(part)]
    return [test]


def _union(parts: Sequence[Interval]) -> Interval:
    (first, stop), *others = parts
    for a, b in others:
        a, b = np.where(a < b, a, first), np.where(a < b, b, stop)
        first, stop = np.where(first < stop, first, a), np.where(first < stop, stop, b)
        if (np.maximum(first, a) > np.minimum(stop, b)).any():
            raise _UnknownError
        first, stop = np.minimum(first, a), np.maximum(stop, b)
    return first, stop


def _searched(test: _Sum, first: np.ndarray, stop: np.ndarray) -> Interval:
    if test.key.shape[3] == 1:
        return first, np.where(test.key + test.query <= 0, stop, first)
    if (end := _end_of_small(test.key, -test.query, first, stop)) is not None:
        return first, end
    if (end := _end_of_small(-test.key, test.query - 1, first, stop)) is not None:
        return end, stop
    raise _UnknownError


def _end_of_small(
    keys: np.ndarray, limit: np.ndarray, first: np.ndarray, stop: np.ndarray
) -> np.ndarray | None:
    """Where the keys pass each query's limit. None unless they ascend in all of the intervals."""
    length, low, high = keys.shape[3], keys.min() - 1, keys.max()
    starts = np.arange(0, keys.size, length).reshape(*keys.shape[:3], 1)
    stretch = np.cumsum(np.diff(keys, prepend=high + 1) < 0)
    own = stretch[starts + np.minimum(first, length - 1)]
    if ((own != stretch[starts + np.maximum(stop - 1, 0)]) & (first < stop)).any():
        return None
    # With each ascending stretch lifted above the last, all of the keys are one sorted list.
    lifted, wanted = keys.ravel() + stretch * (high - low + 1), np.clip(limit, low, high)
    found = np.searchsorted(lifted, wanted + own * (high - low + 1), "right")
    return np.clip(found - starts, first, stop)
