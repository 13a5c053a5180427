"""`meshwright bench`."""

import dataclasses
import sys
from typing import Annotated, Any

import typer

from meshwright.bench.request import LANES, BenchRequest, carry_out, load_request
from meshwright.bench.results import CONTENDERS, BenchProgress
from meshwright.cli.display import WarningLines, stdout_to_stderr
from meshwright.cli.options import Devices, chosen, with_run_options
from meshwright.job.launcher import Place
from meshwright.train.events import reporting_warnings


def _bench(
    request: BenchRequest,
    devices: Devices = None,
    lanes: Annotated[
        str | None,
        typer.Option(metavar="NAME,...", help=f"Of {', '.join(LANES)}. Default: all, or the mesh."),
    ] = None,
    contenders: Annotated[
        str | None, typer.Option(metavar="NAME,...", help=f"Of {', '.join(CONTENDERS)}.")
    ] = None,
    same_kernel: Annotated[
        bool | None,
        typer.Option(
            help="Give stock PyTorch our matrix kernel. Default: in bf16, and not in fp32."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time a step beside hand-parallel stock PyTorch. With no --model, that of a small Llama."""
    request = dataclasses.replace(request, same_kernel=same_kernel)
    if lanes is not None:
        request = dataclasses.replace(request, lanes=chosen(lanes, "lane", LANES))
    if contenders is not None:
        names = dict.fromkeys(chosen(contenders, "contender", CONTENDERS), True)
        request = dataclasses.replace(request, contenders=names)
    place, warn = Place.from_environment(), WarningLines()
    is_main = place is None or place.rank == 0

    def show(event: Any) -> None:
        if is_main and isinstance(event, BenchProgress):
            task = f"warming up {event.contender}" if event.contender else "timing"
            print(f"{event.lane}: {task}", file=sys.stderr, flush=True)
        elif is_main:
            warn(event)

    with stdout_to_stderr(), reporting_warnings(show):
        results = carry_out(request, place, devices, show)
    if is_main:
        print(results.to_json() if as_json else results, flush=True)
        if not results.same_loss:
            raise typer.Exit(1)


bench = with_run_options(_bench, load_request)
