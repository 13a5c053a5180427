"""Data parallelism with DDP, and ZeRO with FSDP2. Both average the gradients over dp."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from meshwright.manual.axes import Axes
from meshwright.manual.family import ModelPart
from meshwright.manual.precision import read_dtype
from meshwright.strategy import Strategy


def uses_fsdp(axes: Axes) -> bool:
    """DDP takes no DTensors. So beside tp or pp, replicas are FSDP2 with shard groups of one."""
    return axes.shard > 1 or (axes.dp > 1 and axes.tp * axes.pp > 1)


def shard(part: ModelPart, mesh: DeviceMesh, strategy: Strategy) -> None:
    ranks = mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]
    # The inputs stay as they are: rotary tables must be fp32.
    policy = MixedPrecisionPolicy(read_dtype(strategy), torch.float32, cast_forward_inputs=False)
    for unit in part.units:
        needed_at_once = unit is part.exit or unit is part.module  # by the backward pass
        freed = strategy.sharding_stage == 3 and not needed_at_once
        fully_shard(unit, mesh=ranks, mp_policy=policy, reshard_after_forward=freed)


def replicate(part: ModelPart) -> DistributedDataParallel:
    """Wrap the model in DDP. The ranks have the same weights already, and no buffer changes."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(
        part.module, init_sync=False, gradient_as_bucket_view=True, **buffers
    )


@contextmanager
def accumulating(module: nn.Module, sharding_stage: int, last: bool) -> Iterator[None]:
    """Around one micro-batch: put off all communication that the ZeRO stage has the memory for."""
    if isinstance(module, FSDPModule):
        module.set_requires_gradient_sync(last or sharding_stage >= 2)
        module.set_reshard_after_backward(last or sharding_stage == 3)
    if isinstance(module, DistributedDataParallel) and not last:
        with module.no_sync():
            yield
    else:
        yield
