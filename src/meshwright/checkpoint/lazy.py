"""Lazy tensors, which are made of stored ones, and of which a rank can read just its shard.

`trace` runs a function on meta tensors and notes how it rearranges them. Reading then goes the
other way: from the indices that are wanted of a result to those that are needed of its inputs.

    lazy = trace(lambda t: {"w": torch.cat([t["q"], t["k"]])}, types)["w"]  # q and k are [4, 8]
    lazy.read(stored, (((5, 7),), ((0, 8),)))  # rows 5:7 of w: fetches rows 1:3 of k, and no q
"""

import bisect
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright._torch import TorchDispatchMode, tree_leaves, tree_map_only
from meshwright.ir.call import PERMUTE, SLICE, Call, TensorType, tensors_among
from meshwright.ir.schemas import arguments_of, op_name
from meshwright.layout.placement import Region, Shape, extent, whole
from meshwright.rules.decompositions.views import VIEW_NAMES, canonical_views

aten = torch.ops.aten
Indices = NDArray[np.int64]
"""Some positions along one dimension, at least one, in any order."""


@dataclass
class TensorSource:
    """`fetch` gives a box of a stored tensor. `computed` keeps what had to be made whole."""

    fetch: Callable[[str, tuple[slice, ...]], Tensor]
    computed: dict["Lazy", Tensor] = field(default_factory=dict)


class Lazy(ABC):
    def __init__(self, shape: Sequence[int], inputs: Sequence["Lazy"] = ()) -> None:
        self.shape: Shape = tuple(shape)
        self.inputs = inputs

    def stored_keys(self) -> list[str]:
        """The stored tensors that it is made of."""
        return list(dict.fromkeys(itertools.chain(*(each.stored_keys() for each in self.inputs))))

    def read(self, stored: TensorSource, region: Region | None = None) -> Tensor:
        """Read a region, by default all. The result may be a view of what was fetched."""
        region = whole(self.shape) if region is None else region
        if not all(region):
            return torch.empty(extent(region), device="cpu")
        return self.at(
            [np.concatenate([np.arange(*run) for run in runs]) for runs in region], stored
        )

    @abstractmethod
    def at(self, indices: Sequence[Indices], stored: TensorSource) -> Tensor:
        """The elements at all combinations of the indices."""


class Stored(Lazy):
    def __init__(self, key: str, shape: Shape) -> None:
        super().__init__(shape)
        self.key = key

    def stored_keys(self) -> list[str]:
        return [self.key]

    def at(self, indices: Sequence[Indices], stored: TensorSource) -> Tensor:
        box = tuple(slice(int(each.min()), int(each.max()) + 1) for each in indices)
        return _picked(stored.fetch(self.key, box), [i - s.start for i, s in zip(indices, box)])


class Permuted(Lazy):
    def __init__(self, source: Lazy, dims: Sequence[int]) -> None:
        super().__init__([source.shape[dim] for dim in dims], [source])
        self._dims = [dim % len(dims) for dim in dims]

    def at(self, indices: Sequence[Indices], stored: TensorSource) -> Tensor:
        wanted = [indices[self._dims.index(dim)] for dim in range(len(indices))]
        return self.inputs[0].at(wanted, stored).permute(self._dims)


class Selected(Lazy):
    def __init__(self, source: Lazy, dim: int, positions: Indices | range) -> None:
        self._dim, self._positions = dim % len(source.shape), positions
        super().__init__(_replaced(source.shape, self._dim, len(positions)), [source])

    def at(self, indices: Sequence[Indices], stored: TensorSource) -> Tensor:
        own, positions = indices[self._dim], self._positions
        if isinstance(positions, range):
            wanted = positions.start + own * positions.step
        else:
            wanted = positions[own]
        return self.inputs[0].at(_replaced(indices, self._dim, wanted), stored)


class _Joined(Lazy):
    def __init__(self, parts: Sequence[Lazy], dim: int) -> None:
        self._dim = dim % len(parts[0].shape)
        self._edges = np.cumsum([0, *(part.shape[self._dim] for part in parts)])
        super().__init__(_replaced(parts[0].shape, self._dim, int(self._edges[-1])), parts)

    def at(self, indices: Sequence[Indices], stored: TensorSource) -> Tensor:
        own, found = indices[self._dim], []
        owners = self._edges.searchsorted(own, "right") - 1
        for owner in np.unique(owners):
            wanted = _replaced(indices, self._dim, own[owners == owner] - self._edges[owner])
            found.append(self.inputs[owner].at(wanted, stored))
        joined = torch.cat(found, self._dim) if len(found) > 1 else found[0]
        return _along(joined, self._dim, owners.argsort(kind="stable").argsort())


