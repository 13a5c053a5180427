"""Recording attention with `is_causal` for a causal mask, and with its KV heads unrepeated."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import outside_dispatch_modes
from meshwright.capture.mask_formulas import formula_of_mask
from meshwright.capture.recording.constants import compact
from meshwright.capture.recording.recorder import Recorder
from meshwright.ir import call as calls
from meshwright.ir import masks
from meshwright.ir.call import CAST, EXPAND, RESHAPE, TensorType
from meshwright.ir.graph import Graph
from meshwright.ir.node import Node, Value, consumers, producers
from meshwright.rules.decompositions.attention import Emitter


class RecordedAttention(Emitter):
    """Records fused attention. A mask that depends on shapes alone folds back to `is_causal`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._folded: dict[tuple[Value, tuple[int, ...]], bool | None] = {}

    def emit(self, op: str, args: Sequence[Any], results: Sequence[TensorType]) -> list[Tensor]:
        recorder = self._recorder
        out, *rest = recorder.emit(op, args, results)
        if op == "mw.attention":
            out = recorder.tensor_of(recorder.value_of(out), like=args[0])
        return [out, *rest]

    def as_causal_flag(self, mask: Tensor, lengths: tuple[int, ...]) -> bool | None:
        key = (self._recorder.value_of(mask), lengths)
        if key not in self._folded:
            is_known = self._recorder.known.has(key[0])
            self._folded[key] = self._fold(*key) if is_known else None
        return self._folded[key]

    def _fold(self, mask: Value, lengths: tuple[int, ...]) -> bool | None:
        """By its spans if it can, since the mask of 131,072 tokens would take 16 GiB."""
        known, formula = self._recorder.known, formula_of_mask(mask, self._recorder.tape.producer)
        factors: list[Any] = list(map(known, formula.factors))
        with outside_dispatch_modes():
            spans = masks.spans_by_search(factors, formula.text)
            if masks.are_known(spans) and max(x.shape[-1:] for x in factors) == lengths[1:]:
                first, stop = spans[..., 0], spans[..., 1]
                rows = torch.arange(1, lengths[0] + 1, device="cpu").clamp(max=lengths[1])
                if first.any() or (stop == lengths[1]).all():
                    return None if first.any() else False
                return bool((stop == rows).all()) or None
        numbers: Any = known(mask)
        with outside_dispatch_modes():
            return _classify(numbers, lengths)


def _classify(mask: Tensor, lengths: tuple[int, ...]) -> bool | None:
    visible = mask = compact(mask)
    if mask.dtype != torch.bool:
        visible = mask == 0
        if not (visible | (mask <= torch.finfo(mask.dtype).min)).all():
            return None
    if visible.all():
        return False
    causal = torch.ones(lengths, dtype=torch.bool, device="cpu").tril()
    return True if mask.shape[2:] == lengths and (visible == causal).all() else None


def unrepeat_heads(graph: Graph) -> Graph:
    """Give attention the KV heads as they were before the model repeated them.

    Before:  k = reshape(expand(k0));  out = attention(q, k, v);  dk0 = sum(reshape(dk))
    After:   out = attention(q, k0, v);  dk0 comes straight from attention_backward
    """
    producer, readers = producers(graph.nodes), consumers(graph.nodes)
    replacements: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.call.op not in ("mw.attention", "mw.attention_backward"):
            continue
        first = 1 if node.call.op == "mw.attention" else 2
        sources = [_repeated_from(value, producer) for value in node.inputs[first : first + 2]]
        if None in sources or len({source.type for source in sources if source}) > 1:
            continue
        heads = [
            node.beside(calls.reshape(s.type, (*s.shape[:2], *s.shape[3:])), [s])
            for s in sources
            if s is not None
        ]
        inputs = (*node.inputs[:first], *(h.outputs[0] for h in heads), *node.inputs[first + 2 :])
        outputs = list(node.outputs)
        if first == 2:
            wide = [(*h.inputs[0].shape[:2], -1, *h.inputs[0].shape[3:]) for h in heads]
            sums = [_group_sum(g, shape, readers) for g, shape in zip(outputs[1:], wide)]
            if any(total is None and g in readers for total, g in zip(sums, outputs[1:])):
                continue
            outputs[1:] = [Value(head.outputs[0].type) for head in heads]
            for total, gradient in zip(sums, outputs[1:]):
                if total is not None:
                    call = calls.reshape(gradient.type, total.outputs[0].shape)
                    replacements[total] = [replace(total, call=call, inputs=(gradient,))]
        types = {"inputs": tuple(v.type for v in inputs), "outputs": tuple(v.type for v in outputs)}
        call = replace(node.call, **types)  # type: ignore[arg-type]
        replacements[node] = [
            *heads,
            replace(node, call=call, inputs=inputs, outputs=tuple(outputs)),
        ]
    return graph.rebuilt([new for node in graph.nodes for new in replacements.get(node, [node])])


def _repeated_from(value: Value, producer: dict[Value, Node]) -> Value | None:
    """The tensor `(batch, kv heads, 1, length, width)` whose heads `value` repeats."""
    merge = producer.get(value)
    if merge is None or merge.call.op != RESHAPE:
        return None
    spread = producer.get(merge.inputs[0])
    if spread is None or spread.call.op != EXPAND or len(spread.inputs[0].shape) != 5:
        return None
    batch, heads, groups, length, width = spread.outputs[0].shape
    fits = value.shape == (batch, heads * groups, length, width)
    source = spread.inputs[0]
    return source if fits and source.shape == (batch, heads, 1, length, width) else None


def _group_sum(gradient: Value, shape: Any, readers: dict[Value, list[Node]]) -> Node | None:
    """The last node of `sum(reshape(gradient), dim 2)`, if nothing else reads what it adds up."""

    def only_reader(value: Value, op: str) -> Node | None:
        found = readers.get(value, [])
        return found[0] if len(found) == 1 and found[0].call.op == op else None

    grouped = only_reader(gradient, RESHAPE)
    if (
        grouped is None
        or (*grouped.outputs[0].shape[:2], -1, *grouped.outputs[0].shape[3:]) != shape
    ):
        return None
    widened = only_reader(grouped.outputs[0], CAST)  # sums of bf16 are taken in fp32
    total = only_reader((widened or grouped).outputs[0], "aten.sum.dim_IntList")
    if total is None or total.call.args[1] != (2,):
        return None
    last = only_reader(total.outputs[0], CAST) if widened else total
    return last if last and last.outputs[0].type.dtype == gradient.type.dtype else None
