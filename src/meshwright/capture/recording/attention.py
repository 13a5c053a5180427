"""Keeping attention as one device-neutral operation, causal and with its KV heads unrepeated."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright._torch import outside_dispatch_modes
from meshwright.capture.recording.constants import compact
from meshwright.capture.recording.recorder import Recorder
from meshwright.errors import CaptureError, MeshwrightWarning
from meshwright.ir import call as calls
from meshwright.ir.call import CAST, EXPAND, RESHAPE, TensorType
from meshwright.ir.graph import Graph
from meshwright.ir.node import Node, Value, consumers, producers


class KeptAttention:
    """Stands for `scaled_dot_product_attention`, which would pick a kernel for the CPU."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._folded: dict[tuple[Value, tuple[int, ...]], bool | None] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        q, k, v, mask = query, key, value, attn_mask
        if torch.is_autocast_enabled("cpu") and q.dtype != torch.float64:
            q, k, v = (x.to(torch.get_autocast_dtype("cpu")) for x in (q, k, v))
        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
        if dropout_p:
            warnings.warn(
                "attention with dropout runs unfused, because fused kernels draw masks that "
                "depend on the mesh. Set the attention dropout to 0 to save time and memory.",
                MeshwrightWarning,
                stacklevel=1,
            )
        fused = (
            not dropout_p
            and not (mask is not None and (mask.requires_grad or is_causal))
            and q.ndim == k.ndim == 4
            and k.shape == v.shape
            and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
            and q.dtype == k.dtype == v.dtype
            and (q.shape[1] == k.shape[1] or (enable_gqa and q.shape[1] % k.shape[1] == 0))
        )
        if not fused:
            with torch.autocast("cpu", enabled=False):
                return unfused_attention(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa)
        if mask is not None:
            scores = (*q.shape[:3], k.shape[2])
            mask.expand(scores)  # torch words the error if it does not fit
            mask = mask.view(*[1] * (4 - mask.ndim), *mask.shape)
            folded = self._as_causal_flag(mask, scores[2:])
            if folded is not None:
                mask, is_causal = None, folded
        return _Attention.apply(self._recorder, q, k, v, mask, bool(is_causal), scale)

    def _as_causal_flag(self, mask: Tensor, lengths: tuple[int, ...]) -> bool | None:
        """True for a mask known to be causal, False for one that hides nothing, else None."""
        key = (self._recorder.value_of(mask), lengths)
        if key not in self._folded:
            numbers = self._recorder.known(key[0])
            with outside_dispatch_modes():
                self._folded[key] = None if numbers is None else _classify(numbers, lengths)
        return self._folded[key]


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


def unfused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float | Callable[[Tensor], Tensor],
    causal: bool,
    scale: float,
    grouped: bool,
) -> Tensor:
    """Attention from plain operations, for what the fused kernels do not do."""
    if grouped:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3) for x in (k, v))
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * scale
    if causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = torch.where(rows[:, None] >= columns, scores, -math.inf)
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = torch.ops.aten._safe_softmax(scores, -1).to(v.dtype)
    return (dropout(weights) if callable(dropout) else F.dropout(weights, dropout)) @ v


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, *args: Any) -> Tensor:
        q, k, v, mask, *options = args
        lse_type = TensorType(tuple(q.shape[:3]), torch.promote_types(q.dtype, torch.float32))
        out, lse = recorder.emit("mw.attention", args, [TensorType.of(q), lse_type])
        out = recorder.tensor_of(recorder.value_of(out), like=q)  # the strides of torch's kernels
        ctx.save_for_backward(q, k, v, out, lse, mask)
        ctx.recorder, ctx.options = recorder, options
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise CaptureError(
                "it takes a second derivative (create_graph=True) of fused attention, which has "
                "none. Write that attention with matrix products and a softmax"
            )
        saved = ctx.saved_tensors
        types = [TensorType.of(tensor) for tensor in saved[:3]]
        args = (*gradients, *saved, *ctx.options)
        return None, *ctx.recorder.emit("mw.attention_backward", args, types), None, None, None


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
