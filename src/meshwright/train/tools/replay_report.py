"""What a replay has found, as text and as JSON. This module does not load torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from pydantic_core import to_json

VERSION = 1
_SHOWN_ROWS, _SHOWN_TENSORS = 16, 8


@dataclass(frozen=True)
class Row:
    row: int
    loss: float
    content: str


@dataclass(frozen=True)
class Replay:
    """The steps after `from_step`, up to `step`. The figures are those of that last one.

    Attributes:
        compared_to: The last step that has a record. One that diverged has none.
        first_difference: A step, and the first thing in it that is not as recorded.
        other_conditions: What decides the bits, and is not here as it was in the run.
        gradient_norms: Of each tensor, before clipping.
    """

    from_step: int
    step: int
    compared_to: int
    first_difference: tuple[int, str] | None
    other_conditions: str
    loss: float
    grad_norm: float
    checksum: str
    rows: Sequence[Row]
    gradient_norms: Mapping[str, float]

    def _verdict(self) -> str:
        if self.first_difference is None:
            if self.compared_to == self.from_step:
                return "no step was compared, since the run has no record of this one"
            return f"the checksums agree, from step {self.from_step + 1} to step {self.compared_to}"
        step, what = self.first_difference
        if what == "checkpoint":
            return f"the checksums DO NOT AGREE: checkpoint-{step} is not what the run had then."
        fact = f"the checksums DO NOT AGREE: the first step that differs is {step}, in its {what}."
        if self.other_conditions:
            return f"{fact} That is to be expected, since {self.other_conditions}."
        return (
            f"{fact} All that decides the bits is alike, so suspect the hardware. If a second "
            f"replay gives the checksum {self.checksum} too, the fault was in the run."
        )

    def __str__(self) -> str:
        rows = sorted(self.rows, key=lambda row: _worst_first(row.loss))[:_SHOWN_ROWS]
        norms = sorted(self.gradient_norms.items(), key=lambda item: _worst_first(item[1]))
        lines = [
            f"step {self.step}: loss {self.loss:.6g}, gradient norm {self.grad_norm:.6g}, "
            f"checksum {self.checksum}",
            "",
            f"{len(rows)} of its {len(self.rows)} rows, by the loss of each alone:"
            if rows
            else "its rows cannot be evaluated one by one.",
            *(f"  row {row.row:<5} {row.loss:<10.5g} {row.content}" for row in rows),
            "",
            "the tensors with the largest gradients, by their norms before clipping:",
            *(f"  {norm:<10.4g} {name}" for name, norm in norms[:_SHOWN_TENSORS]),
        ]
        return "\n".join([*lines, "", self._verdict()])

    def to_json(self) -> str:
        is_known = self.first_difference is not None or self.compared_to > self.from_step
        agrees = self.first_difference is None if is_known else None
        content = {"version": VERSION, "agrees": agrees, **asdict(self)}
        return to_json(content, indent=2, inf_nan_mode="null").decode()


def _worst_first(number: float) -> float:
    return -math.inf if math.isnan(number) else -number
