"""`meshwright export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    run_dir: Annotated[Path, typer.Argument(help="The --out of a run that saved checkpoints.")],
    out_dir: Annotated[Path, typer.Argument(help="The folder to write.")],
) -> None:
    """Write a run's newest checkpoint as a transformers folder, with its tokenizer."""
    from meshwright.train.export import export_run

    step = export_run(run_dir.expanduser(), out_dir.expanduser())
    print(f"the weights after step {step} are in {out_dir}")
