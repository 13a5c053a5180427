"""Lowering attention whose keys are split to one rank's instructions, a block of keys at a time.

    start gather 0
    wait 0;  start gather 1;  attend to block 0
    wait 1;  start gather 2;  attend to block 1  ...

The backward pass gathers the blocks again, and reduce-scatters each one's gradient while it works
on the next. A block is a stretch of the sequence, of which every rank holds a part. So all ranks
have about as much work in each step, and a mask's spans say what a block can skip.

The sums over the blocks are in fp32 and change in place, so their graphs are not compiled. Keys
and values travel as one tensor, `(batch, length, 2 * heads, width)`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from meshwright.comm.transport import Collective
from meshwright.compiler.context import has_bias, key_axes, keys_at
from meshwright.compiler.loop_lowering import Writer
from meshwright.ir import call as calls
from meshwright.ir import key_blocks
from meshwright.ir.call import CAST, Call, Operand, TensorType
from meshwright.ir.key_blocks import Part
from meshwright.ir.node import Node, Value
from meshwright.layout import cuts
from meshwright.layout.cuts import Cut, Runs
from meshwright.layout.placement import Region, Shape, Split, extent, whole
from meshwright.program.program import Compute, Instruction, LocalGraph, Start, Wait


class BlockLowering:
    """All layers have the same steps, which differ only in their slots."""

    def __init__(self, owner: Writer, node: Node, block: str) -> None:
        self._owner, self._node, self._block = owner, node, block

    def emit(self) -> None:
        owner, node, shared = self._owner, self._node, self._owner.shared
        layouts = [shared.placed.layouts[value] for value in node.inputs]
        (axis,), mesh = key_axes(node.call, layouts), layouts[0].mesh
        split, regions = layouts[0].placements[axis], list(map(owner.region, node.inputs))
        assert isinstance(split, Split)
        types = tuple(TensorType(extent(r), v.type.dtype) for r, v in zip(regions, node.inputs))
        group = mesh.group(shared.rank, axis)
        script = _script(node.call, types, regions[0][2], split.cut, group, shared.rank)
        slots = {own: owner.read(value)[0] for own, value in zip(script.inputs, node.inputs)}
        for action, reads, writes in script.steps:
            slots.update(zip(writes, shared.fresh(len(writes))))
            fields: dict[str, Any] = {
                "reads": tuple(slots[value] for value in reads),
                "writes": tuple(slots[value] for value in writes),
            }
            instruction: Instruction = Wait(**fields)
            if isinstance(action, LocalGraph):
                graph = shared.graphs.setdefault(action.key, action)
                instruction = Compute(block=self._block, graph=graph, **fields)
            elif action is not None:
                fields |= {"axis": mesh.names[axis], "origin": node.origin, "phase": node.phase}
                instruction = Start(collective=action, dtype=types[0].dtype, **fields)
            owner.out.append(instruction)
        for value, own in zip(node.outputs, script.outputs):
            owner.slots[value] = (slots[own],)


class _Step(NamedTuple):
    """With no `action` it is a wait."""

    action: LocalGraph | Collective | None
    reads: Sequence[Value]
    writes: Sequence[Value]


_Block = tuple[int, int]
_Ticket = tuple[Value, list[Value]]
"""An exchange under way, and what will arrive."""


class _Script:
    """The steps that lead from `inputs` to `outputs`, which are local values.

    Args:
        queries: The positions of this rank's queries.
        cut: How the `group` shares the keys.
    """

    def __init__(
        self,
        call: Call,
        types: tuple[TensorType, ...],
        queries: Runs,
        cut: Cut,
        group: tuple[int, ...],
        rank: int,
    ) -> None:
        self.inputs, self.steps = [Value(type) for type in types], list[_Step]()
        self._call, self._queries, self._group, self._pending = call, queries, group, list[Node]()
        self._q, self._k, self._v = self.inputs[keys_at(call) - 1 :][:3]
        length = call.inputs[0].shape[2]
        self._held = [cuts.held(cut, length, place) for place in range(len(group))]
        self._own = self._held[group.index(rank)]
        self._wide = torch.promote_types(self._q.type.dtype, torch.float32)
        self._blocks = key_blocks.blocks(cut, length, len(group))
        self._blocks = [(0, length)] if has_bias(call) else self._blocks
        self._gathering = self._gather(self._blocks[0])
        self.outputs = self._forward() if call.name == "attention" else self._backward()

    def _forward(self) -> Sequence[Value]:
        (out,) = self._flush([self._full(_turned(self._q.shape), 0)])
        (lse,) = self._flush([self._full(self._q.shape[:3], -torch.inf)])
        for number, block in enumerate(self._blocks):
            keys = self._arrived(number)
            for part in self._parts(block):
                total, so_far = self._rows(self._turn(out), part), self._rows(lse, part)
                operands = self._rows(self._q, part), *self._of_part(keys, block, part)
                term, own = self._attend(part, operands, [operands[0].type, so_far.type])
                column = TensorType((*so_far.shape, 1), self._wide)
                old, new = self._add(key_blocks.FOLD, (so_far, own), [column, column])
                self._add("aten.mul_.Tensor", (total, old), [total.type])
                self._add("aten.addcmul_.default", (total, term, new), [total.type])
            self._flush([], in_place=True)
        type = TensorType(out.shape, self._q.type.dtype)
        out, lse = self._add(key_blocks.FOLDED, (out, lse, type.dtype), [type, lse.type])
        return self._flush([self._turn(out), lse])

    def _backward(self) -> Sequence[Value]:
        grad, q, k, _, out, lse = self.inputs[:6]
        (dq,) = self._flush([self._full(_turned(q.shape), 0)])
        scattering, own = list[_Ticket](), list[Value]()
        for number, block in enumerate(self._blocks):
            keys = self._arrived(number)
            total = self._full(keys.shape, 0)
            for part in self._parts(block):
                rows = [self._rows(value, part) for value in (grad, q, out, lse)]
                operands = *rows[:2], *self._of_part(keys, block, part), *rows[2:]
                terms = self._attend(part, operands, [value.type for value in operands[1:4]])
                sums = self._rows(self._turn(dq), part), *self._of_part(total, block, part)
                for pair in zip(sums, terms):
                    self._add("aten.add_.Tensor", pair, [pair[0].type])
            (total,) = self._flush([self._cast(total, k.type.dtype)], in_place=True)
            own += self._wait(scattering.pop()) if scattering else []
            pieces = self._flush([self._take(total, place) for place in self._places(block)])
            shape = self._shape(cuts.count(cuts.common(self._own, (block,))))
            scattering.append(self._start("reduce_scatter", pieces, [shape]))
        (dq,) = self._flush([self._turn(self._cast(dq, q.type.dtype))])
        own += self._wait(scattering.pop())
        type = TensorType(self._shape(k.shape[2]), k.type.dtype)
        (both,) = self._add("aten.cat.default", (tuple(own), 1), [type])
        return dq, *self._flush(self._halves(both))

    def _parts(self, block: _Block) -> list[Part]:
        mask, causal = self._call.args[-3:-1]
        found = key_blocks.parts(self._queries, block, causal, mask and mask[1])
        return found if self._q.type.numel else []

    def _attend(
        self, part: Part, operands: Sequence[Value], results: list[TensorType]
    ) -> Sequence[Value]:
        name, (mask, _, scale) = self._call.name, self._call.args[-3:]
        if mask is None:
            return self._add(f"mw.{name}", (*operands, None, part.is_causal, scale), results)
        op = key_blocks.ATTENTION if name == "attention" else key_blocks.ATTENTION_BACKWARD
        mask = (mask[0], None, *(self.inputs[operand.index] for operand in mask[2:]))
        return self._add(op, (*operands, (part.rows[0], part.keys[0]), mask, False, scale), results)

    def _shape(self, length: int) -> Shape:
        batch, heads, _, width = self._k.shape
        return batch, length, 2 * heads, width

    def _places(self, block: _Block) -> list[Region]:
        """Where each rank's keys lie in a block."""
        batch, _, *rest = whole(self._shape(0))
        owned = (cuts.common(runs, (block,)) for runs in self._held)
        return [(batch, cuts.positions(runs, (block,)), *rest) for runs in owned]

    def _gather(self, block: _Block) -> _Ticket:
        start, stop = (cuts.below(self._own, edge) for edge in block)
        halves = tuple(self._turn(self._slice(x, 2, start, stop)) for x in (self._k, self._v))
        type = TensorType(self._shape(stop - start), self._k.type.dtype)
        piece = self._flush(self._add("aten.cat.default", (halves, 2), [type]))
        return self._start("all_gather", piece, list(map(extent, self._places(block))))

    def _arrived(self, number: int) -> Value:
        """The block of that number. The next one is then on its way."""
        block, pieces = self._blocks[number], self._wait(self._gathering)
        type = TensorType(self._shape(block[1] - block[0]), self._k.type.dtype)
        args = tuple(pieces), tuple(self._places(block)), type.shape
        (keys,) = self._flush(self._add("mw.join", args, [type]))
        if number + 1 < len(self._blocks):
            self._gathering = self._gather(self._blocks[number + 1])
        return keys

    def _start(self, kind: Any, sent: Sequence[Value], received: list[Shape]) -> _Ticket:
        shapes, dtype = tuple(value.shape for value in sent), sent[0].type.dtype
        collective = Collective(kind, self._group, self._group, shapes, tuple(received))
        self.steps.append(_Step(collective, sent, [ticket := Value(TensorType((), dtype))]))
        return ticket, [Value(TensorType(shape, dtype)) for shape in received]

    def _wait(self, ticket: _Ticket) -> list[Value]:
        self.steps.append(_Step(None, ticket[:1], ticket[1]))
        return ticket[1]

    def _halves(self, both: Value) -> list[Value]:
        heads = self._k.shape[1]
        return [self._turn(self._slice(both, 2, start, start + heads)) for start in (0, heads)]

    def _of_part(self, both: Value, block: _Block, part: Part) -> list[Value]:
        return self._halves(self._slice(both, 1, *(edge - block[0] for edge in part.keys)))

    def _rows(self, value: Value, part: Part) -> Value:
        return self._slice(value, 2, *part.rows)

    def _slice(self, value: Value, dim: int, start: int, stop: int) -> Value:
        return self._node(calls.slice_of(value.type, dim, start, stop), [value])[0]

    def _turn(self, value: Value) -> Value:
        return self._node(calls.permute(value.type, (0, 2, 1, 3)), [value])[0]

    def _take(self, value: Value, region: Region) -> Value:
        type = TensorType(extent(region), value.type.dtype)
        return self._add("mw.take", (value, region), [type])[0]

    def _full(self, shape: Shape, fill: float) -> Value:
        return self._node(calls.full(TensorType(shape, self._wide), fill), [])[0]

    def _cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.type.dtype == dtype:
            return value
        result = TensorType(value.shape, dtype)
        call = Call(CAST, (calls.FIRST,), {"dtype": dtype}, (value.type,), (result,))
        return self._node(call, [value])[0]

    def _add(self, op: str, args: tuple[Any, ...], results: list[TensorType]) -> Sequence[Value]:
        inputs: list[Value] = []

        def frozen(item: Any) -> Any:
            if isinstance(item, Value):
                inputs.append(item)
                return Operand(len(inputs) - 1)
            return tuple(map(frozen, item)) if isinstance(item, tuple) else item

        call = Call(op, frozen(args), {}, (), tuple(results))
        return self._node(replace(call, inputs=tuple(value.type for value in inputs)), inputs)

    def _node(self, call: Call, inputs: Sequence[Value]) -> Sequence[Value]:
        self._pending.append(Node(call, tuple(inputs), tuple(map(Value, call.outputs))))
        return self._pending[-1].outputs

    def _flush(self, outputs: Sequence[Value], in_place: bool = False) -> Sequence[Value]:
        """Make one graph of the pending nodes."""
        nodes, self._pending = tuple(self._pending), []
        made = {value for node in nodes for value in node.outputs}
        inputs = tuple(dict.fromkeys(v for node in nodes for v in node.inputs if v not in made))
        if nodes:
            graph = LocalGraph(inputs, nodes, tuple(outputs), in_place)
            self.steps.append(_Step(graph, inputs, outputs))
        return outputs


_script = lru_cache(maxsize=64)(_Script)


def _turned(shape: Shape) -> Shape:
    return shape[0], shape[2], shape[1], shape[3]
