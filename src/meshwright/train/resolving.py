"""Some keys depend on the size of the job. This module makes them definite, without torch.

On 8 devices, `mesh="dp=-1,tp=2"` becomes `{"dp": 4, "tp": 2}`, and `rank_batch_size=2` becomes
`batch_size=8`.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

from meshwright.data.tokens.sources import absolute
from meshwright.errors import InputError, warn
from meshwright.layout.mesh import resolve_sizes
from meshwright.limits import check_limit
from meshwright.predict.hardware import named
from meshwright.train.config.files import RUN_VERSION, RunFile, read_run_file
from meshwright.train.config.run_config import RunConfig
from meshwright.train.launch.devices import local_mesh
from meshwright.train.run_folder import earlier_run


def resolved(config: RunConfig, devices: int | None, earlier: RunFile | None = None) -> RunConfig:
    """The config for a job of `devices` ranks, or with None for the devices of this machine.

    A run that resumes keeps the global batch of its `earlier` start.
    """
    parallel, per_rank = config.parallel, config.training.rank_batch_size
    named(parallel.hardware)  # A wrong name is refused at once.
    asked = parallel.mesh
    mesh = resolve_sizes(asked, devices) if devices else local_mesh(asked, parallel.device)
    for axis in (axis for axis in mesh if axis != "dp"):
        check_limit(f"{axis} in the mesh", mesh[axis], "axis")
    ranks, before = mesh.get("dp", 1) * mesh.get("ep", 1), earlier.config if earlier else {}
    changes: dict[str, Any] = {"mesh": mesh} | config.task_config.resolved(before)
    for key in "batch_size", "eval_batch_size":
        if rows := config.values()[f"rank_{key}"]:
            changes |= {key: before.get(key) or rows * ranks, f"rank_{key}": None}
    if per_rank and not config.auto and (size := changes["batch_size"]) != per_rank * ranks:
        count = math.ceil(config.strategy.micro_batches * size / (per_rank * ranks))
        changes["micro_batches"] = count
        warn(
            f"on this mesh the config gives a global batch of {per_rank * ranks}, but the run in "
            f"{config.checkpoint.out} has {size}. It keeps that, with micro_batches = {count}."
        )
    config = config.replace(**changes, text_version=_text_version(config, earlier))
    keeps_bits = config.strategy.bitwise and before.get("bitwise") and not config.auto
    return _with_micro_batch_of(config, before) if keeps_bits else config


def micro_batches_to_keep_bits(config: RunConfig, before: Mapping[str, Any], dp: int) -> int | None:
    """The count for each of `dp` ranks that cuts a batch as the config `before` did, if any."""
    total = before["micro_batches"] * before["mesh"].get("dp", 1)
    if not config.task_config.has_fixed_rows:
        return None if total % dp else total // dp
    share = math.ceil(config.training.batch_size / config.parallel.mesh.get("ep", 1))
    counts = (math.ceil(total / dp), max(total // dp, 1))
    rows = math.ceil(share / total)
    return next((count for count in counts if math.ceil(share / (count * dp)) == rows), None)


def on_ranks_that_keep_bits(config: RunConfig, earlier: RunFile) -> RunConfig:
    """With as many of this machine's devices on `dp` as can keep the micro-batch of `earlier`."""
    mesh = local_mesh(config.parallel.mesh, config.parallel.device)
    sizes = range(mesh["dp"], 0, -1)
    dp = next(size for size in sizes if micro_batches_to_keep_bits(config, earlier.config, size))
    return config.replace(mesh=mesh | {"dp": dp})


def _with_micro_batch_of(config: RunConfig, before: Mapping[str, Any]) -> RunConfig:
    """It overrides the count that is given, since a job that restarts repeats its first command."""
    given, dp = config.strategy.micro_batches, config.parallel.mesh.get("dp", 1)
    if (count := micro_batches_to_keep_bits(config, before, dp)) is None:
        total = before["micro_batches"] * before["mesh"].get("dp", 1)
        raise InputError(
            f"the bitwise run in {config.checkpoint.out} cuts a batch into {total} micro-batches, "
            f"and {dp} ranks of dp cannot keep that cut. Give a dp that divides {total}. To go on "
            "with other bits, give --no-bitwise."
        )
    if count != given:
        warn(f"to keep the run's micro-batch and its bits, micro_batches is {count} on this mesh.")
    return config.replace(micro_batches=count)


def _text_version(config: RunConfig, earlier: RunFile | None) -> int:
    """A run keeps the rules by which it first read its text, even when it is evaluated or moved."""
    if earlier is not None:
        return earlier.text_version
    if config.checkpoint.resume_from is not None and config.checkpoint.load_optimizer:
        earlier = read_run_file(config.checkpoint.resume_from.parent)
    elif not config.training.do_train:
        earlier = earlier_run(config.checkpoint.out)
    data = config.data.path and str(absolute(config.data.path))
    return earlier.text_version if earlier and earlier.config.get("data") == data else RUN_VERSION


def after_restart(config: RunConfig) -> RunConfig:
    """When torchrun starts a job again, what it has trained so far is not to be thrown away."""
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        return config
    named = config.checkpoint.resume_from
    is_own = named is not None and named.parent == config.checkpoint.out
    return config.replace(overwrite=False, resume_from=None if is_own else named)
