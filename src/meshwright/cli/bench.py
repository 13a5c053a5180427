"""`meshwright bench` times our runs beside stock PyTorch, and prints a table."""

import dataclasses
import sys
from functools import partial
from typing import Annotated, Any

import typer

from meshwright.bench.request import LANES, WORKLOADS, BenchRequest, load_request
from meshwright.bench.results import CONTENDERS, BenchProgress, Results
from meshwright.cli.display import WarningLines, is_main, on_main, stdout_to_stderr
from meshwright.cli.options import AsJson, Devices, parse_names, with_run_options
from meshwright.errors import InputError
from meshwright.job.launcher import RankInfo
from meshwright.train.events import reporting_warnings
from meshwright.train.start import prepare, run_on_ranks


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
    workloads: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,...",
            help=f"Steps with needless work, in place of lanes: all, or {', '.join(WORKLOADS)}.",
        ),
    ] = None,
    same_kernel: Annotated[
        bool | None,
        typer.Option(
            help="Give stock PyTorch our matrix kernel. Default: in bf16, and not in fp32."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time a step beside hand-parallel stock PyTorch. With no --model, that of a small Llama."""
    request = dataclasses.replace(request, same_kernel=same_kernel)
    if lanes is not None:
        request = dataclasses.replace(request, lanes=parse_names(lanes, "lane", LANES))
    if contenders is not None:
        names = dict.fromkeys(parse_names(contenders, "contender", CONTENDERS), True)
        request = dataclasses.replace(request, contenders=names)
    if workloads is not None:
        if lanes is not None or (devices is not None and "mesh" not in request.given):
            raise InputError(
                "workloads run on one device or on --mesh. Leave out --lanes and --devices."
            )
        chosen = parse_names(workloads, "workload", ("all", *WORKLOADS))
        request = request.with_workloads(WORKLOADS if "all" in chosen else chosen)
    elif request.lanes and request.config.typed & {"mesh", "sharding_stage"}:
        raise InputError("a lane has its own mesh and sharding_stage. Give those, or --lanes.")
    place, warn = RankInfo.from_environment(), WarningLines()

    def show_event(event: Any) -> None:
        if isinstance(event, BenchProgress):
            work = f"warming up {event.contender}" if event.contender else "timing"
            print(f"{event.lane}: {work}", file=sys.stderr, flush=True)
        else:
            warn(event)

    with stdout_to_stderr(), reporting_warnings(show := on_main(place, show_event)):
        config = prepare(request.config, place, devices, show)
        request = dataclasses.replace(request, config=config)
        results = run_on_ranks(partial(_bench_on_rank, request), config, place, show)
    if is_main(place):
        print(results.to_json() if as_json else results, flush=True)
        if not results.same_loss:
            raise typer.Exit(1)


def _bench_on_rank(request: BenchRequest, place: RankInfo, report: Any, abort: Any) -> Results:
    from meshwright.bench.timing import time_lanes  # This loads torch.

    return time_lanes(request, report)


bench = with_run_options(_bench, load_request)
