"""An operation's distributed operands: bringing them to one mesh, and inferring its results."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.hooks import unserializable_hook

from meshwright import _torch
from meshwright.dynamic import reshard
from meshwright.dynamic.scope import scope_of
from meshwright.dynamic.shards import Shards, weight_prices
from meshwright.dynamic.tensors import MeshTensor, copy_in, name_of, shards_of
from meshwright.errors import ShardingError
from meshwright.introspection import callsite
from meshwright.layout.placement import Layout, Pending, Split

_SEQUENCES = (list, tuple)
_SIGNATURES_KEPT = 1 << 14
_predictions: dict[Hashable, Any] = {}


def mapped(change: Callable[[Tensor], Any], item: Any) -> Any:
    """Arguments or results with each tensor changed, in the order of `tensors_among`."""
    if isinstance(item, Tensor):
        return change(item)
    if isinstance(item, dict):
        return {name: mapped(change, inner) for name, inner in item.items()}
    if isinstance(item, _SEQUENCES):
        return (list if isinstance(item, list) else tuple)(mapped(change, inner) for inner in item)
    return item


def first_distributed(tensors: Sequence[Tensor]) -> Shards | None:
    for tensor in tensors:
        if isinstance(tensor, MeshTensor):
            return tensor._shards
    return None


def on_one_mesh(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The operands, whose distributed ones must share a mesh.

    Like a plain tensor, one that is replicated on a larger mesh is at hand on any part of it.
    In a step of a run the stages are the Plan's, so there any operand is moved.
    """
    distributed = [tensor for tensor in tensors if isinstance(tensor, DTensor | MeshTensor)]
    if len({shards_of(tensor).mesh for tensor in distributed}) < 2:
        return list(tensors)
    transport = shards_of(distributed[0]).transport
    backward = _torch.in_backward()

    def preference(tensor: Tensor) -> tuple[int, bool, int]:
        """The smallest mesh; that of a weight; the one that the pass is heading for."""
        ranks = shards_of(tensor).mesh.ranks
        return len(ranks), prices_of(tensor) is None, min(ranks) if backward else -min(ranks)

    host = min(distributed, key=preference)
    mesh = shards_of(host).mesh

    def brought(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, MeshTensor) or tensor._shards.mesh == mesh:
            return tensor
        own = tensor._shards.layout
        at_hand = own == Layout.replicated(own.mesh) and set(mesh.ranks) < set(own.mesh.ranks)
        # Autograd adds up the gradients of a tensor that was at hand on several meshes.
        if not at_hand and not backward and scope_of(transport) is None:
            raise ShardingError(
                f"`{name}` {callsite.here()} mixes meshes: {name_of(host)} is on {mesh}, and "
                f"{name_of(tensor)} on {own.mesh}. Move one with reshard(tensor, mesh, "
                "placements). To clip gradients, use meshwright.clip_grad_norm_."
            )
        moved = copy_in(tensor, reshard.carried_over(own, mesh, tuple(tensor.shape)), transport)
        moved._shards.prices = None if prices_of(tensor) is None else weight_prices(mesh)
        return moved

    return list(map(brought, tensors))


def keep_gradients_plain(tensors: Sequence[Tensor]) -> None:
    """A plain tensor that meets distributed ones still gets a plain, whole gradient."""
    for tensor in tensors:
        if (
            not isinstance(tensor, MeshTensor)
            and tensor.requires_grad
            and (torch.is_grad_enabled() or not _torch.in_backward())
            and _plain_gradient not in (tensor._backward_hooks or {}).values()
        ):
            tensor.register_hook(_plain_gradient)


@unserializable_hook
def _plain_gradient(gradient: Tensor | None) -> Tensor | None:
    return gradient.full_tensor() if isinstance(gradient, MeshTensor) else None


