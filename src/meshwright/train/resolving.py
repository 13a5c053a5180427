"""The keys that depend on the job's size, made definite. This module does not load torch."""

import dataclasses
import math
import os
import warnings
from typing import Any

from meshwright.data.tokens.sources import absolute
from meshwright.errors import MeshwrightWarning
from meshwright.job.launcher import Place
from meshwright.layout.mesh import resolve_sizes
from meshwright.limits import check_limit
from meshwright.predict.hardware import is_name, named
from meshwright.train.config.files import RUN_VERSION, RunFile, read_run_file
from meshwright.train.config.run_config import RunConfig
from meshwright.train.events import Chosen, Reporter, Working, reporting_warnings
from meshwright.train.launch.devices import local_mesh
from meshwright.train.run_folder import earlier_run


def resolved(config: RunConfig, devices: int | None, earlier: RunFile | None = None) -> RunConfig:
    """With no `devices`, those of this machine. A run that goes on keeps its `earlier` batches."""
    named(config.hardware)  # a wrong one is refused at once
    mesh = (
        resolve_sizes(config.mesh, devices) if devices else local_mesh(config.mesh, config.device)
    )
    for axis in (axis for axis in mesh if axis != "dp"):
        check_limit(f"{axis} in the mesh", mesh[axis], "axis")
    ranks, before = mesh.get("dp", 1) * mesh.get("ep", 1), earlier.config if earlier else {}
    changes: dict[str, Any] = {"mesh": mesh}
    for key in "batch_size", "eval_batch_size":
        if rows := getattr(config, f"rank_{key}"):
            changes |= {key: before.get(key) or rows * ranks, f"rank_{key}": None}
    if (
        config.rank_batch_size
        and not config.auto
        and changes["batch_size"] != config.rank_batch_size * ranks
    ):
        size, asked = changes["batch_size"], config.rank_batch_size * ranks
        count = math.ceil(config.strategy.micro_batches * size / asked)
        changes["strategy"] = dataclasses.replace(config.strategy, micro_batches=count)
        warnings.warn(
            f"on this mesh the config gives a global batch of {asked}, but the run in {config.out} "
            f"has {size}. It keeps that, with micro_batches = {count}.",
            MeshwrightWarning,
            stacklevel=1,
        )
    config = config.model_copy(update=changes | {"text_version": _text_version(config, earlier)})
    for key in "batch_size", "eval_batch_size":
        check_limit(key, rows := getattr(config, key) or 1, "rows")
        if not config.is_diffusion:
            check_limit(f"{key} times seq_len", rows * config.seq_len, "tokens in a step")
    return config


def _text_version(config: RunConfig, earlier: RunFile | None) -> int:
    """A run reads its text as it began to, also where it is evaluated or goes on elsewhere."""
    if earlier is not None:
        return earlier.text_version
    if config.resume_from is not None and config.load_optimizer:
        earlier = read_run_file(config.resume_from.parent)
    elif not config.do_train:
        earlier = earlier_run(config.out)
    data = config.data and str(absolute(config.data))
    return earlier.text_version if earlier and earlier.config.get("data") == data else RUN_VERSION


def laid_out(config: RunConfig, place: Place | None, report: Reporter) -> RunConfig:
    """A resolved config, with the layout that `--mesh auto` chooses."""
    if config.auto is None:
        return config
    if config.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    report(Working("searching for a layout"))
    from meshwright.train.tools.planning import search_together  # This loads torch.

    with reporting_warnings(report):
        config, flags = search_together(config, in_job=place is not None)
    report(Chosen(flags))
    return config


def after_restart(config: RunConfig) -> RunConfig:
    """When torchrun starts a job again, what it has trained so far is not to be thrown away."""
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        return config
    own = config.resume_from and config.out and config.resume_from.parent == config.out
    return config.model_copy(update={"overwrite": False, **({"resume_from": None} if own else {})})


def with_absolute_paths(config: RunConfig) -> RunConfig:
    """For a config that is written down, and may be read from another folder."""
    paths: dict[str, Any] = {"data": config.data and absolute(config.data)}
    paths["resume_from"] = config.resume_from and config.resume_from.absolute()
    for key in "model", "tokenizer", "vae", *["hardware"] * (not is_name(config.hardware)):
        if os.path.exists(name := os.path.expanduser(getattr(config, key) or "")):
            paths[key] = os.path.abspath(name)
    return config.model_copy(update=paths)
