"""Turning the user's own parameter objects into stored tensors, and back for a while."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.errors import UnsupportedError
from meshwright.runtime.earlier_views import EarlierView
from meshwright.runtime.stored_tensors import (
    GRADIENT,
    OURS,
    StoredParameter,
    StoredTensor,
    assign,
    memory_of,
    stored,
    view_of,
)
from meshwright.runtime.whole_tensors import Access, TensorMemory


class Gradient(NamedTuple):
    """A parameter's `grad`: that of the last step, until the next one begins."""

    access: Access
    name: str

    def get(self) -> Tensor | None:
        if self.access.store.is_adding_up:
            raise UnsupportedError(
                f"the gradient of {self.name} has not been summed over the ranks yet. Read or "
                "change it after the clipping, as in a callback's `on_pre_optimizer_step`."
            )
        shown = self.access.store.shown_gradients
        if self.name in shown and shown[self.name] is None:
            share = self.access.store.gradient(self.name)
            with torch.inference_mode(False):
                share = share.clone() if self.access.store.reuses_gradients else share
            shown[self.name] = self._stored(share)
        return shown.get(self.name)

    def _stored(self, share: Tensor) -> Tensor:
        return stored(TensorMemory(self.access, self.name, f"the gradient of {self.name}", share))

    def set(self, gradient: Tensor | None) -> None:
        store, old = self.access.store, self.get()
        if gradient is None:
            store.shown_gradients.pop(self.name, None)
        elif gradient is not old:
            with torch.inference_mode(False):
                share = torch.empty_like(store.share(self.name))
            new = self._stored(share) if old is None else stored(memory_of(old))
            assign(new, gradient)
            store.shown_gradients[self.name] = new

    def share(self) -> Tensor:
        shown = self.access.store.shown_gradients.get(self.name)
        return self.access.store.gradient(self.name) if shown is None else memory_of(shown).share


def bind(parameter: Tensor, name: str, access: Access, kind: type[StoredTensor] | None) -> None:
    """The object, with its attributes and hooks, stands for the stored weights from now on."""
    memory = TensorMemory(access, name, name, access.store.share(name), is_weight=True)
    new = stored(memory, kind or _stored_class(type(parameter)))
    parameter.grad = None
    _exchange(parameter, new)
    vars(parameter).update(vars(new) | {GRADIENT: Gradient(access, name)})


def bind_view(earlier: EarlierView, parameter: StoredTensor) -> None:
    """The object goes on showing its part of a parameter that has been bound."""
    tensor = earlier.tensor
    like = torch.empty_strided(tensor.shape, earlier.strides, dtype=parameter.dtype, device="meta")
    new = view_of(parameter, like, earlier.offset, False)
    _exchange(tensor, new)
    vars(tensor).update(vars(new))


@cache
def _stored_class(kind: type) -> type[StoredTensor]:
    if kind is nn.Parameter:
        return StoredParameter
    return type(kind.__name__, (StoredParameter, kind), {"_plain_class": kind})


def _exchange(parameter: Tensor, other: Tensor) -> None:
    with _torch.without_torch_function():
        other.requires_grad_(parameter.requires_grad)
        _torch.exchange_tensors(parameter, other)


@contextmanager
def as_plain(parameters: Mapping[StoredParameter, Tensor]) -> Iterator[None]:
    """Inside, each parameter is the plain tensor that it maps to, and that one is unusable."""

    def restore(parameter: Tensor, plain: Tensor, ours: dict[str, object]) -> None:
        _exchange(parameter, plain)
        plain.__class__ = nn.Parameter
        vars(parameter).update(ours)

    with ExitStack() as stack:
        for parameter, plain in parameters.items():
            plain.__class__ = getattr(type(parameter), "_plain_class", nn.Parameter)
            ours = {key: vars(parameter).pop(key) for key in OURS}
            _exchange(parameter, plain)
            stack.callback(restore, parameter, plain, ours)
        yield
