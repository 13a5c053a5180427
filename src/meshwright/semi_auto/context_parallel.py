"""The plans of `cp_config`, which split the sequence along the axis `cp`."""

from dataclasses import dataclass
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from meshwright.capture.marks import capturing
from meshwright.dynamic import reshard
from meshwright.dynamic.micro_batches import has_axis, real_layout
from meshwright.dynamic.tensors import MeshTensor, layout_of
from meshwright.errors import ShardingError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.layout import cuts
from meshwright.layout.placement import REPLICATED, Layout, Placement, Split
from meshwright.semi_auto.styles import Style, changed_first

_HEADS, _QUERIES = 1, 2


@dataclass(frozen=True)
class ContextStyle(Style):
    """`backend` says how attention sees the whole sequence.

    With "p2p" a rank keeps its queries, and gets the others' keys and values. With "all2all" the
    ranks trade their stretches of the sequence for whole heads, and back.
    """

    backend: Literal["p2p", "all2all"] = "p2p"

    def __post_init__(self) -> None:
        if self.backend not in ("p2p", "all2all"):
            raise ShardingError(f'backend is {self.backend!r}. Give "p2p" or "all2all".')


class PrepareContextParallel(ContextStyle):
    """Split the sequence of this module's first input, which is `[batch, sequence, ...]`.

    For "p2p" it is cut into stripes, so that causal attention gives each rank the same work.
    """

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        mesh.axis_number("cp")

        def split(tensor: Tensor) -> Tensor:
            if tensor.ndim < 2:
                raise ShardingError(
                    f"PrepareContextParallel got a tensor of shape {list(tensor.shape)}. Put it on "
                    "a module whose first input is [batch, sequence, ...]."
                )
            return _split(tensor, mesh, 1, striped=self.backend == "p2p")

        def hook(_: nn.Module, args: Any, kwargs: Any) -> Any:
            return changed_first((args, kwargs), split)

        module.register_forward_pre_hook(hook, with_kwargs=True)


class ContextParallel(ContextStyle):
    """Divide the calls of `F.scaled_dot_product_attention` that this module makes."""

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        mesh.axis_number("cp")
        entered: list[_DividedAttention] = []

        def enter(*_: Any) -> None:
            if not capturing():  # there `Strategy.context_exchange` decides
                entered.append(_DividedAttention(mesh, self.backend).__enter__())

        def leave(module: nn.Module, _: Any, output: Any) -> None:
            if not entered:
                return
            (mode := entered.pop()).__exit__(None, None, None)
            if output is not None and not mode.has_attended:
                raise ShardingError(
                    f"ContextParallel is on a {type(module).__name__}, which does not call "
                    "F.scaled_dot_product_attention. Put it on a module that does. For a "
                    'transformers model, give attn_implementation="sdpa".'
                )

        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave, always_call=True, prepend=True)


class _DividedAttention(TorchFunctionMode):
    def __init__(self, mesh: ProcessMesh, backend: str) -> None:
        super().__init__()
        self._mesh, self._backend, self.has_attended = mesh, backend, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self._attend if func is F.scaled_dot_product_attention else func
        return run(*args, **(kwargs or {}))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        mesh, axis, self.has_attended = self._mesh, self._mesh.axis_number("cp"), True
        if query.ndim != 4:
            raise ShardingError(
                f"ContextParallel got queries of shape {list(query.shape)}. "
                "Give attention tensors of [batch, heads, sequence, width]."
            )
        arriving = _placements(query, mesh)[axis]
        if self._backend == "all2all":
            query, key, value = (_split(t, mesh, _HEADS) for t in (query, key, value))
        elif not (isinstance(arriving, Split) and arriving.dim == _QUERIES):
            query = _split(query, mesh, _QUERIES, striped=True)
        output = F.scaled_dot_product_attention(query, key, value, *args, **kwargs)
        if not (isinstance(arriving, Split) and arriving.dim == _QUERIES):
            return output
        layout = Layout(mesh.grid, _placements(output, mesh)).along(axis, arriving)
        return reshard.move(output, layout, mesh.transport)


def _placements(tensor: Tensor, mesh: ProcessMesh) -> tuple[Placement, ...]:
    """The tensor's own on this mesh. One from elsewhere has its rows split along `dp`."""
    grid = mesh.grid
    if isinstance(tensor, MeshTensor):
        own = layout_of(tensor).reduced()
        own = real_layout(own) if has_axis(own.mesh) else own
        if own.mesh == grid:
            return own.placements
    by_rows = tuple(0 if name == "dp" else REPLICATED for name in grid.names)
    return Layout.chunked(grid, tuple(tensor.shape), by_rows).placements


def _split(tensor: Tensor, mesh: ProcessMesh, dim: int, striped: bool = False) -> Tensor:
    """Where another axis cuts `dim` already, as `tp` does the heads, `cp` cuts its pieces."""
    axis, shape = mesh.axis_number("cp"), tuple(tensor.shape)
    wanted = [
        p.dim if isinstance(p, Split) and p.dim == dim else p for p in _placements(tensor, mesh)
    ]
    wanted[axis] = Split(dim, cuts.striped(shape[dim], mesh.shape[axis])) if striped else dim
    order = sorted(range(mesh.ndim), key=lambda each: each == axis)
    layout = Layout.chunked(mesh.grid, shape, tuple(wanted), order)
    return reshard.move(tensor, layout, mesh.transport)
