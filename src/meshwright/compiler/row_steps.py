"""Which nodes can run on a few rows of a matrix of logits, with no need of the other rows.

A *wide* value has a number for each row and class, and a *narrow* one a number for each row. The
rows may lie in several dimensions, such as batch and sequence. A reshape keeps their order.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from meshwright.compiler.redistributions import EXCHANGE, PACK, UNPACK, hop_of
from meshwright.ir.call import EXPAND, PERMUTE, RESHAPE
from meshwright.ir.node import Node, Value
from meshwright.rules.table import is_elementwise

Role = Literal["rows", "columns", "whole"]
"""A chunk reads some rows of an operand, some columns of a transposed one, or all of it."""

Kind = Literal["same", "fused", "product", "exchange", "total", "after"]
"""In order: the same numbers in another shape; work that Inductor fuses; a product that keeps the
rows; an all-reduce; a product or a sum over the rows; and what turns that into a gradient."""

DIMENSION_AT = {"_softmax": 1, "_softmax_backward_data": 2}
"""Operations along one dimension, with the position of the argument that names it."""
REDUCTIONS = ("sum", "amax", "amin")


class Sizes(NamedTuple):
    rows: int
    classes: int

    def is_wide(self, value: Value) -> bool:
        return value.shape[-1:] == (self.classes,) and value.type.numel == self.rows * self.classes

    def is_narrow(self, value: Value) -> bool:
        return value.type.numel == self.rows


class RowStep(NamedTuple):
    node: Node
    kind: Kind
    roles: tuple[Role, ...]

    @property
    def result(self) -> Value:
        return self.node.outputs[0]


def row_steps(nodes: Iterable[Node], sizes: Sizes) -> Iterator[RowStep]:
    """The nodes that make wide values, and what follows from those row by row."""
    known: dict[Value, Role | None] = {}
    for node in (node for node in nodes if len(node.outputs) == 1):
        given = [known.get(value) for value in node.inputs]
        if not any(given) and not sizes.is_wide(node.outputs[0]):
            continue
        step = (
            _product(node, given, sizes) if node.call.name == "mm" else _other(node, given, sizes)
        )
        if step is None or any(
            known.get(v, role) != role for v, role in zip(node.inputs, step.roles)
        ):
            continue
        yield step
        if step.kind in ("total", "product") and any(given):
            known[step.result] = None  # The loop ends here, so no step may read it.
        else:
            known[step.result] = "columns" if node.call.op == PERMUTE else "rows"


def _product(node: Node, given: list[Role | None], sizes: Sizes) -> RowStep | None:
    depth, width = node.inputs[1].shape
    if given == [None, None]:
        return RowStep(node, "product", ("rows", "whole")) if width >= 2 * depth else None
    if given == ["rows", None] and sizes.is_wide(node.inputs[0]):
        return RowStep(node, "product", ("rows", "whole"))
    if given == ["columns", None] or (given == [None, "rows"] and sizes.is_wide(node.inputs[1])):
        return RowStep(node, "total", ("columns", "rows"))
    return None


def _other(node: Node, given: list[Role | None], sizes: Sizes) -> RowStep | None:
    call, (result,) = node.call, node.outputs
    if call.op == EXPAND or is_elementwise(call):
        return _broadcasting(node, sizes)
    if call.name in DIMENSION_AT and call.op.startswith("aten."):
        is_last = call.args[DIMENSION_AT[call.name]] in (-1, len(result.shape) - 1)
        return _broadcasting(node, sizes) if is_last and sizes.is_wide(result) else None
    if given != ["rows"]:
        return None
    (source,) = node.inputs
    if not sizes.is_wide(source):
        if call.op in (PACK, EXCHANGE, UNPACK) and hop_of(node).kind == "all_reduce":
            return RowStep(node, "exchange" if call.op == EXCHANGE else "same", ("rows",))
        return RowStep(node, "same", ("rows",)) if call.op == RESHAPE else None
    if (call.op == RESHAPE and sizes.is_wide(result)) or (
        call.op == PERMUTE and tuple(call.args[1]) == (1, 0)
    ):
        return RowStep(node, "same", ("rows",))
    if call.name in REDUCTIONS and result.shape == (*source.shape[:-1], 1):
        return RowStep(node, "fused", ("rows",))
    if call.name == "sum" and set(result.shape[:-1]) == {1}:
        return RowStep(node, "total", ("rows",))
    return None


def _broadcasting(node: Node, sizes: Sizes) -> RowStep | None:
    """An operand has all of the rows or none. One with a number for each sequence has no role."""
    (result,), roles = node.outputs, list[Role]()
    is_wide = sizes.is_wide(result)
    if not is_wide and not (sizes.is_narrow(result) and node.call.op != EXPAND):
        return None
    for value in node.inputs:
        rows = value.type.numel // (value.shape[-1] if is_wide and value.shape else 1)
        if rows not in (1, sizes.rows):
            return None
        roles.append("whole" if rows == 1 else "rows")
    return RowStep(node, "fused", tuple(roles))
