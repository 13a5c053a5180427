"""A run's newest checkpoint as a folder of safetensors. One process does it, tensor by tensor."""

import shutil
from pathlib import Path

import torch
from torch import nn

from meshwright.checkpoint.export import export
from meshwright.checkpoint.reading import Reader
from meshwright.checkpoint.writing import explaining_write_errors
from meshwright.errors import InputError
from meshwright.layout.process_transport import ProcessTransport
from meshwright.train.average import AVERAGE
from meshwright.train.config import RunConfig
from meshwright.train.run_folder import MODEL_FOLDER, whole_checkpoints
from meshwright.train.workload import open_workload


def export_run(run_folder: Path, target: Path) -> tuple[int, Path | None]:
    """Gives the step of the checkpoint, and the folder of the moving average if there is one."""
    step, checkpoint = newest_checkpoint(run_folder)
    reader, described = Reader(checkpoint), run_folder / MODEL_FOLDER
    model = open_workload(
        RunConfig.model_validate({"model": str(described), "seq_len": 2})
    ).meta_model()
    plain, averaged = (stored_names(reader, model, average) for average in (False, True))
    _write(reader, plain, model, described, target)
    if averaged == plain:
        return step, None
    _write(reader, averaged, model, described, target / AVERAGE)
    return step, target / AVERAGE


def newest_checkpoint(run_folder: Path) -> tuple[int, Path]:
    found = whole_checkpoints(run_folder) if (run_folder / MODEL_FOLDER).is_dir() else {}
    if not found:
        raise InputError(
            f"{run_folder} holds no checkpoint. Give the --out of a run that has saved one."
        )
    return max(found.items())


def stored_names(reader: Reader, model: nn.Module, average: bool) -> dict[str, str]:
    """For each of the model's tensors, its name in the checkpoint, or that of its average."""
    found = {}
    for name in model.state_dict():
        wanted = [f"optimizer.{name}.{AVERAGE}"] * average + [f"model.{name}"]
        if stored := next(filter(reader.types.__contains__, wanted), None):
            found[name] = stored
    return found


def _write(
    reader: Reader, names: dict[str, str], model: nn.Module, described: Path, target: Path
) -> None:
    types = {name: reader.types[stored] for name, stored in names.items()}
    alone = ProcessTransport(torch.device("cpu"))
    export(target, model, types, lambda name: reader.whole(names[name]), alone)
    with explaining_write_errors(target):
        ignored = shutil.ignore_patterns("config.json")  # `export` has written it
        shutil.copytree(described, target, ignore=ignored, dirs_exist_ok=True)
