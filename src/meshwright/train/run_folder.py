"""The folder of a run that saves: which run it is, its checkpoints, and what export needs."""

import json
import re
import shutil
import warnings
import zlib
from pathlib import Path
from typing import Any

import meshwright as mw
from meshwright.checkpoint import index
from meshwright.checkpoint.writing import explaining_write_errors, replace_file
from meshwright.data.samples import Samples
from meshwright.errors import CheckpointError, InputError, MeshwrightWarning
from meshwright.layout.transport import Transport
from meshwright.models.source import ModelSource
from meshwright.models.tokenizer import PretrainedTokenizer, load_tokenizer
from meshwright.train.config import RunConfig
from meshwright.train.metrics import RUN_FILE

VERSION = 1
MODEL_FOLDER = "model"
_DECIDING_KEYS = ("batch_size", "seq_len", "lr", "weight_decay", "seed")


def identity(config: RunConfig, source: ModelSource, samples: Samples) -> dict[str, Any]:
    """What decides the run's numbers. The mesh, the mode and the number of steps do not."""
    model = json.loads(source.config.to_json_string())
    for key in ("transformers_version", "_name_or_path", "architectures", "dtype"):
        model.pop(key, None)
    return {
        **{key: getattr(config, key) for key in _DECIDING_KEYS},
        "precision": config.strategy.precision,
        "clip_grad_norm": config.strategy.clip_grad_norm,
        "checksum of the training tokens": zlib.crc32(samples.train.astype("<u4").data),
        **{f"model's {key}": value for key, value in model.items()},
    }


def check_same_run(folder: Path | None, ours: dict[str, Any]) -> None:
    if folder is None or not (folder / RUN_FILE).exists():
        return
    try:
        saved = json.loads((folder / RUN_FILE).read_bytes())
        version, theirs = saved["version"], dict(saved["run"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"cannot read {folder / RUN_FILE} ({error}). Give another --out."
        ) from None
    if version != VERSION:
        raise InputError(f"{folder / RUN_FILE} has version {version!r}. Upgrade meshwright.")
    # A later transformers may write more keys, or fewer, of the same model.
    for key in (key for key in ours if key in theirs and ours[key] != theirs[key]):
        raise InputError(
            f"{folder} holds a different run: its {key} is {theirs[key]!r}, and not {ours[key]!r}. "
            "Give the options that it began with, or another folder with --out."
        )


def describe(folder: Path, config: RunConfig, source: ModelSource, ours: dict[str, Any]) -> None:
    """Write the model's config and tokenizer, and then the file that makes the run resumable."""
    if (folder / RUN_FILE).exists():
        return
    with explaining_write_errors(folder):
        source.config.save_pretrained(folder / MODEL_FOLDER)
        tokenizer = load_tokenizer(source, config.tokenizer)
        if isinstance(tokenizer, PretrainedTokenizer):
            tokenizer.tokenizer.save_pretrained(folder / MODEL_FOLDER)
        content = {"version": VERSION, "run": ours, "config": config.model_dump(mode="json")}
        replace_file(folder / RUN_FILE, json.dumps(content, indent=2).encode())


def _numbered(folder: Path) -> dict[int, Path]:
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in folder.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def whole_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first. One whose save was cut short has no index."""
    return {step: path for step, path in _numbered(folder).items() if (path / index.NAME).exists()}


def resume(run: mw.DistModel, folder: Path, transport: Transport) -> int:
    """Load the newest checkpoint that is intact, and give its step; 0 if there is none."""
    found = transport.share(whole_checkpoints(folder) if transport.rank == 0 else {})[0]
    for step, path in reversed(found.items()):
        try:
            run.load(path)
        except CheckpointError as error:
            if step == min(found):
                raise
            warnings.warn(f"{error} Trying the one before it.", MeshwrightWarning, stacklevel=1)
        else:
            return step
    return 0


def save(run: mw.DistModel, folder: Path, step: int, keep: int, is_main: bool) -> None:
    """Older checkpoints go only once the new one is whole."""
    run.save(folder / f"checkpoint-{step}")
    if is_main:
        oldest_kept = [number for number in whole_checkpoints(folder) if number <= step][-keep:][0]
        for number, path in _numbered(folder).items():
            if number < oldest_kept:
                (path / index.NAME).unlink(missing_ok=True)
                shutil.rmtree(path, ignore_errors=True)
