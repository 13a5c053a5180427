"""`meshwright verify`."""

import dataclasses
import sys
import time
from typing import Annotated, Any

import typer

from meshwright.cli.display import WarningLines, stdout_to_stderr
from meshwright.cli.options import Devices, chosen, with_run_options
from meshwright.errors import InputError
from meshwright.job.launcher import Place
from meshwright.train.events import reporting_warnings
from meshwright.train.run_folder import check_writable
from meshwright.verification.findings import RUNS
from meshwright.verification.request import VerifyProgress, VerifyRequest, carry_out, load_request

_SECONDS_BETWEEN_LINES = 10


def _verify(
    request: VerifyRequest,
    devices: Devices = None,
    runs: Annotated[
        str | None,
        typer.Option(metavar="NAME,...", help="Of manual, dynamic, static. Default: all that can."),
    ] = None,
    shrink: Annotated[
        bool | None, typer.Option(help="Verify a smaller model. Default: if it is too large.")
    ] = None,
    simulate: Annotated[
        bool | None, typer.Option(help="Run all ranks in one process. Default: if they are many.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check, step by step, that a run on a mesh is the run on one device. --out gets a report."""
    if runs is not None and any(request.runs.values()):
        raise InputError("--mode and --runs are both given. Keep one.")
    asked = request.runs if runs is None else dict.fromkeys(chosen(runs, "run", RUNS), True)
    request = dataclasses.replace(request, runs=asked, shrink=shrink, simulate=simulate)
    place, warn, shown = Place.from_environment(), WarningLines(), 0.0
    is_main = place is None or place.rank == 0
    if request.out is not None and is_main:
        check_writable(request.out)

    def show(event: Any) -> None:
        nonlocal shown
        if not is_main:
            return
        if not isinstance(event, VerifyProgress):
            warn(event)
        elif not event.done or time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            print(f"{event.run}: {event.done} of {event.steps} steps", file=sys.stderr)

    with stdout_to_stderr(), reporting_warnings(show):
        report = carry_out(request, place, devices, show)
    if not is_main:
        return
    print(report.to_json() if as_json else report, flush=True)
    if request.out is not None:
        page = report.save(request.out)
        print(f"the report is {page}", file=sys.stderr if as_json else sys.stdout)
    if not report.same:
        raise typer.Exit(1)


verify = with_run_options(_verify, load_request)
