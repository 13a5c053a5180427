"""With `offload_activations`, what a block keeps for the backward pass waits in the host's memory.

    Before:  forward 0: %1 = ...;  forward 1;  forward 2;  ...  backward 1;  backward 0 (%1)
    After:   forward 0: %1 = ...;  offload (%1);  forward 1;  wait;  forward 2;  ...
             prefetch;  backward 1;  %1 = wait;  backward 0 (%1)

Each copy has one block's work to hide behind. This rewrites a rank's instructions, since only those
say how long a tensor lies idle: in a pipeline, that depends on the schedule.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from meshwright.errors import UnsupportedError
from meshwright.ir.graph import Graph
from meshwright.planner.boundaries import has_blocks
from meshwright.program.program import Compute, Offload, Prefetch, Step, Wait

_FEWEST_BYTES = 1024
_FEWEST_BLOCKS_APART = 4
"""One block's work hides each of the two copies, and another must run while the tensor is away."""


def check_has_blocks(graph: Graph) -> None:
    if not has_blocks(graph):
        raise UnsupportedError(
            "offload_activations moves a block's activations while the next block runs, and this "
            "model has no repeated modules. Put its layers into a ModuleList, or leave it out."
        )


def with_offloading(
    steps: Sequence[Step], kept: Collection[int | None], slots: Iterator[int]
) -> list[Step]:
    """`kept` are the slots of the outputs, and `slots` gives unused ones."""
    starts, block_at = _blocks(steps)
    idle: dict[tuple[int | None, int, int], dict[int, tuple[int, int]]] = defaultdict(dict)
    for (micro, slot), positions in _uses(steps, kept).items():
        for last, first in pairwise(positions):
            left, wanted = block_at[last], block_at[first]
            block = steps[starts[left]].instruction
            is_forward = isinstance(block, Compute) and block.block.startswith(
                ("forward", "before")
            )
            if is_forward and wanted - left >= _FEWEST_BLOCKS_APART:
                idle[micro, left, wanted][slot] = last, first

    added: dict[int, list[Step]] = defaultdict(list)
    for (micro, left, wanted), gaps in idle.items():
        leaving, on_host, arriving = ((next(slots),) for _ in range(3))
        lasts, firsts = zip(*gaps.values())
        for position, instruction in (
            (max(lasts) + 1, Offload(reads=tuple(gaps), writes=leaving)),
            (starts[left + 2], Wait(reads=leaving, writes=on_host)),
            (starts[wanted - 1], Prefetch(reads=on_host, writes=arriving)),
            (min(firsts), Wait(reads=arriving, writes=tuple(gaps))),
        ):
            added[position].append(Step(micro, instruction))
    return [each for at, step in enumerate(steps) for each in (*added.get(at, ()), step)]


def _blocks(steps: Sequence[Step]) -> tuple[list[int], list[int]]:
    """Where each stretch of work on one block begins, and the number of each step's stretch."""
    starts, block_at, current = list[int](), list[int](), None
    for position, (micro, instruction, _) in enumerate(steps):
        if isinstance(instruction, Compute) and (micro, instruction.block) != current:
            current = micro, instruction.block
            starts.append(position)
        block_at.append(max(len(starts) - 1, 0))
    return starts, block_at


def _uses(
    steps: Sequence[Step], kept: Collection[int | None]
) -> dict[tuple[int | None, int], list[int]]:
    """The steps that touch each activation of some size, if they are all of one micro-batch."""
    positions: dict[tuple[int | None, int], list[int]] = {}
    large, shared = set[int](), set(kept)
    for position, (micro, instruction, _) in enumerate(steps):
        for slot in instruction.reads:
            if (micro, slot) in positions:
                positions[micro, slot].append(position)
            else:
                shared.add(slot)
        if isinstance(instruction, Compute | Wait):
            positions.update({(micro, slot): [position] for slot in instruction.writes})
        if isinstance(instruction, Compute):
            graph, own = instruction.graph, instruction.reads + instruction.writes
            values = zip(own, graph.inputs + graph.outputs)
            large.update(slot for slot, value in values if value.type.bytes >= _FEWEST_BYTES)
    return {key: own for key, own in positions.items() if key[1] in large and key[1] not in shared}
