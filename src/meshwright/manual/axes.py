"""The manual run's `DeviceMesh`. Its axes are pp, replicate and shard (together dp), and tp."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshwright.errors import MeshError, UnsupportedError
from meshwright.strategy import Strategy


@dataclass(frozen=True)
class Axes:
    """Weights are sharded over `shard` neighbouring dp ranks, and repeated `replicate` times."""

    pp: int
    replicate: int
    shard: int
    tp: int

    @classmethod
    def of(cls, sizes: Mapping[str, int], strategy: Strategy) -> Self:
        for name, size in sizes.items():
            if type(size) is not int or size < 1:
                raise MeshError(f'the axis "{name}" has size {size!r}. Give a whole number from 1.')
            if name not in ("pp", "dp", "tp") and size > 1:
                raise UnsupportedError(f'the manual run has no axis "{name}". Give pp, dp and tp.')
        pp, dp, tp = (sizes.get(name, 1) for name in ("pp", "dp", "tp"))
        shard = (strategy.sharding_degree or dp) if strategy.sharding_stage else 1
        if dp % shard:
            raise MeshError(f"sharding_degree is {shard}. Give a divisor of dp, which is {dp}.")
        return cls(pp, dp // shard, shard, tp)

    @property
    def dp(self) -> int:
        return self.replicate * self.shard

    def mesh(self, device: torch.device) -> DeviceMesh:
        """Make the `DeviceMesh`. Every rank calls this."""
        shape = (self.pp, self.replicate, self.shard, self.tp)
        if math.prod(shape) != dist.get_world_size():
            raise MeshError(
                f"pp={self.pp}, dp={self.dp} and tp={self.tp} need {math.prod(shape)} ranks, but "
                f"the job has {dist.get_world_size()}. Change one or the other."
            )
        names = ("pp", "replicate", "shard", "tp")
        return init_device_mesh(device.type, shape, mesh_dim_names=names)
