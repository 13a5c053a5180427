"""The list of a rank's collectives in one step, which `run.collectives()` gives."""

import re
from collections import Counter
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from typing import Any

from meshwright.ir.text import format_bytes, format_table
from meshwright.program.program import Communicate, Program


@dataclass(frozen=True)
class Exchange:
    """One collective of a step. `bytes` is what the rank sends, an all-reduce counted as a ring."""

    kind: str
    axis: str
    bytes: int
    phase: str
    module: str
    source: str


class Traffic(list[Exchange]):
    """A rank's collectives in one step, in order. Prints as a table, with equal layers merged."""

    @classmethod
    def of(cls, program: Program) -> "Traffic":
        known = {each: _exchange(each, program.rank) for each in set(program.exchanges())}
        return cls(map(known.__getitem__, program.exchanges()))

    def rows(self) -> list[dict[str, Any]]:
        """Each distinct collective with its `count`, ready for JSON."""
        counts = Counter[Exchange]()
        for each, count in Counter(self).items():
            counts[replace(each, module=re.sub(r"\d+", "*", each.module))] += count
        return [{**asdict(each), "count": count} for each, count in counts.items()]

    def __str__(self) -> str:
        if not self:
            return "No collectives."
        columns = ("phase", "kind", "axis", "count", "each", "module", "source")
        rows = ({**row, "each": format_bytes(row["bytes"])} for row in self.rows())
        header = ["phase", "collective", "axis", "count", "each", "module", "line"]
        table = format_table(header, map(itemgetter(*columns), rows))
        sent = format_bytes(sum(exchange.bytes for exchange in self))
        return f"{table}\n{len(self)} collectives in a step, which send {sent}."


def _exchange(instruction: Communicate, rank: int) -> Exchange:
    kind, origin, size = (
        instruction.collective.label(rank),
        instruction.origin,
        instruction.bytes_sent(rank),
    )
    return Exchange(kind, instruction.axis, size, instruction.phase, origin.module, origin.source)
