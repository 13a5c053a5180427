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
    from meshwright.dynamic.default_mesh import get_mesh, set_mesh
    from meshwright.dynamic.gradients import clip_grad_norm_
    from meshwright.dynamic.layers import shard_layer
    from meshwright.dynamic.loader import shard_dataloader
    from meshwright.dynamic.local import dtensor_from_local, dtensor_to_local
    from meshwright.dynamic.local_map import local_map
    from meshwright.dynamic.marks import dtensor_from_fn, reshard, shard_tensor, unshard_dtensor
    from meshwright.dynamic.optimizer import shard_optimizer, shard_scaler
    from meshwright.dynamic.parallelize import parallelize
    from meshwright.dynamic.picture import draw_layout
    from meshwright.dynamic.placements import Partial, Replicate, SegmentedShard, Shard
    from meshwright.dynamic.sharding import ShardingStage1, ShardingStage2, ShardingStage3
    from meshwright.dynamic.styles import (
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
    from meshwright.dynamic.traffic import record_collectives
    from meshwright.graph.loss import Mean
    from meshwright.layout.process_mesh import ProcessMesh, init_mesh
    from meshwright.planner.plan import Plan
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
    "Mean": "graph.loss",
    "ProcessMesh": "layout.process_mesh",
    "init_mesh": "layout.process_mesh",
    "Plan": "planner.plan",
    "get_mesh": "dynamic.default_mesh",
    "set_mesh": "dynamic.default_mesh",
    "clip_grad_norm_": "dynamic.gradients",
    "shard_layer": "dynamic.layers",
    "shard_dataloader": "dynamic.loader",
    "dtensor_from_local": "dynamic.local",
    "dtensor_to_local": "dynamic.local",
    "local_map": "dynamic.local_map",
    "dtensor_from_fn": "dynamic.marks",
    "reshard": "dynamic.marks",
    "shard_tensor": "dynamic.marks",
    "unshard_dtensor": "dynamic.marks",
    "shard_optimizer": "dynamic.optimizer",
    "shard_scaler": "dynamic.optimizer",
    "parallelize": "dynamic.parallelize",
    "draw_layout": "dynamic.picture",
    "Partial": "dynamic.placements",
    "Replicate": "dynamic.placements",
    "SegmentedShard": "dynamic.placements",
    "Shard": "dynamic.placements",
    "ShardingStage1": "dynamic.sharding",
    "ShardingStage2": "dynamic.sharding",
    "ShardingStage3": "dynamic.sharding",
    "ColWiseParallel": "dynamic.styles",
    "PrepareLayerInput": "dynamic.styles",
    "PrepareLayerOutput": "dynamic.styles",
    "RowWiseParallel": "dynamic.styles",
    "SequenceParallelBegin": "dynamic.styles",
    "SequenceParallelDisable": "dynamic.styles",
    "SequenceParallelEnable": "dynamic.styles",
    "SequenceParallelEnd": "dynamic.styles",
    "SplitPoint": "dynamic.styles",
    "record_collectives": "dynamic.traffic",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'meshwright' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"meshwright.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
