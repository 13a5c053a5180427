"""`meshwright export` writes a checkpoint as a model that other tools can load."""

from pathlib import Path
from typing import Annotated

import typer

from meshwright.cli.display import WarningLines
from meshwright.train.events import reporting_warnings
from meshwright.train.tasks.language import BASE_HELP


def export(
    run_dir: Annotated[
        Path,
        typer.Argument(help="A run's folder, for its newest checkpoint, or a checkpoint in it."),
    ],
    out_dir: Annotated[Path, typer.Argument(help="The folder to write.")],
    dtype: Annotated[str, typer.Option(metavar="fp32|bf16|fp16", help="Of the weights.")] = "fp32",
    merge: Annotated[
        bool, typer.Option("--merge", help="Write the whole model, with its LoRA adapter merged.")
    ] = False,
    base_model: Annotated[str | None, typer.Option(metavar="NAME_OR_DIR", help=BASE_HELP)] = None,
) -> None:
    """Write a checkpoint as safetensors: a transformers folder, a LoRA adapter's, or a DiT's."""
    from meshwright.train.tools.export import export_run

    with reporting_warnings(WarningLines()):
        folders = run_dir.expanduser(), out_dir.expanduser()
        step, average = export_run(*folders, dtype, merge, base_model)
    is_adapter = (out_dir.expanduser() / "adapter_config.json").exists()
    what = "adapter's weights" if is_adapter else "weights"
    print(f"the {what} after step {step} are in {out_dir}")
    if average is not None:
        print(f"their moving average is in {average}")
