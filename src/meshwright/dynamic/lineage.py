"""A hash of how a distributed tensor was computed, which all ranks must agree on.

It follows the data and not the time, so the order of independent operations does not matter. The
lineage of a sum is the sum of its terms' lineages, and likewise for a product, so nor does the
order of terms. Nothing here hashes a string with `hash`, which differs between processes.
"""

import threading
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.dynamic import lockstep
from meshwright.dynamic.lockstep import Lockstep
from meshwright.dynamic.plain_inputs import summary_of
from meshwright.ir.schemas import mutated, op_name

PRIME = (1 << 61) - 1
_COPIES = frozenset({"clone", "_to_copy", "detach", "alias"})
_FACTORIES = frozenset(
    {"empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros", "new_empty_strided"}
)
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
}
_IN_ANY_NUMBER = frozenset({*_COPIES, *_FACTORIES, *_ARITHMETIC})
"""How many of these autograd runs, and on what, depends on the order of the forward pass."""
_MAY_NOT_READ_THE_FIRST = frozenset(
    {"addmm", "baddbmm", "addbmm", "addmv", "addr", "copy", "index_copy", "index_put", "put"}
    | {"scatter", "masked_scatter", "select_scatter", "slice_scatter", "diagonal_scatter"}
)
"""Their first operand may come from `torch.empty`."""


class _Running(threading.local):
    lineage: int | None = None


_running = _Running()


def current() -> int:
    """The lineage of whatever this thread makes now."""
    return _running.lineage or 0


@cache
def named(name: str) -> int:
    return zlib.crc32(name.encode())


def total(*terms: int) -> int:
    return sum(terms) % PRIME


def of(item: Any, watch: Lockstep) -> int:
    """That of an argument. In the first steps, that of a plain tensor stands for its numbers."""
    if isinstance(item, Tensor):
        if (shards := item.__dict__.get("_shards")) is not None:
            if shards.block:
                watch.read_block(shards.block)
            return shards.label
        is_readable = type(item) in (Tensor, torch.nn.Parameter) and item.layout == torch.strided
        if not (watch.is_strict and is_readable) or item.is_meta:
            return hash(tuple(item.shape))
        watch.summaries.append(summary := summary_of(item))
        return summary.digest()
    if isinstance(item, float):
        return zlib.crc32(b"%.6g" % item)  # Python may have summed it in another order
    if isinstance(item, (list, tuple)):
        return hash(tuple([inner if type(inner) is int else of(inner, watch) for inner in item]))
    return item if isinstance(item, int) else 1


class making:
    """Around an operation that does not go through torch's dispatcher. A copy has no `name`."""

    def __init__(self, name: str, operands: Sequence[Any], transport: Any) -> None:
        watch, self._outer = lockstep.of(transport), _running.lineage
        self._lineage = self._outer
        if watch.is_on and self._outer is None:
            own = hash((named(name), of(operands, watch))) if name else of(operands[0], watch)
            self._lineage = own
            if _torch.in_backward() and (name or not _is_distributed(operands[0])):
                watch.backward = (watch.backward or 0) + own

    def __enter__(self) -> None:
        _running.lineage = self._lineage

    def __exit__(self, *_: object) -> None:
        _running.lineage = self._outer


def tell_apart(results: Sequence[Any]) -> None:
    """For the new tensors that one operation has given."""
    for index, result in enumerate(results):
        if _is_distributed(result):
            result._shards.lineage = hash((result._shards.lineage, index))


class _Traits(NamedTuple):
    name: str
    written: dict[str, int]
    is_view: bool
    is_random: bool
    is_for_each: bool


@cache
def _traits(func: Any) -> _Traits:
    name, written = op_name(func).removesuffix("_"), mutated(func)
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    is_for_each = name.startswith(("_foreach_", "_fused_ada", "_fused_sgd", "_amp_foreach"))
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return _Traits(name, {} if is_view else written, is_view, is_random, is_for_each)


def following(operation: Callable[..., Any], func: Any) -> Callable[..., Any]:
    """What calls `operation(func, args, kwargs)`, with a lineage for what it makes or writes to."""
    traits = _traits(func)
    if traits.written or traits.is_random or traits.is_for_each:
        return partial(_following_effects, operation, func)
    formula, is_counted = _formula(traits), traits.name not in _IN_ANY_NUMBER

    def follow(args: Any, kwargs: dict[str, Any], watch: Lockstep) -> Any:
        if _running.lineage is not None:
            return operation(func, args, kwargs)
        own = formula((*args, *kwargs.values()) if kwargs else args, watch)
        if is_counted and _torch.in_backward():
            watch.backward = (watch.backward or 0) + own
        _running.lineage = own
        try:
            results = operation(func, args, kwargs)
        finally:
            _running.lineage = None
        if not isinstance(results, Tensor):
            _number(results, args, lambda index: hash((own, index)))
        return results

    return follow


