"""What a run tells its user while it goes. The command turns these values into text."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.errors import MeshwrightWarning


@dataclass(frozen=True)
class Started:
    model: str
    parameters: int
    fresh: bool
    mesh: str
    device: str
    train_tokens: int


@dataclass(frozen=True)
class Working:
    """A wait with no steps in it has begun."""

    task: str


@dataclass(frozen=True)
class Resumed:
    step: int


@dataclass(frozen=True)
class Stepped:
    """One optimizer step. These fields are one line of metrics.jsonl."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    seconds: float
    tokens_per_second: float
    skipped: bool = False


@dataclass(frozen=True)
class Evaluated:
    """The held-out loss after `step` steps."""

    step: int
    loss: float


@dataclass(frozen=True)
class Warned:
    message: str


@dataclass(frozen=True)
class Finished:
    metrics: Path
    saved: bool


Event = Started | Working | Resumed | Stepped | Evaluated | Warned | Finished
Report = Callable[[Event], None]


@contextmanager
def reporting_warnings(report: Report) -> Iterator[None]:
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
