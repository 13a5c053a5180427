"""Write a model for one device, train it on many, and prove that it is the same run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from meshwright.errors import InputError, MeshwrightError, MeshwrightWarning
from meshwright.strategy import Strategy

if TYPE_CHECKING:
    from meshwright.api.dist_model import DistModel
    from meshwright.api.distribute import distribute
    from meshwright.api.search import search
    from meshwright.api.state_dicts import load_state_dict, save_state_dict
    from meshwright.api.to_static import to_static
    from meshwright.capture.loss import Mean
    from meshwright.dynamic.local import dtensor_from_local, dtensor_to_local
    from meshwright.dynamic.marks import dtensor_from_fn, reshard, shard_tensor, unshard_dtensor
    from meshwright.dynamic.placements import Partial, Replicate, SegmentedShard, Shard
    from meshwright.job.process_mesh import ProcessMesh, init_mesh
    from meshwright.planner.plan import Plan
    from meshwright.semi_auto.default_mesh import get_mesh, set_mesh
    from meshwright.semi_auto.draw_layout import draw_layout
    from meshwright.semi_auto.gradients import clip_grad_norm_
    from meshwright.semi_auto.layers import shard_layer
    from meshwright.semi_auto.loader import shard_dataloader
    from meshwright.semi_auto.local_map import local_map
    from meshwright.semi_auto.optimizer import shard_optimizer, shard_scaler
    from meshwright.semi_auto.parallelize import parallelize
    from meshwright.semi_auto.record_collectives import record_collectives
    from meshwright.semi_auto.sharding_stages import ShardingStage1, ShardingStage2, ShardingStage3
    from meshwright.semi_auto.styles import (
        ColWiseParallel,
        PrepareLayerInput,
        PrepareLayerOutput,
        RowWiseParallel,
        SequenceParallelBegin,
        SequenceParallelDisable,
        SequenceParallelEnable,
        SequenceParallelEnd,
        SplitPoint,
    )
    from meshwright.verification.verify import verify

__all__ = [
    "ColWiseParallel",
    "DistModel",
    "InputError",
    "Mean",
    "MeshwrightError",
    "MeshwrightWarning",
    "Partial",
    "Plan",
    "PrepareLayerInput",
    "PrepareLayerOutput",
    "ProcessMesh",
    "Replicate",
    "RowWiseParallel",
    "SegmentedShard",
    "SequenceParallelBegin",
    "SequenceParallelDisable",
    "SequenceParallelEnable",
    "SequenceParallelEnd",
    "Shard",
    "ShardingStage1",
    "ShardingStage2",
    "ShardingStage3",
    "SplitPoint",
    "Strategy",
    "clip_grad_norm_",
    "distribute",
    "draw_layout",
    "dtensor_from_fn",
    "dtensor_from_local",
    "dtensor_to_local",
    "get_mesh",
    "init_mesh",
    "load_state_dict",
    "local_map",
    "parallelize",
    "record_collectives",
    "reshard",
    "save_state_dict",
    "search",
    "set_mesh",
    "shard_dataloader",
    "shard_layer",
    "shard_optimizer",
    "shard_scaler",
    "shard_tensor",
    "to_static",
    "unshard_dtensor",
    "verify",
]

# Loaded on first use: the command starts its workers without paying for an import of torch.
_HOMES = {
    "DistModel": "api.dist_model",
    "distribute": "api.distribute",
    "search": "api.search",
    "to_static": "api.to_static",
    "verify": "verification.verify",
    "save_state_dict": "api.state_dicts",
    "load_state_dict": "api.state_dicts",
    "Mean": "capture.loss",
    "ProcessMesh": "job.process_mesh",
    "init_mesh": "job.process_mesh",
    "Plan": "planner.plan",
    "get_mesh": "semi_auto.default_mesh",
    "set_mesh": "semi_auto.default_mesh",
    "clip_grad_norm_": "dynamic.gradients",
    "shard_layer": "semi_auto.layers",
    "shard_dataloader": "semi_auto.loader",
    "dtensor_from_local": "dynamic.local",
    "dtensor_to_local": "dynamic.local",
    "local_map": "semi_auto.local_map",
    "dtensor_from_fn": "dynamic.marks",
    "reshard": "dynamic.marks",
    "shard_tensor": "dynamic.marks",
    "unshard_dtensor": "dynamic.marks",
    "shard_optimizer": "semi_auto.optimizer",
    "shard_scaler": "semi_auto.optimizer",
    "parallelize": "semi_auto.parallelize",
    "draw_layout": "semi_auto.draw_layout",
    "Partial": "dynamic.placements",
    "Replicate": "dynamic.placements",
    "SegmentedShard": "dynamic.placements",
    "Shard": "dynamic.placements",
    "ShardingStage1": "semi_auto.sharding_stages",
    "ShardingStage2": "semi_auto.sharding_stages",
    "ShardingStage3": "semi_auto.sharding_stages",
    "ColWiseParallel": "semi_auto.styles",
    "PrepareLayerInput": "semi_auto.styles",
    "PrepareLayerOutput": "semi_auto.styles",
    "RowWiseParallel": "semi_auto.styles",
    "SequenceParallelBegin": "semi_auto.styles",
    "SequenceParallelDisable": "semi_auto.styles",
    "SequenceParallelEnable": "semi_auto.styles",
    "SequenceParallelEnd": "semi_auto.styles",
    "SplitPoint": "semi_auto.styles",
    "record_collectives": "semi_auto.record_collectives",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'meshwright' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"meshwright.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
