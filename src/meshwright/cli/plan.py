"""`meshwright plan` prints a run's layout with its predicted memory and speed."""

import dataclasses
import sys
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_json

from meshwright.cli.display import WarningLines, stdout_to_stderr
from meshwright.cli.options import AsJson, Devices, with_run_options
from meshwright.errors import InputError
from meshwright.files import explaining_write_errors, replace_file
from meshwright.train.config.run_config import RunConfig
from meshwright.train.config_loader import as_toml
from meshwright.train.events import NoEffect, reporting_warnings
from meshwright.train.launch.devices import hide_gpus_from_cpu_run
from meshwright.train.resolving import resolved
from meshwright.train.run_folder import check_writable

if TYPE_CHECKING:
    from meshwright.train.tools.planning import PlannedRun

PAGE, CONFIG = "plan.html", "plan.toml"


@with_run_options
def plan(config: RunConfig, devices: Devices = None, as_json: AsJson = False) -> None:
    """Predict a run's memory and speed, or find its layout. --out gets a page and a config."""
    out = None
    if "out" in config.typed:  # One from a file is the folder of the run, and is kept for that.
        out, config = config.checkpoint.out, config.replace(out=None)
    config, warn = resolved(config, devices), WarningLines()
    hide_gpus_from_cpu_run(config.parallel.device)
    if out is not None:
        check_writable(out)
        _check_unedited(out / CONFIG)
    with reporting_warnings(warn), stdout_to_stderr():
        from meshwright.train.tools.planning import plan_run  # This loads torch.

        found = plan_run(config)
    warn(NoEffect(config.no_effect))
    print(_as_json(found) if as_json else _as_text(found), flush=True)
    if out is not None:
        _save(found, out)
        written = f"the page is {out / PAGE}, and the config {out / CONFIG}"
        print(written, file=sys.stderr if as_json else sys.stdout)


def _as_json(found: "PlannedRun") -> str:
    config, (best, *others) = found.config, found.search.predictions
    from meshwright.predict.text import why_it_lost

    summary = {
        "model": config.model.name,
        "mode": config.parallel.mode,
        "parameters": found.parameters,
        "global_batch": config.training.batch_size,
        "seq_len": found.sample_tokens,
        **dataclasses.asdict(config.strategy),
        "devices": best.devices,
        "hardware": best.hardware.name,
        "usable_memory_bytes": best.hardware.usable_bytes,
        **best.to_dict(),
        "tokens_per_second": found.length.tokens_per_second(best),
        "total_seconds": found.length.seconds(best),
        **(
            {"uncompiled_peak_memory_bytes": e.peak_memory_bytes} if (e := found.uncompiled) else {}
        ),
        "others": [{**other.to_dict(), "why": why_it_lost(other, best)} for other in others],
        "no_effect": config.no_effect,
        **found.layout.to_dict(),
    }
    return to_json(summary, indent=2, inf_nan_mode="null").decode()


def _setting(found: "PlannedRun") -> list[str]:
    config, search = found.config, found.search
    best = search.predictions[0]
    lines = [
        f"model {config.model.name}: {found.parameters:,} parameters, {config.strategy.precision}",
        f"batch {config.training.batch_size} samples of {found.sample_tokens} tokens",
        f"on    {best.devices:,} x {best.hardware.name}",
    ]
    if found.length.share < 1:
        lines[1] += " on average"
        times = 1 / found.length.share
        lines.append(
            f"The step and its memory are of the largest batch, {times:.2f} times the mean."
        )
    if search.considered > 1:
        lines.append(f"of    {search.considered:,} layouts, {search.too_large:,} would not fit")
    if (early := found.uncompiled) is not None:
        lines.append(
            "Until the compiler has caught up with the changing shapes, that batch takes "
            f"{early.peak_memory_bytes / 2**30:.1f} GiB, which "
            + ("fits." if early.fits else "does not fit.")
        )
    if config.parallel.mode == "dynamic":
        lines.append(
            "Dynamic mode finds its collectives as it runs, and spends time in Python. These "
            "figures are those of static mode without the compiler."
        )
    return lines


def _as_text(found: "PlannedRun") -> str:
    from meshwright.predict.text import comparison

    predictions = found.search.predictions
    advice = "" if predictions[0].fits else "Give --mesh auto to search for one that does."
    parts = (
        str(found.layout),
        "\n".join(_setting(found)),
        comparison(predictions, found.length),
        advice or predictions[0].flags(),
    )
    return "\n\n".join(parts)


def _save(found: "PlannedRun", folder: Path) -> None:
    from meshwright.predict.html_report import page

    html = page(found.search.predictions, found.length, _setting(found), str(found.layout.plan))
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / PAGE, html.encode())
        replace_file(folder / CONFIG, _sealed(as_toml(found.config.with_absolute_paths()).encode()))


def _sealed(config: bytes) -> bytes:
    return b"# meshwright plan replaces this file only while it is unedited (%08x).\n%b" % (
        zlib.crc32(config),
        config,
    )


def _check_unedited(file: Path) -> None:
    if file.is_file() and _sealed((saved := file.read_bytes()).partition(b"\n")[2]) != saved:
        raise InputError(f"{file} may hold your edits. Give another --out, or remove that file.")
