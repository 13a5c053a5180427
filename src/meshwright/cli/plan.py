"""`meshwright plan`."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import typer
from pydantic_core import to_json

from meshwright.cli.display import WarningLines
from meshwright.cli.options import with_run_options
from meshwright.layout.mesh import Mesh, resolve_sizes
from meshwright.train.config import RunConfig
from meshwright.train.devices import local_mesh
from meshwright.train.events import reporting_warnings


@with_run_options
def plan(
    config: RunConfig,
    devices: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Plan for this many devices.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the placements and collectives of a run, without starting it or loading weights."""
    sizes = resolve_sizes(config.mesh, devices) if devices else local_mesh(config.mesh)
    mesh = Mesh.of(sizes)
    with reporting_warnings(WarningLines()), _stdout_to_stderr():
        from meshwright.train.preview import preview_run  # This loads torch.

        found = preview_run(config, mesh)
    if as_json:
        summary = {
            "model": config.model,
            "mesh": sizes,
            "parameters": found.parameters,
            "global_batch": config.batch_size,
            "seq_len": config.seq_len,
            **dataclasses.asdict(config.strategy),
            **found.layout.to_dict(),
        }
        print(to_json(summary, indent=2, inf_nan_mode="null").decode())
    else:
        print(f"model {config.model}: {found.parameters:,} parameters")
        print(f"batch {config.batch_size} samples of {config.seq_len} tokens")
        print(f"mesh  {mesh}\n\n{found.layout}")


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the answer. Native code, such as the solver, prints there too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
