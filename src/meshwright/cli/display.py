"""A run's events as text: a progress bar on a terminal, and plain lines anywhere else."""

import statistics
import sys
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from meshwright.train.events import (
    Evaluated,
    Event,
    Finished,
    Resumed,
    Started,
    Stepped,
    Warned,
    Working,
)

_NOT_SAVED = "no weights were saved, as there was no --save-every"


class WarningLines:
    """Shows each warning once, however many ranks or steps repeat it."""

    def __init__(self) -> None:
        self._seen: set[Warned] = set()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Warned) and event not in self._seen:
            self._seen.add(event)
            print(f"warning: {event.message}", file=sys.stderr, flush=True)


class TrainingDisplay:
    """Call it with each event of a run of `steps` steps, and close it at the end."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._warn = WarningLines()
        self._seconds: deque[float] = deque(maxlen=20)
        self._first_loss: float | None = None
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._has_bar = sys.stdout.isatty() and self._console.is_interactive
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=4,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=steps)

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                weights = "fresh" if event.fresh else "pretrained"
                self._line(f"model {event.model}: {event.parameters:,} parameters, {weights}")
                self._line(f"data  {event.train_tokens:,} tokens to train on")
                self._line(f"mesh  {event.mesh} on {event.device}")
            case Working():
                self._progress(event.task)
            case Resumed():
                self._line(f"resumed after step {event.step}")
            case Stepped():
                self._seconds.append(event.seconds)
                left = statistics.median_low(self._seconds) * (self._steps - event.step)
                self._progress(
                    f"step {event.step}/{self._steps}  loss {event.loss:.4f}  "
                    f"{event.tokens_per_second:,.0f} tokens/s  "
                    f"{timedelta(seconds=round(left))} left"
                    + ("  (overflow, skipped)" if event.skipped else ""),
                    event.step,
                )
                if event.step == self._steps:
                    self.close()
            case Evaluated(step=0):
                self._first_loss = event.loss
                self._line(f"held-out loss before training: {event.loss:.4f}")
            case Evaluated():
                was = "" if self._first_loss is None else f" (was {self._first_loss:.4f})"
                self._line(f"held-out loss after step {event.step}: {event.loss:.4f}{was}")
            case Warned():
                self._warn(event)
            case Finished():
                weights = "checkpoints are beside them" if event.saved else _NOT_SAVED
                self._line(f"metrics are in {event.metrics}; {weights}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _progress(self, text: str, step: int | None = None) -> None:
        if self._has_bar:
            self._bar.update(self._task, description=text, completed=step)
            self._bar.start()
        else:
            self._line(text)

    def _line(self, text: str) -> None:
        print(text, flush=True)  # While the bar is up, rich puts this above it, verbatim.