class _Reshaped(Lazy):
    """The dimensions before and after fall into groups that span the same elements."""

    def at(self, indices: Sequence[Indices], stored: TensorSource) -> Tensor:
        shapes = self.inputs[0].shape, self.shape
        before, after = (list(itertools.accumulate(shape, operator.mul)) for shape in shapes)
        ends = sorted({1, *{*before}.intersection(after)})
        wanted, sizes, picks = [], [], []
        for group in range(len(ends)):
            olds, news = (
                [dim for dim, size in enumerate(totals) if bisect.bisect_left(ends, size) == group]
                for totals in (before, after)
            )
            flat = np.zeros(1, np.int64)
            for dim in news:
                flat = (flat[:, None] * self.shape[dim] + indices[dim]).ravel()
            pick, size, step = np.zeros_like(flat), 1, math.prod(shapes[0][dim] for dim in olds)
            for dim in olds:
                step //= shapes[0][dim]
                needed, places = np.unique(flat // step % shapes[0][dim], return_inverse=True)
                wanted.append(needed)
                pick, size = pick * len(needed) + places, size * len(needed)
            sizes.append(size)
            picks.append(pick)
        found = _picked(self.inputs[0].at(wanted, stored).reshape(sizes), picks)
        return found.reshape([len(each) for each in indices])


class _Computed(Lazy):
    """A result of any other operation, which needs its inputs whole."""

    def __init__(
        self,
        shape: Sequence[int],
        inputs: Sequence[Lazy],
        compute: Callable[[TensorSource], Tensor],
    ) -> None:
        super().__init__(shape, inputs)
        self._compute = compute

    def at(self, indices: Sequence[Indices], stored: TensorSource) -> Tensor:
        if self not in stored.computed:
            stored.computed[self] = self._compute(stored)
        return _picked(stored.computed[self], indices)


def _replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def _along(tensor: Tensor, dim: int, indices: Indices) -> Tensor:
    if (np.diff(indices) == 1).all():
        return tensor.narrow(dim, int(indices[0]), len(indices))
    return tensor.index_select(dim, torch.from_numpy(indices))


def _picked(tensor: Tensor, indices: Sequence[Indices]) -> Tensor:
    for dim, each in enumerate(indices):
        tensor = _along(tensor, dim, each)
    return tensor


def _viewed(source: Lazy, view: Call) -> Lazy:
    if view.op == PERMUTE:
        return Permuted(source, view.args[1])
    if view.op == SLICE:
        return Selected(source, view.args[1], range(*view.args[2:]))
    return _Reshaped(view.outputs[0].shape, [source])


def trace(
    function: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], types: Mapping[str, TensorType]
) -> dict[str, Lazy]:
    """What `function` would make of stored tensors.

    Raises NotImplementedError if it writes into one, or branches on its values.
    """
    blanks = {key: torch.empty(t.shape, dtype=t.dtype, device="meta") for key, t in types.items()}
    tracer = _Tracer()
    tracer.seen = {id(blank): (blank, Stored(k, types[k].shape)) for k, blank in blanks.items()}
    with torch.inference_mode(False), torch.no_grad(), _IndexingFromCpu(), tracer:
        results = function(dict(blanks))
    return {name: tracer.lazy(result) for name, result in results.items()}


class _IndexingFromCpu(TorchFunctionMode):
    """A list of indices would become a tensor on the meta device, and lose its values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            index = args[1] if isinstance(args[1], tuple) else args[1:]
            kept = (torch.tensor(i, device="cpu") if isinstance(i, list) else i for i in index)
            args = (args[0], tuple(kept))
        return func(*args, **(kwargs or {}))


class _Tracer(TorchDispatchMode):
    seen: dict[int, tuple[Tensor, Lazy]]
    """The tensors are kept, so that no id is used twice."""

    def lazy(self, tensor: Tensor) -> Lazy:
        if id(tensor) not in self.seen:
            raise NotImplementedError("it reads a tensor that is not stored")
        return self.seen[id(tensor)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            raise NotImplementedError("it depends on the values of a tensor")
        result = func(*args, **kwargs)
        outputs = [item for item in tree_leaves(result) if isinstance(item, Tensor)]
        if outputs and outputs[0].is_meta:
            if any(item is outputs[0] for item in tree_leaves((args, kwargs))):
                raise NotImplementedError(f"it changes a tensor in place, by {func}")
            found = self._rearranged(func, args, kwargs, outputs)
            found = found or self._computed(func, args, kwargs, outputs)
            self.seen |= {id(output): (output, lazy) for output, lazy in zip(outputs, found)}
        return result

    def _rearranged(self, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> list[Lazy]:
        """The results of an operation that only moves elements. Of any other, none."""
        operands, name, types = (
            tensors_among(args, {}),
            op_name(func),
            list(map(TensorType.of, outputs)),
        )
        shape, dtype = types[0]
        if not operands or not all(t.is_meta and t.dtype == dtype and t.numel() for t in operands):
            return []
        parts, (_, *options) = (
            list(map(self.lazy, operands)),
            arguments_of(func, args, kwargs).values(),
        )
        if name in ("cat", "stack"):
            dim = options[0] % len(shape)
            slabs = [_Reshaped(_replaced(shape, dim, 1), [part]) for part in parts]
            return [_Joined(parts if name == "cat" else slabs, dim)]
        if name not in VIEW_NAMES or name == "expand":
            return parts if name == "clone" else []
        chains = canonical_views(name, TensorType.of(operands[0]), options, types)
        return [reduce(_viewed, chain, parts[0]) for chain in chains]

    def _computed(self, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> list[Lazy]:
        blanks = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.is_meta]
        inputs = {id(blank): self.lazy(blank) for blank in blanks}

        def computed(position: int) -> Lazy:
            def compute(stored: TensorSource) -> Tensor:
                def real(tensor: Tensor) -> Tensor:
                    if not tensor.is_meta:
                        return tensor
                    return inputs[id(tensor)].read(stored).to(tensor.dtype).contiguous()

                given, named = tree_map_only(Tensor, real, (args, kwargs))
                on_cpu = {"device": "cpu"} if "device" in named else {}
                return tree_leaves(func(*given, **named | on_cpu))[position]

            return _Computed(outputs[position].shape, list(inputs.values()), compute)

        return list(map(computed, range(len(outputs))))
