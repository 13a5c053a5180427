"""What one rank does before its first step.

It reads the data, checks that all ranks have the same, builds the run, and resumes it from a
checkpoint. Rank 0 also locks the run's folder, and refuses one that holds another run. The folder
is changed only after all of that has succeeded.
"""

import json
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic_core import to_jsonable_python

from meshwright.api.dist_model import DistModel
from meshwright.checkpoint.hub import once_a_host
from meshwright.errors import InputError
from meshwright.files import explaining_write_errors, replace_file
from meshwright.job.process_mesh import ProcessMesh
from meshwright.layout.mesh import format_sizes
from meshwright.runtime.optimizer_kinds import Optimizers
from meshwright.train import run_folder
from meshwright.train.config.files import RUN_FILE, RUN_VERSION, RunFile
from meshwright.train.config.keys import DECIDES
from meshwright.train.config.run_config import RunConfig
from meshwright.train.events import Reporter, Resumed, Started, Working
from meshwright.train.tasks.base import Batch, DrawPreview, TaskData, TrainingTask, count_parameters
from meshwright.train.tasks.local_rows import ALL_ROWS, LocalRows
from meshwright.train.tasks.registry import open_task
from meshwright.train.trainer import bits, checkpoints
from meshwright.train.trainer.build import build_run
from meshwright.train.trainer.ema import drop_ema
from meshwright.train.trainer.optimizer import schedule_by_steps
from meshwright.train.trainer.starting_model import note_starting_weights, starting_checksum

_SHARING_SECONDS = 70  # NFS may take a minute to show another host's file


@dataclass(frozen=True)
class PreparedRun:
    """A run that is ready for its next step, after `done` steps.

    `folder` is None for a run that only evaluates, and so writes nothing. `config` has the number
    of steps, where the data has decided that.
    """

    config: RunConfig
    task: TrainingTask
    data: TaskData
    run: DistModel
    optimizer: Optimizers | None
    folder: Path | None
    done: int
    run_file: RunFile
    preview: DrawPreview | None = None


def open_run(
    config: RunConfig, mesh: ProcessMesh
) -> tuple[RunConfig, TrainingTask, TaskData, RunFile, Batch]:
    """The config with its steps, the task, its data, which run it is, and a batch to plan for."""
    transport = mesh.transport
    # In a bitwise run every rank needs the whole batch, and reading it spares an exchange.
    own = ALL_ROWS if config.strategy.bitwise else LocalRows(mesh.grid, mesh.rank)

    def read() -> tuple[TrainingTask, TaskData]:
        task = open_task(config)
        return task, task.read_data(own)

    task, data = once_a_host(read, config.task_config.uses_hub(config), transport)
    config = config.replace(steps=data.steps or config.training.steps)
    with transport.failing_together():
        ours = _run_file(config, task, data)
        rows = config.training.batch_size
        if data.example is not None:
            example = data.example
        elif not config.training.do_train:
            parts = (part.count for part in (data.validation, data.test) if part)
            rows = min(config.eval_batch_size, next(parts, rows))
            example = own.of(rows, lambda at: task.blank_batch(at.stop - at.start))
        else:
            example = data.batch(1)
    transport.require_alike(ours.run, "Give every host the same model and data.")
    return config, task, data, ours, example


