"""What a run tells its user while it goes. The command turns these values into text."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshwright.errors import MeshwrightWarning


@dataclass(frozen=True)
class NoEffect:
    """The keys that were given and do nothing, each with the reason."""

    reasons: dict[str, str]


@dataclass(frozen=True)
class LayoutChosen:
    """The layout that `--mesh auto` has found, as flags."""

    flags: str


@dataclass(frozen=True)
class Started:
    model: str
    parameters: int
    weights: str
    mesh: str
    device: str
    data: str
    steps: int


@dataclass(frozen=True)
class Working:
    """The run has begun something slow that is not a step, such as compiling or saving."""

    activity: str


@dataclass(frozen=True)
class Resumed:
    step: int
    checkpoint: Path


@dataclass(frozen=True)
class Stepped:
    """One optimizer step. With the task's own `metrics`, this is a line of metrics.jsonl.

    A bitwise run has `checksums`, of its weights and of its gradients.
    """

    step: int
    loss: float
    grad_norm: float
    lr: float
    seconds: float
    tokens_per_second: float
    skipped: bool = False
    mfu: float | None = None
    peak_memory_bytes: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluated:
    """The held-out loss after `step` steps. Only a language model's has a perplexity."""

    step: int
    loss: float
    part: str
    tokens: int
    perplexity: float | None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Previewed:
    step: int
    picture: Path


@dataclass(frozen=True)
class Warned:
    message: str


@dataclass(frozen=True)
class Finished:
    """`saved` is the step of the newest checkpoint. `stopped_by` is a signal's number, or 0."""

    metrics: Path
    saved: int | None
    stopped_by: int


_BeforeTheSteps = NoEffect | LayoutChosen | Started | Resumed
Event = _BeforeTheSteps | Working | Stepped | Evaluated | Previewed | Warned | Finished
Reporter = Callable[[Event], None]


def as_record(event: Stepped | Evaluated) -> dict[str, Any]:
    """The event's fields, with its metrics among them."""
    values = dict(vars(event))
    metrics, checksums = values.pop("metrics"), values.pop("checksums", {})
    return values | metrics | checksums


@contextmanager
def reporting_warnings(report: Reporter) -> Iterator[None]:
    """Turn each `MeshwrightWarning` into an event. Other warnings are shown as usual."""
    with warnings.catch_warnings():
        show_as_usual = warnings.showwarning

        def show(
            message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
        ) -> None:
            if issubclass(category, MeshwrightWarning):
                report(Warned(str(message)))
            else:
                show_as_usual(message, category, *args, **kwargs)

        warnings.showwarning = show
        yield
