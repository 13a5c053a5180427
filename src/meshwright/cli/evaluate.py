"""`meshwright eval`."""

import json
import math
import sys
from contextlib import closing, nullcontext, redirect_stdout
from typing import Annotated

import typer

from meshwright.cli.display import TrainingDisplay
from meshwright.cli.options import Devices, with_run_options
from meshwright.job.launcher import Place
from meshwright.train.config.run_config import RunConfig
from meshwright.train.config_loader import load_evaluation_config
from meshwright.train.events import Evaluated, Event
from meshwright.train.start import start


def _evaluate(
    config: RunConfig,
    devices: Devices = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the loss and perplexity of a model, or of the newest checkpoint in a run's folder."""
    results: list[Evaluated] = []
    place = Place.from_environment()

    def report(event: Event) -> None:
        if place is None or place.rank == 0:
            display(event)
            results.extend([event] if isinstance(event, Evaluated) else [])

    elsewhere = redirect_stdout(sys.stderr) if as_json else nullcontext()
    with elsewhere, closing(TrainingDisplay(config)) as display:
        start(config, place, devices, report)
    if as_json and results:
        values = vars(results[0])
        finite = {k: None if v != v or v == math.inf else v for k, v in values.items()}
        print(json.dumps(finite, indent=2))


evaluate = with_run_options(_evaluate, load_evaluation_config)
