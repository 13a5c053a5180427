"""What a verification finds, as plain values. This module does not load torch."""

import math
from dataclasses import dataclass, field

ONE_DEVICE = "one device"
RUNS = ("manual", "dynamic", "static")

_TITLES = {
    "loss": "the loss",
    "gradient norm": "the gradient norm",
    "overflow": "skipping the update for an overflow",
    "metric": "the metric {}",
    "buffer": "the buffer {}",
    "weight": "the weight {}",
    "starting weight": "the starting weight {}",
    "copy in use": "the copy in use of {}",
}


@dataclass(frozen=True)
class Check:
    """One tensor at one step. `error` and `tolerance` are 2-norms, relative to the reference's."""

    kind: str
    tensor: str
    step: int
    error: float
    tolerance: float
    passed: bool

    @property
    def ratio(self) -> float:
        """The share of its tolerance that the error takes."""
        return self.error / self.tolerance if self.tolerance else math.inf if self.error else 0.0


@dataclass(frozen=True)
class Difference:
    """The first tensor of a run that is not the reference's.

    Attributes:
        run: "manual", "dynamic" or "static".
        step: From 1. Step 0 is the starting weights.
        kind: "starting weight", a module's "input" or "output", "metric", "loss", "gradient",
            "gradient norm", "overflow", "weight", "copy in use" or "buffer".
        ranks: Those that hold wrong numbers.
        pattern: How it relates to the reference, or empty.
    """

    run: str
    step: int
    kind: str
    tensor: str
    module: str
    layout: str
    ranks: tuple[int, ...]
    error: float
    tolerance: float
    pattern: str

    @property
    def headline(self) -> str:
        when = f"at step {self.step}" if self.step else "at the start"
        title = _TITLES.get(self.kind, f"the {self.kind} of {{}}").format(self.tensor)
        return f"{self.run} first differs from one device {when}, in {title}"

    def details(self) -> list[tuple[str, str]]:
        rows = [
            ("module", self.module),
            ("layout", self.layout),
            ("ranks", ", ".join(map(str, self.ranks))),
            ("error", f"{self.error:.2e} of its norm, and {self.tolerance:.2e} is tolerated"),
            ("pattern", self.pattern),
        ]
        return [(label, text) for label, text in rows if text]

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"  {key:8}{text}" for key, text in self.details())])


@dataclass
class RunRecord:
    """One run. A run on one device has only its curves.

    Attributes:
        worst: For each kind and tensor, its step that came closest to the tolerance or broke it.
        ratios: For each step from 0, the largest `Check.ratio`.
        skipped: The steps that overflowed in fp16.
        moved: The parameters whose gradient was not zero at some step.
    """

    name: str
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    worst: dict[tuple[str, str], Check] = field(default_factory=dict)
    ratios: list[float] = field(default_factory=list)
    skipped: int = 0
    moved: set[str] = field(default_factory=set)
    first_difference: Difference | None = None

    def add(self, check: Check) -> None:
        known = self.worst.setdefault((check.kind, check.tensor), check)
        if known.passed and (not check.passed or check.ratio > known.ratio):
            self.worst[check.kind, check.tensor] = check
        self.ratios += [0.0] * (check.step + 1 - len(self.ratios))
        self.ratios[check.step] = max(self.ratios[check.step], check.ratio)

    def checks(self, kind: str) -> list[Check]:
        return [check for check in self.worst.values() if check.kind == kind]
