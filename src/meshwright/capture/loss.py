"""`Mean`, and the checks of what a `loss_fn` gives: a loss, or a dict of it and of metrics."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from meshwright.errors import InputError


class Mean:
    """A term of a loss that is a global ratio, such as summed token losses over counted tokens.

    Both parts are sums over the whole batch, however it is cut into ranks and micro-batches.
    Terms can be scaled, and added to each other and to tensors.
    """

    def __init__(self, total: Tensor, weight: Tensor | float) -> None:
        for name, part in (("total", total), ("weight", weight)):
            if not (isinstance(part, Real) or (isinstance(part, Tensor) and part.numel() == 1)):
                found = (
                    f"has the shape {list(part.shape)}"
                    if isinstance(part, Tensor)
                    else f"is {part!r}"
                )
                raise InputError(
                    f"the {name} of a Mean {found}. Give a single number: sum it first."
                )
        self.ratio = total / weight

    @classmethod
    def _of(cls, ratio: Any) -> "Mean":
        term = cls.__new__(cls)
        term.ratio = ratio
        return term

    def __add__(self, other: "Mean | Tensor | float") -> "Mean":
        return self._of(self.ratio + plain(other))

    def __sub__(self, other: "Mean | Tensor | float") -> "Mean":
        return self._of(self.ratio - plain(other))

    def __rsub__(self, other: "Tensor | float") -> "Mean":
        return self._of(other - self.ratio)

    def __mul__(self, factor: "Tensor | float") -> "Mean":
        return self._of(self.ratio * plain(factor))

    def __truediv__(self, divisor: "Tensor | float") -> "Mean":
        return self._of(self.ratio / plain(divisor))

    def __neg__(self) -> "Mean":
        return self._of(-self.ratio)

    __radd__ = __add__
    __rmul__ = __mul__


def plain(term: Any) -> Any:
    return term.ratio if isinstance(term, Mean) else term


def default_loss(output: Any) -> Any:
    """`output.loss`, or the output itself where that is a scalar."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, Mean) or (isinstance(loss, Tensor) and loss.numel() == 1):
        return loss
    raise InputError(
        f"the model gives {_in_words(output)}, which has no loss. Put the labels in the batch, "
        "or pass loss_fn(output, batch)."
    )


def loss_and_metrics(result: Any) -> dict[str, Tensor]:
    """What a `loss_fn` gave, as named tensors with "loss" among them."""
    entries = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in entries:
        raise InputError(
            f'loss_fn gives the entries {list(entries)}. Name the one to train on "loss".'
        )
    named = {}
    for name, entry in entries.items():
        entry = plain(entry)
        entry = torch.tensor(entry) if isinstance(entry, Real) else entry
        if not isinstance(entry, Tensor) or (name == "loss" and entry.numel() != 1):
            wanted = "a single number: take the mean or the sum" if name == "loss" else "a tensor"
            raise InputError(f'"{name}" from loss_fn is {_in_words(entry)}. Give {wanted}.')
        named[name] = entry.reshape(()) if name == "loss" else entry
    return named


def _in_words(item: Any) -> str:
    if isinstance(item, Tensor):
        return f"a tensor of shape {list(item.shape)}"
    return "None" if item is None else f"a {type(item).__name__}"
