"""The gradients of the user's own loop: finishing their sums, and clipping them."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from meshwright.comm.redistribute import relayout
from meshwright.dynamic import lockstep, whole
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, copy_in, layout_of, plain_copy, shards_of
from meshwright.errors import InputError
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout, Pending, Split

BUCKET_BYTES = 32 << 20


def settle_together(tensors: Iterable[Shards]) -> None:
    """`Shards.settle` on each, with one all-reduce for many small tensors."""
    buckets: dict[tuple[Layout, torch.dtype], list[Shards]] = {}
    filled: dict[tuple[Layout, torch.dtype], int] = {}
    for root in dict.fromkeys(shards.root for shards in tensors):
        local, layout = root.piece
        if not layout.axes(Pending):
            continue
        flat = tuple(p if isinstance(p, Pending) else REPLICATED for p in layout.placements)
        key = (Layout(layout.mesh, flat), local.dtype)
        buckets.setdefault(key, []).append(root)
        # By global sizes, so that all ranks close a bucket at the same tensor.
        filled[key] = filled.get(key, 0) + math.prod(root.shape) * local.itemsize
        if filled[key] >= BUCKET_BYTES:
            _reduce(buckets.pop(key), key[0])
            del filled[key]
    for (layout, _), bucket in buckets.items():
        _reduce(bucket, layout)


def _reduce(bucket: Sequence[Shards], layout: Layout) -> None:
    shapes, labels = (hash(tuple(each)) for each in zip(*((r.shape, r.label) for r in bucket)))
    lockstep.of(bucket[0].transport).meet(shapes, labels, layout.mesh)
    terms = [root.piece.local for root in bucket]
    flat = torch.cat([term.reshape(-1) for term in terms])
    flat = relayout(flat, (len(flat),), layout, layout.reduced(), bucket[0].transport)
    for root, term, total in zip(bucket, terms, flat.split([term.numel() for term in terms])):
        root.replace(Piece(total.view(term.shape), root.layout.reduced()))


def in_common_order(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Each once, and in one order on all ranks, also if they were listed from a set."""
    return sorted(
        dict.fromkeys(parameters),
        key=lambda p: p._shards.lineage if isinstance(p, MeshTensor) else 0,
    )


def finish_gradient_early(parameter: Tensor) -> None:
    """In the backward pass, unless the ranks come to their gradients in different orders."""
    shards = shards_of(parameter)
    if lockstep.of(shards.transport).meet(shards.lineage, kind="gradients"):
        finish_gradients([parameter])


def finish_gradients(parameters: Iterable[Tensor]) -> None:
    """Bring each gradient into the layout in which its parameter is updated."""
    used = in_common_order(parameter for parameter in parameters if parameter.grad is not None)
    settle_together(
        parameter.grad._shards
        for parameter in used
        if isinstance(parameter.grad, MeshTensor)
        and layout_of(parameter.grad).reduced() == update_layout(parameter)
    )
    for parameter in used:
        gradient, layout = parameter.grad, update_layout(parameter)
        assert gradient is not None
        if layout is None:
            parameter.grad = plain_copy(gradient)
        elif not isinstance(gradient, MeshTensor) or layout_of(gradient) != layout:
            parameter.grad = copy_in(gradient, layout, parameter._shards.transport)  # type: ignore[attr-defined]


def update_layout(parameter: Tensor) -> Layout | None:
    """None for a plain parameter."""
    if not isinstance(parameter, MeshTensor):
        return None
    return parameter._shards.updated_in or layout_of(parameter).reduced()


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
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor)
    return norm


def _total_norm(gradients: Sequence[Tensor], order: float) -> Tensor:
    wide = any(gradient.dtype in (torch.float64, torch.complex128) for gradient in gradients)
    zero = torch.zeros(
        (), dtype=torch.float64 if wide else torch.float32, device=gradients[0].device
    )

    def norm_of(tensors: Iterable[Tensor]) -> Tensor:
        norms = [
            torch.linalg.vector_norm(t, order, dtype=torch.promote_types(t.dtype, zero.dtype))
            for t in tensors
            if t.numel()
        ]
        return torch.linalg.vector_norm(torch.stack([zero, *norms]), order)

    parts = [gradient for gradient in gradients if not isinstance(gradient, MeshTensor)]
    by_mesh: dict[Mesh, list[Shards]] = {}
    for gradient in gradients:
        if isinstance(gradient, MeshTensor):
            by_mesh.setdefault(gradient._shards.mesh, []).append(gradient._shards)
    for mesh, group in by_mesh.items():
        transport = group[0].transport
        mine = norm_of(s.piece.local for s in group if s.layout.is_first_replica(transport.rank))
        line, count = Mesh(("ranks",), (len(mesh.ranks),), mesh.ranks), len(mesh.ranks)
        piece = Piece(
            mine.view(1)[: transport.rank in mesh], Layout(line, (Split(0, ((count, 1),)),))
        )
        parts.append(whole.gather(Shards(piece, (count,), transport)))
    return norm_of(parts)
