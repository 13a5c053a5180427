"""`meshwright replay`: the steps of a bitwise run again, from a checkpoint, beside their record.

It writes nothing, and takes no lock, so it can run while the run itself goes on.
"""

import math
from collections.abc import Callable
from typing import Any

from meshwright.api.bitwise import differences
from meshwright.api.dist_model import DistModel
from meshwright.errors import InputError
from meshwright.job.launcher import RankInfo
from meshwright.job.process_mesh import init_mesh
from meshwright.runtime.optimizer_kinds import each_of
from meshwright.train import run_folder
from meshwright.train.config.files import read_run_file
from meshwright.train.config.run_config import RunConfig
from meshwright.train.events import Working
from meshwright.train.tasks.base import Batch, TrainingTask
from meshwright.train.tools.replay_report import Replay, Row
from meshwright.train.trainer import agreement, bits, checkpoints
from meshwright.train.trainer.build import build_run
from meshwright.train.trainer.metrics import read_records
from meshwright.train.trainer.optimizer import prepare_update
from meshwright.train.trainer.starting_model import note_starting_weights
from meshwright.train.trainer.startup import open_run

_COMPARED = {"loss": "loss", "gradient_checksum": "gradients", "checksum": "weights"}
"""The keys of metrics.jsonl, in the order in which a step computes them."""


def replay(config: RunConfig, last: int, place: RankInfo, report: Callable[[Any], None]) -> Replay:
    mesh, folder = init_mesh(**config.parallel.mesh), config.checkpoint.out
    transport = mesh.transport
    assert folder is not None
    agreement.agree_on_software(transport)
    config, task, data, ours, example = open_run(config, mesh)
    with transport.failing_together():
        theirs = read_run_file(folder)
        assert theirs is not None
        for key in run_folder.differences(ours.run, theirs.run):
            raise InputError(
                f"this is not the run in {folder}: its {key} was {theirs.run[key]!r}, and is "
                f"{ours.run[key]!r}. Give the model, the data and the keys that it had."
            )
        recorded = {record["step"]: record for record in read_records(folder / run_folder.METRICS)}
        candidates = checkpoints.starting_points(config, folder, last - 1)
    candidates = transport.broadcast_object(candidates)
    for start in bits.starts_between(folder, last, last):  # A run that has diverged may change it.
        config = config.replace(clip_grad_norm=start["clip_grad_norm"])
    report(Working("planning"))
    run, optimizer = build_run(task, config, example, mesh, place.local_world_size)
    assert optimizer is not None
    note_starting_weights(task, run, transport)
    from_outside = bool(candidates) and not checkpoints.is_own(candidates[0], folder)
    checkpoints.resume(run, candidates, from_outside and not config.checkpoint.load_optimizer)
    begins = run.attempted_steps
    if begins >= last or not all(
        "checksum" in recorded.get(s, {}) for s in range(begins + 1, last)
    ):
        raise InputError(
            f"{folder} has no checkpoint from which bitwise steps lead to step {last}. Give a step "
            "that comes after a checkpoint of its bitwise part."
        )
    starts = bits.starts_between(folder, begins + 1, last)
    unlike = "; ".join(
        dict.fromkeys(filter(None, (differences(run.bits_depend_on, s) for s in starts)))
    )

    first: tuple[int, str] | None = None
    if (
        recorded.get(begins, {}).get("checksum", here := run.checksum()) != here
        and not from_outside
    ):
        first = begins, "checkpoint"
    for step in range(begins + 1, last + 1):
        report(Working(f"step {step} of {last}"))
        with transport.failing_together():
            batch, record = data.batch(step), recorded.get(step, {})
        rows = _rows(run, task, batch) if step == last else []
        prepare_update(optimizer, config, run.steps + 1)
        for group in (group for each in each_of(optimizer) for group in each.param_groups):
            group["lr"] = record.get("lr", group["lr"])  # The run may have been made longer since.
        found = {"loss": run.train()(batch).item(), **bits.checksums_of(run)}
        changed = (
            what for key, what in _COMPARED.items() if record.get(key, found[key]) != found[key]
        )
        if first is None and record and (what := next(changed, None)):
            first = step, what
    assert run.grad_norm is not None
    norm, norms = run.grad_norm.item(), run.gradient_norms()
    unclipped = norm / (math.hypot(*norms.values()) or 1) if math.isfinite(norm) else 1
    norms = {name: each * unclipped for name, each in norms.items()}
    compared = last if last in recorded else last - 1
    return Replay(
        begins, last, compared, first, unlike, found["loss"], norm, found["checksum"], rows, norms
    )


def _rows(run: DistModel, task: TrainingTask, batch: Batch) -> list[Row]:
    """Each one's loss when it is evaluated by itself."""
    run.eval()
    return [Row(number, run(own).item(), task.describe(own)) for number, own in task.rows_of(batch)]
