"""`ConvParallel`, which splits the width of a convolution's input, and exchanges only its edges.

A rank computes a stretch of the output's columns. Those read some input columns that its neighbours
hold, its *halo*. The gradients of a halo go back to the ranks that it came from.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshwright.capture.marks import capturing
from meshwright.comm.transport import Collective, Transport
from meshwright.dynamic.placements import Replicate, Shard
from meshwright.errors import ShardingError, UnsupportedError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.semi_auto.local_map import local_map
from meshwright.semi_auto.styles import Style

_CONVOLUTIONS: dict[type, Any] = {nn.Conv1d: F.conv1d, nn.Conv2d: F.conv2d, nn.Conv3d: F.conv3d}


@dataclass(frozen=True)
class ConvParallel(Style):
    """Split the last dimension of a convolution's input and output. Its weight is replicated."""

    def split_dims(self, module: nn.Module, path: str) -> dict[str, int]:
        if type(module) not in _CONVOLUTIONS or module.padding_mode != "zeros":
            raise ShardingError(
                f"ConvParallel cannot split {path}, a {type(module).__name__}. Name a Conv1d, "
                'Conv2d or Conv3d with padding_mode="zeros".'
            )
        return {}

    def add_hooks(self, module: nn.Module, mesh: ProcessMesh) -> None:
        vars(module)["forward"] = partial(_forward, module, mesh)


def _forward(conv: Any, mesh: ProcessMesh, input: Tensor) -> Tensor:
    if capturing():
        raise UnsupportedError(
            "ConvParallel is for your own training loop, and a run keeps each image whole. "
            "Leave it out of the plan."
        )
    axis, pads, spans = mesh.axis_number("tp"), _paddings(conv), _spans(conv)
    sizes = input.shape[2:]
    if input.ndim != conv.weight.ndim or any(
        size + sum(pad) < span for size, pad, span in zip(sizes, pads, spans)
    ):
        raise ShardingError(
            f"ConvParallel got an input of shape {list(input.shape)} for {conv}. Give a batch of "
            "inputs that are no smaller than the kernel."
        )
    placements: list[Any] = [Shard(0) if name == "dp" else Replicate() for name in mesh.dim_names]
    placements[axis] = Shard(input.ndim - 1)
    weights = [weight for weight in (conv.weight, conv.bias) if weight is not None]
    on_pieces = partial(_on_pieces, conv, mesh, sizes[-1])
    mapped = local_map(on_pieces, [placements], [placements, *[[]] * len(weights)], mesh, True)
    return mapped(input, *weights)


def _spans(conv: Any) -> list[int]:
    """How many positions one window covers along each dimension."""
    return [gap * (size - 1) + 1 for gap, size in zip(conv.dilation, conv.kernel_size)]


def _paddings(conv: Any) -> list[tuple[int, int]]:
    if conv.padding == "same":
        return [((span - 1) // 2, span // 2) for span in _spans(conv)]
    return [
        (0, 0) if conv.padding == "valid" else (conv.padding[d],) * 2
        for d in range(len(conv.stride))
    ]


def _chunks(size: int, ranks: int) -> list[range]:
    piece = -(-size // ranks)
    return [range(size)[rank * piece : (rank + 1) * piece] for rank in range(ranks)]


def _on_pieces(conv: Any, mesh: ProcessMesh, width: int, x: Tensor, *weights: Tensor) -> Tensor:
    group = mesh.grid.group(mesh.rank, mesh.axis_number("tp"))
    pads, span, stride = _paddings(conv), _spans(conv)[-1], conv.stride[-1]
    made = dict(zip(group, _chunks((width + sum(pads[-1]) - span) // stride + 1, len(group))))
    held = dict(zip(group, _chunks(width, len(group))))
    # Columns outside the image are the padding. A rank with no output computes one, and drops it.
    read = {
        rank: range(own.start * stride - pads[-1][0], (own.stop - 1) * stride - pads[-1][0] + span)
        if own
        else range(-span, 0)
        for rank, own in made.items()
    }
    window = _Halo.apply(x, held, read, mesh.transport)
    if any(others := [side for pad in reversed(pads[:-1]) for side in pad]):
        window = F.pad(window, [0, 0, *others])
    output = _CONVOLUTIONS[type(conv)](
        window, *weights, stride=conv.stride, dilation=conv.dilation, groups=conv.groups
    )
    return output[..., : len(made[mesh.rank])]


class _Halo(torch.autograd.Function):
    """From the columns that a rank holds to those that it reads."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, held: dict[int, range], read: dict[int, range], transport: Transport
    ) -> Tensor:
        ctx.back = read, held, transport
        return _added_up(x, held, read, transport)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _added_up(gradient, *ctx.back), None, None, None


def _added_up(
    local: Tensor, have: dict[int, range], want: dict[int, range], transport: Transport
) -> Tensor:
    """For each column that this rank wants, the sum over the ranks that have it."""
    rank = transport.rank
    result = local.new_zeros(*local.shape[:-1], len(want[rank]))
    sent = _overlaps(local, have[rank], want)
    places = _overlaps(result, want[rank], have)
    if rank in sent:
        places.pop(rank).add_(sent.pop(rank))
    if sent or places:
        going, coming = (tuple(tuple(p.shape) for p in side.values()) for side in (sent, places))
        collective = Collective("transfer", tuple(sent), tuple(places), going, coming)
        arrived = transport.start(collective, list(sent.values()), local.dtype)()
        for place, part in zip(places.values(), arrived):
            place.add_(part)
    return result


def _overlaps(tensor: Tensor, own: range, theirs: dict[int, range]) -> dict[int, Tensor]:
    """For each rank, a view of the columns that both ranges have, if there are any."""
    edges = {r: (max(own.start, t.start), min(own.stop, t.stop)) for r, t in theirs.items()}
    return {
        rank: tensor[..., start - own.start : stop - own.start]
        for rank, (start, stop) in edges.items()
        if start < stop and all(tensor.shape)
    }
