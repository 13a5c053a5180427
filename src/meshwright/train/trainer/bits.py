"""What the folder of a bitwise run records of its bits: checksums, and all that decides them."""

import json
from pathlib import Path
from typing import Any

from meshwright.api.dist_model import DistModel
from meshwright.files import replace_file
from meshwright.train.run_folder import BITS
from meshwright.train.trainer.metrics import read_records

VERSION = 1


def checksums_of(run: DistModel) -> dict[str, str]:
    """After a step, on every rank. They go into its line of metrics.jsonl."""
    return {"checksum": run.checksum(), "gradient_checksum": run.checksum(gradients=True)}


def note_start(folder: Path, done: int, facts: dict[str, Any]) -> None:
    """Each start has a line, which holds from its `step` on. Steps that were lost have none."""
    kept = [record for record in read_records(folder / BITS) if record["step"] <= done]
    records = [*kept, {"step": done + 1, **facts, "version": VERSION}]
    replace_file(folder / BITS, "".join(json.dumps(each) + "\n" for each in records).encode())


def starts_between(folder: Path, first: int, last: int) -> list[dict[str, Any]]:
    """The lines that hold for any of these steps."""
    records = [record for record in read_records(folder / BITS) if record["step"] <= last]
    earlier = [record for record in records if record["step"] <= first]
    return records[max(len(earlier) - 1, 0) :]
