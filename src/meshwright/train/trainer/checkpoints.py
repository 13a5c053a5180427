"""Which checkpoint a run resumes from, and asynchronous saves that do not hold up its steps."""

import time
from pathlib import Path

from meshwright.api.dist_model import DistModel
from meshwright.checkpoint.writing import CheckpointWrite
from meshwright.comm.transport import Transport
from meshwright.errors import (
    CheckpointError,
    DamagedCheckpointError,
    InputError,
    NotFiniteError,
    OmittedWeightsError,
    OtherModelError,
    UnloadableCheckpointError,
    WeightsOnlyCheckpointError,
    warn,
)
from meshwright.files import explaining_write_errors
from meshwright.train import run_folder
from meshwright.train.config.files import RunFile, read_run_file
from meshwright.train.config.run_config import RunConfig
from meshwright.train.trainer.ema import EMA


def starting_points(config: RunConfig, folder: Path | None, last: int | None) -> list[Path]:
    """The checkpoints to try, best first, up to the step `last`.

    One that `resume_from` names in another folder is used only until the run has its own.
    """
    whole = run_folder.complete_checkpoints(folder) if folder else {}
    own = [path for step, path in reversed(whole.items()) if last is None or step <= last]
    named = config.checkpoint.resume_from
    if named is not None and not is_own(named, folder):
        return own or [named]
    found = [named] if named else own
    if found and config.training.do_train and not config.checkpoint.load_optimizer:
        raise InputError(
            f"load_optimizer is false, which begins a new run at step 1, but {folder} holds one. "
            f"Give another --out, and --set resume_from={found[0]}."
        )
    return found


def check_same_start(named: Path | None, folder: Path, theirs: RunFile) -> None:
    """Refuse a `resume_from` that would be ignored, unless the run began from it."""
    if named is None or is_own(named, folder) or not run_folder.complete_checkpoints(folder):
        return
    before = theirs.config.get("resume_from")
    if before is None or Path(before).resolve() != named.resolve():
        raise InputError(
            f"{folder} has its own checkpoints, so it would not go on from {named}. For that, "
            f"give another --out. Or go on with `meshwright train {folder}`."
        )


def is_own(checkpoint: Path, folder: Path | None) -> bool:
    return folder is not None and checkpoint.resolve().parent == folder.resolve()


def warn_of_other_run(checkpoint: Path, ours: RunFile, config: RunConfig) -> None:
    if (theirs := read_run_file(checkpoint.parent)) is None:
        return
    if changed := run_folder.differences(ours.run, run_folder.with_later_keys(theirs, config).run):
        warn(
            f"{checkpoint} is of a run with another {', '.join(changed)}. This one goes on from "
            "its step with the new values."
        )


def resume(run: DistModel, candidates: list[Path], weights_only: bool) -> Path | None:
    """Load the first of the `candidates` that is intact, and return it."""
    for path in candidates:
        try:
            run.load(path, weights_only=weights_only)
            return path
        except CheckpointError as error:
            cause = error.cause if isinstance(error, UnloadableCheckpointError) else str(error)
            if path == candidates[-1] or isinstance(error, OmittedWeightsError):
                raise CheckpointError(cause + _remedy(error, path)) from error
            warn(f"{cause} Trying the one before it.")
    return None


def _remedy(error: CheckpointError, checkpoint: Path) -> str:
    """The command line's form of what the library advises."""
    if isinstance(error, WeightsOnlyCheckpointError):
        return (
            f" To begin a new run from them, give another --out, --set resume_from={checkpoint} "
            "and --set load_optimizer=false."
        )
    if isinstance(error, OmittedWeightsError):
        return " Give a copy of those weights with --base-model."
    if isinstance(error, OtherModelError):
        return (
            " Give the model, the task and the adapter of its run. Or begin a new run from its "
            f"weights: give --model what `meshwright export {checkpoint} DIR` writes."
        )
    if not isinstance(error, DamagedCheckpointError):
        return ""
    if earlier := run_folder.earlier_checkpoint(checkpoint):
        return f" Take an earlier one, with --set resume_from={earlier}."
    return " There is no earlier one. Restore it from a copy, or begin anew with another --out."


class Checkpointer:
    """It writes a run's checkpoints in the background. Every rank makes the same calls.

    Attributes:
        newest: The step of the newest checkpoint, whole or under way.
    """

    def __init__(
        self, run: DistModel, config: RunConfig, folder: Path, transport: Transport, done: int
    ) -> None:
        self._run, self._config, self._folder, self._transport = run, config, folder, transport
        self.newest = done
        self._pending: CheckpointWrite | None = None
        self._untidy, self._since, self._passing = False, time.monotonic(), set[int]()

    def is_due(self) -> bool:
        """Whether `save_minutes` have passed since the last save, by this rank's clock."""
        return 0 < 60 * self._config.checkpoint.save_minutes < time.monotonic() - self._since

    def begin(self, step: int, by_clock: bool = False) -> bool:
        """Start a save. If the run has diverged, write nothing and return False.

        A save `by_clock` alone must neither push out those that were asked for, nor pile up.
        """
        self.finish()
        self.tidy()
        path, weights_only = (
            self._folder / f"checkpoint-{step}",
            not self._config.checkpoint.save_optimizer,
        )
        try:
            self._pending = self._run.start_save(path, weights_only, kept=[EMA])
        except NotFiniteError:
            return False
        self.newest, self._since = step, time.monotonic()
        if by_clock and (
            self._config.checkpoint.save_every or not self._config.checkpoint.keep_checkpoints
        ):
            self._passing.add(step)
        return True

    def is_writing(self) -> bool:
        return self._pending is not None and self._pending.is_writing()

    def finish(self) -> None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            pending.finish()
            self._untidy = True

    def tidy(self) -> None:
        """Delete old checkpoints. Call it once the newest has given a finite step."""
        if self._untidy and self._transport.rank == 0:
            with explaining_write_errors(self._folder):
                keep = self._config.checkpoint.keep_checkpoints
                run_folder.delete_old_checkpoints(self._folder, self.newest, keep, self._passing)
        self._untidy = False
