"""Printing the nodes of a graph, tables and sizes as plain text."""

from collections.abc import Iterable, Sequence

from meshwright.ir.call import DEVICE, Operand
from meshwright.ir.node import Node, Value


def format_nodes(nodes: Iterable[Node], names: dict[Value, str]) -> list[str]:
    """A line for each node. Its outputs are added to `names`."""

    def show(item: object, node: Node) -> str:
        if isinstance(item, Operand):
            return names[node.inputs[item.index]]
        if isinstance(item, tuple | list):
            return f"[{', '.join(show(element, node) for element in item)}]"
        return str(item)

    lines = []
    for node in nodes:
        call = node.call
        arguments = [show(item, node) for item in call.args]
        arguments += [f"{k}={show(v, node)}" for k, v in call.kwargs.items() if v is not DEVICE]
        for value in node.outputs:
            names[value] = f"v{len(names)}"
        results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
        lines.append(f"  {results} = {call.name}({', '.join(arguments)})")
    return lines


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
