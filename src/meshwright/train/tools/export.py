"""`meshwright export`: one process turns a checkpoint into safetensors, tensor by tensor."""

import os
import shutil
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from meshwright.checkpoint.adapters import ADAPTER_CONFIG, write_adapter
from meshwright.checkpoint.export import check_holds_no_model, export
from meshwright.checkpoint.reading import Reader
from meshwright.errors import CheckpointError, DamagedCheckpointError, InputError, warn
from meshwright.files import explaining_write_errors
from meshwright.job.process_transport import ProcessTransport
from meshwright.models import lora
from meshwright.models.auxiliary_files import copy_auxiliary_files
from meshwright.models.sizes import find_size
from meshwright.train.config.files import RunFile, read_run_file
from meshwright.train.config.keys import ARCHITECTURE
from meshwright.train.config.run_config import ModelConfig
from meshwright.train.run_folder import MODEL_FOLDER, earlier_checkpoint, find_checkpoint
from meshwright.train.tasks.language import LanguageTask
from meshwright.train.tools.saved_model import SavedModel
from meshwright.train.trainer.ema import EMA

_WRITTEN_ANEW = ("config.json", ADAPTER_CONFIG)
_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
}


def export_run(
    source: Path, target: Path, dtype: str = "fp32", merge: bool = False, base: str | None = None
) -> tuple[int, Path | None]:
    """Returns the step of the checkpoint, and the folder of the EMA if there is one.

    A run with an adapter gives that alone, unless it is to `merge` it. `base` is where the frozen
    weights are now.
    """
    if (kind := _DTYPES.get(dtype.strip().lower())) is None:
        raise InputError(f'--dtype is "{dtype}". Give fp32, bf16 or fp16.')
    checkpoint, folder = find_checkpoint(source)
    run = read_run_file(folder)
    with tempfile.TemporaryDirectory() as spare:
        _complete(described := Path(spare), run)
        shutil.copytree(folder / MODEL_FOLDER, described, dirs_exist_ok=True)
        try:
            step = (reader := Reader(checkpoint)).rest()["counters"]["attempts"]
            saved = SavedModel(reader, described, run, base)
            if merge and not saved.has_adapter:
                warn("--merge has no effect: the run has no adapter.")
            if saved.has_adapter and not merge:
                _check_adapter_has_base(saved, run)
            return step, _export(saved, described, target, kind, merge)
        except DamagedCheckpointError as error:
            earlier = earlier_checkpoint(checkpoint)
            remedy = "There is no earlier one. Restore it from a copy."
            if earlier:
                remedy = f"Export an earlier one: meshwright export {earlier} {target}"
            raise CheckpointError(f"{error.cause} {remedy}") from error


def _complete(described: Path, run: RunFile | None) -> None:
    """Fetch the files that a run of version 1 did not keep beside its config and tokenizer."""
    if run is None or run.text_version > 1 or not run.run.get("start from trained weights"):
        return
    size = find_size(name := run.config["model"])
    copy_auxiliary_files(
        (size and size.hub_name) or name, described, run.config["tokenizer"] is None
    )


def _check_adapter_has_base(saved: SavedModel, run: RunFile | None) -> None:
    """An adapter is of use only beside the weights that it was trained on."""
    sizes = (key for key, field in ModelConfig.declared().items() if ARCHITECTURE in field.metadata)
    is_resized = run and any(map(run.config.get, sizes))
    if saved.base is None or is_resized:
        raise InputError(
            "the run's adapter is for a model that was fresh or resized, and that no folder or hub "
            "name holds. Export both together, with --merge."
        )
    if os.path.isabs(saved.base) and not saved.is_base_intact():
        warn(
            f"the adapter is for the weights that were in {saved.base}, which are gone or have "
            "changed. Name a copy of them with --base-model, when you export it or use it."
        )


def _export(
    saved: SavedModel, described: Path, target: Path, dtype: torch.dtype, merge: bool
) -> Path | None:
    parts, has_adapter = ["", *[EMA] * saved.has_ema], saved.has_adapter and not merge
    others = [file for file in described.iterdir() if file.name not in _WRITTEN_ANEW]
    with explaining_write_errors(target):
        check_holds_no_model(target, [*(file.name for file in others), ADAPTER_CONFIG, *parts[1:]])
        target.mkdir(parents=True, exist_ok=True)
        # A part of an export would pass for a model, and be in the way of the next attempt.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as staged:
            for part in parts:
                write = _write_adapter if has_adapter else _write_model
                write(saved, part == EMA, folder := Path(staged, part), dtype)
                for file in others:
                    copy = shutil.copytree if file.is_dir() else shutil.copyfile
                    copy(file, folder / file.name)
            for name in os.listdir(staged):
                Path(staged, name).rename(target / name)
    return target / EMA if saved.has_ema else None


def _write_model(saved: SavedModel, ema: bool, target: Path, dtype: torch.dtype) -> None:
    """Buffers keep their type, and so do the parameters that transformers never rounds."""
    model, types, read = saved.plain(ema)
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, _ in model.named_parameters():
        if types[name].dtype.is_floating_point and not any(part in name for part in exact):
            types[name] = types[name]._replace(dtype=dtype)

    def whole(name: str) -> Tensor:
        return _rounded(name, read(name), types[name].dtype)

    export(target, model, types, whole, ProcessTransport(torch.device("cpu")))


def _write_adapter(saved: SavedModel, ema: bool, target: Path, dtype: torch.dtype) -> None:
    """Weights of the base that came with the starting adapter, such as embeddings, go with it."""
    assert isinstance(saved.task, LanguageTask) and saved.task.tuning.adapter is not None
    keys, read = lora.file_keys(saved.model), saved.reading(ema)
    if saved.task.source.adapter is not None:
        own = {name for name, _ in saved.model.named_parameters()} - saved.omitted
        keys |= {lora.PREFIX + name: name for name in own.difference(keys.values())}
    tensors = {key: _rounded(name, read(name), dtype) for key, name in keys.items()}
    write_adapter(target, lora.peft_config(saved.task.tuning.adapter, saved.base), tensors)


def _rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = tensor.to(dtype)
    if dtype == torch.float16 and not torch.equal(rounded.isinf(), tensor.isinf()):
        raise InputError(f"{name} has numbers too large for fp16. Give --dtype bf16.")
    return rounded
