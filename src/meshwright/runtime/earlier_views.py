"""Views of the parameters from before a run was made, such as the values of a `state_dict()`.

On one device they follow the training, and some moving averages count on that.
"""

import gc
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.introspection.reachable import has_memory

VIEW_OF = "_meshwright_view_of"
"""On a buffer that was a view of a parameter, and is no longer: that parameter's name."""


class EarlierView(NamedTuple):
    """`tensor` shows the parameter `name` with these strides, from the element `offset` on."""

    tensor: Tensor
    name: str
    strides: tuple[int, ...]
    offset: int


def earlier_views(parameters: Mapping[str, Tensor]) -> Iterator[EarlierView]:
    """Python's objects are searched only if some parameter shares its memory."""
    owners: dict[torch.UntypedStorage, list[str]] = {}
    for name, parameter in parameters.items():
        if has_memory(parameter) and parameter.numel() and not parameter.is_meta:
            owners.setdefault(parameter.untyped_storage(), []).append(name)
    if all(_torch.tensors_using(memory) <= len(names) for memory, names in owners.items()):
        return
    for tensor in [item for item in gc.get_objects() if type(item) is Tensor]:
        for name in owners.get(tensor.untyped_storage(), ()) if _torch.has_storage(tensor) else ():
            if found := _as_view(tensor, name, parameters[name]):
                yield found


def _as_view(tensor: Tensor, name: str, parameter: Tensor) -> EarlierView | None:
    offset = int(tensor.storage_offset() - parameter.storage_offset())
    if tensor.dtype != parameter.dtype:
        return None
    if (offset, tensor.shape, tensor.stride()) == (0, parameter.shape, parameter.stride()):
        return EarlierView(tensor, name, torch.empty(tensor.shape, device="meta").stride(), 0)
    last = offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    if parameter.is_contiguous() and 0 <= offset <= last < parameter.numel():
        return EarlierView(tensor, name, tensor.stride(), offset)
    return None
