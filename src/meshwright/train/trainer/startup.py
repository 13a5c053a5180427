"""What one rank does before its first step: it agrees with the others, builds, and resumes."""

import json
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from meshwright.api.dist_model import DistModel
from meshwright.checkpoint.hub import once_a_host
from meshwright.checkpoint.pretrained import find_weight_files, weights_checksum
from meshwright.data.cache import Arrays, cached
from meshwright.errors import InputError
from meshwright.files import explaining_write_errors, replace_file
from meshwright.job.process_mesh import ProcessMesh
from meshwright.layout.mesh import format_sizes
from meshwright.train import run_folder
from meshwright.train.config.files import RUN_FILE, RUN_VERSION, RunFile
from meshwright.train.config.run_config import RunConfig
from meshwright.train.events import Reporter, Resumed, Started, Working
from meshwright.train.resolving import with_absolute_paths
from meshwright.train.tasks.base import (
    Data,
    Preview,
    TrainingTask,
    count_parameters,
    open_task,
    uses_hub,
)
from meshwright.train.tasks.local_rows import LocalRows
from meshwright.train.trainer import checkpoints
from meshwright.train.trainer.build import start_run
from meshwright.train.trainer.ema import drop_ema
from meshwright.train.trainer.optimizer import schedule_by_steps

