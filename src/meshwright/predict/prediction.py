"""The result of predicting one layout: its step time, peak memory, traffic and MFU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.ir.text import format_bytes
from meshwright.layout.mesh import format_sizes
from meshwright.predict.hardware import Hardware
from meshwright.predict.memory import Memory
from meshwright.predict.timeline import STAGES, Timeline
from meshwright.strategy import SEARCHED, Strategy

AS_FAST = 0.005
"""Steps that differ by less than this share count as equally long."""


@dataclass(frozen=True, eq=False)
class Prediction:
    """One step of one mesh and strategy, on some hardware.

    Attributes:
        timelines: One for the first rank of each pipeline stage, which has the largest shards.
        model_flops: The arithmetic of one step, as MFU (model FLOPs utilisation) counts it.
    """

    mesh: Mapping[str, int]
    strategy: Strategy
    hardware: Hardware
    devices: int
    timelines: tuple[Timeline, ...]
    model_flops: float

    @property
    def step_seconds(self) -> float:
        return max(timeline.seconds for timeline in self.timelines)

    @property
    def memory(self) -> Memory:
        """What the fullest device holds at its fullest moment."""
        return max((timeline.peak for timeline in self.timelines), key=sum)

    @property
    def peak_memory_bytes(self) -> int:
        return self.memory.total

    @property
    def host_memory_bytes(self) -> int:
        """The most that one GPU has offloaded to its host."""
        return max(timeline.on_host for timeline in self.timelines)

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.hardware.usable_bytes

    @property
    def mfu(self) -> float:
        is_wide = self.strategy.precision == "fp32"
        peak = self.hardware.fp32_tflops if is_wide else self.hardware.tflops
        return self.model_flops / (self.step_seconds * self.devices * peak * 1e12)

    @property
    def times(self) -> dict[str, float]:
        """What the step of the busiest rank consists of, in seconds."""
        timeline = max(self.timelines, key=lambda timeline: timeline.busy)
        waits = {f"waiting on {a}": s for a, s in sorted(timeline.waiting.items()) if a != STAGES}
        idle = self.step_seconds - timeline.busy - sum(waits.values())
        return {
            "computing": timeline.busy,
            **waits,
            **({"idle": idle} if self.timelines[1:] else {}),
        }

    @property
    def traffic(self) -> dict[str, int]:
        """By mesh axis, the most bytes that a rank sends in a step."""
        axes = sorted({axis for timeline in self.timelines for axis in timeline.sent})
        return {
            "pp" if axis == STAGES else axis: max(
                timeline.sent[axis] for timeline in self.timelines
            )
            for axis in axes
        }

    def shortfall(self) -> str:
        needed, usable = self.peak_memory_bytes, self.hardware.usable_bytes
        return (
            f"needs {format_bytes(needed)} on its fullest device, which is "
            f"{format_bytes(needed - usable)} more than the {format_bytes(usable)} "
            f"that tensors can use on {self.hardware.name}"
        )

    def flags(self) -> str:
        """The layout, as the command takes it."""
        return layout_flags(self.mesh, self.strategy)

    def to_dict(self) -> dict[str, Any]:
        return {
            "mesh": dict(self.mesh),
            **{key: getattr(self.strategy, key) for key in SEARCHED},
            "virtual_stages": self.strategy.stages_per_rank,
            "fits": self.fits,
            "peak_memory_bytes": self.peak_memory_bytes,
            "memory_bytes": self.memory._asdict(),
            "host_memory_bytes": self.host_memory_bytes,
            "step_seconds": self.step_seconds,
            "seconds": self.times,
            "traffic_bytes": self.traffic,
            "mfu": self.mfu,
        }


def layout_flags(mesh: Mapping[str, int], strategy: Strategy) -> str:
    implied = vars(Strategy()) | {"virtual_stages": 1}
    chosen = (key for key in SEARCHED if getattr(strategy, key) not in (implied[key], None))
    flags = (f"--{key.replace('_', '-')} {getattr(strategy, key)}" for key in chosen)
    return " ".join((f"--mesh {format_sizes(mesh)}", *flags))
