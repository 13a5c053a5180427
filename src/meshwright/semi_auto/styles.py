"""The plans that `parallelize` applies to a module along the tensor-parallel axis.

None of them changes a value or the order of dimensions. They only say where numbers live.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import Tensor, nn

from meshwright import _torch
from meshwright.dynamic import reshard
from meshwright.dynamic.tensors import MeshTensor, shards_of
from meshwright.errors import ShardingError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.layout.placement import REPLICATED, Layout, Placement, Split


class SplitPoint(Enum):
    """Where a pipeline stage ends: before the named module, or after it."""

    BEGINNING = "beginning"
    END = "end"


class Style:
    """What a plan does to a module: it splits parameters, or adds hooks, or both."""

    def split_dims(self, module: nn.Module, path: str) -> dict[str, int]:
        """For each parameter that it splits, the dimension."""
        return {}

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        """`mesh` is that of the module's pipeline stage."""


@dataclass(frozen=True)
class ColWiseParallel(Style):
    """Split a linear layer's output features and bias, or an embedding's width."""

    gather_output: bool = False

    def split_dims(self, module: nn.Module, path: str) -> dict[str, int]:
        return {"weight": _output_dim(self, module, path), "bias": 0}

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        if self.gather_output:
            _on_output(module, lambda tensor: _placed(tensor, mesh, None))


@dataclass(frozen=True)
class RowWiseParallel(Style):
    """Split a linear layer's input features, or an embedding's vocabulary."""

    is_input_parallel: bool = True

    def split_dims(self, module: nn.Module, path: str) -> dict[str, int]:
        return {"weight": 1 - _output_dim(self, module, path)}

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        if not self.is_input_parallel and not isinstance(module, nn.Embedding):
            _on_input(module, lambda tensor: _placed(tensor, mesh, tensor.ndim - 1))


@dataclass(frozen=True)
class PrepareLayerInput(Style):
    """`fn(process_mesh=mesh)` gives a forward pre-hook."""

    fn: Callable[..., Callable[..., Any]]

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        module.register_forward_pre_hook(self.fn(process_mesh=mesh))


@dataclass(frozen=True)
class PrepareLayerOutput(Style):
    """`fn(process_mesh=mesh)` gives a forward hook."""

    fn: Callable[..., Callable[..., Any]]

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        module.register_forward_hook(self.fn(process_mesh=mesh))


@dataclass(frozen=True)
class _SequenceStyle(Style):
    """`need_transpose` is True for tensors `[batch, sequence, ...]`, False for the reverse."""

    need_transpose: bool = True

    def _split(self, mesh: ProcessMesh) -> Callable[[Tensor], Tensor]:
        sequence = int(self.need_transpose)
        return lambda tensor: _placed(tensor, mesh, sequence, batch=1 - sequence)

    def _whole(self, mesh: ProcessMesh) -> Callable[[Tensor], Tensor]:
        return lambda tensor: _placed(tensor, mesh, None, batch=int(not self.need_transpose))


class SequenceParallelBegin(_SequenceStyle):
    """Split the sequence of this module's output."""

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        _on_output(module, self._split(mesh))


class SequenceParallelEnd(_SequenceStyle):
    """Gather the sequence of this module's input."""

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        _on_input(module, self._whole(mesh))


class SequenceParallelEnable(_SequenceStyle):
    """This module alone runs on a split sequence."""

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        _on_input(module, self._split(mesh))
        _on_output(module, self._whole(mesh))


class SequenceParallelDisable(_SequenceStyle):
    """This module sees the whole sequence, and its output is split again."""

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        _on_input(module, self._whole(mesh))
        _on_output(module, self._split(mesh))


def _output_dim(style: Style, module: nn.Module, path: str) -> int:
    """The dimension of the weight that holds the output features."""
    if isinstance(module, nn.Linear):
        return 0
    # transformers' Conv1D is a linear layer whose weight is [in, out].
    if isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D":
        return 1
    raise ShardingError(
        f"{type(style).__name__} cannot split {path}, a {type(module).__name__}. Name a Linear or "
        "an Embedding, or mark its parameters with shard_tensor."
    )


def _placed(tensor: Tensor, mesh: ProcessMesh, dim: int | None, batch: int = 0) -> Tensor:
    """The tensor with `dim` split on the tensor-parallel axis, or with None whole on it."""
    grid, shape = mesh.grid, tuple(tensor.shape)
    if dim is not None and dim >= len(shape):
        raise ShardingError(
            f"a tensor of shape {list(shape)} has no dimension {dim} to split the sequence along. "
            "Put the plan on a module whose tensors have a batch and a sequence."
        )
    wanted: list[int | Placement] = [REPLICATED] * len(grid.shape)
    if isinstance(tensor, MeshTensor) and shards_of(tensor).mesh == grid:
        own = shards_of(tensor).layout.reduced().placements
        wanted = [p.dim if isinstance(p, Split) and p.dim == dim else p for p in own]
    elif "dp" in grid.names and batch < len(shape):
        wanted[grid.names.index("dp")] = batch
    wanted[mesh.axis_number("tp")] = REPLICATED if dim is None else dim
    return reshard.move(tensor, Layout.chunked(grid, shape, tuple(wanted)), mesh.transport)


def _on_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return changed_first((args, kwargs), change)

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _on_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_hook(lambda _, inputs, output: changed_first(output, change))


def changed_first(tree: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Nested values with their first tensor, the hidden state, changed wherever it appears."""
    first = next((leaf for leaf in _torch.tree_leaves(tree) if isinstance(leaf, Tensor)), None)
    if first is None:
        return tree
    if (changed := change(first)) is first:
        return tree
    return _torch.tree_map(lambda leaf: changed if leaf is first else leaf, tree)
