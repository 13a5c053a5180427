"""The outcome of a verification, as a value, as text and as JSON. This does not load torch."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from meshwright.files import explaining_write_errors
from meshwright.layout.mesh import format_sizes
from meshwright.pages import Wrong, document, figure, table, tag
from meshwright.strategy import Strategy, changed_fields
from meshwright.verification.findings import ONE_DEVICE, Difference, RunRecord

FORMAT, VERSION = "meshwright-verification", 1
PAGE, JSON = "report.html", "report.json"

_KINDS = ("loss", "gradient", "gradient norm", "weight")


@dataclass(frozen=True)
class Report:
    """It prints as a verdict with a table.

    Attributes:
        references: The runs on one device: at the run's precision, and at the highest.
        notes: What was shrunk, simulated or left out.
    """

    mesh: Mapping[str, int]
    strategy: Strategy
    references: Sequence[RunRecord]
    runs: Sequence[RunRecord]
    plan: str
    notes: tuple[str, ...] = ()
    model: str = ""

    @property
    def same(self) -> bool:
        return self.first_difference is None

    @property
    def first_difference(self) -> Difference | None:
        found = (run.first_difference for run in self.runs if run.first_difference)
        return min(found, key=lambda difference: difference.step, default=None)

    @property
    def steps(self) -> int:
        return len(self.references[0].losses)

    def __bool__(self) -> bool:
        """So that `assert report` cannot pass by mistake."""
        return self.same

    def __repr__(self) -> str:
        return str(self)

    def noting(self, *notes: str) -> "Report":
        return dataclasses.replace(self, notes=(*notes, *self.notes))

    def setting(self) -> str:
        changed = [
            f"{name}={value}"
            for name, value in changed_fields(self.strategy).items()
            if name != "precision" and value != math.inf
        ]
        steps = f"{self.steps} step{'s' * (self.steps != 1)}"
        subject = f"{self.model} on " if self.model else ""
        words = [subject + format_sizes(self.mesh), self.strategy.precision, steps, *changed]
        return ", ".join(words)

    def verdict(self) -> str:
        names = [run.name for run in self.runs if self.same or run.first_difference]
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        verb = "are" if len(names) > 1 else "is"
        if self.same:
            return f"SAME: {listed} {verb} the one-device run, to within rounding"
        return f"DIFFERENT: {listed} {verb} not the one-device run"

    def table(self) -> tuple[list[str], list[list[str]]]:
        """For each run and kind, the tensor that came closest to its tolerance, or broke it."""
        rows = []
        for run in self.runs:
            cells = []
            for kind in _KINDS:
                worst = max(run.checks(kind), key=lambda c: (not c.passed, c.ratio), default=None)
                cells.append(f"{worst.error:.1e} / {worst.tolerance:.1e}" if worst else "")
            rows.append([run.name, *cells, "different" if run.first_difference else "same"])
        return ["run", "loss", "gradients", "gradient norm", "weights", ""], rows

    def __str__(self) -> str:
        header, rows = self.table()
        widths = [max(map(len, column)) for column in zip(header, *rows)]
        lines = [
            self.setting(),
            "",
            "the error / the tolerance, relative, where they came closest:",
        ]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
        lines += ["", *(f"note: {note}" for note in self.notes)] if self.notes else []
        for run in self.runs:
            lines += ["", *str(run.first_difference).split("\n")] if run.first_difference else []
        return "\n".join(map(_printable, [*lines, "", self.verdict()]))

    def to_json(self) -> str:
        """A number that is not finite is null."""
        content: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "same": self.same,
            "first_difference": self.first_difference,
            "model": self.model,
            "mesh": dict(self.mesh),
            "strategy": self.strategy,
            "steps": self.steps,
            "notes": self.notes,
            "runs": {run.name: _as_dict(run) for run in (*self.references, *self.runs)},
        }
        return to_json(content, indent=2, inf_nan_mode="null").decode()

    def save(self, dir: str | os.PathLike[str]) -> Path:
        """Write the JSON, the plots, and one HTML page that holds it all. Gives the page."""
        from meshwright.verification.plots import plots  # This loads matplotlib.

        folder, pictures = Path(dir), plots(self.references, self.runs)
        files = {JSON: self.to_json().encode(), PAGE: document(_page(self, pictures)).encode()}
        with explaining_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in (files | {f"{p.name}.png": p.png for p in pictures}).items():
                (folder / name).write_bytes(content)
        return folder / PAGE


def _page(report: Report, pictures: Sequence[tuple[str, str, bytes]]) -> Iterator[str]:
    """The parts of one HTML page that needs no other file, and runs no script."""
    yield tag("title", f"meshwright verify: {report.setting()}")
    yield tag("h1", report.verdict(), "good" if report.same else "bad")
    yield tag("p", report.setting())
    if report.notes:
        yield f"<ul>{''.join(tag('li', note) for note in report.notes)}</ul>"
    for difference in filter(None, (run.first_difference for run in report.runs)):
        yield tag("h2", difference.headline)
        rows = (tag("th", label) + tag("td", text) for label, text in difference.details())
        yield f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    yield tag("h2", "Errors and tolerances")
    yield tag(
        "p",
        "Each cell is the error / the tolerance, relative to the reference's 2-norm, at the step "
        "where they came closest or the error first broke it. The tolerance is a multiple of the "
        "rounding noise that one device showed in that tensor at that step. Replicas must be "
        "identical.",
        "hint",
    )
    yield table(*report.table())
    for _, caption, png in pictures:
        yield figure(png, caption)
    yield tag("h2", "Every tensor")
    yield f"<details{'' if report.same else ' open'}><summary>In the order of execution</summary>"
    yield table(["kind", "tensor", *(run.name for run in report.runs)], _tensors(report))
    yield "</details>"
    if report.plan:
        yield tag("h2", "The plan")
        yield tag("pre", report.plan)


def _tensors(report: Report) -> Iterator[list[str]]:
    """Those that must match exactly are listed only where they do not."""
    for key in dict.fromkeys(key for run in report.runs[::-1] for key in run.worst):
        checks = [run.worst.get(key) for run in report.runs]
        if any(check and (check.tolerance or not check.passed) for check in checks):
            cells = (
                (str if c.passed else Wrong)(f"{c.error:.1e} / {c.tolerance:.1e}, step {c.step}")
                if c
                else ""
                for c in checks
            )
            yield [*key, *cells]


def _as_dict(run: RunRecord) -> dict[str, Any]:
    curves = {"losses": run.losses, "grad_norms": run.grad_norms}
    if run.name.startswith(ONE_DEVICE):
        return curves
    verdict = {"same": run.first_difference is None, "first_difference": run.first_difference}
    return {**verdict, **curves, "tensors": list(run.worst.values())}


def _printable(line: str) -> str:
    """A name must not be able to steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)
