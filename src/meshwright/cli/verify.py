"""`meshwright verify` checks a parallel run against one device, and prints the report."""

import dataclasses
import sys
import time
from functools import partial
from typing import Annotated, Any

import typer

from meshwright.cli.display import WarningLines, is_main, on_main, stdout_to_stderr
from meshwright.cli.options import AsJson, Devices, parse_names, with_run_options
from meshwright.errors import InputError
from meshwright.job.launcher import RankInfo
from meshwright.train.config.run_config import RunConfig
from meshwright.train.events import reporting_warnings
from meshwright.train.run_folder import check_writable
from meshwright.train.start import prepare, run_on_ranks
from meshwright.verification.findings import RUNS
from meshwright.verification.report import Report
from meshwright.verification.request import (
    VerifyProgress,
    VerifyRequest,
    fitted_to_this_machine,
)

_SECONDS_BETWEEN_LINES = 10


@with_run_options
def verify(
    config: RunConfig,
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
    as_json: AsJson = False,
) -> None:
    """Check, step by step, that a run on a mesh is the run on one device. --out gets a report."""
    named = None if runs is None else parse_names(runs, "run", RUNS)
    request = VerifyRequest.of(config, named, shrink, simulate)
    place, warn, shown = RankInfo.from_environment(), WarningLines(), 0.0
    if request.out is not None and is_main(place):
        check_writable(request.out)
    if place is not None and simulate:
        raise InputError("in a job, verify runs on its ranks. Leave out --simulate.")

    def show_event(event: Any) -> None:
        nonlocal shown
        if not isinstance(event, VerifyProgress):
            warn(event)
        elif not event.done or time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            print(f"{event.run}: {event.done} of {event.steps} steps", file=sys.stderr)

    with stdout_to_stderr(), reporting_warnings(show := on_main(place, show_event)):
        config = prepare(request.config, place, devices, show, may_simulate=True)
        request = dataclasses.replace(request, config=config)
        request = request if place else fitted_to_this_machine(request)
        work = partial(_verify_on_rank, request)
        report = run_on_ranks(work, request.config, place, show, bool(request.simulate))
    if not is_main(place):
        return
    print(report.to_json() if as_json else report, flush=True)
    if request.out is not None:
        page = report.save(request.out)
        print(f"the report is {page}", file=sys.stderr if as_json else sys.stdout)
    if not report.same:
        raise typer.Exit(1)


def _verify_on_rank(request: VerifyRequest, place: RankInfo, report: Any, abort: Any) -> Report:
    from meshwright.verification.from_config import verify_request  # This loads torch.

    return verify_request(request, report)
