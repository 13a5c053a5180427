"""Data parallelism for bitwise runs, in which each rank of `dp` takes whole micro-batches.

The Graph has the micro-batches of all those ranks, and the Plan splits nothing along `dp`. So each
micro-batch is computed just as one device computes it, and so is what comes before and after them.
The parts that they leave are kept apart, shared among the ranks, and only then added up:

    [2] %7 = collectapart (%5)     [3] %7 = collectapart (%5)
    %8 = share all_reduce (%7);  %7 = wait (%8);  %7 = sum(%7, 0)
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from meshwright.comm.transport import Collective
from meshwright.errors import UnsupportedError
from meshwright.ir.call import FIRST, Call, TensorType
from meshwright.ir.node import Node, Value
from meshwright.ir.text import format_bytes
from meshwright.layout.mesh import Mesh
from meshwright.program import program as code
from meshwright.program.program import Step

AXIS = "dp"
_MOST_BYTES = 1 << 30
_REDUCTIONS = {
    "sum": "aten.sum.dim_IntList",
    "max": "aten.amax.default",
    "min": "aten.amin.default",
}


@dataclass(frozen=True)
class Portion:
    """A rank's micro-batches, out of `count`. It is number `place` in its `group` along `dp`.

    All ranks run as many, so that their exchanges match. Those past the last count for nothing.
    """

    count: int
    place: int
    group: tuple[int, ...]

    @classmethod
    def of(cls, count: int, mesh: Mesh, rank: int) -> "Portion":
        group = mesh.group(rank, mesh.names.index(AXIS)) if AXIS in mesh.names else (rank,)
        return cls(count, group.index(rank), group)

    @property
    def size(self) -> int:
        return -(-self.count // len(self.group))

    def micro_batch(self, own: int) -> int:
        return (self.place * self.size + own) % self.count

    def counts(self, micro: int | None) -> bool:
        """What runs once a step counts on the first rank."""
        return not self.place if micro is None else micro // self.size == self.place


def with_portion(
    steps: Sequence[Step],
    collects: dict[code.Collect, Node],
    portion: Portion,
    slots: Iterator[int],
) -> list[Step]:
    """`collects` has the node of each such instruction."""
    apart: dict[tuple[code.Collect, bool], code.Collect] = {}
    unshared: dict[int, tuple[code.Collect, Node]] = {}
    found: list[Step] = []
    for micro, instruction, _ in steps:
        is_end = isinstance(instruction, code.Update)
        for slot in [slot for slot in unshared if is_end or slot in instruction.reads]:
            found += _shared(*unshared.pop(slot), portion, slots)
        if isinstance(instruction, code.Collect):
            node, key = collects[instruction], (instruction, portion.counts(micro))
            instruction = apart[key] = apart.get(key) or _apart(*key, node, portion.count)
            unshared[instruction.writes[0]] = instruction, node
        if portion.counts(micro) or not isinstance(instruction, code.Accumulate):
            found.append(Step(micro, instruction))
    return found + [step for each in unshared.values() for step in _shared(*each, portion, slots)]


def _apart(collect: code.Collect, counts: bool, node: Node, count: int) -> code.Collect:
    shape = (count, *collect.shape) if collect.reduction else collect.shape
    size = math.prod(shape) * node.outputs[0].type.dtype.itemsize
    if collect.reduction and size > _MOST_BYTES:
        raise UnsupportedError(
            f"{node.origin} sums a large tensor over the rows of the batch, and bitwise keeps the "
            f"terms of all {count} micro-batches, which takes {format_bytes(size)}. Give fewer "
            "micro-batches, freeze what that sum is a gradient of, or leave out bitwise."
        )
    fields: dict[str, Any] = vars(collect) | {"shape": shape}
    return code.CollectApart(**fields, counts=counts)


def _shared(
    collect: code.Collect, node: Node, portion: Portion, slots: Iterator[int]
) -> list[Step]:
    found: list[code.Instruction] = []
    whole, dtype = collect.writes, node.outputs[0].type.dtype
    if len(portion.group) > 1:
        share = code.Share(
            reads=whole,
            writes=(next(slots),),
            collective=Collective.all_reduce(portion.group, collect.shape),
            dtype=dtype,
            axis=AXIS,
            origin=node.origin,
            phase="after",
        )
        found += [share, code.Wait(reads=share.writes, writes=whole)]
    if collect.reduction:
        terms, total = (Value(TensorType(s, dtype)) for s in (collect.shape, collect.shape[1:]))
        options: dict[str, Any] = {"dtype": dtype} if collect.reduction == "sum" else {}
        call = Call(
            _REDUCTIONS[collect.reduction], (FIRST, (0,)), options, (terms.type,), (total.type,)
        )
        nodes = (Node(call, (terms,), (total,), node.origin),)
        graph = code.LocalGraph((terms,), nodes, (total,), fusible=False)
        found.append(code.Compute(block="after", graph=graph, reads=whole, writes=whole))
    return [Step(None, instruction) for instruction in found]
