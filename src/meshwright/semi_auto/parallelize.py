"""`parallelize`, which marks an unmodified model from a table of patterns for module names."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from meshwright import _torch
from meshwright.capture import marks as captured
from meshwright.dynamic import reshard
from meshwright.dynamic.placements import Replicate, Shard
from meshwright.dynamic.tensors import MeshTensor, layout_of, shards_of
from meshwright.errors import MeshwrightWarning, ShardingError, UnsupportedError
from meshwright.introspection.tensor_swap import Slot
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.unmarked import on_one_device
from meshwright.layout.placement import REPLICATED, Layout
from meshwright.semi_auto import pipeline_stages
from meshwright.semi_auto.context_parallel import ContextStyle
from meshwright.semi_auto.default_mesh import mesh_or_default
from meshwright.semi_auto.layers import FirstValidation, retie, ties
from meshwright.semi_auto.optimizer import shard_optimizer
from meshwright.semi_auto.shard_tensor import shard_tensor
from meshwright.semi_auto.sharding_stages import ShardingStage1, ShardingStage2, ShardingStage3
from meshwright.semi_auto.styles import Style, changed_first

M = TypeVar("M", bound=nn.Module)
_KEYS = {
    "dp_config": ("sharding_level", "sharding_mesh_dim"),
    "mp_config": ("parallelize_plan",),
    "cp_config": ("parallelize_plan",),
    "pp_config": ("split_spec", "global_spec"),
}
_STAGES = {0: None, 1: ShardingStage1, 2: ShardingStage2, 3: ShardingStage3}


@on_one_device(lambda model, optimizer, *_: (model, optimizer))
def parallelize(
    model: M,
    optimizer: Optimizer | None = None,
    mesh: ProcessMesh | None = None,
    config: Mapping[str, Mapping[str, Any]] | None = None,
) -> tuple[M, Optimizer | None]:
    """Mark a model in place, and point its optimizer at the marked parameters.

    Args:
        model: Any module.
        optimizer: One that was built on the model's parameters.
        mesh: With the axes `dp`, `tp` (or `mp`), `cp` (or `sep`) and `pp`, as needed. The
            default is `get_mesh()`.
        config: `dp_config` has `sharding_level` (0 to 3) and `sharding_mesh_dim`. `mp_config` has
            `parallelize_plan`, from regular expressions for whole module names to plans.
            `cp_config` has the same, with the plans for a split sequence.
            `pp_config` has `split_spec`: the name of the list of layers, or names to `SplitPoint`.
    """
    if not config:
        warnings.warn("parallelize has no config, and does nothing.", MeshwrightWarning, 2)
        return model, optimizer
    _check_keys(config)
    mesh = mesh_or_default(mesh, "parallelize")
    sharding = _sharding(config.get("dp_config"), mesh, optimizer)
    stage_meshes = pipeline_stages.meshes_of_modules(model, mesh, config.get("pp_config"))
    plan = config.get("mp_config", {}).get("parallelize_plan", {})
    if plan:
        mesh.axis_number("tp")
    styles, dims = _matches(model, plan)
    styles += _context_styles(model, config.get("cp_config", {}).get("parallelize_plan", {}), mesh)

    before = {tie[0].tensor: tie[0] for tie in ties(model)}
    for tie in ties(model):
        _mark(tie, stage_meshes, dims)
    for module, stage_mesh in stage_meshes.items():
        if module._parameters or pipeline_stages.is_block(module, stage_meshes):
            module.register_forward_pre_hook(_Entry(stage_mesh), with_kwargs=True, prepend=True)
    for module, style in styles:
        style.add_hooks(module, stage_meshes[module])
    FirstValidation(mesh, shares_rows=True).add_to(model)
    if optimizer is not None:
        _rebind(optimizer, {old: slot.tensor for old, slot in before.items()})
        shard_optimizer(optimizer, sharding)
    return model, optimizer


def _check_keys(config: Mapping[str, Mapping[str, Any]]) -> None:
    for section, entries in config.items():
        if section not in _KEYS:
            raise UnsupportedError(f'parallelize has no "{section}". Use {", ".join(_KEYS)}.')
        if not isinstance(entries, Mapping):
            raise ShardingError(f"{section} is {entries!r}. Give a dict.")
        for key in entries:
            if key not in _KEYS[section]:
                raise UnsupportedError(
                    f'{section} has no "{key}". Use {", ".join(_KEYS[section])}.'
                )


def _sharding(
    config: Mapping[str, Any] | None, mesh: ProcessMesh, optimizer: Optimizer | None
) -> ShardingStage1 | None:
    if config is None:
        return None
    level, axis = config.get("sharding_level", 0), config.get("sharding_mesh_dim", "dp")
    if str(level) not in map(str, _STAGES):
        raise ShardingError(f"sharding_level is {level!r}. Give 0, 1, 2 or 3.")
    stage = _STAGES[int(level)]
    if stage is None:
        return None
    if optimizer is None:
        raise ShardingError(
            f"sharding_level {level} needs the optimizer. Pass it to parallelize, or give "
            f"ShardingStage{level}() to shard_optimizer later."
        )
    return stage(axis, mesh)


def _matches(
    model: nn.Module, plan: Mapping[str, Any]
) -> tuple[list[tuple[nn.Module, Style]], dict[str, int]]:
    """The modules that get hooks, and the dimension along which each named parameter is split."""
    modules = dict(model.named_modules())
    owners = {slot.path: slot for tie in ties(model) for slot in tie}
    styles: list[tuple[nn.Module, Style]] = []
    dims: dict[str, tuple[int, str]] = {}
    for pattern, wanted in plan.items():
        chosen = wanted if isinstance(wanted, list | tuple) else [wanted]
        if not all(isinstance(style, Style) for style in chosen):
            raise ShardingError(
                f'the plan for "{pattern}" is {wanted!r}. Give a plan such as ColWiseParallel(), '
                "or a list of them."
            )
        names = [*modules, *(owners if pattern.endswith(("weight", "bias")) else ())]
        for name in pipeline_stages.matching(pattern, names):
            path = name if name in modules else name.rpartition(".")[0]
            for style in chosen:
                if name in modules:
                    styles.append((modules[name], style))
                for parameter, dim in style.split_dims(modules[path], path).items():
                    full = f"{path}.{parameter}".lstrip(".")
                    if full not in owners or name not in (path, full):
                        continue
                    if dims.setdefault(full, (dim, pattern))[0] != dim:
                        raise ShardingError(
                            f'the plans for "{dims[full][1]}" and "{pattern}" contradict each '
                            f"other: they split {full} along different dimensions. Keep one."
                        )
    return styles, {name: dim for name, (dim, _) in dims.items()}


def _context_styles(
    model: nn.Module, plan: Mapping[str, Any], mesh: ProcessMesh
) -> list[tuple[nn.Module, Style]]:
    styles, dims = _matches(model, plan)
    if dims or not all(isinstance(style, ContextStyle) for _, style in styles):
        raise ShardingError(
            "cp_config takes PrepareContextParallel and ContextParallel. "
            "Move its other plans to mp_config."
        )
    if styles:
        mesh.axis_number("cp")
    return styles


def _mark(
    tie: list[Slot], stage_meshes: dict[nn.Module, ProcessMesh], dims: dict[str, int]
) -> None:
    shared = next((dims[slot.path] for slot in tie if slot.path in dims), None)
    for slot in tie:
        if isinstance(slot.tensor, MeshTensor) and slot.path not in dims:
            continue
        stage_mesh, dim = stage_meshes[slot.module], dims.get(slot.path, shared)
        placements: list[Any] = [Replicate()] * stage_mesh.ndim
        if dim is not None:
            placements[stage_mesh.axis_number("tp")] = Shard(dim)
        try:
            slot.put(shard_tensor(slot.tensor, stage_mesh, placements))
        except ShardingError as error:
            raise ShardingError(f"{slot.path}: {error}") from error
    retie(tie)


def _rebind(optimizer: Optimizer, marked: dict[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [marked.get(parameter, parameter) for parameter in group["params"]]
    for old in [parameter for parameter in optimizer.state if parameter in marked]:
        optimizer.state[marked[old]] = optimizer.state.pop(old)


@dataclass(frozen=True)
class _Entry:
    """Brings a module's inputs to its stage, and shares out the rows of a plain batch on `dp`."""

    stage_mesh: ProcessMesh

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if captured.capturing():  # the planner chooses the placements
            bring = partial(captured.pin, mark=self.stage_mesh.grid)
            return _torch.tree_map_only(Tensor, bring, (args, kwargs))
        inputs = changed_first((args, kwargs), self._share_rows)
        return _torch.tree_map(self._bring, inputs)

    def _share_rows(self, tensor: Tensor) -> Tensor:
        grid = self.stage_mesh.grid
        rows = len(tensor) if tensor.ndim > 1 else 0
        if isinstance(tensor, MeshTensor) or not 1 < grid.sizes.get("dp", 1) <= rows:
            return tensor
        wanted = tuple(0 if name == "dp" else REPLICATED for name in grid.names)
        layout = Layout.chunked(grid, tuple(tensor.shape), wanted)
        return reshard.move(tensor, layout, self.stage_mesh.transport)

    def _bring(self, leaf: Any) -> Any:
        grid = self.stage_mesh.grid
        if not isinstance(leaf, MeshTensor) or shards_of(leaf).mesh == grid:
            return leaf
        layout = reshard.carried_over(layout_of(leaf), grid, tuple(leaf.shape))
        return reshard.move(leaf, layout, self.stage_mesh.transport)
