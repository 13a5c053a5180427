"""`meshwright replay` takes steps of a bitwise run again, and compares their checksums."""

import sys
from functools import partial
from typing import Annotated, Any

import typer

from meshwright.cli.display import WarningLines, is_main, on_main, stdout_to_stderr
from meshwright.cli.options import AsJson, Devices, with_run_options
from meshwright.errors import InputError
from meshwright.job.launcher import RankInfo
from meshwright.train.config.run_config import RunConfig
from meshwright.train.config_loader import load_replay_config
from meshwright.train.events import Working, reporting_warnings
from meshwright.train.resolving import on_ranks_that_keep_bits
from meshwright.train.run_folder import METRICS, earlier_run
from meshwright.train.start import prepare, run_on_ranks
from meshwright.train.tools.replay_report import Replay
from meshwright.train.trainer.metrics import read_records


def _replay(
    config: RunConfig,
    step: Annotated[int, typer.Option(min=1, metavar="N", help="The last step to take again.")],
    devices: Devices = None,
    as_json: AsJson = False,
) -> None:
    """Take the steps of a bitwise run again, up to one, and say whether they have the same bits."""
    place, warn, folder = RankInfo.from_environment(), WarningLines(), config.checkpoint.out
    assert folder is not None
    records, earlier = read_records(folder / METRICS), earlier_run(folder)
    known = [record["step"] for record in records if "checksum" in record]
    if earlier is None or step not in (*known, earlier.diverged_at):
        steps = f"steps {known[0]} to {known[-1]}" if known else "no step"
        raise InputError(
            f"{folder} has checksums for {steps}, and not for {step}. Give one of those."
        )
    if place is None and devices is None and "mesh" not in config.typed:
        config = on_ranks_that_keep_bits(config, earlier)

    def show_event(event: Any) -> None:
        if isinstance(event, Working):
            print(event.activity, file=sys.stderr, flush=True)
        warn(event)

    with stdout_to_stderr(), reporting_warnings(show := on_main(place, show_event)):
        config = prepare(config.replace(report_to=()), place, devices, show, writes=False)
        found = run_on_ranks(partial(_replay_on_rank, config, step), config, place, show)
    if is_main(place):
        print(found.to_json() if as_json else found, flush=True)
        if found.first_difference is not None:
            raise typer.Exit(1)


def _replay_on_rank(config: RunConfig, step: int, place: RankInfo, report: Any, _: Any) -> Replay:
    from meshwright.train.tools.replay import replay  # This loads torch.

    return replay(config, step, place, report)


replay = with_run_options(_replay, load_replay_config)
