"""The entry point: it picks the command, and turns errors into a message and an exit status."""

import io
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from meshwright.cli.bench import bench
from meshwright.cli.export import export
from meshwright.cli.plan import plan
from meshwright.cli.prepare import prepare
from meshwright.cli.replay import replay
from meshwright.cli.sample import sample
from meshwright.cli.train import evaluate, train
from meshwright.cli.verify import verify
from meshwright.errors import InputError, MeshwrightError
from meshwright.job.launcher import RankInfo
from meshwright.version import VERSION

FAILED = 1
BAD_INPUT = 2

_TURN_SECONDS = 10

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("train")(train)
app.command("verify")(verify)
app.command("plan")(plan)
app.command("eval")(evaluate)
app.command("export")(export)
app.command("prepare")(prepare)
app.command("sample")(sample)
app.command("bench")(bench)
app.command("replay")(replay)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"meshwright {VERSION}")
        raise typer.Exit


@app.callback()
def _meshwright(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Write a model for one device, and train it on many."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may be of any script.
    try:
        status = app(arguments, prog_name="meshwright", standalone_mode=False)
    except typer.TyperException as error:
        _fail(f"{error.format_message().rstrip('.')}. See --help.", BAD_INPUT)
    except MeshwrightError as error:
        _fail(str(error), BAD_INPUT if isinstance(error, InputError) else FAILED)
    sys.exit(status or 0)


def _fail(message: str, status: int) -> NoReturn:
    place = None
    with suppress(InputError):  # which is then the error to report
        place = RankInfo.from_environment()
    if place is not None and status == BAD_INPUT and place.local_rank:
        # The first rank of this host almost always has the same error. When it has spoken and
        # left, torchrun ends this one. If that does not happen, the error is this rank's alone.
        signal.signal(signal.SIGTERM, lambda number, frame: os._exit(status))
        time.sleep(_TURN_SECONDS)
        message = f"on rank {place.rank}, {message}"
    print(f"error: {message}", file=sys.stderr, flush=True)
    if place is not None:
        os._exit(status)  # An orderly exit could wait for ranks that are stuck in a collective.
    sys.exit(status)
