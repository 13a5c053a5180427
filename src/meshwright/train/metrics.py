"""metrics.jsonl: a JSON object for each step. Only a run that resumes adds to an earlier one's."""

import dataclasses
import fcntl
import json
import os
import tempfile
import time
from pathlib import Path

from meshwright.errors import InputError
from meshwright.train.events import Stepped

RUN_FILE = "run.json"
"""Is in the folder of a run that saves checkpoints, and so can be resumed."""
_NAME = "metrics.jsonl"
_REMEDY = "Give another folder with --out."


def check_folder(folder: Path) -> None:
    """Refuse a folder that cannot take a run, without creating anything."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):
        raise InputError(f"{existing} is not a folder. {_REMEDY}")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"the folder {existing} cannot be written to. {_REMEDY}")
    has_steps = (folder / _NAME).exists() and (folder / _NAME).stat().st_size
    if has_steps and not (folder / RUN_FILE).exists():
        raise InputError(
            f"{folder} already holds a run, which had no --save-every to resume from. {_REMEDY}"
        )


class MetricsLog:
    """The open log of one run, locked against other jobs. With no folder, it makes a new one."""

    def __init__(self, folder: Path | None) -> None:
        try:
            folder = folder or _new_folder()
            folder.mkdir(parents=True, exist_ok=True)
            self.path = folder / _NAME
            self._file = self.path.open("a", encoding="utf-8", buffering=1)
        except OSError as error:
            raise InputError(
                f"cannot write {error.filename}: {error.strerror}. {_REMEDY}"
            ) from None
        try:
            self._lock()
            check_folder(folder)
        except InputError:
            self.close()
            raise

    def write(self, step: Stepped, durably: bool = False) -> None:
        """A line that a checkpoint will cover must reach the disk before it does."""
        self._file.write(json.dumps(dataclasses.asdict(step), allow_nan=False) + "\n")
        if durably:
            os.fsync(self._file.fileno())

    def keep_steps(self, count: int) -> None:
        """Drop the later lines, whose steps are about to be taken again."""
        lines = self.path.read_bytes().splitlines(keepends=True)[:count]
        self._file.truncate(sum(len(line) for line in lines if line.endswith(b"\n")))

    def close(self) -> None:
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is writing to {self.path.parent}. {_REMEDY}") from None
        except OSError:
            pass  # Some cluster file systems have no locks. That is no reason to refuse the run.


def _new_folder() -> Path:
    runs = Path("runs")
    runs.mkdir(exist_ok=True)
    folder = runs / time.strftime("%Y%m%d-%H%M%S")
    try:
        folder.mkdir()
    except FileExistsError:
        return Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=runs))
    return folder
