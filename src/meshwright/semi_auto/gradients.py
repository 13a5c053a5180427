"""The gradients of the user's own loop: finishing their sums, and clipping them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from meshwright.dynamic import whole
from meshwright.dynamic.buckets import Redistribution, carry_out
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import (
    MeshTensor,
    copy_in,
    layout_of,
    plain_copy,
    set_shards,
    shards_of,
)
from meshwright.errors import InputError
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Split
from meshwright.runtime.clipping import clip_factor, local_norm


def in_common_order(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Each once, and in one order on all ranks, also if they were listed from a set."""
    return sorted(
        dict.fromkeys(parameters),
        key=lambda p: shards_of(p).lineage if isinstance(p, MeshTensor) else 0,
    )


def make_root(gradient: MeshTensor) -> Shards:
    """Autograd often gives a view, whose layout would have to follow that of its base."""
    if (shards := shards_of(gradient)).root is not shards:
        set_shards(gradient, Shards(shards.piece, shards.shape, shards.transport))
        shards_of(gradient).lineage = shards.label
    return shards_of(gradient)


def redistributions(parameters: Iterable[Tensor]) -> list[Redistribution]:
    """What brings the gradients on their parameters' meshes into the layouts of the update."""
    moves: dict[Shards, Layout] = {}
    for parameter in parameters:
        gradient, layout = parameter.grad, update_layout(parameter)
        if not isinstance(gradient, MeshTensor) or layout is None:
            continue
        shards = shards_of(gradient)
        if shards.layout == layout or shards.mesh != layout.mesh:
            continue
        if shards.layout.reduced() == layout:
            moves[shards.root] = shards.root.layout.reduced()
        else:
            moves[make_root(gradient)] = layout
    return [Redistribution(*each) for each in moves.items()]


def finish_gradients(parameters: Iterable[Tensor]) -> None:
    """Bring each gradient into the layout in which its parameter is updated."""
    used = in_common_order(parameter for parameter in parameters if parameter.grad is not None)
    carry_out(redistributions(used))
    for parameter in used:
        gradient, layout = parameter.grad, update_layout(parameter)
        assert gradient is not None
        if layout is None:
            parameter.grad = plain_copy(gradient)
        elif not isinstance(gradient, MeshTensor) or layout_of(gradient) != layout:
            parameter.grad = copy_in(gradient, layout, shards_of(parameter).transport)


def update_layout(parameter: Tensor) -> Layout | None:
    """None for a plain parameter."""
    if not isinstance(parameter, MeshTensor):
        return None
    return shards_of(parameter).updated_in or layout_of(parameter).reduced()


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for parameters on any meshes and plain ones.

    Every rank of the job calls this, and gets the norm before clipping as a plain tensor.
    """
    listed = in_common_order([parameters] if isinstance(parameters, Tensor) else parameters)
    order = float(norm_type)
    if not order > 0 or not float(max_norm) >= 0:
        raise InputError(
            f"clip_grad_norm_ got max_norm={max_norm!r} and norm_type={norm_type!r}. "
            "Give a limit of 0 or more, and a norm_type above 0."
        )
    finish_gradients(listed)
    gradients = [parameter.grad for parameter in listed if parameter.grad is not None]
    if not gradients:
        return torch.tensor(0.0)
    norm = _total_norm(gradients, order)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the norm of the gradients is {norm.item()}, so they cannot be clipped. "
            "Pass error_if_nonfinite=False to scale them all the same."
        )
    factor = clip_factor(norm, max_norm)
    for gradient in gradients:
        gradient.mul_(factor)
    return norm


def _total_norm(gradients: Sequence[Tensor], order: float) -> Tensor:
    """Mesh by mesh, since each rank may hold a sub-mesh of its own."""
    device, parts = gradients[0].device, [g for g in gradients if not isinstance(g, MeshTensor)]
    by_mesh: dict[Mesh, list[Shards]] = {}
    for shards in (shards_of(g) for g in gradients if isinstance(g, MeshTensor)):
        by_mesh.setdefault(shards.mesh, []).append(shards)
    for mesh, group in by_mesh.items():
        transport, count = group[0].transport, len(mesh.ranks)
        counted = (s.piece.local for s in group if s.layout.is_first_replica(transport.rank))
        own = local_norm(counted, device, order).view(1)[: transport.rank in mesh]
        line = Layout(Mesh(("ranks",), (count,), mesh.ranks), (Split(0, ((count, 1),)),))
        parts.append(whole.gather(Shards(Piece(own, line), (count,), transport)))
    wide = any(gradient.dtype in (torch.float64, torch.complex128) for gradient in gradients)
    return local_norm(parts, device, order).to(torch.float64 if wide else torch.float32)
