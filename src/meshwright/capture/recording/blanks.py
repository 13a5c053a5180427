"""The tensors that a capture computes with, and the shapes that operations give on them.

Torch's fake tensors know those shapes, but take a third of a millisecond for each operation. So
they are asked once for each distinct call, and a model's equal layers cost little after the first.
"""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.capture.trace import frozen, thawed

_CPU = torch.device("cpu")
_of_thread = threading.local()


class Geometry(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)

    def on_meta(self) -> Tensor:
        return torch.empty(1 << 56, dtype=self.dtype, device="meta").as_strided(*self[:3])


class Blank(Tensor):
    """A CPU tensor with a shape, strides and a type, and no numbers."""

    __torch_function__ = _torch.no_torch_function

    @classmethod
    def of(cls, geometry: Geometry) -> "Blank":
        return _torch.strided_wrapper(cls, *geometry[:3], dtype=geometry.dtype, device=_CPU)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return inferred(func, args, kwargs or {})

    def tolist(self) -> Any:
        """Torch's own refuses a subclass."""
        return [part.tolist() for part in self] if self.ndim else self.item()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


class _Argument(NamedTuple):
    """Among the results: tensor number `position` of the call, which now has this geometry."""

    position: int
    geometry: Geometry


def inferred(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What an ATen operation gives, with blanks for its tensors. It records nothing."""
    tensors: list[Tensor] = []

    def described(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        tensors.append(item)
        return Geometry.of(item)

    def made(item: Any) -> Any:
        if type(item) is not _Argument:
            return Blank.of(item) if type(item) is Geometry else item
        if Geometry.of(tensor := tensors[item.position]) != item.geometry:
            _torch.restride(tensor, *item.geometry[:2])
        return tensor

    options = frozen(kwargs, described) if kwargs else (dict,)
    return thawed(_results(func, options, frozen(args, described), torch.get_default_dtype()), made)


@lru_cache(maxsize=8192)
def _results(func: Any, kwargs: Any, args: Any, _default_dtype: torch.dtype) -> Any:
    """A view is the same on every device, and is quickest to find on the meta device."""
    positions: dict[int, int] = {}

    def tensor_of(item: Any) -> Any:
        if type(item) is not Geometry:
            return item
        tensor = item.on_meta() if func.is_view else _torch.FakeTensor(mode, item.on_meta(), _CPU)
        positions[id(tensor)] = len(positions)
        return tensor

    def described(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        geometry = Geometry.of(item)
        return _Argument(positions[id(item)], geometry) if id(item) in positions else geometry

    with _torch.outside_dispatch_modes(), _torch.without_function_modes(), torch.no_grad():
        mode = fake_mode()
        kwargs, args = thawed(kwargs, tensor_of), thawed(args, tensor_of)
        with nullcontext() if func.is_view else mode:
            return frozen(func(*args, **kwargs), described)


def fake_mode() -> _torch.FakeTensorMode:
    """This thread's. Torch's own cache of shapes is off, since nothing bounds it."""
    if not hasattr(_of_thread, "mode"):
        _of_thread.mode = _torch.FakeTensorMode(allow_non_fake_inputs=True)
        _of_thread.mode.cache_enabled = False
    return _of_thread.mode
