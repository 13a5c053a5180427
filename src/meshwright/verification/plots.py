"""A report's plots, as PNG."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from matplotlib.figure import Figure

from meshwright.verification.findings import ONE_DEVICE

if TYPE_CHECKING:
    from meshwright.verification.report import Report

_COLOURS = {"manual": "#009e73", "dynamic": "#d55e00", "static": "#0072b2", ONE_DEVICE: "black"}
_MARKERS = {"manual": ("s", 7), "dynamic": ("^", 6), "static": (".", 4)}
_SMALLEST, _LARGEST = 1e-3, 1e9


class Picture(NamedTuple):
    name: str
    caption: str
    png: bytes


def plots(report: "Report") -> list[Picture]:
    return [
        _picture(report, "loss", _losses, "The loss of each run, trained by itself."),
        _picture(
            report,
            "loss-differences",
            _differences,
            "The loss difference of each pair of runs. Rounding adds up from step to step, and the "
            "grey line shows how far it takes one device from itself.",
        ),
        _picture(
            report,
            "errors",
            _errors,
            "Each tensor's error over its tolerance. Above the red line it is a difference. Each "
            "step is judged from the run's own weights, so nothing adds up here.",
        ),
    ]


def _picture(
    report: "Report", name: str, draw: Callable[["Report", Figure], None], caption: str
) -> Picture:
    figure, file = Figure(figsize=(9, 3.6), layout="constrained"), io.BytesIO()
    draw(report, figure)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.locator_params("x", integer=True, min_n_ticks=1)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(file, format="png", dpi=110)
    return Picture(name, caption, file.getvalue())


def _curve(axes: Any, values: list[float], **style: Any) -> None:
    axes.plot(range(1, len(values) + 1), values, marker="." if len(values) < 15 else "", **style)


def _losses(report: "Report", figure: Figure) -> None:
    axes = figure.subplots()
    _curve(axes, report.references[0].losses, label=ONE_DEVICE, color="0.75", linewidth=5)
    for run, dashes in zip(report.runs[::-1], ("-", "--", ":")):
        _curve(axes, run.losses, label=run.name, color=_COLOURS[run.name], linestyle=dashes)
    axes.set(xlabel="step", ylabel="loss")


def _differences(report: "Report", figure: Figure) -> None:
    axes = figure.subplots()
    for first, second, values in report.loss_differences():
        style: dict[str, Any] = {"color": "0.75", "linewidth": 4, "zorder": 1}
        if first in _COLOURS:
            dashes = {ONE_DEVICE: "-", "manual": "--"}.get(second, ":")
            style = {"color": _COLOURS[first], "linestyle": dashes, "linewidth": 1.2}
        _curve(axes, values, label=f"{first} \N{MINUS SIGN} {second}", **style)
    axes.set(xlabel="step", ylabel="loss difference")


def _errors(report: "Report", figure: Figure) -> None:
    gradients, weights, steps = figure.subplots(1, 3, sharey=True)
    for run in report.runs:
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


def _shown(ratio: float) -> float:
    return min(max(ratio, _SMALLEST), _LARGEST)
