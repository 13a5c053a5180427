"""What rank 0 writes down about a run: JSON Lines, TensorBoard's events, and a plot."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any

from meshwright.files import explaining_write_errors
from meshwright.train.events import Evaluated, Stepped, as_record
from meshwright.train.run_folder import EVALUATIONS, METRICS, PLOT
from meshwright.train.trainer.trackers import Trackers

VERSION = 1


class Metrics:
    """The log of a run that goes on after step `done`. Records of later steps are dropped."""

    def __init__(self, folder: Path, done: int, board: Path | None, trackers: Trackers) -> None:
        self._folder, self._board, self._trackers = folder, None, trackers
        with explaining_write_errors(folder):
            for name in METRICS, EVALUATIONS:
                _keep_up_to(folder / name, done if done else -1)
            if board is not None:
                from torch.utils.tensorboard import SummaryWriter

                later = done + 1 if done else 0
                self._board = SummaryWriter(board, purge_step=later, flush_secs=10)

    def write(self, event: Stepped | Evaluated, durably: bool = False) -> None:
        """A line that a checkpoint will cover must reach the disk before it does."""
        values = as_record(event)
        name, group = METRICS, "train"
        if isinstance(event, Evaluated):
            name, group = EVALUATIONS, event.part
        values = {key: None if _is_not_finite(value) else value for key, value in values.items()}
        with explaining_write_errors(self._folder):
            with (self._folder / name).open("a", encoding="utf-8") as file:
                file.write(json.dumps({**values, "version": VERSION}) + "\n")
                if durably:
                    file.flush()
                    os.fsync(file.fileno())
            numbers = {
                f"{group}/{key}": float(value)
                for key, value in values.items()
                if key != "step" and isinstance(value, int | float)
            }
            if self._board is not None:
                for key, number in numbers.items():
                    self._board.add_scalar(key, number, event.step)
        self._trackers.log(event.step, numbers)

    def close(self) -> None:
        """Called while an error is on its way out, it marks the tracked runs as failed."""
        self._trackers.close(has_failed=sys.exception() is not None)
        with explaining_write_errors(self._folder):
            if self._board is not None:
                self._board.close()

    def plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        evaluations = read_records(self._folder / EVALUATIONS)
        for label, style, records in (
            ("training", "-", read_records(self._folder / METRICS)),
            ("validation", "o--", [r for r in evaluations if r["part"] == "validation"]),
            ("test", "s", [r for r in evaluations if r["part"] == "test"]),
        ):
            if records:
                steps, losses = ([record[key] for record in records] for key in ("step", "loss"))
                axes.plot(steps, losses, style if len(steps) > 1 else "o", label=label)
                axes.legend()
        axes.set(xlabel="step", ylabel="loss")
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
        with explaining_write_errors(self._folder):
            figure.savefig(self._folder / PLOT, dpi=120)


def read_records(path: Path) -> list[dict[str, Any]]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [record for record in map(_record, lines) if record is not None]


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
        return record if isinstance(record["step"], int) else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _keep_up_to(path: Path, step: int) -> None:
    """Cut the file after the record of `step`, or at a line that a crash has cut short."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        size = 0
        for line in file:
            record = _record(line)
            if not line.endswith(b"\n") or (record is not None and record["step"] > step):
                break
            size += len(line)
        file.truncate(size)


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
