"""The folder that `--out` names: whether it holds this run or another, and its checkpoints.

Nothing that was trained is deleted to make room for another run. This module does not load torch.
"""

import itertools
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from meshwright.checkpoint.index import read_index
from meshwright.data.locks import try_lock
from meshwright.errors import CheckpointError, InputError, warn
from meshwright.train.config.files import RUN_FILE, RunFile, read_run_file
from meshwright.train.config.keys import DECIDES
from meshwright.train.config.run_config import RunConfig

METRICS, EVALUATIONS = "metrics.jsonl", "evaluations.jsonl"
MODEL_FOLDER, TENSORBOARD, PLOT, PREVIEWS = "model", "tensorboard", "loss.png", "previews"
LOCK, TRACKERS, BITS = ".lock", "trackers.json", "bitwise.jsonl"
_INDEX = "checkpoint.json"
STARTING_WEIGHTS = "checksum of the starting weights"
_REMEDIES = ("lr", "min_lr", "warmup_steps", "warmup_ratio", "clip_grad_norm")
_REMEDY = "Give another folder with --out."


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):
        raise InputError(f"{existing} is not a folder. {_REMEDY}")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"the folder {existing} cannot be written to. {_REMEDY}")


def check_folder(folder: Path, overwrite: bool = False) -> None:
    """Refuse a folder that cannot take a run, without creating anything."""
    check_writable(folder)
    if overwrite or (folder / RUN_FILE).exists():
        return
    if _has_results(folder) or (folder / MODEL_FOLDER).exists():
        raise InputError(
            f"{folder} already holds a run or a model, and no {RUN_FILE} to resume it by. {_REMEDY}"
        )


def _has_results(folder: Path) -> bool:
    has_steps = (folder / METRICS).exists() and (folder / METRICS).stat().st_size > 0
    return has_steps or bool(numbered_checkpoints(folder))


def earlier_run(folder: Path | None) -> RunFile | None:
    """The run that a new start would go on with. One that took no step does not count."""
    return read_run_file(folder) if folder is not None and _has_results(folder) else None


@contextmanager
def locked(folder: Path | None) -> Iterator[Path]:
    """Lock the folder against other jobs. With None, make a new folder under runs/."""
    try:
        folder = folder or _new_folder()
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / LOCK).open("a")
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}. {_REMEDY}") from None
    with file:
        if not try_lock(file):
            raise InputError(f"another job is writing to {folder}. {_REMEDY}")
        yield folder


def _new_folder() -> Path:
    runs = Path("runs")
    runs.mkdir(exist_ok=True)
    folder = runs / time.strftime("%Y%m%d-%H%M%S")
    try:
        folder.mkdir()
    except FileExistsError:
        return Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=runs))
    return folder


def with_later_keys(theirs: RunFile, config: RunConfig) -> RunFile:
    """Add the keys that decide the numbers now, and that an older release did not compare.

    Each had the value in that run's config, or its default if it did not yet exist.
    """
    defaults = {key: config.default(key) for key in config.values(DECIDES)}
    defaults["use_ema"] = config.task_config.ema_by_default
    had = {key: theirs.config.get(key, default) for key, default in defaults.items()}
    return replace(theirs, run=to_jsonable_python(had) | theirs.run)


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """The entries that both have, with different values.

    Those that describe a model vary with the release of transformers, so one may be missing. No
    key of a config is, after `with_later_keys`.
    """
    ours = json.loads(json.dumps(ours))
    return [key for key in ours if key in theirs and ours[key] != theirs[key]]


