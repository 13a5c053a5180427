"""Other ways for one device to compute the same function, which differ by rounding alone.

The judge measures how far they lie apart, and takes its tolerance from that.
"""

import functools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright import _torch
from meshwright.errors import InputError

aten = torch.ops.aten
_CASTS = {Tensor.float: torch.float32, Tensor.bfloat16: torch.bfloat16, Tensor.half: torch.float16}


class ChunkedMatmul(_torch.TorchDispatchMode):
    """Another order of summation: each product is the rounded sum of `count` shorter ones.

    That is what splitting a weight or a batch over ranks does to it.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _torch.allow_lazy_conjugation()
        if func in (aten.mm.default, aten.bmm.default):
            return self._product(func, *args)
        if func is aten.addmm.default and not kwargs:
            return self._product(aten.mm.default, *args[1:]) + args[0]
        return func(*args, **(kwargs or {}))

    def _product(self, func: Any, left: Tensor, right: Tensor) -> Tensor:
        pairs = zip(left.chunk(self._count, -1), right.chunk(self._count, -2))
        return functools.reduce(torch.add, (func(*pair) for pair in list(pairs)[::-1]))


@contextmanager
def widening(narrow: Collection[torch.dtype], wide: torch.dtype) -> Iterator[None]:
    """Where a model asks for one of the `narrow` types, it gets the `wide` one."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(wide)
    try:
        with _Widened(narrow, wide):
            yield
    finally:
        torch.set_default_dtype(before)


class _Widened(TorchFunctionMode):
    def __init__(self, narrow: Collection[torch.dtype], wide: torch.dtype) -> None:
        super().__init__()
        self._narrow, self._wide = narrow, wide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(item: Any) -> Any:
            return self._wide if isinstance(item, torch.dtype) and item in self._narrow else item

        if _CASTS.get(func) in self._narrow:
            return args[0].to(self._wide)
        return func(*map(wide, args), **{key: wide(v) for key, v in (kwargs or {}).items()})


class SingleRankCollectives(_torch.TorchDispatchMode):
    """The user's own collectives, in a world of one. The other ranks are not there to answer."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _torch.allow_lazy_conjugation()
        if "c10d" not in func.namespace:
            return func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("allreduce_", "broadcast_"):
            return args[0], _torch.finished_work()
        if name == "barrier":
            return _torch.finished_work()
        raise InputError(
            f"the model calls the collective {name} itself, which has no meaning on one device. "
            "Write that exchange with reshard, or with the placements of local_map."
        )
