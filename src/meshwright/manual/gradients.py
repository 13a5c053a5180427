"""What the manual run does to gradients between the backward pass and the update."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from meshwright.manual.family import ModelPart


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def reduce_partial_gradients(parameters: Iterable[Any]) -> None:
    """Give each gradient its weight's placements. DTensor leaves the gradient of a
    sequence-parallel norm partial, and that of an embedding replicated.
    """
    for parameter in parameters:
        gradient = parameter.grad
        if isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
            parameter.grad = gradient.redistribute(placements=parameter.placements)


def group_by_mesh(optimizer: Optimizer) -> None:
    """Split its groups: a fused or foreach update takes the tensors of one mesh alone."""
    groups = []
    for group in optimizer.param_groups:
        places: dict[Any, list[int]] = {}
        for index, parameter in enumerate(group["params"]):
            places.setdefault(getattr(parameter, "device_mesh", None), []).append(index)
        lists = group.keys() & {"params", "param_names"}
        for own in places.values():
            groups.append(group | {key: [group[key][index] for index in own] for key in lists})
    optimizer.param_groups[:] = groups


class Clipper:
    """Clipping by the global norm. Each element counts on one rank, so one all-reduce gives it."""

    def __init__(self, optimizer: Optimizer, parts: Sequence[ModelPart], mesh: DeviceMesh) -> None:
        self._groups = [group["params"] for group in optimizer.param_groups]
        copies = {id(p.module.get_parameter(p.tied)) for p in parts if p.tied and p.index}
        self._counted = [
            parameter
            for group in self._groups
            for parameter in group
            if id(parameter) not in copies and _is_first_replica(parameter, mesh)
        ]

    @torch.no_grad()
    def own_square(self) -> Tensor:
        gradients = [local(p.grad) for p in self._counted if p.grad is not None]
        return nn.utils.get_total_norm([own for own in gradients if own.numel()]).square()

    def clip(self, limit: float, norm: Tensor) -> None:
        for group in self._groups:
            nn.utils.clip_grads_with_norm_(group, limit, norm)


def _is_first_replica(parameter: Tensor, mesh: DeviceMesh) -> bool:
    split = set()
    if isinstance(parameter, DTensor):
        placed = zip(parameter.device_mesh.mesh_dim_names or (), parameter.placements)
        split = {axis for axis, placement in placed if not placement.is_replicate()}
    return all(axis in split or not mesh.get_local_rank(axis) for axis in ("replicate", "tp"))
