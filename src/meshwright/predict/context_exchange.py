"""Which exchange makes attention under context parallelism faster.

Both do the same arithmetic. What differs is the time for which a rank waits for the others, and
its passes over memory. Those are priced here for the first rank, with no Program.
"""

from collections import Counter
from functools import partial
from typing import Literal

from meshwright.compiler.context import by_heads, has_bias, keys_at, split_attention
from meshwright.ir import key_blocks
from meshwright.ir.call import Call, TensorType
from meshwright.ir.flops import multiply_adds
from meshwright.ir.graph import Graph
from meshwright.layout.placement import Split
from meshwright.planner.decisions import OperationPlan
from meshwright.planner.plan import Plan
from meshwright.predict import durations
from meshwright.predict.hardware import Hardware
from meshwright.predict.kernels import Kernel

_KERNELS_OF_A_PART = 4


def faster_exchange(
    graph: Graph, plan: Plan, hardware: Hardware
) -> Literal["all_gather", "all_to_all"]:
    found = Counter(split_attention(graph, plan))
    if not found or any(isinstance(by_heads(*each), str) for each in found):
        return "all_gather"
    if any(has_bias(call) for call, _, _ in found):
        return "all_to_all"  # one block would be all of the keys
    gain = sum(
        n * _gain_of_heads(*each, hardware, graph.micro_batches) for each, n in found.items()
    )
    return "all_to_all" if gain > 0 else "all_gather"


def _gain_of_heads(
    call: Call, operation: OperationPlan, axis: int, hardware: Hardware, micro_batches: int
) -> float:
    """The seconds that gathering in blocks adds to one micro-batch, less those of all-to-alls."""
    at, mesh = keys_at(call), operation.inputs[0].mesh
    rank, is_backward = mesh.ranks[0], call.name != "attention"
    group, split = mesh.group(rank, axis), operation.inputs[at].placements[axis]
    assert isinstance(split, Split)
    q, k = (
        TensorType(
            operation.inputs[i].local_shape(call.inputs[i].shape, rank), call.inputs[i].dtype
        )
        for i in (0, at)
    )
    ranks, hosts = len(group), durations.count_hosts(hardware, group)
    memory = partial(durations.memory_seconds, hardware)

    def exchange(kind: str, sent: float) -> float:
        return durations.exchange_seconds(hardware, kind, sent / micro_batches, ranks, hosts)

    trading = sum(
        exchange("all_to_all", x.bytes * (ranks - 1) / ranks) + memory(4 * x.bytes / micro_batches)
        for x in (q, k, k, q)
    )
    length, (mask, causal) = call.inputs[0].shape[2], call.args[-3:-1]
    queries = operation.inputs[0].region(call.inputs[0].shape, rank)[2]
    row = q.numel / max(q.shape[2], 1) / micro_batches
    flops = 2 * row * multiply_adds(call.name, [(1, 1, 1)] * 3, (1,))
    # A mask that is made from the batch, as for packed documents, may leave no work to hide behind.
    overlaps = hardware.device != "cpu" and (mask is None or mask[1] is not None)
    gathering = work = 0.0
    for block in key_blocks.blocks(split.cut, length, ranks):
        size = 2 * k.bytes / max(k.shape[2], 1) * (block[1] - block[0])
        traffic = (1 + is_backward) * exchange("all_gather", size * (ranks - 1) / ranks)
        gathering += max(traffic - work * overlaps, 0)
        gathering += memory((2 + 8 * is_backward) * size / micro_batches, 2 + 2 * is_backward)
        parts = key_blocks.parts(queries, block, causal, mask and mask[1])
        scores = sum(part.scores / (1 + part.is_causal) for part in parts)
        kernel = Kernel("attention", 0, round(scores * flops), q.dtype.itemsize == 2)
        work = durations.kernel_seconds(hardware, kernel)
        for start, stop in (part.rows for part in parts):
            gathering += memory(
                (stop - start) * row * ((8 if is_backward else 16) + 3 * q.dtype.itemsize),
                _KERNELS_OF_A_PART,
            )
    return gathering - trading
