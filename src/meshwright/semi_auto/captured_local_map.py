"""What `local_map` does while a model is captured for static mode."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.backends.autocast import casting_as_cuda
from meshwright.capture.local_map import local_results, map_locally
from meshwright.capture.marks import marked_layout, nearest_mesh
from meshwright.capture.tracer import active_tracer
from meshwright.dynamic.assembly import Assembly, PieceType
from meshwright.dynamic.placements import Placements, to_layout
from meshwright.errors import CaptureError
from meshwright.ir.call import TensorType
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout


def captured_call(name: str, func: Callable[..., Any], *args: Any) -> Any:
    """`args` are those of `_recorded`. A Program calls the `func` of the step that it runs for."""
    tracer = active_tracer()
    assert tracer is not None
    return tracer.call(_recorded, (name, tracer.late_bound(func), *args))


def _recorded(
    name: str,
    func: Callable[..., Any],
    tensors: Sequence[Tensor],
    wanted: Sequence[Placements | None],
    results: Sequence[Placements | None],
    mesh: Mesh | None,
) -> Any:
    mesh = mesh or next(filter(None, map(nearest_mesh, tensors)), None)
    if mesh is None:
        raise CaptureError(f"no argument of {name} is distributed. Give local_map process_mesh")
    layouts = [_layout(name, tensor, given, mesh) for tensor, given in zip(tensors, wanted)]
    outlines: list[Any] = []
    low, is_mixed = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def on_pieces(*pieces: Tensor) -> list[Tensor]:
        device = pieces[0].device.type if pieces else "cpu"
        with casting_as_cuda(device), torch.autocast(device, low, is_mixed, False):
            found = func(*pieces)
        outlines[:] = [_torch.tree_map_only(Tensor, lambda _: ..., found)]
        return [leaf for leaf in _torch.tree_leaves(found) if isinstance(leaf, Tensor)]

    by_rank = local_results(name, on_pieces, tensors, layouts, mesh)
    placed = [placements for placements in results if placements is not None]
    if any(len(types) != len(placed) for types in by_rank.values()):
        raise CaptureError(
            f"{name} does not give the {len(placed)} tensors of its out_placements. "
            "Give a list of placements for each tensor, and None for anything else"
        )
    joined = [
        _joined(f"result {i} of {name}", {r: types[i] for r, types in by_rank.items()}, p, mesh)
        for i, p in enumerate(placed)
    ]
    outline, found = outlines[0], iter(map_locally(name, on_pieces, tensors, layouts, joined))
    return _torch.tree_map(lambda leaf: next(found) if leaf is ... else leaf, outline)


def _layout(name: str, tensor: Tensor, wanted: Placements | None, mesh: Mesh) -> Layout:
    shape = tuple(tensor.shape)
    if wanted is not None or nearest_mesh(tensor) is None:
        return to_layout(mesh, wanted or [], shape, f"an argument of {name}")
    layout = marked_layout(tensor)
    if layout is None or layout.mesh != mesh:
        raise CaptureError(
            f"{name} takes a tensor of shape {list(shape)} in whatever layout it comes, which in "
            "static mode is the planner's choice. Give local_map in_placements for it"
        )
    return layout


def _joined(
    name: str, pieces: dict[int, TensorType], placements: Placements, mesh: Mesh
) -> tuple[TensorType, Layout]:
    """The tensor whose pieces these are."""
    sketches = [
        PieceType(*pieces[r], False) if r in pieces else None for r in range(max(pieces) + 1)
    ]
    shape = Assembly.of(sketches, mesh, placements, name).shape
    layout = to_layout(mesh, placements, shape, name)
    for rank, piece in pieces.items():
        if piece.shape != layout.local_shape(shape, rank):
            raise CaptureError(
                f"{name} has the shape {list(piece.shape)} on rank {rank}, which is not that "
                f'rank\'s chunk of {list(shape)}. Give such chunks, or use mode="dynamic"'
            )
    return TensorType(shape, pieces[mesh.ranks[0]].dtype), layout
