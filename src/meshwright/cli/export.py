"""`meshwright export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    run_dir: Annotated[Path, typer.Argument(help="The --out of a run that saved checkpoints.")],
    out_dir: Annotated[Path, typer.Argument(help="The folder to write.")],
) -> None:
    """Write a run's newest checkpoint as safetensors: a transformers folder, or a DiT's."""
    from meshwright.train.export import export_run

    step, average = export_run(run_dir.expanduser(), out_dir.expanduser())
    print(f"the weights after step {step} are in {out_dir}")
    if average is not None:
        print(f"their moving average is in {average}")
