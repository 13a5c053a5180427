"""Comparing graphs whose work is in another order.

A model that loops over a `set` of strings does its work in an order that depends on the process's
hash seed. Each such order is a right run on one device, so the ranks all take rank 0's.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator

from meshwright.ir.call import ADD, VIEWS
from meshwright.ir.graph import Graph, Input
from meshwright.ir.node import Node, Value, consumers, depending_on

_NUMBERED = re.compile(r"(|number |outsider |kept )\d+")
"""Names that the order of a trace has given: to literals, numbers, outsiders and kept tensors."""


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=16).digest())


def _is_numbered(source: Input) -> bool:
    return source.kind in ("constant", "scalar") and bool(_NUMBERED.fullmatch(source.name))


def _label(source: Input) -> tuple[object, ...]:
    """A random key is named after its module, and its number there."""
    name = source.name.partition("#")[0] if source.kind == "random" else source.name
    name = name.rstrip("0123456789") if _is_numbered(source) else name
    return source.kind, name, source.value.type, source.rows, source.mark


def value_hashes(graph: Graph) -> dict[Value, int]:
    """Equal for values that are computed alike. The terms of a sum may come in any order."""
    hashes = {source.value: _hash(_label(source)) for source in graph.inputs}
    for node in graph.nodes:
        operands, call = [hashes[value] for value in node.inputs], node.call
        if call.op == ADD and not call.kwargs:
            hashes[node.outputs[0]] = sum(operands) + (_hash(call.args) if len(operands) < 2 else 0)
        else:
            own = _hash(call.key, operands)
            hashes.update({value: _hash(own, index) for index, value in enumerate(node.outputs)})
    return hashes


def names_by_use(graph: Graph) -> dict[str, str]:
    """For each name that the order of the trace has given, one by where its tensor is used."""
    numbered = [source for source in graph.inputs if _is_numbered(source)]
    updates = [o for o in graph.outputs if o.kind == "update"]
    unread = {o.name for o in updates if o.name.startswith(("kept ", "outsider "))}
    unread -= {source.name for source in numbered}
    if not numbered and not unread:
        return {}
    hashes, readers = value_hashes(graph), consumers(graph.nodes)
    named = depending_on((i.value for i in graph.inputs if not _is_numbered(i)), graph.nodes)

    def first_uses(value: Value) -> Iterator[Node]:
        """Where it first meets something that has a name."""
        pending, seen = [value], set[Node]()
        while pending:
            for node in (n for n in readers.get(pending.pop(), ()) if n not in seen):
                seen.add(node)
                if node.outputs[0] in named:
                    yield node
                else:
                    pending += node.outputs

    def use(node: Node) -> tuple[bool, str, str, int]:
        return node.phase != "forward", node.origin.module, node.call.key, hashes[node.outputs[0]]

    places = {i.name: min(map(use, first_uses(i.value)), default=()) for i in numbered}
    places |= {o.name: (True, "", "", hashes[o.value]) for o in updates if o.name in unread}
    counts, names = Counter[str](), {}
    for name in sorted(places, key=places.__getitem__):
        kind = name.rstrip("0123456789")
        names[name] = f"{kind}{counts[kind]}"
        counts[kind] += 1
    return names


def order_free_digest(graph: Graph) -> int:
    """Equal for graphs that make the same calls on the same inputs, in whatever order.

    The views of the backward pass are left out, since they say where each part of a `cat` lay.
    Each rank reads what it is handed by its own order, so that must be computed alike.
    """
    calls = (n.call for n in graph.nodes if n.phase == "forward" or n.call.op not in VIEWS)
    kept = [o for o in graph.outputs if o.kind == "update" and o.name.startswith("kept ")]
    results = [o for o in graph.outputs if o.kind == "result" and o.name != "loss"]
    handed = [o for each in (kept, results) for o in each if len(each) > 1 or o.value.shape]
    hashes = value_hashes(graph) if handed else {}
    return _hash(
        sorted(call.key for call in calls),
        sorted(repr(_label(source)) for source in graph.inputs),
        sorted((o.kind, o.name) for o in graph.outputs if o.kind != "check"),
        sorted((o.name, hashes[o.value]) for o in handed),
    )