def check_same_run(folder: Path, ours: RunFile, theirs: RunFile) -> int | None:
    """Refuse a folder that holds another run.

    A run that has diverged may change the keys in `_REMEDIES`. This then returns the last step
    whose checkpoint may be kept.
    """
    changed = differences(ours.run, theirs.run)
    for key in (key for key in changed if not (theirs.diverged_at and key in _REMEDIES)):
        fact = f"its {key} is {theirs.run[key]!r}, and not {ours.run[key]!r}"
        if key == STARTING_WEIGHTS:
            began_from = frozen_weights_of(folder) or theirs.config["model"]
            fact = f"it began from other weights, which were then in {began_from}"
        remedy = f"Go on with `meshwright train {folder}`, or begin anew with another --out."
        if key.startswith((STARTING_WEIGHTS, "start from")) and (base := frozen_weights_of(folder)):
            remedy = (
                f"Give a copy of the weights that were in {base} with --base-model, or begin anew "
                "with another --out."
            )
        is_of_model = key in ("task", STARTING_WEIGHTS) or key.startswith(("model's", "start from"))
        if (found := complete_checkpoints(folder)) and not is_of_model:
            remedy += f" To take its progress along, add --set resume_from={found[max(found)]}."
        raise InputError(f"{folder} holds a different run: {fact}. {remedy}")
    if by_steps := differences(ours.by_steps, theirs.by_steps):
        warn(
            f"the run in {folder} was made for {theirs.config['steps']} steps. From here on it has "
            f"the {' and the '.join(by_steps)} of one of {ours.config['steps']}."
        )
    # The weights that gave the first loss that is not finite are no place to go on from.
    return theirs.diverged_at - 2 if changed and theirs.diverged_at else None


def numbered_checkpoints(folder: Path) -> dict[int, Path]:
    paths = folder.iterdir() if os.path.isdir(folder) else ()
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in paths)
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def complete_checkpoints(folder: Path) -> dict[int, Path]:
    """The checkpoints by step, oldest first. One whose save was cut short has no index."""
    found = numbered_checkpoints(folder)
    return {step: path for step, path in found.items() if (path / _INDEX).exists()}


def earlier_checkpoint(checkpoint: Path) -> Path | None:
    found = list(complete_checkpoints(checkpoint.parent).values())
    return found[found.index(checkpoint) - 1] if checkpoint in found[1:] else None


def run_of(checkpoint: Path) -> Path | None:
    """The folder of the run that saved a checkpoint, which may since have been set aside."""
    if not (checkpoint / _INDEX).exists():
        return None
    above = checkpoint.absolute().parents[:2]
    return next((folder for folder in above if (folder / MODEL_FOLDER).is_dir()), None)


def is_of_a_run(path: Path) -> bool:
    """Whether it is a run's folder, or a checkpoint."""
    return os.path.exists(path / RUN_FILE) or os.path.exists(path / _INDEX)


def find_checkpoint(path: Path) -> tuple[Path, Path]:
    """The checkpoint at `path`, or the newest in that run's folder, and the folder of its run."""
    found = complete_checkpoints(path)
    checkpoint = found[max(found)] if found else path
    if (folder := run_of(checkpoint)) is None:
        raise InputError(
            f"{path} holds no checkpoint of a run. Give the --out of a run that has saved one, or "
            "a checkpoint inside that folder."
        )
    return checkpoint, folder


def frozen_weights_of(path: Path) -> str | None:
    """The model that has what a checkpoint, or the newest intact one in a run's folder, omits."""
    for checkpoint in (path, *reversed(complete_checkpoints(path).values())):
        with suppress(CheckpointError):
            omitted = read_index(checkpoint).omitted
            return omitted.model if omitted else None
    return None


def delete_old_checkpoints(folder: Path, newest: int, keep: int, passing: Container[int]) -> None:
    """Keep the newest `keep` checkpoints, or with 0 all complete ones. The steps in `passing` were
    saved by the clock alone, and go as soon as there is a newer one.
    """
    whole = complete_checkpoints(folder)
    kept = [step for step in whole if step <= newest and step not in passing][-keep:]
    for step, path in numbered_checkpoints(folder).items():
        if step < newest and step not in kept:
            (path / _INDEX).unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)


def own_files(folder: Path) -> list[Path]:
    """All that a run has written. The file that says which run it is comes last."""
    logs = (METRICS, EVALUATIONS, BITS, TENSORBOARD, TRACKERS)
    names = (*logs, PLOT, PREVIEWS, MODEL_FOLDER, RUN_FILE)
    return [*numbered_checkpoints(folder).values(), *(folder / name for name in names)]


def set_aside(folder: Path, paths: Iterable[Path]) -> None:
    """Move `paths` into a new `replaced-N` folder, so that no trained weights are lost."""
    if present := [path for path in paths if path.exists()]:
        names = (folder / f"replaced-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        aside.mkdir()
        for path in present:
            path.rename(aside / path.name)
        warn(f"what this run replaces has been moved to {aside}.")
