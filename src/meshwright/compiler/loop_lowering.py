"""Lowering a `Loop` to one rank's instructions, which are written out for each chunk.

The rows that count are gathered at the front, so the last chunks may be short or empty. Products
take the rows that there are, and compiled code takes them in tiles of a fixed size. An all-reduce
is padded to a whole chunk, so the ranks' exchanges never depend on the batch.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Protocol

import torch

from meshwright.comm.redistribute import Move
from meshwright.comm.transport import Collective
from meshwright.compiler.redistributions import hop_of
from meshwright.compiler.row_loops import Loop
from meshwright.compiler.row_steps import DIMENSION_AT, REDUCTIONS, Role, RowStep
from meshwright.ir import call as calls
from meshwright.ir import chunks
from meshwright.ir.call import ADD, CAST, EXPAND, FULL, PERMUTE, Call, Operand, TensorType
from meshwright.ir.node import Node, Value, needed_for
from meshwright.layout.placement import Region, Shape, extent
from meshwright.program.program import (
    Accumulate,
    Compute,
    ComputeInTiles,
    Instruction,
    LocalGraph,
    Slots,
    Start,
    Wait,
)
from meshwright.rules.local import local_call


class Writer(Protocol):
    """What a loop needs of `Lowering`."""

    out: list[Instruction]
    slots: dict[Value, Slots]

    @property
    def shared(self) -> Any: ...
    def region(self, value: Value) -> Region: ...
    def even_load(self, value: Value) -> int: ...
    def move(self, node: Node) -> Move: ...
    def read(self, value: Value) -> Slots: ...


class LoopLowering:
    """Local values with rows are matrices, whose types have the rows of a full chunk."""

    def __init__(self, owner: Writer, node: Node, block: str) -> None:
        self._owner, self._shared, self._node, self._block = owner, owner.shared, node, block
        self._loop: Loop = node.call.args[0]
        self._slots: dict[Value, int] = {}
        self._pending: list[Node] = []
        self._same: dict[Value, Value] = {}
        self._depth: dict[Value, int] = {}
        self._steps = [step for step in self._loop.steps if step.kind not in ("same", "after")]
        for step in self._loop.steps:
            operands = [self._root(value) for value in step.node.inputs]
            if step.kind in ("same", "after"):
                self._same[step.result] = operands[0]
            depth = max((self._depth.get(value, 0) for value in operands), default=0)
            self._depth[step.result] = depth + (step.kind != "fused")
        logits = next(step.result for step in self._steps if step.kind == "product")
        self._rows = self._shape(logits)[0]
        # All ranks have as many chunks, since a gradient's second term widens its bucket.
        self._count = -(-owner.even_load(logits) // self._loop.chunk)
        self._size = max(-(-self._rows // self._count), 1)
        if self._loop.guards:
            self._size = max(self._size, min(self._loop.chunk, self._rows))

    def _root(self, value: Value) -> Value:
        return self._same.get(value, value)

    def _shape(self, value: Value) -> Shape:
        return extent(self._owner.region(value))

    def _width(self, value: Value) -> int:
        return 1 if self._loop.sizes.is_narrow(value) else self._shape(value)[-1]

    def emit(self) -> None:
        loop, whole, tables = self._loop, *self._operands()
        order = self._order([tables[guard, "rows"] for guard in loop.guards])
        for key in [key for key in tables if key[0] in loop.as_floats]:
            tables[key] = self._cast(tables[key], torch.float32)
        whole |= {v: self._cast(whole[v], torch.float32) for v in whole if v in loop.as_floats}
        self._flush([*whole.values(), *tables.values(), *filter(None, [order])])
        results = dict(zip(loop.outputs, self._node.outputs))
        gradients = self._gradients(results)
        parts: dict[Value, list[Value]] = {v: [] for v in loop.outputs if v not in gradients}
        totals = {step.result for step in self._steps if step.kind == "total"}
        for number in range(self._count):
            start, stop = (min(n * self._size, self._rows) for n in (number, number + 1))
            first = len(self._owner.out)
            known = {key: self._chunk(table, order, start, stop) for key, table in tables.items()}
            self._flush(list(known.values()))
            known |= {(value, "whole"): local for value, local in whole.items()}
            self._body(known, stop - start, {self._root(v): g for v, g in gradients.items()})
            if loop.guards and start < stop:
                out, chunk = self._owner.out, (start / self._rows, stop / self._rows)
                out[first:] = [replace(each, chunk=chunk) for each in out[first:]]
            for value, found in parts.items():
                found.append(known[self._root(value), "rows"])
                if self._root(value) in totals:
                    found[:] = [self._sum(found)]
                    self._flush(found)
        for value, found in parts.items():
            result = self._cast(found[0], value.type.dtype) if self._root(value) in totals else None
            result = self._reshaped(result or self._joined(found, order), self._shape(value))
            self._flush([result])
            self._owner.slots[results[value]] = reads = (self._slots[result],)
            for parameter in self._shared.gradients.get(results[value], ()):
                self._owner.out.append(Accumulate(parameter=parameter, reads=reads))

    def _operands(self) -> tuple[dict[Value, Value], dict[tuple[Value, Role], Value]]:
        """The local values that every chunk reads whole, and those that it reads some rows of."""
        loop, local = self._loop, dict[Value, Value]()
        for formal, value in zip(loop.inputs, self._node.inputs):
            local[formal] = Value(TensorType(self._shape(value), value.type.dtype))
            (self._slots[local[formal]],) = self._owner.read(value)
        for node in loop.views:
            regions = (tuple(map(self._owner.region, side)) for side in (node.inputs, node.outputs))
            call = local_call(node.call, *regions)
            local[node.outputs[0]] = self._add(call, [local[node.inputs[0]]])
        whole, tables = {}, dict[tuple[Value, Role], Value]()
        read = (pair for step in self._steps for pair in zip(step.node.inputs, step.roles))
        for value, role in dict.fromkeys(pair for pair in read if pair[0] in local):
            own = local[value]
            if role == "whole":
                whole[value] = self._reshaped(own, own.shape[-2:])
            elif role == "columns":
                tables[value, role] = self._add(calls.permute(own.type, (1, 0)), [own])
            else:
                tables[value, role] = self._reshaped(own, (self._rows, self._width(value)))
        return whole, tables

    def _gradients(self, results: dict[Value, Value]) -> dict[Value, tuple[str, bool]]:
        """The products that go straight into a bucket: the parameter, and whether transposed."""
        shared, found = self._shared, {}
        steps = {step.result: step for step in self._loop.steps}
        for formal, value in results.items():
            step, names = steps[self._root(formal)], shared.gradients.get(value, ())
            is_product = step.kind == "total" and step.node.call.name == "mm"
            is_alone = shared.readers[value] == {None} and value not in shared.results
            if is_product and is_alone and len(names) == 1:
                chain = (s.node.call for v, s in steps.items() if self._root(v) is step.result)
                turns = sum(c.op == PERMUTE and tuple(c.args[1]) == (1, 0) for c in chain)
                found[formal] = names[0], turns % 2 == 1
        return found

    def _body(
        self,
        known: dict[tuple[Value, Role], Value],
        rows: int,
        gradients: dict[Value, tuple[str, bool]],
    ) -> None:
        """Adds the chunk's results to `known`."""
        fused = {step.result: step for step in self._steps if step.kind == "fused"}
        others = [step for step in self._steps if step.kind != "fused"]
        read = (*(value for step in others for value in step.node.inputs), *self._loop.outputs)
        stored = [value for value in dict.fromkeys(map(self._root, read)) if value in fused]
        spare = [s.result for s in others if s.kind == "product"]
        spare = [value for value in spare if value not in map(self._root, read)]
        for depth in range(max(self._depth.values()) + 1):
            if wanted := [value for value in stored if self._depth[value] == depth]:
                is_last = all(self._depth[value] <= depth for value in stored)
                self._in_tiles(wanted, fused, known, rows, spare if is_last else [])
            for step in (step for step in others if self._depth[step.result] == depth + 1):
                operands = [known[key] for key in self._keys(step)]
                if step.result in gradients:
                    self._accumulate(*gradients[step.result], operands)
                else:
                    known[step.result, "rows"] = self._unfused(step, operands)

    def _keys(self, step: RowStep) -> list[tuple[Value, Role]]:
        """What the loop has made itself is never transposed."""
        pairs = zip(step.node.inputs, step.roles)
        return [(self._root(v), "rows" if v in self._depth else role) for v, role in pairs]

    def _accumulate(self, parameter: str, transposed: bool, factors: list[Value]) -> None:
        left, right = reversed(factors) if transposed else factors
        turn, reads = calls.permute(left.type, (1, 0)), (self._slots[left], self._slots[right])
        self._owner.out.append(
            Accumulate(parameter=parameter, reads=reads, views=((turn,), ()), left=turn.outputs[0])
        )

    def _unfused(self, step: RowStep, operands: list[Value]) -> Value:
        first, dtype = operands[0], step.result.type.dtype
        if step.kind == "exchange":
            return self._all_reduced(step.node, first)
        if step.node.call.name == "sum":
            dims = (0, 1) if step.result.shape[-1] == 1 else (0,)
            shape = (1, 1 if len(dims) == 2 else first.shape[1])
            result = self._call(step.node.call.op, (first, dims, True), shape, dtype)
        else:
            if step.kind == "total":
                first = self._add(calls.permute(first.type, (1, 0)), [first])
            shape = (first.shape[0], operands[1].shape[1])
            result = self._call(step.node.call.op, (first, operands[1]), shape, dtype)
        self._flush([result])
        return result

    def _all_reduced(self, node: Node, part: Value) -> Value:
        if (whole := self._owner.move(node).collective) is None:
            return part
        hop, dtype = hop_of(node), part.type.dtype
        padded = self._call(chunks.PADDED, (part, part.shape[0]), part.shape, dtype)
        self._flush([padded])
        start = Start(
            reads=(self._slots[padded],),
            writes=self._shared.fresh(),
            collective=Collective.all_reduce(whole.to, part.shape, whole.reduction),
            dtype=dtype,
            axis=hop.source.mesh.names[hop.axis or 0],
            origin=node.origin,
            phase=self._node.phase,
        )
        (self._slots[total := Value(part.type)],) = writes = self._shared.fresh()
        self._owner.out += [start, Wait(reads=start.writes, writes=writes)]
        result = self._call(chunks.UNPADDED, (total, part), part.shape, dtype)
        self._flush([result])
        return result

    def _in_tiles(
        self,
        wanted: Sequence[Value],
        fused: dict[Value, RowStep],
        known: dict[tuple[Value, Role], Value],
        rows: int,
        spare: Sequence[Value],
    ) -> None:
        """It starts from what is stored, and so repeats the elementwise work of earlier depths.

        Nothing reads the `spare` products later, so their gradient may take their place.
        """
        tile = max(min(self._loop.tile or rows, self._size), 1)
        local: dict[tuple[Value, Role], Value] = {}
        for key, value in known.items():
            shape = value.shape if key[1] == "whole" else (tile, *value.shape[1:])
            local[key] = Value(TensorType(shape, value.type.dtype))
        source = {local[key]: key for key in known}
        like = next(iter(source))  # one with rows, for a graph that reads none
        for value, step in fused.items():
            if (value, "rows") not in local and all(key in local for key in self._keys(step)):
                operands = [local[key] for key in self._keys(step)]
                local[value, "rows"] = self._fused(step, operands, tile)
        outputs = [local[value, "rows"] for value in wanted]
        nodes, self._pending = needed_for(outputs, self._pending), []
        read = (value for node in nodes for value in node.inputs if value in source)
        inputs = list(dict.fromkeys(read))
        inputs += [like] * all(source[value][1] == "whole" for value in inputs)
        for value, output in zip(wanted, outputs):
            known[value, "rows"] = own = Value(
                TensorType((rows, output.shape[1]), value.type.dtype)
            )
            (self._slots[own],) = self._shared.fresh()
        free = {value.type: n for n, value in enumerate(inputs) if source[value][0] in spare}
        places = {n: free.pop(value.type) for n, value in enumerate(outputs) if value.type in free}
        graph = LocalGraph(tuple(inputs), tuple(nodes), tuple(outputs))
        self._owner.out.append(
            ComputeInTiles(
                block=self._block,
                graph=self._shared.graphs.setdefault(graph.key, graph),
                reads=tuple(self._slots[known[source[value]]] for value in inputs),
                writes=tuple(self._slots[known[value, "rows"]] for value in wanted),
                tiled=tuple(source[value][1] != "whole" for value in inputs),
                rows=rows,
                in_place_of=places,
            )
        )

    def _fused(self, step: RowStep, operands: list[Value], tile: int) -> Value:
        call, args = step.node.call, list(step.node.call.args)
        result = TensorType((tile, self._width(step.result)), step.result.type.dtype)
        if call.op in (FULL, EXPAND):
            args[call.op == EXPAND] = result.shape
        elif call.name in REDUCTIONS:
            args[1] = (1,)
        elif call.name in DIMENSION_AT:
            args[DIMENSION_AT[call.name]] = 1
        types = tuple(value.type for value in operands)
        return self._add(replace(call, args=tuple(args), inputs=types, outputs=(result,)), operands)

    def _order(self, guards: Sequence[Value]) -> Value | None:
        if not guards:
            return None
        return self._call(chunks.COUNTED, tuple(guards), (self._rows,), torch.int64)

    def _chunk(self, table: Value, order: Value | None, start: int, stop: int) -> Value:
        source = order or table
        part = self._add(calls.slice_of(source.type, 0, start, stop), [source])
        if order is None:
            return part
        shape = (stop - start, table.shape[1])
        return self._call("aten.index_select.default", (table, 0, part), shape, table.type.dtype)

    def _joined(self, parts: Sequence[Value], order: Value | None) -> Value:
        shape, dtype = (self._rows, parts[0].shape[1]), parts[0].type.dtype
        if order is not None:
            return self._call(chunks.PUT_BACK, (self._rows, order, *parts), shape, dtype)
        return self._call("aten.cat.default", (tuple(parts), 0), shape, dtype)

    def _sum(self, terms: Sequence[Value]) -> Value:
        dtype = terms[0].type.dtype
        dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        first, *rest = terms
        start = self._cast(first, dtype)
        return reduce(lambda a, b: self._call(ADD, (a, b), a.shape, dtype), rest, start)

    def _cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.type.dtype == dtype:
            return value
        return self._call(CAST, (value,), value.shape, dtype, {"dtype": dtype})

    def _reshaped(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        return self._add(calls.reshape(value.type, shape), [value])

    def _call(
        self,
        op: str,
        args: tuple[Any, ...],
        shape: Shape,
        dtype: torch.dtype,
        options: dict[str, Any] | None = None,
    ) -> Value:
        inputs: list[Value] = []

        def frozen(item: Any) -> Any:
            if isinstance(item, Value):
                inputs.append(item)
                return Operand(len(inputs) - 1)
            return tuple(map(frozen, item)) if isinstance(item, tuple) else item

        args, results = frozen(args), (TensorType(shape, dtype),)
        return self._add(
            Call(op, args, options or {}, tuple(v.type for v in inputs), results), inputs
        )

    def _add(self, call: Call, inputs: Sequence[Value]) -> Value:
        self._pending.append(
            Node(call, tuple(inputs), (Value(call.outputs[0]),), self._node.origin)
        )
        return self._pending[-1].outputs[0]

    def _flush(self, values: Sequence[Value]) -> None:
        """Emit the calls that make these values, as a graph that takes any number of rows."""
        outputs = tuple(value for value in dict.fromkeys(values) if value not in self._slots)
        nodes, self._pending = tuple(needed_for(outputs, self._pending)), []
        if not nodes:
            return
        inputs = tuple(dict.fromkeys(v for node in nodes for v in node.inputs if v in self._slots))
        graph, writes = LocalGraph(inputs, nodes, outputs, True), self._shared.fresh(len(outputs))
        graph = self._shared.graphs.setdefault(graph.key, graph)
        reads = tuple(self._slots[value] for value in inputs)
        self._owner.out.append(Compute(block=self._block, graph=graph, reads=reads, writes=writes))
        self._slots.update(zip(outputs, writes))