_DECIDING_KEYS = {
    *("batch_size", "seed", "lr", "lr_schedule", "min_lr", "warmup_steps", "warmup_ratio"),
    *("decay_steps", "weight_decay", "no_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("use_ema", "ema_decay"),
}
_SHARING_SECONDS = 70  # NFS may take a minute to show another host's file


@dataclass(frozen=True)
class PreparedRun:
    """`folder` is None where nothing is trained, and so nothing written. `done` counts steps."""

    workload: TrainingTask
    data: Data
    run: DistModel
    optimizer: torch.optim.Optimizer | None
    folder: Path | None
    done: int
    run_file: RunFile
    preview: Preview | None = None


def prepare_run(
    config: RunConfig, mesh: ProcessMesh, local_ranks: int, report: Reporter, stack: ExitStack
) -> PreparedRun:
    """The run's folder stays locked until `stack` closes."""
    transport, own = mesh._transport, LocalRows(mesh._grid, mesh.rank)

    def read() -> tuple[TrainingTask, Data]:
        workload = open_task(config)
        return workload, workload.read_data(own)

    workload, data = once_a_host(read, uses_hub(config), transport)
    with transport.failing_together():
        ours = _run_file(config, workload, data)
        preview = workload.open_preview(mesh) if config.do_train else None
        rows = config.batch_size
        if not config.do_train:
            parts = (part.count for part in (data.validation, data.test) if part)
            rows = min(config.eval_batch_size or rows, next(parts, rows))
            example = own.of(rows, lambda at: workload.blank_batch(at.stop - at.start))
        else:
            example = data.batch(1)
    transport.require_alike(ours.run, "Give every host the same model and data.")

    folder, candidates, last = config.out, [], None
    with transport.failing_together():
        if mesh.is_main:
            if config.do_train:
                if workload.weights is not None:
                    ours.run[run_folder.STARTING_WEIGHTS] = _weights_checksum(workload.weights)
                folder, last = _claim(config, ours, stack)
            replaced = config.do_train and config.overwrite
            candidates = checkpoints.starting_points(config, None if replaced else folder, last)
    folder, candidates = transport.announce((folder, candidates))
    with transport.failing_together():
        if config.do_train and folder and config.save:
            _check_shared(folder, transport.rank)

    origin = "fresh" if workload.weights is None else "pretrained"
    report(
        Started(
            model=config.model,
            parameters=count_parameters(workload.meta_model()),
            weights="from a checkpoint" if candidates else origin,
            mesh=format_sizes(config.mesh),
            device=mesh.device.type,
            data=data.summary if config.do_train else "",
        )
    )
    report(Working("planning and compiling" if config.strategy.compile else "planning"))
    run, optimizer = start_run(workload, config, example, mesh, local_ranks)
    from_outside = bool(candidates) and not checkpoints.is_own(candidates[0], folder)
    anew = from_outside and not config.load_optimizer
    loaded = checkpoints.resume(run, candidates, weights_only=anew)
    if optimizer is not None and not config.use_ema:
        drop_ema(optimizer, run)
    done = run.attempted_steps
    if loaded is not None:
        report(Resumed(done, loaded))
    if not config.do_train:
        return PreparedRun(workload, data, run, None, None, done, ours)
    assert folder is not None
    if config.resume_from is not None and checkpoints.is_own(config.resume_from, folder):
        ours = replace(ours, config=ours.config | {"resume_from": None})
    with transport.failing_together(), explaining_write_errors(folder):
        if mesh.is_main:
            if loaded is not None and from_outside and not anew:
                checkpoints.warn_of_other_run(loaded, ours)
            _take_over(folder, config, workload, ours, done)
    return PreparedRun(workload, data, run, optimizer, folder, done, ours, preview)


def write_run_file(folder: Path, run: RunFile) -> None:
    content = json.dumps({"version": RUN_VERSION, **vars(run)}, indent=2)
    replace_file(folder / RUN_FILE, content.encode())


def _run_file(config: RunConfig, workload: TrainingTask, data: Data) -> RunFile:
    run = {
        **config.model_dump(mode="json", include=_DECIDING_KEYS),
        "precision": config.strategy.precision,
        "clip_grad_norm": config.strategy.clip_grad_norm,
        "start from trained weights": workload.weights is not None,
        **data.identity,
        **workload.identity(),
    }
    saved = with_absolute_paths(config).model_dump(mode="json")
    return RunFile(run, schedule_by_steps(config) | data.by_steps, saved, config.text_version)


def _claim(config: RunConfig, ours: RunFile, stack: ExitStack) -> tuple[Path, int | None]:
    """The folder, and the last of its steps that may be kept, if not all may."""
    folder = stack.enter_context(run_folder.locked(config.out))
    run_folder.check_folder(folder, config.overwrite)
    if config.overwrite or (theirs := run_folder.earlier_run(folder)) is None:
        return folder, None
    key, began_from = run_folder.STARTING_WEIGHTS, theirs.config["model"]
    if key in ours.run and key not in theirs.run and began_from != ours.config["model"]:
        with suppress(InputError):  # Version 1 has only the name, and the model may have moved.
            theirs.run[key] = _weights_checksum(began_from)
    last = run_folder.check_same_run(folder, ours, theirs)
    checkpoints.check_same_start(config.resume_from, folder, theirs)
    return folder, last


def _weights_checksum(location: str) -> int:
    """It reads up to 1 GiB, so the result is cached for as long as the files stay unchanged."""

    def compute() -> Arrays:
        return [np.array([weights_checksum(location)])]

    return int(cached("weights", location, compute, find_weight_files(location))[0][0])


def _check_shared(folder: Path, rank: int) -> None:
    """Otherwise the first save would find out, hours later."""
    end = time.monotonic() + _SHARING_SECONDS
    while not (folder / run_folder.LOCK).exists():
        if time.monotonic() > end:
            raise InputError(
                f"rank {rank} cannot see the folder {folder} of rank 0. Give an --out on a file "
                "system that all hosts share."
            )
        time.sleep(1)


def _take_over(
    folder: Path, config: RunConfig, workload: TrainingTask, ours: RunFile, done: int
) -> None:
    """Only a run that has come this far changes what the folder holds."""
    if config.overwrite:
        run_folder.set_aside(folder, run_folder.own_files(folder))
    else:  # Later ones are damaged or left behind. They must not push sound ones out.
        found = run_folder.whole_checkpoints(folder)
        run_folder.set_aside(folder, (path for step, path in found.items() if step > done))
    write_run_file(folder, ours)
    if not run_folder.whole_checkpoints(folder):
        # An earlier start that took no step may have described another model.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as spare:
            workload.describe(new := Path(spare, "new"))
            if (old := folder / run_folder.MODEL_FOLDER).exists():
                old.rename(Path(spare, "old"))
            new.rename(old)
