"""The interpreter of Programs, which carries out one rank's instructions in order."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import without_autocast
from meshwright.ir.call import Call
from meshwright.layout import pieces
from meshwright.program import program as code
from meshwright.program.deadlock import check_no_deadlock, summarise
from meshwright.program.program import Program
from meshwright.runtime import all_to_all
from meshwright.runtime.inductor import Compiler, Function
from meshwright.runtime.ordered_sums import depends_on_order, start_ordered
from meshwright.runtime.store import Store


class _Frame(dict[int, Any]):
    """The slots of one micro-batch, in front of those of the whole step."""

    def __init__(self, step: dict[int, Any]) -> None:
        self.step = step

    def __missing__(self, slot: int) -> Any:
        return self.step[slot]


class Executor:
    """Every rank makes its executor at the same time, and they check their Programs together.

    Attributes:
        functions: The code of each local graph, which must be set before a run.
    """

    def __init__(self, program: Program, store: Store, compiler: Compiler) -> None:
        self.program, self._store, self._transport = program, store, store.transport
        transport, events = store.transport, [(e.collective, e.dtype) for e in program.exchanges()]
        summaries = transport.gather_object(summarise(transport.rank, events))
        with transport.failing_together():
            check_no_deadlock(summaries)
        transport.open_groups(group for mesh, axis in program.axes for group in mesh.groups(axis))
        self._compiler = compiler
        self.functions: Mapping[code.Compute, Function] = {}

    def run(self, inputs: Mapping[int, Tensor]) -> tuple[list[Tensor], frozenset[str]]:
        """Run as far as `Update`. Gives the outputs, and the parameters that are to be updated.

        The caller looks at the checks among the outputs first, so a bad batch changes no weight.
        """
        whole: dict[int, Any] = dict(inputs)
        frames: dict[int | None, dict[int, Any]] = defaultdict(lambda: _Frame(whole), {None: whole})
        trained: frozenset[str] = frozenset()
        with torch.no_grad(), without_autocast():
            for micro, instruction, frees in self.program.steps:
                if isinstance(instruction, code.Update):
                    trained = instruction.parameters
                    break
                frame = frames[micro]
                target = whole if isinstance(instruction, code.Collect) else frame
                results = self._execute(instruction, micro or 0, frame, whole)
                target.update(zip(instruction.writes, results))
                del results
                for slot in frees:
                    del (frame if slot in frame else whole)[slot]
        return [whole[port.slot] for port in self.program.outputs if port.slot is not None], trained

    def _execute(
        self,
        instruction: code.Instruction,
        micro: int,
        frame: dict[int, Any],
        whole: dict[int, Any],
    ) -> Any:
        store, read = self._store, [frame[slot] for slot in instruction.reads]
        match instruction:
            case code.Load():
                return [store.storage_of[instruction.parameter].weight(instruction.parameter)]
            case code.ComputeInTiles():
                return _in_tiles(instruction, self.functions[instruction], read)
            case code.Compute():
                return self.functions[instruction](*read)
            case code.Accumulate() if instruction.views:
                name, factors = instruction.parameter, map(_viewed, read, instruction.views)
                store.storage_of[name].accumulate_product(name, self._compiler.kernel, *factors)
            case code.Accumulate(parameter=name, lookup=lookup) if lookup is not None:
                store.storage_of[name].accumulate_rows(name, lookup, *read)
            case code.Accumulate(parameter=name, grouped=True):
                store.storage_of[name].accumulate_groups(name, self._compiler.kernel, read)
            case code.Accumulate():
                store.storage_of[instruction.parameter].accumulate(instruction.parameter, *read)
            case code.Route(collective=counts):
                return [all_to_all.start_route(self._transport, counts, *read)]
            case code.Dispatch():
                start = all_to_all.start_combine if instruction.back else all_to_all.start_dispatch
                return [start(self._transport, instruction.collective.to, instruction.part, *read)]
            case code.Start():
                return [self._start(instruction, read)]
            case code.Offload():
                return [store.offloader.offload(read)]
            case code.Prefetch():
                return [store.offloader.prefetch(*read)]
            case code.Wait():
                return read[0]()
            case code.Select():
                part = pieces.take(read[0], instruction.rows[micro])
                return [part.clone(memory_format=torch.contiguous_format)]
            case code.CollectApart():
                return [_kept_apart(instruction, micro, read[0], whole.get(instruction.writes[0]))]
            case code.Collect():
                return [_collected(instruction, micro, read[0], whole.get(instruction.writes[0]))]
            case code.BucketExchange() | code.Release():
                store.act(type(instruction).__name__.lower(), instruction.bucket)
        return ()

    def _start(self, instruction: code.Start, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        collective, dtype, shapes = instruction.collective, instruction.dtype, instruction.merged
        in_order = self._store.sharding.exact and depends_on_order(collective, dtype)
        in_order = in_order and not isinstance(instruction, code.Share)
        if not shapes:
            if in_order:
                return start_ordered(self._transport, collective, tensors)
            return self._transport.start(collective, tensors, dtype)
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        if in_order:
            wait = start_ordered(self._transport, collective, [flat])
        else:
            wait = self._transport.start(collective, [flat], dtype, into=[flat])
        sizes = list(map(math.prod, shapes))
        return lambda: [p.view(s).clone() for p, s in zip(wait()[0].split(sizes), shapes)]


def _in_tiles(
    instruction: code.ComputeInTiles, function: Function, tensors: list[Tensor]
) -> Sequence[Tensor]:
    first, tile = tensors[instruction.tiled.index(True)], instruction.tile
    if (rows := len(first)) == tile:
        return function(*tensors)
    results = [
        tensors[instruction.in_place_of[number]]
        if number in instruction.in_place_of
        else first.new_empty(rows, value.shape[1], dtype=value.type.dtype)
        for number, value in enumerate(instruction.graph.outputs)
    ]
    for start in range(0, rows, tile):
        own: slice | Tensor = slice(start, start + tile)
        if (count := min(tile, rows - start)) < tile:
            # Made-up rows might divide by zero or index out of range, so the last one is repeated.
            own = torch.arange(start, start + tile, device=first.device).clamp(max=rows - 1)
        parts = function(*(t[own] if tiled else t for t, tiled in zip(tensors, instruction.tiled)))
        for result, part in zip(results, parts):
            result[start : start + count] = part[:count]
    return results


def _viewed(tensor: Tensor, views: tuple[Call, ...]) -> Tensor:
    for view in views:
        (tensor,) = view.evaluate([tensor], tensor.device)
    return tensor


def _collected(
    instruction: code.Collect, micro: int, part: Tensor, so_far: Tensor | None
) -> Tensor:
    if instruction.reduction is not None:
        return part if so_far is None else pieces.FOLDS[instruction.reduction](so_far, part)
    total = part.new_empty(instruction.shape) if so_far is None else so_far
    rows = pieces.indices(instruction.rows[micro][instruction.dim], part.device)
    return total.index_copy_(instruction.dim, rows, part)


def _kept_apart(
    instruction: code.CollectApart, micro: int, part: Tensor, so_far: Tensor | None
) -> Tensor:
    total = part.new_zeros(instruction.shape) if so_far is None else so_far
    if not instruction.counts:
        return total
    if part.is_floating_point():
        part = part + 0.0  # The other ranks' zeros will turn -0.0 into 0.0.
    if instruction.reduction is None:
        return _collected(instruction, micro, part, total)
    total[micro] = part
    return total
