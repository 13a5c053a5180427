"""Proxies, the tensors that the model's Python computes with in static mode. They hold no data."""

import gc
import sys
import weakref
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.capture.trace import Meta, Ref
from meshwright.errors import CaptureError

_CPU = torch.device("cpu")
_OURS = ("_meta", "_owner", "_fate", "_is_used_once")
_CACHE: Any = type(lru_cache(print))
_CACHE_DEPTH = 5
_CODE = (type, ModuleType, FunctionType)
_HAD_HISTORY = "_meshwright_had_history"


class Proxy(_torch.FakeTensor):
    """It is a `FakeTensor` by class, since libraries then leave out their shortcuts on values.

    Attributes:
        _owner: Where it came from; None once its step is over.
        _fate: Why it has no numbers, if it outlives that step.
    """

    _meta: Meta
    _owner: "Proxies | None"
    _fate = (
        "which did not finish, or from the example batch. Compute it anew, or call the model once "
        "before `distribute`"
    )

    def become(self, tensor: Tensor, had_history: bool) -> None:
        """Turn into that plain tensor, for all who hold this object."""
        for name in _OURS:
            vars(self).pop(name, None)
        if had_history:
            vars(self)[_HAD_HISTORY] = True
        _torch.turn_into(self, tensor)

    def refuse(self) -> NoReturn:
        raise CaptureError(f"a tensor has no numbers, as it is kept from a call {self._fate}")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _torch.dispatch_mode_count():
            with _torch.without_torch_function():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        next(leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, cls)).refuse()

    # What models ask most often is answered here, and is no part of a trace.

    device: Any = _CPU
    shape: Any = property(lambda self: self._meta.shape)
    dtype: Any = property(lambda self: self._meta.dtype)
    ndim: Any = property(lambda self: len(self._meta.shape))

    def dim(self) -> int:
        return len(self._meta.shape)

    def size(self, dim: int | None = None) -> Any:
        return self._meta.shape if dim is None else self._meta.shape[dim]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


def _reference_counts(items: Mapping[Any, Any]) -> list[int]:
    return list(map(sys.getrefcount, items.values()))


(_ALONE,) = _reference_counts({None: object()})


class Proxies:
    """A run's proxies. Making one costs as much as the rest of a call, so they are used again.

    One that is still held after its step, or that has been given attributes, is given up.
    """

    def __init__(self) -> None:
        self._free: dict[Ref, Proxy] = {}

    def take(self, meta: Meta) -> Proxy:
        proxy = self._free.get(meta.ref)
        if proxy is None or proxy._meta is not meta:
            make = _torch.strided_wrapper
            proxy = self._free[meta.ref] = make(Proxy, meta.shape, meta.strides, dtype=meta.dtype)
            proxy._meta, proxy._owner = meta, self
        return proxy

    def give_up_the_held(self) -> dict[Ref, "weakref.ref[Proxy]"]:
        """Call it after a step, with no reference of your own left. Gives those that live on."""
        free, held = self._free, {}
        touched = [
            reference
            for count, (reference, proxy) in zip(_reference_counts(free), free.items())
            if count > _ALONE or len(vars(proxy)) > 2 or weakref.getweakrefcount(proxy)
        ]
        for reference in touched:
            free[reference]._owner = None
            held[reference] = weakref.ref(free.pop(reference))
        return {reference: weak for reference, weak in held.items() if weak() is not None}


def clear_caches_of_proxies() -> None:
    """For proxies that will get no numbers. No snapshot can look into an `lru_cache`."""
    for cache in [item for item in gc.get_objects() if type(item) is _CACHE]:
        items = gc.get_referents(cache) if cache.cache_info().currsize else []
        for _ in range(_CACHE_DEPTH):
            if any(type(item) is Proxy for item in items):
                cache.cache_clear()
                break
            items = gc.get_referents(*(item for item in items if type(item) not in _CODE))


def use_once(items: Iterable[Any]) -> None:
    """For proxies that torch's own autograd may now give a history. No later step gets them."""
    for item in items:
        if isinstance(item, Proxy):
            vars(item)["_is_used_once"] = True


def had_history(tensor: Tensor) -> bool:
    """Whether an earlier step computed the tensor from parameters, and did not detach it."""
    return _HAD_HISTORY in vars(tensor)
