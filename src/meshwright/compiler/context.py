"""Context parallelism: the two ways to run attention whose keys are split like its queries.

    all_gather   The keys and values are gathered in blocks, each half of a rank's own share.
    all_to_all   Each rank trades its part of the sequence for all of it, in some heads (Ulysses).

In neither does a rank hold more as the length and the number of ranks grow together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from meshwright.compiler.redistributions import IN_BLOCKS, Placed
from meshwright.errors import ShardingError
from meshwright.ir import masks
from meshwright.ir.call import Call
from meshwright.ir.graph import Graph
from meshwright.layout import cuts
from meshwright.layout.placement import Layout, Split
from meshwright.planner.decisions import OperationPlan
from meshwright.planner.plan import Plan
from meshwright.rules.local import splits
from meshwright.rules.table import rule_or_whole


def keys_at(call: Call) -> int:
    """Which input of attention has the keys. The queries come before, and the values after."""
    return 1 if call.name == "attention" else 2


def key_axes(call: Call, inputs: Sequence[Layout]) -> list[int]:
    """The mesh axis that splits an attention's keys along their sequence, if there is one."""
    if call.name not in ("attention", "attention_backward"):
        return []
    layout = inputs[keys_at(call)]
    return [axis for axis in layout.axes(Split) if splits(layout.placements[axis], 2)]


def has_bias(call: Call) -> bool:
    """Whether its mask is of floats.

    Its keys then come as one block. The log-sum-exp of a row that is all -1e38 is that very number
    however long the row is, so the shares of several blocks could not be told from it.
    """
    if (mask := call.args[-3]) is None:
        return False
    return not masks.is_boolean(mask[0], [call.inputs[x.index].dtype for x in mask[3:]])


def with_key_blocks(placed: Placed) -> Placed:
    """Mark the attention that `BlockLowering` has to write out."""
    nodes = (
        replace(node, call=replace(node.call, op=IN_BLOCKS[node.call.op]))
        if node.call.op in IN_BLOCKS
        and key_axes(node.call, [placed.layouts[value] for value in node.inputs])
        else node
        for node in placed.nodes
    )
    return replace(placed, nodes=tuple(nodes))


def split_attention(graph: Graph, plan: Plan) -> Iterator[tuple[Call, OperationPlan, int]]:
    """Each attention whose keys are split, with its plan and that axis."""
    for node, operation in zip(graph.nodes, plan.operations):
        for axis in key_axes(node.call, operation.inputs):
            yield node.call, operation, axis


def over_heads(graph: Graph, plan: Plan) -> Plan:
    """Split attention by heads on the axis that splits its sequence.

    Before:  out = attention(q, k, v), all with shard(2)
    After:   the same with shard(1), so the redistributions around it are all-to-alls
    """
    changed: dict[tuple[Call, OperationPlan], OperationPlan] = {}
    for call, operation, axis in dict.fromkeys(split_attention(graph, plan)):
        if isinstance(found := by_heads(call, operation, axis), str):
            raise ShardingError(
                f'context_exchange is "all_to_all", but {found}. Give "all_gather" or "auto".'
            )
        changed[call, operation] = found
    pairs = zip(graph.nodes, plan.operations)
    operations = (
        changed.get((n.call, own), own) if n.call.op in IN_BLOCKS else own for n, own in pairs
    )
    return replace(plan, operations=tuple(operations))


def by_heads(call: Call, operation: OperationPlan, axis: int) -> OperationPlan | str:
    """The operation with heads on that axis in place of the sequence, or why it cannot be."""
    at = keys_at(call)
    layout, (_, total, length, _) = operation.inputs[at], call.inputs[at].shape
    mesh, ranks = layout.mesh, layout.mesh.shape[axis]
    held = {layout.region(call.inputs[at].shape, rank)[1] for rank in _one_of_each(layout, 1)}
    heads = max(map(cuts.count, held))
    if any(x.shape[-2:] == (length, length) for x in call.inputs[3 * at :]):
        return "every rank would have to hold the whole of a dense attention mask"
    is_even = total % heads == 0 and all(
        len(runs) == 1 and cuts.count(runs) == heads for runs in held
    )
    choice = rule_or_whole(call).following(at, Split(1, cuts.chunked(heads, ranks)))
    if choice is None or heads % ranks or not is_even:
        return (
            f'the {ranks} ranks of "{mesh.names[axis]}" cannot evenly divide the {heads} key and '
            "value heads that they share"
        )
    inputs, outputs = (
        tuple(own.along(axis, placement) for own, placement in zip(*side))
        for side in zip((operation.inputs, operation.outputs), choice)
    )
    return replace(operation, inputs=inputs, outputs=outputs)


def _one_of_each(layout: Layout, dim: int) -> Sequence[int]:
    """Ranks that between them hold every piece of a dimension."""
    axes = (axis for axis in layout.axes(Split) if splits(layout.placements[axis], dim))
    return layout.mesh.group(layout.mesh.ranks[0], *axes)
