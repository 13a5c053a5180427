"""A run's newest checkpoint as a transformers folder. One process does it, tensor by tensor."""

import shutil
from pathlib import Path

import torch

from meshwright.checkpoint.export import export
from meshwright.checkpoint.reading import Reader
from meshwright.checkpoint.writing import explaining_write_errors
from meshwright.errors import InputError
from meshwright.layout.process_transport import ProcessTransport
from meshwright.models.causal_lm import meta_model
from meshwright.models.source import find_model
from meshwright.train.run_folder import MODEL_FOLDER, whole_checkpoints
from meshwright.train.workload import quiet_libraries


def export_run(run_folder: Path, target: Path) -> int:
    """Gives the step of the checkpoint."""
    quiet_libraries()
    found = whole_checkpoints(run_folder) if (run_folder / MODEL_FOLDER).is_dir() else {}
    if not found:
        raise InputError(
            f"{run_folder} holds no checkpoint. Give the --out of a run that has saved one."
        )
    reader = Reader(found[max(found)])
    model = meta_model(find_model(str(run_folder / MODEL_FOLDER)))
    saved = {
        name: f"model.{name}" for name in model.state_dict() if f"model.{name}" in reader.types
    }

    types = {name: reader.types[stored] for name, stored in saved.items()}
    alone = ProcessTransport(torch.device("cpu"))
    export(target, model, types, lambda name: reader.whole(saved[name]), alone)
    with explaining_write_errors(target):
        ignored = shutil.ignore_patterns("config.json")  # the rest is the tokenizer
        shutil.copytree(run_folder / MODEL_FOLDER, target, ignore=ignored, dirs_exist_ok=True)
    return max(found)
