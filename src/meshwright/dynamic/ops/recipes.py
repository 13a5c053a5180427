"""How a micro-batch computes, for the whole batch, a tensor that depends on no weight.

A loss is divided by the count of all labels, and a model may ask whether any row is padded. So
that the micro-batches need not meet for that, such a tensor remembers the operations that made it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.dynamic import micro_batches
from meshwright.dynamic.ops import operands
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, shards_of
from meshwright.errors import UnsupportedError
from meshwright.introspection import callsite
from meshwright.ir.call import tensors_among
from meshwright.layout.placement import REPLICATED

_DEEPEST = 64
_MOST_ELEMENTS_COPIED = 1 << 22
_OPERAND = torch.empty(0, device="meta")

Ingredient = Tensor | tuple["Recipe", tuple[int, ...]]
"""An operand itself, or its recipe and its strides."""


class Recipe:
    """Result number `index` of `make(*given)`."""

    def __init__(self, make: Callable[..., Any], given: list[Ingredient], index: int) -> None:
        self._make, self._given, self._index = make, given, index
        self.depth: int = 1 + max((i[0].depth for i in given if isinstance(i, tuple)), default=0)

    def __call__(self) -> Shards:
        """New memory, in a layout that the micro-batches do not divide."""
        with _torch.without_torch_function(), torch.no_grad(), _torch.without_autocast():
            return shards_of(_copy_of(self._evaluate({})))

    def _evaluate(self, known: dict["Recipe", Tensor]) -> Tensor:
        def operand(item: Ingredient) -> Tensor:
            if isinstance(item, Tensor):
                return item
            whole = item[0]._evaluate(known)
            like = torch.empty_strided(whole.shape, item[1], device="meta")
            return MeshTensor(shards_of(whole), like)

        if self not in known:
            results = self._make(*map(operand, self._given))
            known[self] = tensors_among([results], {})[self._index]
        return known[self]


def note_input(rows: MeshTensor, whole: MeshTensor) -> None:
    rows._shards.recipe = Recipe(lambda tensor: tensor, [whole], 0)


def following(
    operation: Callable[[Any, Any], Any],
    args: Any,
    kwargs: Any,
    *,
    repeatable: bool,
    writes: bool = False,
) -> Any:
    """`operation(args, kwargs)` in a micro-batch. It `writes` to its first operand, or to none."""
    tensors = tensors_among(args, kwargs)
    given = _ingredients(tensors) if _have_a_recipe(tensors) and repeatable else None
    results = operation(args, kwargs)
    if given is None:
        return results
    blank = operands.mapped(lambda _: _OPERAND, (args, kwargs))

    def make(*wholes: Tensor) -> Any:
        remaining = iter((_copy_of(wholes[0]), *wholes[1:]) if writes else wholes)
        return operation(*operands.mapped(lambda _: next(remaining), blank))

    for index, result in enumerate(tensors_among([results], {})):
        if isinstance(result, MeshTensor) and _is_divided(result) and not result._shards.recipe:
            result._shards.recipe = Recipe(make, given, index)
    return results


def _have_a_recipe(tensors: list[Tensor]) -> bool:
    """Whether any has. It also refuses those that are not this micro-batch's own."""
    transport, found = micro_batches.running(), False
    for tensor in tensors:
        if isinstance(tensor, MeshTensor):
            if tensor._shards.transport is not transport:
                raise UnsupportedError(
                    f"the code {callsite.here()} reads a distributed tensor of another "
                    "micro-batch, or from outside the step. Keep it on the model (from step to "
                    "step, as a buffer), or give micro_batches=1."
                )
            found = found or tensor._shards.recipe is not None
    return found


def _is_divided(tensor: Tensor) -> bool:
    if not isinstance(tensor, MeshTensor):
        return False
    return micro_batches.placement_of(tensor._shards.last_piece.layout) != REPLICATED


def _ingredients(tensors: list[Tensor]) -> list[Ingredient] | None:
    """None unless each operand has a recipe, or is whole, small and no weight."""
    found: list[Ingredient] = []
    for tensor in tensors:
        recipe = tensor._shards.recipe if isinstance(tensor, MeshTensor) else None
        if isinstance(recipe, Recipe) and recipe.depth < _DEEPEST and _is_divided(tensor):
            found.append((recipe, tensor.stride()))
        elif (
            _is_divided(tensor)
            or tensor.requires_grad
            or tensor.numel() > _MOST_ELEMENTS_COPIED
            or operands.prices_of(tensor) is not None
        ):
            return None
        else:
            found.append(tensor)
    if all(isinstance(item, Tensor) for item in found):
        return None
    return [_copy_of(item) if isinstance(item, Tensor) else item for item in found]


def _copy_of(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, MeshTensor):
        return tensor.clone()
    shards = tensor._shards
    local, layout = shards.piece
    return MeshTensor(Shards(Piece(local.clone(), layout), shards.shape, shards.transport), tensor)
