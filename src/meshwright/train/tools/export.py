"""`meshwright export`: one process turns a checkpoint into safetensors, tensor by tensor."""

import os
import shutil
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from meshwright.checkpoint.export import check_holds_no_model, export
from meshwright.checkpoint.reading import Reader
from meshwright.errors import CheckpointError, DamagedCheckpointError, InputError
from meshwright.files import explaining_write_errors
from meshwright.job.process_transport import ProcessTransport
from meshwright.models.auxiliary_files import copy_auxiliary_files
from meshwright.models.reference import POLICY, policy_of
from meshwright.models.sizes import find_size
from meshwright.train.config.files import RunFile, read_run_file
from meshwright.train.config_loader import declared_keys, load_run_config
from meshwright.train.run_folder import MODEL_FOLDER, earlier_checkpoint, find_checkpoint
from meshwright.train.tasks.registry import open_task
from meshwright.train.trainer.ema import EMA

_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
}


def export_run(source: Path, target: Path, dtype: str = "fp32") -> tuple[int, Path | None]:
    """Returns the step of the checkpoint, and the folder of the EMA if there is one."""
    if (kind := _DTYPES.get(dtype.strip().lower())) is None:
        raise InputError(f'--dtype is "{dtype}". Give fp32, bf16 or fp16.')
    checkpoint, folder = find_checkpoint(source)
    run = read_run_file(folder)
    with tempfile.TemporaryDirectory() as spare:
        _complete(described := Path(spare), run)
        shutil.copytree(folder / MODEL_FOLDER, described, dirs_exist_ok=True)
        try:
            step = (reader := Reader(checkpoint)).rest()["counters"]["attempts"]
            return step, _export(reader, _meta_model(described, run), described, target, kind)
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


def _meta_model(described: Path, run: RunFile | None) -> nn.Module:
    """The model as the run's task builds it, with the keys that decided the run's numbers."""
    recorded = run.run if run else {}
    keys = {key: recorded[key] for key in declared_keys() if key in recorded}
    config = load_run_config(None, keys | {"model": str(described), "seq_len": 2})
    return policy_of(open_task(config).meta_model())


def _export(
    reader: Reader, model: nn.Module, described: Path, target: Path, dtype: torch.dtype
) -> Path | None:
    plain, averaged = (stored_names(reader, model, ema) for ema in (False, True))
    exports = {"": plain} | ({} if averaged == plain else {EMA: averaged})
    with explaining_write_errors(target):
        check_holds_no_model(target, [*os.listdir(described), *filter(None, exports)])
        target.mkdir(parents=True, exist_ok=True)
        # A part of an export would pass for a model, and be in the way of the next attempt.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as staged:
            for part, names in exports.items():
                _write(reader, names, model, folder := Path(staged, part), dtype)
                for file in described.iterdir():
                    if file.name != "config.json":  # `export` has written it
                        copy = shutil.copytree if file.is_dir() else shutil.copyfile
                        copy(file, folder / file.name)
            for name in os.listdir(staged):
                Path(staged, name).rename(target / name)
    return None if averaged == plain else target / EMA


def stored_names(reader: Reader, model: nn.Module, ema: bool) -> dict[str, str]:
    """For each of the model's tensors, its name in the checkpoint, or with `ema` its EMA's."""
    found = {}
    prefix = f"{POLICY}." if any(n.startswith(f"model.{POLICY}.") for n in reader.types) else ""
    for name in model.state_dict():
        wanted = [f"optimizer.{prefix}{name}.{EMA}"] * ema + [f"model.{prefix}{name}"]
        if stored := next(filter(reader.types.__contains__, wanted), None):
            found[name] = stored
    return found


def _write(
    reader: Reader, names: dict[str, str], model: nn.Module, target: Path, dtype: torch.dtype
) -> None:
    """Buffers keep their type, and so do the parameters that transformers never rounds."""
    types = {name: reader.types[stored] for name, stored in names.items()}
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, _ in model.named_parameters():
        if types[name].dtype.is_floating_point and not any(part in name for part in exact):
            types[name] = types[name]._replace(dtype=dtype)

    def whole(name: str) -> Tensor:
        rounded = (tensor := reader.whole(names[name])).to(types[name].dtype)
        if dtype == torch.float16 and not torch.equal(rounded.isinf(), tensor.isinf()):
            raise InputError(f"{name} has numbers too large for fp16. Give --dtype bf16.")
        return rounded

    export(target, model, types, whole, ProcessTransport(torch.device("cpu")))
