"""Which pipeline stage each module of a model belongs to, for `parallelize`."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from itertools import accumulate
from typing import Any

from torch import nn

from meshwright.errors import ShardingError
from meshwright.job.process_mesh import ProcessMesh
from meshwright.semi_auto.styles import SplitPoint


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a regular expression matches whole. There is at least one."""
    names = list(names)
    try:
        found = [name for name in names if re.fullmatch(pattern, name)]
    except re.error as error:
        raise ShardingError(
            f'"{pattern}" is not a regular expression: {error}. Write ".*" for any text.'
        ) from error
    if not found:
        near = ", ".join(get_close_matches(pattern, names, 3, 0.0))
        raise ShardingError(
            f'"{pattern}" matches no module of the model. A pattern is a regular expression for a '
            f"whole name, such as {near}."
        )
    return found


def meshes_of_modules(
    model: nn.Module, mesh: ProcessMesh, config: Mapping[str, Any] | None
) -> dict[nn.Module, ProcessMesh]:
    """Each module's mesh. Stages follow the order in which the modules were registered."""
    modules = dict(model.named_modules())
    if config is None:
        if mesh.grid.sizes.get("pp", 1) > 1:
            raise ShardingError(
                f'the mesh {mesh.grid} has a "pp" axis, but the config has no pp_config. '
                'Add one, such as {"split_spec": "model.layers"}.'
            )
        return dict.fromkeys(modules.values(), mesh)

    # Whatever a stage needs is sent to it, so global_spec has only to name real modules.
    for pattern in _as_list(config.get("global_spec") or []):
        matching(pattern, modules)
    count, names = mesh.get_dim_size("pp"), list(modules)
    spec = config.get("split_spec")
    if isinstance(spec, Mapping):
        starts = _named_starts(names, spec, count)
    elif spec and all(isinstance(prefix, str) for prefix in _as_list(spec)):
        starts = _even_starts(names, _as_list(spec), count)
    else:
        raise ShardingError(
            f'split_spec is {spec!r}. Give the name of the list of layers, such as "model.layers", '
            "or a dict from module names to SplitPoint.END."
        )
    meshes = [mesh.get_mesh_with_dim("pp", stage) for stage in range(count)]
    return {
        modules[name]: meshes[sum(start <= position for start in starts) % count]
        for position, name in enumerate(names)
    }


def is_block(module: nn.Module, stage_meshes: Mapping[nn.Module, ProcessMesh]) -> bool:
    """Whether a module has parameters, and all of it is on one stage."""
    on_one_stage = all(stage_meshes[inner] == stage_meshes[module] for inner in module.modules())
    return on_one_stage and next(module.parameters(), None) is not None


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _even_starts(names: list[str], prefixes: list[str], count: int) -> list[int]:
    """The positions at which the stages after the first begin."""
    layers = sorted(
        {names.index(name) for prefix in prefixes for name in matching(rf"{prefix}\.\d+", names)}
    )
    if len(layers) < count:
        raise ShardingError(
            f"{count} pipeline stages cannot share the {len(layers)} layers of "
            f'{", ".join(prefixes)}. Give "pp" a size of at most {len(layers)}.'
        )
    each, extra = divmod(len(layers), count)
    return [layers[i] for i in accumulate(each + (stage < extra) for stage in range(count - 1))]


def _named_starts(names: list[str], spec: Mapping[str, Any], count: int) -> list[int]:
    starts = set()
    for pattern, point in spec.items():
        if not isinstance(point, SplitPoint):
            raise ShardingError(f'split_spec gives "{pattern}" {point!r}. Give a SplitPoint.')
        for name in matching(pattern, names):
            size = sum(other == name or other.startswith(f"{name}.") for other in names)
            starts.add(names.index(name) + (size if point is SplitPoint.END else 0))
    if (len(starts) + 1) % count:
        raise ShardingError(
            f"split_spec cuts the model into {len(starts) + 1} parts, which {count} pipeline "
            f"stages cannot share. Name {count - 1} split points."
        )
    return sorted(starts)
