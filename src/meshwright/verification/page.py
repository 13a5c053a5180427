"""A report as one HTML page that needs no other file, and runs no script."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING

from meshwright.verification.plots import Picture

if TYPE_CHECKING:
    from meshwright.verification.report import Report

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c1c1c; background: white; overflow-wrap: anywhere }
h1 { font-size: 1.35rem; padding: .7rem 1rem; border-radius: .4rem; color: white }
h1.same { background: #1b6e3c } h1.different { background: #b3261e }
h2 { font-size: 1.1rem; margin-top: 2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #ddd }
th, .wide td { white-space: nowrap }
.wide, pre { overflow-x: auto } pre { background: #f5f5f5; padding: 1rem; font-size: 13px }
td.wrong { color: #b3261e; font-weight: 600 }
figure { margin: 1.5rem 0 } img { max-width: 100% } figcaption, .hint { color: #555 }
summary { cursor: pointer }
</style>
"""


class _Wrong(str):
    """A cell that stands out."""


def page(report: "Report", pictures: Sequence[Picture]) -> str:
    return _HEAD + "\n".join(_body(report, pictures)) + "\n</html>\n"


def _body(report: "Report", pictures: Sequence[Picture]) -> Iterator[str]:
    yield _tag("title", f"meshwright verify: {report.setting()}")
    yield _tag("h1", report.verdict(), "same" if report.same else "different")
    yield _tag("p", report.setting())
    if report.notes:
        yield f"<ul>{''.join(_tag('li', note) for note in report.notes)}</ul>"
    for difference in filter(None, (run.first_difference for run in report.runs)):
        yield _tag("h2", difference.headline)
        rows = (_tag("th", label) + _tag("td", text) for label, text in difference.details())
        yield f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    yield _tag("h2", "Errors and tolerances")
    yield _tag(
        "p",
        "Each cell is the error / the tolerance, relative to the reference's 2-norm, at the step "
        "where they came closest or the error first broke it. The tolerance is a multiple of the "
        "rounding noise that one device showed in that tensor at that step. Replicas must be "
        "identical.",
        "hint",
    )
    yield _table(*report.table())
    for picture in pictures:
        source = f"data:image/png;base64,{base64.b64encode(picture.png).decode()}"
        image = f'<img alt="{escape(picture.caption)}" src="{source}">'
        yield f"<figure>{image}{_tag('figcaption', picture.caption)}</figure>"
    yield _tag("h2", "Every tensor")
    yield f"<details{'' if report.same else ' open'}><summary>In the order of execution</summary>"
    yield _table(["kind", "tensor", *(run.name for run in report.runs)], _tensors(report))
    yield "</details>"
    if report.plan:
        yield _tag("h2", "The plan")
        yield _tag("pre", report.plan)


def _tensors(report: "Report") -> Iterator[list[str]]:
    """Those that must match exactly are listed only where they do not."""
    for key in dict.fromkeys(key for run in report.runs[::-1] for key in run.worst):
        checks = [run.worst.get(key) for run in report.runs]
        if any(check and (check.tolerance or not check.passed) for check in checks):
            cells = (
                (str if c.passed else _Wrong)(f"{c.error:.1e} / {c.tolerance:.1e}, step {c.step}")
                if c
                else ""
                for c in checks
            )
            yield [*key, *cells]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(_tag("th", cell) for cell in header)]
    for row in rows:
        lines.append("".join(_tag("td", c, "wrong" * isinstance(c, _Wrong)) for c in row))
    return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _tag(name: str, text: str, kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    return f"<{name}{attribute}>{escape(text)}</{name}>"
