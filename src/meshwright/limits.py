"""The largest sizes that are taken. Each is above what real jobs use, and stops a slip at once."""

import re
from typing import Any

from meshwright.errors import InputError

MOST = {
    "ranks": 1 << 18,
    "axis": 1 << 10,
    "local processes": 256,
    "simulated ranks": 512,
    "micro_batches": 1 << 13,
    "virtual_stages": 1 << 7,
    "rows": 1 << 20,
    "seq_len": 1 << 24,
    "tokens in a step": 1 << 29,
    "steps": 10**9,
    "layers": 1 << 10,
    "heads": 1 << 12,
    "experts": 1 << 14,
    "width": 1 << 20,
    "vocabulary": 1 << 24,
    "pixels": 1 << 14,
    "images": 1 << 20,
    "seconds": 10**8,
    "nesting": 64,
}
_STRINGS = re.compile(r""""(?:\\.|[^"\\\n])*+"|'[^'\n]*+'|#.*""")
_DOTTED_KEY = re.compile(rf"(?<![\w-])(?:[\w-]++[ \t]*+\.[ \t]*+){{{MOST['nesting']}}}")


def check_limit(name: str, value: Any, kind: str) -> None:
    """`name` is what the user calls the value, and `kind` a key of `MOST`."""
    if isinstance(value, int | float) and value > MOST[kind]:
        raise InputError(f"{name} is {value:,}, and the limit is {MOST[kind]:,}. Give less.")


def check_nesting(text: str, name: object) -> None:
    """For JSON or TOML, whose parsers recurse."""
    bare, depth, deepest = _STRINGS.sub("s", text), 0, 0
    for bracket in re.findall(r"[][{}]", bare):
        depth += 1 if bracket in "[{" else -1
        deepest = max(deepest, depth)
    if deepest > MOST["nesting"] or _DOTTED_KEY.search(bare):
        raise InputError(f"{name} is nested more than {MOST['nesting']} deep. Give a flatter file.")
