"""What a benchmark has measured, as a table and as JSON. This module does not load torch."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from meshwright.layout.mesh import format_sizes

FORMAT, VERSION = "meshwright-benchmark", 1
OURS, STOCK, SILENT = ("static", "bitwise", "dynamic"), ("compiled", "eager"), "silent"
MARKS = "marks"
CONTENDERS = (*OURS, MARKS, *STOCK, SILENT)

_LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2, "fp16": 2e-2, "fp8": 5e-2}


@dataclass(frozen=True)
class BenchProgress:
    """A contender is being built and warmed up, or with no name the timing has begun."""

    lane: str
    contender: str = ""


@dataclass
class Timing:
    """One contender in one lane. Memory is that of the fullest rank, and traffic the busiest's."""

    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_memory_bytes: int | None = None
    added_memory_bytes: int | None = None
    collectives: int = 0
    collective_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The distance between the quartiles, over the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / self.median


@dataclass(frozen=True)
class Lane:
    """One layout, or one variant of a workload.

    Attributes:
        ideal_seconds: A step's model FLOPs at the devices' peak.
        baseline: The lane with whose times these are compared.
        logits_bytes: A rank's share of the logits, with which a step's memory is compared.
    """

    name: str
    mesh: Mapping[str, int]
    tokens: int
    ideal_seconds: float | None
    timings: Mapping[str, Timing]
    baseline: str | None = None
    logits_bytes: int | None = None

    @property
    def peer(self) -> str | None:
        """The faster form of stock PyTorch."""
        found = (name for name in STOCK if name in self.timings)
        return min(found, key=lambda name: self.timings[name].median, default=None)

    def loss_gap(self) -> float:
        """The most that two contenders' losses differ at a step, over the first loss."""
        curves = [timing.losses for name, timing in self.timings.items() if name != SILENT]
        gaps = (abs(a - b) for curve in curves for a, b in zip(curve, curves[0]))
        return max((gap / abs(curves[0][0]) if gap == gap else 1.0 for gap in gaps), default=0.0)

    def figures(self, name: str) -> dict[str, Any]:
        timing, peer, silent = self.timings[name], self.peer, self.timings.get(SILENT)
        ranks = math.prod(self.mesh.values())
        return {
            "step_seconds": timing.median,
            "spread": timing.spread,
            "tokens_per_second": self.tokens / timing.median,
            "tokens_per_second_per_device": self.tokens / timing.median / ranks,
            "mfu": self.ideal_seconds and self.ideal_seconds / timing.median,
            "speed_over_peer": peer and self.timings[peer].median / timing.median,
            "share_of_silent_speed": silent and silent.median / timing.median,
            **vars(timing),
        }


_COLUMNS = {
    "step": lambda f: f"{f['step_seconds'] * 1000:,.0f} ms",
    "spread": lambda f: f"{f['spread']:.0%}",
    "tokens/s": lambda f: f"{f['tokens_per_second']:,.0f}",
    "a device": lambda f: f"{f['tokens_per_second_per_device']:,.0f}",
    "MFU": lambda f: f["mfu"] and f"{f['mfu']:.0%}",
    "of peer": lambda f: f["speed_over_peer"] and f"{f['speed_over_peer']:.2f}",
    "of silent": lambda f: f["share_of_silent_speed"] and f"{f['share_of_silent_speed']:.0%}",
    "memory": lambda f: f["peak_memory_bytes"] and f"{f['peak_memory_bytes'] / 2**20:,.0f} MiB",
    "collectives": lambda f: f"{f['collectives']}",
    "sent": lambda f: f"{f['collective_bytes'] / 2**20:,.0f} MiB",
}


@dataclass(frozen=True)
class Results:
    model: str
    parameters: int | None
    precision: str
    hardware: str
    lanes: Sequence[Lane]
    notes: Sequence[str]

    @property
    def same_loss(self) -> bool:
        return all(lane.loss_gap() <= _LOSS_TOLERANCE[self.precision] for lane in self.lanes)

    def figures(self, lane: Lane, name: str) -> dict[str, Any]:
        found, timing = lane.figures(name), lane.timings[name]
        for other in (other for other in self.lanes if other.name == lane.baseline):
            found["time_over_baseline"] = timing.median / other.timings[name].median
        if lane.logits_bytes and timing.added_memory_bytes:
            found["added_memory_over_logits"] = timing.added_memory_bytes / lane.logits_bytes
        return found

    def _savings(self) -> Iterator[str]:
        for lane in self.lanes:
            for key, what in (
                ("time_over_baseline", f'the time over that of "{lane.baseline}"'),
                (
                    "added_memory_over_logits",
                    "the memory that a step adds, over that of the logits,",
                ),
            ):
                found = ((name, self.figures(lane, name).get(key)) for name in lane.timings)
                if ratios := ", ".join(f"{name} {ratio:.2f}" for name, ratio in found if ratio):
                    yield f"{lane.name}: {what} is {ratios}"

    def __str__(self) -> str:
        rows = [["lane", "", *_COLUMNS]]
        for lane in self.lanes:
            title = format_sizes(lane.mesh) if lane.name == "as given" else lane.name
            for number, name in enumerate(lane.timings):
                figures = (show(lane.figures(name)) or "" for show in _COLUMNS.values())
                label = f"stock, {name}" if name in STOCK else name
                rows.append(["" if number else title, label, *figures])
        widths = [max(map(len, column)) for column in zip(*rows)]
        size = f" {self.parameters:,} parameters," if self.parameters else ""
        lines = [f"{self.model},{size} {self.precision}", self.hardware, ""]
        for row in rows:
            cells = [*map(str.ljust, row[:2], widths), *map(str.rjust, row[2:], widths[2:])]
            lines.append("  ".join(cells).rstrip())
        gap = max(lane.loss_gap() for lane in self.lanes)
        verdict = "agree" if self.same_loss else "DO NOT AGREE: run `meshwright verify`. They do"
        notes = [*self._savings(), *(f"note: {note}" for note in self.notes)]
        return "\n".join([*lines, "", *notes, f"the losses {verdict} to within {gap:.1e}"])

    def to_json(self) -> str:
        lanes = {
            lane.name: {
                "mesh": dict(lane.mesh),
                "peer": lane.peer,
                "loss_gap": lane.loss_gap(),
                "contenders": {name: self.figures(lane, name) for name in lane.timings},
            }
            for lane in self.lanes
        }
        content = {"format": FORMAT, "version": VERSION, "same_loss": self.same_loss}
        content |= {**vars(self), "lanes": lanes}
        return to_json(content, indent=2, inf_nan_mode="null").decode()
