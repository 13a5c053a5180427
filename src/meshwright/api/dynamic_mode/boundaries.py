"""Hooks that move the hidden state to the layout that the Plan gives it at the start of each block.

That sends it to its pipeline stage, and splits its sequence under `cp` or sequence parallelism.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from meshwright.dynamic import micro_batches, reshard
from meshwright.dynamic.tensors import MeshTensor, shards_of
from meshwright.introspection.origins import repeated_modules
from meshwright.layout import cuts
from meshwright.layout.placement import Layout, Split
from meshwright.planner.axis import CONTEXT_AXIS, DATA_AXES
from meshwright.planner.plan import Plan
from meshwright.semi_auto.styles import changed_first

Boundary = tuple[int, Layout]
"""The number of dimensions of a block's result, and its layout for the example batch."""


def boundaries_of(model: nn.Module, plan: Plan) -> dict[str, Boundary]:
    """A block takes the hidden state as it leaves it."""
    blocks, found = set(repeated_modules(model)), {}
    for path, operation in zip(plan.modules, plan.operations):
        parts = path.split(".")
        for block in blocks.intersection(".".join(parts[: n + 1]) for n in range(len(parts))):
            if operation.phase == "forward":
                found[block] = (len(operation.shapes[-1]), operation.outputs[-1])
    return found


@contextmanager
def holding_to(model: nn.Module, boundaries: Mapping[str, Boundary]) -> Iterator[None]:
    with ExitStack() as hooks:
        for path, boundary in boundaries.items():
            hook = partial(_enter, boundary)
            hooks.enter_context(
                model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)
            )
        yield


def _enter(boundary: Boundary, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return changed_first((args, kwargs), partial(_placed, *boundary))


def _placed(ndim: int, planned: Layout, hidden: Tensor) -> Tensor:
    """The plan's cuts are for the example's sizes, so only its dimensions carry over."""
    if not isinstance(hidden, MeshTensor):
        return hidden
    shape, own = tuple(hidden.shape), shards_of(hidden).layout
    planned = micro_batches.lifted(planned, shards_of(hidden).transport)
    layout = own if own.mesh == planned.mesh else reshard.carried_over(own, planned.mesh, shape)
    for axis in planned.axes(Split):
        split = planned.placements[axis]
        assert isinstance(split, Split)
        if planned.mesh.names[axis] not in DATA_AXES and split.dim < ndim - 1 == len(shape) - 1:
            is_context = planned.mesh.names[axis] == CONTEXT_AXIS
            wish = (
                Split(split.dim, cuts.striped(shape[split.dim], planned.mesh.shape[axis]))
                if is_context
                else split.dim
            )
            wanted = tuple(wish if a == axis else p for a, p in enumerate(layout.placements))
            layout = Layout.chunked(planned.mesh, shape, wanted)
    if layout == own:
        return hidden
    return reshard.move(hidden, layout, shards_of(hidden).transport)
