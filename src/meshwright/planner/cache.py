"""Solved plans on disk. The cache only saves time: an entry that cannot be used is solved again."""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from meshwright.errors import InputError
from meshwright.host import cache_folder
from meshwright.planner.plan import Plan


@cache
def _planner_version() -> str:
    """A digest of the code that decides plans, so that an upgrade never gets an old answer."""
    package = Path(__file__).parent.parent
    files = sorted(f for part in ("planner", "rules") for f in (package / part).glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _path(question: str) -> Path:
    digest = hashlib.sha256((_planner_version() + question).encode()).hexdigest()
    return cache_folder() / "plans" / f"{digest[:40]}.json"


def recall(question: str) -> Plan | None:
    with suppress(OSError, InputError):
        return Plan.from_json(_path(question).read_bytes())
    return None


def remember(question: str, plan: Plan) -> None:
    write_entry(_path(question), plan.to_json())


def write_entry(path: Path, text: str) -> None:
    """Whole or not at all."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(text)
        os.replace(file.name, path)
