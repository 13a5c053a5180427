"""A run's events as text: a progress bar on a terminal, and plain lines anywhere else."""

import os
import signal
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from meshwright.job.launcher import RankInfo
from meshwright.train.config.run_config import RunConfig
from meshwright.train.events import (
    Evaluated,
    Event,
    Finished,
    LayoutChosen,
    NoEffect,
    Previewed,
    Resumed,
    Started,
    Stepped,
    Warned,
    Working,
)

_SHOWN = {"reward_margin": "margin {:.3f}", "reward_accuracy": "accuracy {:.0%}"}


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the answer. Native code, such as the solver, prints there too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def _unless_unread() -> Iterator[None]:
    """A terminal or a pipe that has closed must not end a run before it has saved."""
    try:
        yield
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            for descriptor in 1, 2:
                os.dup2(nowhere.fileno(), descriptor)


def is_main(place: RankInfo | None) -> bool:
    """Whether this process speaks for its job."""
    return place is None or place.rank == 0


def on_main(place: RankInfo | None, show: Callable[[Any], None]) -> Callable[[Any], None]:
    """`show` on the process that speaks for its job, and silence on the others."""
    return show if is_main(place) else lambda event: None


def _shown(metrics: dict[str, float]) -> list[str]:
    return [form.format(metrics[name]) for name, form in _SHOWN.items() if name in metrics]


class WarningLines:
    """Shows each warning once, however many ranks or steps repeat it."""

    def __init__(self) -> None:
        self._seen: set[Warned] = set()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Warned) and event not in self._seen:
            self._seen.add(event)
            print(f"warning: {event.message}", file=sys.stderr, flush=True)
        if isinstance(event, LayoutChosen):
            print(f"chose {event.flags}", file=sys.stderr, flush=True)
        if isinstance(event, NoEffect):
            for reason in dict.fromkeys(event.reasons.values()):
                keys = ", ".join(key for key, own in event.reasons.items() if own == reason)
                print(f"no effect here: {keys} ({reason})", file=sys.stderr, flush=True)


class TrainingDisplay:
    """Call it with each event of a run, and close it at the end."""

    def __init__(self, config: RunConfig) -> None:
        self._config, self._steps = config, config.training.steps
        self._warn, self.has_finished = WarningLines(), False
        self._seconds: deque[float] = deque(maxlen=20)
        self._losses: list[float] = []
        self.evaluations: list[Evaluated] = []
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._has_bar = (
            config.logging.progress_bar and sys.stdout.isatty() and self._console.is_interactive
        )
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=4,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=config.training.steps)

    def __call__(self, event: Event) -> None:
        with _unless_unread():
            self._show(event)

    def _show(self, event: Event) -> None:
        match event:
            case Started():
                self._steps = event.steps
                self._bar.update(self._task, total=event.steps)
                self._line(f"model {event.model}: {event.parameters:,} parameters, {event.weights}")
                if event.data:
                    self._line("data  " + event.data.replace("\n", "\n      "))
                self._line(f"mesh  {event.mesh} on {event.device}")
            case Working():
                self._progress(event.activity)
            case Resumed():
                verb = "resumed" if self._config.training.do_train else "the weights are those"
                self._line(f"{verb} after step {event.step}, from {event.checkpoint}")
            case Stepped():
                self._stepped(event)
            case Evaluated():
                self._evaluated(event)
            case Previewed():
                self._line(f"preview after step {event.step}: {event.picture}")
            case LayoutChosen():
                self._line(f"chose {event.flags}")
            case Warned() | NoEffect():
                self._warn(event)
            case Finished():
                self.close()
                self._finished(event)

    def _finished(self, event: Finished) -> None:
        self.has_finished, folder = True, event.metrics.parent
        weights = f"checkpoint-{event.saved} is beside them" if event.saved else "no weights are"
        self._line(f"metrics and their plot are in {folder}; {weights}")
        if event.stopped_by:
            cause = signal.Signals(event.stopped_by).name
            advice = f"; go on with `meshwright train {folder}`" if event.saved else ""
            self._line(f"stopped by {cause}{advice}")

    def _stepped(self, event: Stepped) -> None:
        self._seconds.append(event.seconds)
        self._losses.append(event.loss)
        is_due = event.step % self._config.logging.log_every == 0 or event.step == self._steps
        if is_due or self._has_bar:
            left = statistics.median_low(self._seconds) * (self._steps - event.step)
            self._progress(
                f"step {event.step}/{self._steps}  loss {statistics.fmean(self._losses):.4f}  "
                + "".join(f"{text}  " for text in _shown(event.metrics))
                + f"{event.tokens_per_second:,.0f} tokens/s  "
                + ("" if event.mfu is None else f"MFU {event.mfu:.0%}  ")
                + f"{event.peak_memory_bytes / 2**30:.1f} GiB  "
                f"{timedelta(seconds=round(left))} left"
                + ("  (overflow, skipped)" if event.skipped else ""),
                event.step,
            )
        if is_due:
            self._losses.clear()
        if event.step == self._steps:
            self.close()
            self._has_bar = False

    def _evaluated(self, event: Evaluated) -> None:
        name = "held-out" if event.part == "validation" else event.part
        when = f" after step {event.step}" if event.step else " before training"
        before = [each.loss for each in self.evaluations if not each.step]
        was = f", was {before[-1]:.4f}" if before and name != "test" else ""
        perplexity = "" if event.perplexity is None else f"perplexity {event.perplexity:.5g}, "
        self._line(
            f"{name} loss{when if self._config.training.do_train else ''}: {event.loss:.4f} "
            f"({', '.join([*_shown(event.metrics), ''])}{perplexity}{event.tokens:,} tokens{was})"
        )
        self.evaluations.append(event)

    def close(self) -> None:
        if self._bar.live.is_started:
            with _unless_unread():
                self._bar.stop()

    def _progress(self, text: str, step: int | None = None) -> None:
        if self._has_bar:
            self._bar.update(self._task, description=text, completed=step)
            self._bar.start()
        else:
            self._line(text)

    def _line(self, text: str) -> None:
        print(text, flush=True)  # While the bar is up, rich puts this above it, verbatim.
