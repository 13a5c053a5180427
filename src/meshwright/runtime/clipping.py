"""Gradient norms and clipping, for a run's update and for `clip_grad_norm_` in a user's loop.

The norm of tensors that are spread over ranks is the norm of the ranks' own norms, as long as each
element counts on one rank alone. The caller decides which that is.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from meshwright.comm.transport import Transport

_ROW = 1024


def local_norm(tensors: Iterable[Tensor], device: torch.device, order: float = 2) -> Tensor:
    """In float64. It is taken row by row, because one long fp32 sum loses digits."""
    norms = [torch.zeros(1, dtype=torch.float64, device=device)]
    for flat in (tensor.reshape(-1) for tensor in tensors):
        full, dtype = len(flat) // _ROW * _ROW, torch.promote_types(flat.dtype, torch.float32)
        for rows in filter(Tensor.numel, (flat[:full].view(-1, _ROW), flat[None, full:])):
            norms.append(torch.linalg.vector_norm(rows, order, 1, dtype=dtype))
    return torch.linalg.vector_norm(torch.cat(norms), order)


def norm_over_ranks(own: Tensor, transport: Transport, order: float = 2) -> Tensor:
    """From each rank's `local_norm`, of a finite order. Every rank calls this."""
    if transport.world_size == 1:
        return own
    return transport.all_reduce(own**order) ** (1 / order)


def clip_factor(norm: Tensor, limit: float) -> Tensor:
    """What `torch.nn.utils.clip_grad_norm_` multiplies the gradients by."""
    return (limit / (norm + 1e-6)).clamp(max=1)
