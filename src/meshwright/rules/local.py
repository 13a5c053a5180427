"""The call that one rank makes for an operation, given the part of each tensor that it holds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from meshwright.ir.call import DEVICE, Call, TensorType
from meshwright.ir.kernels import CONJUGATE_LAZILY, NEED_CONTIGUOUS_OPERANDS
from meshwright.ir.local_function import LOCAL_MAP
from meshwright.layout import cuts
from meshwright.layout.pieces import neutral
from meshwright.layout.placement import Placement, Region, Split, extent, whole
from meshwright.rules.rule import Choice, Factors, Routed, Rule, Windows
from meshwright.rules.table import rule_for


def local_call(call: Call, inputs: Sequence[Region], outputs: Sequence[Region]) -> Call:
    """`call` on local tensors. The regions come from choices that its rule admits."""
    local = replace(
        call,
        inputs=tuple(TensorType(extent(r), t.dtype) for r, t in zip(inputs, call.inputs)),
        outputs=tuple(TensorType(extent(r), t.dtype) for r, t in zip(outputs, call.outputs)),
    )
    if call.op == LOCAL_MAP:
        return local
    rule = rule_for(call)
    emptied = any(full.numel and not part.numel for full, part in zip(call.inputs, local.inputs))
    keeps_an_input = isinstance(rule, Windows) or getattr(rule, "addend", None) is not None
    if not any(t.numel for t in local.outputs) or (emptied and not keeps_an_input):
        # No kernel runs on an empty shard: what it would add to a reduction is nothing.
        reduction = rule.reduction if isinstance(rule, Factors) else "sum"
        fills = tuple((*t, neutral(reduction, t.dtype)) for t in local.outputs)
        return replace(local, op="mw.filled", args=(fills, DEVICE), kwargs={})

    args: list[Any] = list(call.args)
    if call.name in ("reshape", "expand", "unfold_backward", "diagonal_backward"):
        args[1] = local.outputs[0].shape
    elif call.name == "full":
        args[0] = local.outputs[0].shape
    elif call.name == "slice":
        args[2:4] = (cuts.below(inputs[0][args[1]], edge) for edge in args[2:4])
    elif call.name == "pad":
        dim = args[1]
        before = cuts.below(outputs[0][dim], args[2])
        args[2:4] = before, local.outputs[0].shape[dim] - local.inputs[0].shape[dim] - before
    elif call.name in ("convolution", "convolution_backward"):
        backward = call.name == "convolution_backward"
        if (groups := args[8 + backward]) > 1:
            mine, of_all = (side.inputs[1 + backward].shape[0] for side in (local, call))
            args[8 + backward] = groups * mine // of_all
    elif call.name == "lookup":
        args[2] = inputs[0][0]
    elif call.name == "lookup_backward":
        args[2] = outputs[0][0]
    elif call.name == "grouped_outer":
        args[1] = local.outputs[0].shape[0]
    elif isinstance(rule, Routed):
        args[3] = (*inputs, *outputs)[rule.experts][0]
    elif call.name.startswith("attention") and args[-2]:
        is_whole = local.inputs[0].shape[2] == call.inputs[0].shape[2]
        args[-2] = is_whole or inputs[0][2]
    elif call.name.startswith("attention") and isinstance(args[-3], tuple):
        if local.inputs[0].shape[2] < call.inputs[0].shape[2]:  # a band counts from the first row
            args[-3] = (args[-3][0], None, *args[-3][2:])
    elif call.name.startswith(("upsample", "_upsample")) and call.name.endswith("backward"):
        args[2] = local.outputs[0].shape
    elif call.name in ("native_layer_norm_backward", *NEED_CONTIGUOUS_OPERANDS) or (
        call.name in CONJUGATE_LAZILY and call.outputs[0].dtype.is_complex
    ):
        local = replace(local, op=f"mw.{call.name}")
    return replace(local, args=tuple(args))


def input_regions(call: Call, output: Region) -> list[Region] | None:
    """The part of each input that a part of the one output depends on, where the rule shows it."""
    rule = rule_for(call)
    if not isinstance(rule, Factors) or rule.heavy:
        return None
    if any(isinstance(dim, list) for dims in rule.dims for dim in dims):
        return None
    *operands, result = rule.dims
    named = {}
    for dim, (label, runs, size) in enumerate(zip(result, output, call.outputs[0].shape)):
        if label is not None and size > 1:
            named[label] = runs
        elif cuts.count(runs) < size and not (isinstance(rule, Windows) and dim == rule.dim):
            return None
    regions = [
        [
            named[label] if label in named and size > 1 else all_of
            for label, size, all_of in zip(dims, type.shape, whole(type.shape))
        ]
        for dims, type in zip(operands, call.inputs)
    ]
    if isinstance(rule, Windows):
        for part, (start, stop) in rule.windows.items():
            if rule.parent == 0:
                regions[0][rule.dim] = tuple((a + start, b + start) for a, b in output[rule.dim])
            else:
                inside = cuts.common(output[rule.dim], ((start, stop),))
                regions[part][rule.dim] = tuple((a - start, b - start) for a, b in inside)
    return list(map(tuple, regions))


def names_split_indices(rule: Rule, choice: Choice) -> bool:
    """Whether the call on a part depends on where in the whole that part lies."""
    call = rule.call
    if call.name == "lookup":
        return splits(choice.inputs[0], 0)
    if call.name == "lookup_backward":
        return splits(choice.outputs[0], 0)
    if isinstance(rule, Routed):
        return splits((*choice.inputs, *choice.outputs)[rule.experts], 0)
    return call.name.startswith("attention") and call.args[-2] and splits(choice.inputs[0], 2)


def splits(placement: Placement, dim: int) -> bool:
    return isinstance(placement, Split) and placement.dim == dim