def _following_effects(
    operation: Callable[..., Any], func: Any, args: Any, kwargs: dict[str, Any], watch: Lockstep
) -> Any:
    if _running.lineage is not None:
        return operation(func, args, kwargs)
    traits, in_backward = _traits(func), _torch.in_backward()
    written = [args[i] if i < len(args) else kwargs.get(name) for name, i in traits.written.items()]
    if not in_backward and (target := first_shards(written)) and target.root.is_parameter:
        watch.before_update()
    rows = _rows(args) if traits.is_for_each else [_read(args, kwargs, traits)]
    formula = partial(_of_write, traits.name) if written else _formula(traits)
    lineages = [formula(row, watch) for row in rows]
    if in_backward and not written:
        watch.backward = (watch.backward or 0) + sum(lineages)
    _running.lineage, watch.key = (0 if traits.is_for_each else lineages[0]), 0
    try:
        results = operation(func, args, kwargs)
    finally:
        _running.lineage = None
    if traits.is_random:
        lineages = [hash((lineages[0], watch.key))]
    for item in written:
        for tensor, lineage in zip(item if isinstance(item, list) else [item], lineages):
            _note_write(tensor, lineage, traits.name, in_backward)
    if not written:
        _number(
            results, args, lambda n: lineages[n] if traits.is_for_each else hash((*lineages, n))
        )
    return results


def _number(results: Any, args: Any, lineage_of: Callable[[int], int]) -> None:
    """Give each new tensor among the results a lineage of its own."""
    lead = first_shards(args)
    for index, result in enumerate(results if isinstance(results, list | tuple) else [results]):
        if _is_distributed(result) and result._shards is not lead:
            result._shards.lineage = lineage_of(index)


def _is_distributed(item: Any) -> bool:
    return isinstance(item, Tensor) and "_shards" in item.__dict__


def first_shards(items: Sequence[Any]) -> Any:
    for item in items:
        if _is_distributed(item):
            return item._shards
        if isinstance(item, list | tuple) and (found := first_shards(item)) is not None:
            return found
    return None


def _read(args: Sequence[Any], kwargs: dict[str, Any], traits: _Traits) -> list[Any]:
    return [*args, *(item for name, item in kwargs.items() if name not in traits.written)]


def _rows(args: Sequence[Any]) -> list[list[Any]]:
    """The arguments of an operation on lists, for one position of the lists at a time."""
    columns = [item for item in args if isinstance(item, list) and len(item) == len(args[0])]
    return [list(row) for row in zip(*columns)]


def _formula(traits: _Traits) -> Callable[[Any, Lockstep], int]:
    """What gives the lineage of a new tensor from the operation's arguments."""
    name, own = traits.name, named(traits.name)
    if name in _FACTORIES:
        return lambda args, watch: own
    if traits.is_view:
        return partial(_without_what_it_holds, own)
    if name in _COPIES:
        return lambda args, watch: of(args[0], watch)
    combine, may_skip = _ARITHMETIC.get(name), name in _MAY_NOT_READ_THE_FIRST

    def formula(args: Any, watch: Lockstep) -> int:
        if combine is not None and len(args) == 2:
            return combine(of(args[0], watch), of(args[1], watch)) % PRIME
        if may_skip and not _is_distributed(args[0]):
            return _without_what_it_holds(own, args, watch)
        return hash((own, *[item if type(item) is int else of(item, watch) for item in args]))

    return formula


def _of_write(name: str, args: Any, watch: Lockstep) -> int:
    """It leaves out what the target held, so that writes to its parts commute."""
    if name in _FACTORIES:
        return named(name)
    if name == "copy" and _owns_its_memory(args[0]):
        return of(args[1], watch)
    if len(args) == 2 and name in ("add", "sub") and _owns_its_memory(args[0]):
        return _ARITHMETIC[name](0, of(args[1], watch))
    return _without_what_it_holds(named(name), args, watch)


def _without_what_it_holds(name: int, args: Any, watch: Lockstep) -> int:
    """Of the first operand only the origin counts, and not the writes since."""
    own = args[0]._shards.lineage if _is_distributed(args[0]) else 0
    return hash((name, own, *[item if type(item) is int else of(item, watch) for item in args[1:]]))


def _owns_its_memory(item: Any) -> bool:
    return _is_distributed(item) and item._shards.root is item._shards


def _note_write(tensor: Any, lineage: int, name: str, in_backward: bool) -> None:
    """A parameter keeps its own lineage, by which the ranks put the parameters in one order."""
    if not _is_distributed(tensor):
        return
    root, is_whole = tensor._shards.root, _owns_its_memory(tensor)
    if is_whole and name in ("copy", "zero", "fill"):
        root.lineage, root.edits = (root.lineage, lineage) if root.is_parameter else (lineage, 0)
    elif is_whole or not in_backward:  # autograd undoes writes to parts one after the other
        root.edits = total(root.edits, lineage)
