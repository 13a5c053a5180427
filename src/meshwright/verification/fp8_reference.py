"""What precision="fp8" means on one device, for the plain model and torch's own autograd."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.ir.fp8 import FP8, SMALLEST_PEAK

aten = torch.ops.aten


class Fp8Products(_torch.TorchDispatchMode):
    """Every product with one of the `weights`, or with a view or a cast of one, rounds its factors.

    bf16 holds a number of fp8 times a power of two exactly, so torch's own product does the rest.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._memory = WeakSet(weight.untyped_storage() for weight in weights)

    def _is_weight(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._memory

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _torch.allow_lazy_conjugation()
        if func in (aten.mm.default, aten.addmm.default) and any(map(self._is_weight, args[-2:])):
            args = *args[:-2], _rounded(args[-2], dim=1), _rounded(args[-1], dim=0)
        result = func(*args, **(kwargs or {}))
        if func is aten._to_copy.default and self._is_weight(args[0]):
            self._memory.add(result.untyped_storage())
        return result


def _rounded(matrix: Tensor, dim: int) -> Tensor:
    """The numbers along `dim` share a scale."""
    peaks = matrix.float().abs().amax(dim, keepdim=True).clamp(min=SMALLEST_PEAK)
    scales = peaks / torch.frexp(peaks).mantissa / 256
    return ((matrix / scales).to(FP8).float() * scales).to(matrix.dtype)
