"""`meshwright plan`."""

import dataclasses
from typing import Annotated

import typer
from pydantic_core import to_json

from meshwright.cli.display import WarningLines, stdout_to_stderr
from meshwright.cli.options import Devices, with_run_options
from meshwright.layout.mesh import format_sizes
from meshwright.train.config import RunConfig
from meshwright.train.events import NoEffect, reporting_warnings
from meshwright.train.resolving import resolved


@with_run_options
def plan(
    config: RunConfig,
    devices: Devices = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the placements and collectives of a run, without starting it or loading weights."""
    config, warn = resolved(config, devices), WarningLines()
    with reporting_warnings(warn), stdout_to_stderr():
        from meshwright.train.preview import preview_run  # This loads torch.

        found = preview_run(config)
    warn(NoEffect(config.no_effect))
    if as_json:
        summary = {
            "model": config.model,
            "mesh": config.mesh,
            "mode": config.mode,
            "parameters": found.parameters,
            "global_batch": config.batch_size,
            "seq_len": found.sample_tokens,
            **dataclasses.asdict(config.strategy),
            "no_effect": config.no_effect,
            **found.layout.to_dict(),
        }
        print(to_json(summary, indent=2, inf_nan_mode="null").decode())
        return
    print(f"model {config.model}: {found.parameters:,} parameters")
    print(f"batch {config.batch_size} samples of {found.sample_tokens} tokens")
    print(f"mesh  {format_sizes(config.mesh)}\n\n{found.layout}")
    if config.mode == "dynamic":
        print("\nThese are the collectives of static mode. Dynamic mode finds its own as it runs.")