def prepare_run(
    config: RunConfig, mesh: ProcessMesh, local_ranks: int, report: Reporter, stack: ExitStack
) -> PreparedRun:
    """The run's folder stays locked until `stack` closes."""
    config, task, data, ours, example = open_run(config, mesh)
    transport = mesh.transport
    with transport.failing_together():
        preview = task.open_preview(mesh) if config.training.do_train else None

    folder, candidates, last = config.checkpoint.out, [], None
    with transport.failing_together():
        if mesh.is_main:
            if config.training.do_train:
                if task.weights is not None:
                    ours.run[run_folder.STARTING_WEIGHTS] = starting_checksum(task.weights)
                folder, last = _claim(config, ours, stack)
            replaced = config.training.do_train and config.checkpoint.overwrite
            candidates = checkpoints.starting_points(config, None if replaced else folder, last)
    folder, candidates = transport.broadcast_object((folder, candidates))
    with transport.failing_together():
        if config.training.do_train and folder and config.checkpoint.save:
            _check_shared(folder, transport.rank)

    origin = "fresh" if task.weights is None else "pretrained"
    report(
        Started(
            model=config.model.name,
            parameters=count_parameters(task.meta_model()),
            weights="from a checkpoint" if candidates else origin,
            mesh=format_sizes(config.parallel.mesh),
            device=mesh.device.type,
            data=data.summary if config.training.do_train else "",
            steps=config.training.steps,
        )
    )
    report(Working("planning and compiling" if config.strategy.compile else "planning"))
    run, optimizer = build_run(task, config, example, mesh, local_ranks)
    if config.training.do_train or candidates:
        note_starting_weights(task, run, transport)
    from_outside = bool(candidates) and not checkpoints.is_own(candidates[0], folder)
    anew = from_outside and not config.checkpoint.load_optimizer
    loaded = checkpoints.resume(run, candidates, weights_only=anew)
    if optimizer is not None and not config.optimizer.use_ema:
        drop_ema(optimizer, run)
    done = run.attempted_steps
    if loaded is not None:
        report(Resumed(done, loaded))
    if not config.training.do_train:
        return PreparedRun(config, task, data, run, None, None, done, ours)
    assert folder is not None
    if config.checkpoint.resume_from is not None and checkpoints.is_own(
        config.checkpoint.resume_from, folder
    ):
        ours = replace(ours, config=ours.config | {"resume_from": None})
    with transport.failing_together(), explaining_write_errors(folder):
        if mesh.is_main:
            if loaded is not None and from_outside and not anew:
                checkpoints.warn_of_other_run(loaded, ours, config)
            _take_over(folder, config, task, ours, done)
            if config.strategy.bitwise:
                bits.note_start(folder, done, run.bits_depend_on)
    return PreparedRun(config, task, data, run, optimizer, folder, done, ours, preview)


def write_run_file(folder: Path, run: RunFile) -> None:
    content = json.dumps({"version": RUN_VERSION, **vars(run)}, indent=2)
    replace_file(folder / RUN_FILE, content.encode())


def _run_file(config: RunConfig, task: TrainingTask, data: TaskData) -> RunFile:
    run = {
        **to_jsonable_python(config.values(DECIDES)),
        "start from trained weights": task.weights is not None,
        **data.identity,
        **task.identity(),
    }
    saved = to_jsonable_python(config.with_absolute_paths().values())
    saved |= {"strategy": {key: saved.pop(key) for key in vars(config.strategy)}}
    saved |= {"no_effect": config.no_effect}
    return RunFile(run, schedule_by_steps(config) | data.by_steps, saved, config.text_version)


def _claim(config: RunConfig, ours: RunFile, stack: ExitStack) -> tuple[Path, int | None]:
    """Lock and check the folder. Returns it, and the last step to keep if not all may be kept."""
    folder = stack.enter_context(run_folder.locked(config.checkpoint.out))
    run_folder.check_folder(folder, config.checkpoint.overwrite)
    if config.checkpoint.overwrite or (theirs := run_folder.earlier_run(folder)) is None:
        return folder, None
    key, began_from = run_folder.STARTING_WEIGHTS, theirs.config["model"]
    if key in ours.run and key not in theirs.run and began_from != ours.config["model"]:
        with suppress(InputError):  # Version 1 has only the name, and the model may have moved.
            theirs.run[key] = starting_checksum(began_from)
    last = run_folder.check_same_run(folder, ours, run_folder.with_later_keys(theirs, config))
    checkpoints.check_same_start(config.checkpoint.resume_from, folder, theirs)
    return folder, last


def _check_shared(folder: Path, rank: int) -> None:
    """Make sure that this rank sees the folder. Otherwise the first save would fail, much later."""
    end = time.monotonic() + _SHARING_SECONDS
    while not (folder / run_folder.LOCK).exists():
        if time.monotonic() > end:
            raise InputError(
                f"rank {rank} cannot see the folder {folder} of rank 0. Give an --out on a file "
                "system that all hosts share."
            )
        time.sleep(1)


def _take_over(
    folder: Path, config: RunConfig, task: TrainingTask, ours: RunFile, done: int
) -> None:
    """Set aside what this run replaces, and write its run.json and its `model` folder."""
    if config.checkpoint.overwrite:
        run_folder.set_aside(folder, run_folder.own_files(folder))
    else:  # Later ones are damaged or left behind. They must not push sound ones out.
        found = run_folder.complete_checkpoints(folder)
        run_folder.set_aside(folder, (path for step, path in found.items() if step > done))
    write_run_file(folder, ours)
    if not run_folder.complete_checkpoints(folder):
        # An earlier start that took no step may have described another model.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as spare:
            task.write_model_files(new := Path(spare, "new"))
            if (old := folder / run_folder.MODEL_FOLDER).exists():
                old.rename(Path(spare, "old"))
            new.rename(old)
