"""`meshwright export` writes a checkpoint as a model that other tools can load."""

from pathlib import Path
from typing import Annotated

import typer

from meshwright.cli.display import WarningLines
from meshwright.train.events import reporting_warnings


def export(
    run_dir: Annotated[
        Path,
        typer.Argument(help="A run's folder, for its newest checkpoint, or a checkpoint in it."),
    ],
    out_dir: Annotated[Path, typer.Argument(help="The folder to write.")],
    dtype: Annotated[str, typer.Option(metavar="fp32|bf16|fp16", help="Of the weights.")] = "fp32",
) -> None:
    """Write a checkpoint as safetensors: a transformers folder, or a DiT's."""
    from meshwright.train.tools.export import export_run

    with reporting_warnings(WarningLines()):
        step, average = export_run(run_dir.expanduser(), out_dir.expanduser(), dtype)
    print(f"the weights after step {step} are in {out_dir}")
    if average is not None:
        print(f"their moving average is in {average}")
