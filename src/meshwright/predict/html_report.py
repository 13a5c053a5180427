"""Draws `plan.html`: the table of layouts, the pipeline's timeline and the memory curve."""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from meshwright.pages import Wrong, document, figure, table, tag
from meshwright.predict import text
from meshwright.predict.memory import Memory
from meshwright.predict.prediction import Prediction
from meshwright.predict.timeline import Span

_PHASES = {
    "forward": "#0072b2",
    "backward": "#009e73",
    "weight gradient": "#e69f00",
    "update": "#cc79a7",
}
_KINDS = ("#0072b2", "#cc79a7", "#e69f00", "#009e73")
_LABELLED_SHARE = 0.018
"""A bar that is shorter than this share of the step has no room for its micro-batch's number."""


def page(
    predictions: Sequence[Prediction], length: text.Length, setting: Sequence[str], plan: str
) -> str:
    return document(_body(predictions, length, setting, plan))


def _body(
    predictions: Sequence[Prediction], length: text.Length, setting: Sequence[str], plan: str
) -> Iterator[str]:
    best = predictions[0]
    step, where = text.format_seconds(best.step_seconds), f"{best.devices:,} x {best.hardware.name}"
    verdict = (
        f"It fits {where}, and a step takes {step}" if best.fits else f"It does not fit {where}"
    )
    yield tag("title", f"meshwright plan: {setting[0]}")
    yield tag("h1", verdict, "good" if best.fits else "bad")
    yield f"<ul>{''.join(tag('li', line) for line in setting)}</ul>"
    yield tag("pre", best.flags())
    yield tag("p", "These figures are predicted from the Programs. Nothing was run.", "hint")
    header, rows = text.table(predictions, length)
    yield table(header, ([_cell(row, cell) for cell in row] for row in rows))
    yield from (tag("p", line) for line in text.verdicts(predictions))
    yield tag("h2", "Timeline")
    yield figure(
        _png(_timeline(best)),
        "The first rank of each pipeline stage. Numbers are micro-batches, and white is waiting "
        "for another stage or for the gradients.",
    )
    yield tag("h2", "Memory")
    yield figure(_png(_memory(best)), "The tensors on the fullest device, through one step.")
    yield tag("h2", "The plan")
    yield tag("pre", plan)


def _cell(row: list[str], cell: str) -> str:
    return Wrong(cell) if (row[0], cell) == ("fits", "no") else cell.replace("  ", "\N{EM SPACE}")


def _png(drawing: Figure) -> bytes:
    file = io.BytesIO()
    drawing.savefig(file, format="png", dpi=110)
    return file.getvalue()


def _phase(span: Span) -> str:
    return next((phase for phase in _PHASES if span.block.startswith(phase)), "")


def _timeline(prediction: Prediction) -> Figure:
    timelines, total = prediction.timelines, prediction.step_seconds
    drawing = Figure(figsize=(9.5, 1.3 + 0.32 * len(timelines)), layout="constrained")
    axes, seen = drawing.subplots(), set()
    for row, timeline in enumerate(timelines):
        bars: list[tuple[float, float, str, int | None]] = []
        for (phase, micro), group in groupby(
            timeline.spans, lambda span: (_phase(span), span.micro)
        ):
            for span in group if phase else ():
                start = span.start
                if bars and bars[-1][1:] == (start, phase, micro):
                    start = bars.pop()[0]
                bars.append((start, span.end, phase, micro))
        axes.broken_barh(
            [(start, end - start) for start, end, *_ in bars],
            (row - 0.4, 0.8),
            facecolors=[_PHASES[phase] for *_, phase, _ in bars],
            edgecolor="white",
            linewidth=0.5 if len(bars) < 200 else 0,
        )
        for start, end, phase, micro in bars:
            seen.add(phase)
            if micro is not None and end - start > _LABELLED_SHARE * total:
                style = {"ha": "center", "va": "center", "color": "white", "fontsize": 8}
                axes.text((start + end) / 2, row, str(micro + 1), **style)  # type: ignore[arg-type]
    axes.set_yticks(range(len(timelines)), [f"rank {timeline.rank}" for timeline in timelines])
    axes.set(xlim=(0, total), ylim=(len(timelines) - 0.5, -0.5), xlabel="seconds")
    handles = [Patch(color=colour, label=p) for p, colour in _PHASES.items() if p in seen]
    drawing.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False)
    return drawing


def _memory(prediction: Prediction) -> Figure:
    timeline = max(prediction.timelines, key=lambda timeline: timeline.peak.total)
    usable, peak = prediction.hardware.usable_bytes, timeline.peak.total
    unit, size = ("GiB", 2**30) if peak >= 2**30 else ("MiB", 2**20)
    points = [
        point
        for span in timeline.spans
        for point in (((span.start + span.end) / 2, *span.fullest), (span.end, *span.memory))
    ]
    times, *kinds = np.array([(0, *timeline.spans[0].memory[:2], 0, 0), *points]).T
    drawing = Figure(figsize=(9.5, 3.6), layout="constrained")
    axes = drawing.subplots()
    axes.stackplot(times, np.array(kinds) / size, labels=Memory._fields, colors=_KINDS, alpha=0.85)
    axes.axhline(peak / size, color="black", linestyle=":", linewidth=1, label="peak")
    if usable < 3 * peak:
        axes.axhline(usable / size, color="#c00000", label="usable")
    axes.set(
        xlim=(0, prediction.step_seconds), xlabel="seconds", ylabel=f"{unit}, rank {timeline.rank}"
    )
    drawing.legend(loc="outside upper center", ncols=6, frameon=False)
    return drawing
