"""The user's own code on each rank's pieces, as an operation with fixed layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from meshwright.layout.placement import REPLICATED, SUMMED, Layout, Pending

LOCAL_MAP = "mw.local_map"


@dataclass(frozen=True)
class LocalFunction:
    """The first argument of a `LOCAL_MAP` call. The tensors follow it."""

    name: str
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    function: Callable[..., Sequence[Tensor]] = field(repr=False)


def apply(local: LocalFunction, *tensors: Tensor) -> list[Tensor]:
    # The copies keep a function that works in place away from values that others read.
    return list(local.function(*(tensor.clone() for tensor in tensors)))


def pullback(
    function: Callable[..., Sequence[Tensor]], trained: Sequence[bool], seeded: Sequence[int]
) -> Callable[..., Sequence[Tensor]]:
    """From the inputs, and the gradients of the `seeded` results, to those of the `trained` inputs.

    It runs the function again, so nothing of autograd's is kept between the two passes.
    """

    def backward(*tensors: Tensor) -> Sequence[Tensor]:
        inputs = [t.detach().requires_grad_(flag) for t, flag in zip(tensors, trained)]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        with torch.enable_grad():
            results = function(*(tensor.clone() for tensor in inputs))
        seeds = zip(seeded, tensors[len(trained) :])
        live = [(results[index], seed) for index, seed in seeds if results[index].requires_grad]
        if not live:
            return list(map(torch.zeros_like, wanted))
        outputs, gradients = zip(*live)
        return torch.autograd.grad(outputs, wanted, gradients, materialize_grads=True)

    return backward


def gradient_layout(layout: Layout, results: Sequence[Layout]) -> Layout:
    """That of the gradient of an argument or a result, of a function that gives `results`.

    A term of a sum has the gradient of the sum. Copies on ranks that work apart each have a term.
    """
    for axis, placement in enumerate(layout.placements):
        if isinstance(placement, Pending):
            layout = layout.along(axis, REPLICATED)
        elif placement == REPLICATED and any(r.placements[axis] != REPLICATED for r in results):
            layout = layout.along(axis, SUMMED)
    return layout
