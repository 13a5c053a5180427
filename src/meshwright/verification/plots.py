"""The plots of a report: the losses, their differences, and each tensor's error."""

import io
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from meshwright.verification.findings import ONE_DEVICE, RunRecord

_COLOURS = {"manual": "#009e73", "dynamic": "#d55e00", "static": "#0072b2", ONE_DEVICE: "black"}
_MARKERS = {"manual": ("s", 7), "dynamic": ("^", 6), "static": (".", 4)}
Runs = Sequence[RunRecord]
_SMALLEST, _LARGEST = 1e-3, 1e9


class Picture(NamedTuple):
    name: str
    caption: str
    png: bytes


def plots(references: Runs, runs: Runs) -> list[Picture]:
    """`references` are the runs on one device. Each drawer returns its caption."""
    drawers = {"loss": _losses, "loss-differences": _differences, "errors": _errors}
    return [_picture(name, draw, references, runs) for name, draw in drawers.items()]


def _picture(name: str, draw: Callable[..., str], references: Runs, runs: Runs) -> Picture:
    figure, file = Figure(figsize=(9, 3.6), layout="constrained"), io.BytesIO()
    caption = draw(references, runs, figure)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.locator_params("x", integer=True, min_n_ticks=1)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(file, format="png", dpi=110)
    return Picture(name, caption, file.getvalue())


def _curve(axes: Any, values: list[float], **style: Any) -> None:
    axes.plot(range(1, len(values) + 1), values, marker="." if len(values) < 15 else "", **style)


def _losses(references: Runs, runs: Runs, figure: Figure) -> str:
    axes = figure.subplots()
    _curve(axes, references[0].losses, label=ONE_DEVICE, color="0.75", linewidth=5)
    for run, dashes in zip(runs[::-1], ("-", "--", ":")):
        _curve(axes, run.losses, label=run.name, color=_COLOURS[run.name], linestyle=dashes)
    axes.set(xlabel="step", ylabel="loss")
    return "The loss of each run, trained by itself."


def _differences(references: Runs, runs: Runs, figure: Figure) -> str:
    axes = figure.subplots()
    plain, *exact = references
    for a, b in [*itertools.combinations([plain, *runs], 2), *((plain, each) for each in exact)]:
        first, second, values = b.name, a.name, [y - x for x, y in zip(a.losses, b.losses)]
        style: dict[str, Any] = {"color": "0.75", "linewidth": 4, "zorder": 1}
        if first in _COLOURS:
            dashes = {ONE_DEVICE: "-", "manual": "--"}.get(second, ":")
            style = {"color": _COLOURS[first], "linestyle": dashes, "linewidth": 1.2}
        _curve(axes, values, label=f"{first} \N{MINUS SIGN} {second}", **style)
    axes.set(xlabel="step", ylabel="loss difference")
    return (
        "The loss difference of each pair of runs. Rounding adds up from step to step, and the "
        "grey line shows how far it takes one device from itself."
    )


def _errors(references: Runs, runs: Runs, figure: Figure) -> str:
    gradients, weights, steps = figure.subplots(1, 3, sharey=True)
    for run in runs:
        marker, size = _MARKERS[run.name]
        style = {"color": _COLOURS[run.name], "marker": marker, "ms": size, "fillstyle": "none"}
        for axes, kind in (gradients, "gradient"), (weights, "weight"):
            ratios = [_shown(check.ratio) for check in run.checks(kind)]
            axes.plot(range(1, len(ratios) + 1), ratios, linestyle="", label=run.name, **style)
        _curve(steps, list(map(_shown, run.ratios[1:])), color=_COLOURS[run.name])
    for axes in gradients, weights, steps:
        axes.axhline(1, color="#c00000", label="tolerance")
    gradients.set(yscale="log", ylabel="error / tolerance", xlabel="gradient, in backward order")
    gradients.set_ylim(_SMALLEST / 2, max(3, gradients.get_ylim()[1]))
    weights.set(xlabel="weight")
    steps.set(xlabel="step (its worst tensor)")
    return (
        "Each tensor's error over its tolerance. Above the red line it is a difference. Each "
        "step is judged from the run's own weights, so nothing adds up here."
    )


def _shown(ratio: float) -> float:
    return min(max(ratio, _SMALLEST), _LARGEST)
