"""Formats predictions as a table of text, and says why each of the other layouts lost."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshwright.ir.text import format_bytes, format_table
from meshwright.layout.mesh import format_sizes
from meshwright.predict.memory import Memory
from meshwright.predict.prediction import AS_FAST, Prediction


class Length(NamedTuple):
    """How long a run is."""

    steps: int
    step_tokens: float
    share: float = 1.0
    """The size of the mean step over that of the predicted one, which is the run's largest."""

    def tokens_per_second(self, prediction: Prediction) -> float:
        return self.step_tokens / (self.share * prediction.step_seconds)

    def seconds(self, prediction: Prediction) -> float:
        return self.steps * self.share * prediction.step_seconds


def format_seconds(seconds: float) -> str:
    for unit, size, least in ("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1):
        if seconds >= size * least:
            return f"{seconds / size:,.{2 if unit == 's' else 1}f} {unit}"
    return f"{seconds * 1000:.{int(seconds < 0.1)}f} ms"


def table(
    predictions: Sequence[Prediction], length: Length | None = None
) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, with a column for each layout."""
    rows: list[list[str]] = []

    def add(label: str, cell: Callable[[Prediction], object]) -> None:
        rows.append([label, *(str(cell(prediction)) for prediction in predictions)])

    def add_parts(parts: Callable[[Prediction], dict], label: str, show: Callable) -> None:
        for key in dict.fromkeys(key for prediction in predictions for key in parts(prediction)):
            rows.append([label.format(key)])
            rows[-1] += [show(parts(p)[key]) if key in parts(p) else "" for p in predictions]

    add("mesh", lambda p: format_sizes(p.mesh))
    add("ZeRO stage", lambda p: p.strategy.sharding_stage)
    add("micro-batches", lambda p: p.strategy.micro_batches)
    if any(prediction.timelines[1:] for prediction in predictions):
        add("schedule", _schedule)
    add("recompute", lambda p: p.strategy.recompute)
    add("step", lambda p: format_seconds(p.step_seconds))
    add_parts(lambda p: p.times, "  {}", format_seconds)
    add("MFU", lambda p: f"{p.mfu:.0%}")
    if length is not None:
        add("tokens/s a device", lambda p: f"{length.tokens_per_second(p) / p.devices:,.0f}")
        add(f"{length.steps:,} steps", lambda p: format_seconds(length.seconds(p)))
    add("peak memory", lambda p: format_bytes(p.peak_memory_bytes))
    add_parts(lambda p: dict(zip(Memory._fields, p.memory)), "  {}", format_bytes)
    add("fits", lambda p: "yes" if p.fits else "no")
    if any(prediction.host_memory_bytes for prediction in predictions):
        add("offloaded by a device", lambda p: format_bytes(p.host_memory_bytes))
    add_parts(lambda p: p.traffic, "sent on {}", format_bytes)
    numbers = (f"layout {number}" for number in range(2, len(predictions) + 1))
    return ["", "chosen" if predictions[1:] else "predicted", *numbers], rows


def _schedule(prediction: Prediction) -> str:
    strategy = prediction.strategy
    stages = f" x {strategy.stages_per_rank}" * (strategy.stages_per_rank > 1)
    return f"{strategy.schedule}{stages}" if prediction.timelines[1:] else ""


def why_it_lost(loser: Prediction, winner: Prediction) -> str:
    if not loser.fits:
        return f"It {loser.shortfall()}."
    slower = loser.step_seconds / winner.step_seconds - 1
    if slower <= AS_FAST:
        larger = loser.peak_memory_bytes - winner.peak_memory_bytes
        cause = f"takes {format_bytes(larger)} more memory" if larger > 0 else "no simpler"
        return f"It is as fast, and {cause}."
    more = {part: seconds - winner.times.get(part, 0) for part, seconds in loser.times.items()}
    part = max(more, key=more.__getitem__)
    cause = part.replace("idle", "idle in the pipeline")
    if part == "computing" and loser.strategy.recompute not in ("none", winner.strategy.recompute):
        cause = "computing, recomputation included"
    return f"It is {slower:.0%} slower: it spends {format_seconds(more[part])} more {cause}."


def verdicts(predictions: Sequence[Prediction]) -> list[str]:
    best, *others = predictions
    lines = [f"Layout {n}: {why_it_lost(other, best)}" for n, other in enumerate(others, start=2)]
    return lines if best.fits else [f"This layout does not fit. It {best.shortfall()}."]


def comparison(predictions: Sequence[Prediction], length: Length | None = None) -> str:
    return "\n\n".join(
        filter(None, (format_table(*table(predictions, length)), "\n".join(verdicts(predictions))))
    )