def scatter_gradient(tensor: MeshTensor, gathered: Layout) -> None:
    """The gradient of a tensor that was gathered is a sum, of which a rank needs only its part.

    The hook is on the base, so that the terms from all its views share one reduce-scatter.
    """
    base = tensor if tensor._base is None else tensor._base
    if not isinstance(base, MeshTensor) or base.is_leaf or not torch.is_grad_enabled():
        return
    if base._shards.prefetched:  # a weight's cast, whose gradient is going to be in a bucket
        return
    layout = base._shards.layout
    hooks = (base._backward_hooks or {}).values()
    if set(layout.axes(Split)) - set(gathered.axes(Split)) and _Scatter(layout) not in hooks:
        base.register_hook(_Scatter(layout))


@dataclass(frozen=True)
class _Scatter:
    layout: Layout

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if not isinstance(gradient, MeshTensor) or gradient._shards.mesh != self.layout.mesh:
            return None
        wanted = own = gradient._shards.layout
        for axis in set(own.axes(Pending)) & set(self.layout.axes(Split)):
            wanted = wanted.along(axis, self.layout.placements[axis])
        return reshard.move(gradient, wanted, gradient._shards.transport)


def prices_of(tensor: Tensor) -> tuple[float, ...] | None:
    if not isinstance(tensor, MeshTensor):
        return None
    shards = tensor._shards
    if shards.prices is None and "_is_param" in tensor.__dict__:
        shards.prices, shards.is_parameter = weight_prices(shards.mesh), True
    return shards.prices


def inherited_prices(tensors: Sequence[Tensor]) -> tuple[float, ...] | None:
    """What is computed from weights alone, such as a cast, counts as a weight."""
    found = None
    for tensor in tensors:
        if isinstance(tensor, MeshTensor) or tensor.ndim:
            if (own := prices_of(tensor)) is None or found not in (None, own):
                return None
            found = own
    return found


def signature(item: Any, exact: bool = True) -> Any:
    """What decides the shapes, strides and types of the results. Inexact, it leaves out floats."""
    if isinstance(item, Tensor):
        return item.shape, item.stride(), item.dtype
    if isinstance(item, _SEQUENCES):
        return tuple([(int, i) if type(i) is int else signature(i, exact) for i in item])
    if isinstance(item, dict):
        return tuple([(name, signature(inner, exact)) for name, inner in item.items()])
    if isinstance(item, float | complex):
        return repr(item) if exact else type(item)
    return type(item), item


def placed_signature(items: Sequence[Any], exact: bool, tensors: list[Tensor]) -> tuple[Any, ...]:
    """`signature` with the layouts. It appends the tensors that it finds to `tensors`."""
    key: list[Any] = []
    for item in items:
        if (kind := type(item)) is MeshTensor:
            shards = item._shards
            key.append((shards.layout, shards.shape, item.stride(), item.dtype))
            tensors.append(item)
        elif kind is int:
            key.append(item)
        elif kind is float and not exact:
            key.append(float)
        elif kind is list or kind is tuple:
            key.append(placed_signature(item, exact, tensors))
        elif isinstance(item, Tensor):
            layout = item._shards.layout if isinstance(item, MeshTensor) else None
            key.append((layout, item.shape, item.stride(), item.dtype))
            tensors.append(item)
        else:
            key.append(signature(item, exact))
    return tuple(key)


def remembered(key: Hashable, compute: Callable[..., Any], *args: Any) -> Any:
    found = _predictions.get(key)
    if found is None:
        if len(_predictions) >= _SIGNATURES_KEPT:
            _predictions.clear()
        found = _predictions[key] = compute(*args)
    return found


def predict(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The results on the meta device, with the strides that they have on one device."""
    exact = not _is_pointwise(func)
    key = func, torch.get_default_dtype(), signature(args, exact), signature(kwargs, exact)
    return remembered(key, _on_meta, func, args, kwargs)


@cache
def _is_pointwise(func: Any) -> bool:
    return torch.Tag.pointwise in func.tags


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def blank(t: Tensor) -> Tensor:
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")

    options = {k: "meta" if k == "device" else v for k, v in kwargs.items() if k != "pin_memory"}
    with _torch.outside_dispatch_modes():
        return func(*mapped(blank, args), **mapped(blank, options))


def try_to_predict(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """None where the shapes depend on the data, or the arguments are wrong.

    The caller then runs the operation on whole tensors, so that torch words any error.
    """
    try:
        return predict(func, args, kwargs)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        return None
