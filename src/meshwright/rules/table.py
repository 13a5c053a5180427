"""The sharding rule of each operation, by its name without namespace and overload.

`rules/rule.py` has the forms that a rule takes, and `rules/notation.py` the short ways to write
them. Each rule needs a case in tests/rules/test_rules.py.
"""

from functools import lru_cache
from itertools import accumulate, pairwise

import torch

from meshwright.ir.call import Call, Operand
from meshwright.rules.images import IMAGES
from meshwright.rules.linalg import LINALG
from meshwright.rules.notation import Maker, along, broadcast, einsum, reducing
from meshwright.rules.rule import Attending, Dim, Factors, Reshape, Routed, Rule, Windows

_FIRST, _EITHER = ((0,),), ((0,), (1,))


def _linear_inputs(call: Call) -> tuple[tuple[int, ...], ...]:
    """Where an elementwise operation passes a partial sum through."""
    dtypes = [tensor.dtype for tensor in call.inputs]
    result, count = call.outputs[0].dtype, len(call.inputs)
    tensors = [isinstance(argument, Operand) for argument in call.args]
    match call.name:
        case "add" | "sub" | "rsub" if count == 2:
            sets: tuple[tuple[int, ...], ...] = ((0, 1),)
        case "add" if call.args[1:] == (0,):  # as Python's `sum` begins
            sets = _FIRST
        case "mul":
            sets = _EITHER[:count]
        case "div" if tensors[0] and not call.kwargs.get("rounding_mode"):
            sets = _FIRST
        case "where" if count == 3:
            sets = ((1, 2),)
        case "masked_fill" if count == 2 and call.args[2] == 0:
            sets = _FIRST
        case "_to_copy" if result.is_floating_point or not dtypes[0].is_floating_point:
            exact = result.itemsize >= min(dtypes[0].itemsize, 4)
            sets = _FIRST if exact or dtypes[0].is_floating_point else ()
        case name if (
            name in ("neg", "select", "collect", "pin", "pin_gradient")
            or name in _ACTIVATION_GRADIENTS
        ):
            sets = _FIRST
        case _:
            sets = ()
    return tuple(s for s in sets if torch.bool not in (result, *(dtypes[i] for i in s)))


def elementwise(call: Call) -> Rule:
    return Factors(call=call, dims=broadcast(call), linear=_linear_inputs(call))


def _reduction(call: Call) -> Rule:
    """Capture keeps the reduced dimensions, with size 1."""
    if call.inputs[0].dtype == torch.bool:
        return Factors(call=call, dims=broadcast(call, call.args[1]))
    if call.name == "sum":
        return Factors(call=call, dims=broadcast(call), linear=_FIRST)
    return Factors(
        call=call, dims=broadcast(call), reduction="max" if call.name == "amax" else "min"
    )


def _view_linearity(call: Call) -> tuple[tuple[int, ...], ...]:
    return () if call.outputs[0].dtype == torch.bool else (tuple(range(len(call.inputs))),)


def _permute(call: Call) -> Rule:
    order = call.args[1]
    return Factors(call=call, dims=[sorted(order), order], linear=_view_linearity(call))


def _windows(
    call: Call, dim: int, parent: int, windows: dict[int, tuple[int, int]], linear: bool = True
) -> Rule:
    sets = _view_linearity(call) if linear else ()
    dims = broadcast(call, [dim])
    return Windows(call=call, dims=dims, linear=sets, dim=dim, parent=parent, windows=windows)


def _slice(call: Call) -> Rule:
    _, dim, start, stop, step = call.args
    if step != 1:
        return Factors(call=call, dims=broadcast(call, [dim]), linear=_view_linearity(call))
    return _windows(call, dim, 0, {1: (start, stop)})


def _pad(call: Call) -> Rule:
    _, dim, before, _, fill = call.args
    return _windows(call, dim, 1, {0: (before, before + call.inputs[0].shape[dim])}, fill == 0)


def _cat(call: Call) -> Rule:
    dim = call.args[1]
    edges = list(accumulate((tensor.shape[dim] for tensor in call.inputs), initial=0))
    return _windows(call, dim, len(call.inputs), dict(enumerate(pairwise(edges))))


def _attention(call: Call) -> Rule:
    """Heads are (KV head, member of its group). Splitting the group replicates keys and values."""
    backward = call.name == "attention_backward"
    heads, kv_heads = (call.inputs[backward + i].shape[1] for i in range(2))
    head: Dim = [("kv", kv_heads), ("group", heads // kv_heads)]
    q: list[Dim] = ["batch", head, "row", None]
    kv: list[Dim] = ["batch", "kv", None, None]
    mask = [q[4 - len(tensor.shape) :] for tensor in call.inputs[6 if backward else 3 :]]
    dims = [q, q, kv, kv, q, q[:3], *mask, q, kv, kv] if backward else [q, kv, kv, *mask, q, q[:3]]
    is_square = len({call.inputs[backward + i].shape[2] for i in range(2)}) == 1
    travel = is_square and isinstance(call.args[-3], tuple | None)
    keys = tuple(tensor for tensor, own in enumerate(dims) if own is kv and travel)
    # Under a causal mask, later rows are more work.
    discouraged = "row" if call.args[-2] else None
    return Attending(call=call, dims=dims, heavy=True, discouraged=discouraged, keys=keys)


def _layer_norm(call: Call) -> Rule:
    """The saved statistics keep the leading dimensions, and their split."""
    normalised = len(call.args[1 if call.name == "native_layer_norm" else 2])
    return Factors(call=call, dims=broadcast(call, range(-normalised, 0)))


def _unfold(call: Call) -> Rule:
    """Windows along one dimension. Their elements are a new last one."""
    backward = call.name == "unfold_backward"
    rank = len((call.outputs if backward else call.inputs)[0].shape)
    if not rank:
        return Rule(call=call)
    plain: list[Dim] = [None if d == call.args[1 + backward] % rank else d for d in range(rank)]
    dims = [plain, [*plain, None]]
    return Factors(call=call, dims=dims[::-1] if backward else dims, linear=_view_linearity(call))


def _search(call: Call) -> Rule:
    """A table of one dimension serves all values. Any other has a row for each row of them."""
    if len(call.inputs) != 2 or not isinstance(call.args[1], Operand):
        return Rule(call=call)
    values: list[Dim] = list(range(len(call.outputs[0].shape)))
    table = [*values[: len(call.inputs[0].shape) - 1], None]
    return Factors(call=call, dims=[table, values, values])


def _against_a_set(call: Call) -> Rule | None:
    """Each element of the first operand is compared with all of the second."""
    if not isinstance(call.args[0], Operand):
        return None
    values: list[Dim] = list(range(len(call.outputs[0].shape)))
    others: list[list[Dim]] = [[None] * len(tensor.shape) for tensor in call.inputs[1:]]
    return Factors(call=call, dims=[values, *others, values])


def _gather_or_scatter(call: Call) -> Rule:
    shapes = [tensor.shape for tensor in call.inputs]
    if len(set(map(len, shapes))) > 1:
        return Rule(call=call)
    uneven = [dim for dim, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]
    return Factors(call=call, dims=broadcast(call, [call.args[1], *uneven]))


def _indexed(call: Call) -> tuple[list[Dim], list[list[Dim]], list[Dim]] | None:
    """The dimensions of `x`, of each index, and of `x[indices]`."""
    used = [dim for dim, index in enumerate(call.args[1]) if index is not None]
    indices = call.inputs[1 : 1 + len(used)]
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return None
    picks: list[Dim] = [("pick", i) for i in range(max(len(index.shape) for index in indices))]
    x: list[Dim] = [None if dim in used else dim for dim in range(len(call.inputs[0].shape))]
    rest = [dim for dim in x if dim is not None]
    at = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    return x, [picks[len(picks) - len(i.shape) :] for i in indices], rest[:at] + picks + rest[at:]


def _index(call: Call) -> Rule:
    if (found := _indexed(call)) is None:
        return Rule(call=call)
    x, indices, picked = found
    return Factors(call=call, dims=[x, *indices, picked])


def _index_put(call: Call) -> Rule:
    found, values = _indexed(call), len(call.inputs[-1].shape)
    if found is None or values > len(found[2]):
        return Rule(call=call)
    x, indices, picked = found
    if not call.argument(3, "accumulate", False) or call.inputs[0].dtype == torch.bool:
        indices = [[None] * len(index) for index in indices]
        picked = [dim if isinstance(dim, int) else None for dim in picked]
    return Factors(call=call, dims=[x, *indices, picked[len(picked) - values :], x], addend=0)


def _index_select_or_add(call: Call) -> Rule:
    rank = len(call.inputs[0].shape)
    if not rank or len(call.inputs[1].shape) != 1 or call.inputs[0].dtype == torch.bool:
        return Rule(call=call)
    x: list[Dim] = [None if dim == call.args[1] % rank else dim for dim in range(rank)]
    picked = ["pick" if dim is None else dim for dim in x]
    if call.name == "index_select":
        return Factors(call=call, dims=[x, ["pick"], picked])
    return Factors(call=call, dims=[x, ["pick"], picked, x], addend=0)


def _index_write(call: Call) -> Rule:
    """The index stays whole, and so does the dimension that it picks from."""
    rank = len(call.inputs[0].shape)
    x: list[Dim] = [None if dim == call.args[1] % rank else dim for dim in range(rank)]
    index, *source = (len(tensor.shape) for tensor in call.inputs[1:])
    sources = (x if own == rank else [None] * own for own in source)
    return Factors(call=call, dims=[x, [None] * index, *sources, x])


_ACTIVATION_GRADIENTS = {
    f"{name}_backward"
    for name in (
        *("gelu", "silu", "tanh", "sigmoid", "threshold", "softplus", "elu", "mish"),
        *("leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "logit", "softshrink"),
        "hardshrink",
    )
}
_UNTAGGED_ELEMENTWISE = (
    *("_to_copy", "full", "masked_fill", "floor_divide", "hardswish", "mish", "softplus"),
    *("bits", "uniform", "normal", "select", "collect", "pin", "pin_gradient"),
    *("polar", "complex", "_conj_physical", "rsub"),
)

RULES: dict[str, Maker] = {
    **dict.fromkeys((*_UNTAGGED_ELEMENTWISE, *_ACTIVATION_GRADIENTS), elementwise),
    "mm": einsum("m k, k n -> m n", heavy=True, linear=_EITHER),
    "bmm": einsum("b m k, b k n -> b m n", heavy=True, linear=_EITHER),
    "routed_mm": einsum("s k, e k n, s -> s n", Routed, heavy=True, linear=_EITHER, experts=1),
    "routed_outer": einsum("s k, s n, s -> e k n", Routed, heavy=True, linear=_EITHER, experts=3),
    # Splitting the width would save traffic here, but a tied head needs the vocabulary split.
    "lookup": einsum("v w, ... -> ... w", heavy=True, discouraged="w"),
    "lookup_backward": einsum("... w, ... -> v w", heavy=True, linear=_FIRST),
    **dict.fromkeys(("attention", "attention_backward"), _attention),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), _layer_norm),
    **dict.fromkeys(("sum", "amax", "amin"), _reduction),
    "mask_spans": lambda call: Factors(call=call, dims=broadcast(call, [3])),
    "reshape": lambda call: Reshape(call=call, linear=_view_linearity(call)),
    "expand": lambda call: Factors(call=call, dims=broadcast(call), linear=_view_linearity(call)),
    "permute": _permute,
    "slice": _slice,
    "pad": _pad,
    "cat": _cat,
    **dict.fromkeys(("_softmax", "_safe_softmax", "cumsum", "cumprod"), along(1, "dim")),
    **dict.fromkeys(("logcumsumexp", "cummax", "cummin"), along(1, "dim")),
    "view_as_complex": einsum("... _ -> ..."),
    "view_as_real": einsum("... -> ... _"),
    "_softmax_backward_data": along(2, "dim"),
    "slice_scatter": along(2, "dim", 0),
    "flip": along(1, "dims"),
    "roll": along(2, "dims"),
    "topk": along(2, "dim", -1),
    "sort": along(1, "dim", -1),
    **dict.fromkeys(("_fft_r2c", "_fft_c2c", "_fft_c2r"), along(1, "dim")),
    **dict.fromkeys(("prod", "median", "nanmedian"), reducing(1)),
    "mode": reducing(1, -1),
    "kthvalue": reducing(2, -1),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _gather_or_scatter),
    **dict.fromkeys(("unfold", "unfold_backward"), _unfold),
    "searchsorted": _search,
    "ctc": einsum("_ b _, b _, b, b -> b"),
    "ctc_backward": einsum("b, _ b _, b _, b, b -> _ b _"),
    **dict.fromkeys(("bucketize", "isin"), _against_a_set),
    "index": _index,
    "index_put": _index_put,
    **dict.fromkeys(("index_select", "index_add"), _index_select_or_add),
    **dict.fromkeys(("index_fill", "index_copy", "index_reduce"), _index_write),
    **IMAGES,
    **LINALG,
}


@lru_cache(maxsize=16384)
def rule_for(call: Call) -> Rule | None:
    """None for an operation with no rule, which runs replicated."""
    if call.op.split(".")[0] not in ("aten", "mw", "meshwright"):
        return None
    if call.name in RULES:
        return RULES[call.name](call)
    return elementwise(call) if torch.Tag.pointwise in getattr(call.target, "tags", ()) else None


def rule_or_whole(call: Call) -> Rule:
    return rule_for(call) or Rule(call=call)


def is_elementwise(call: Call) -> bool:
    """Whether it is one of torch's own, and each element follows from those at the same place."""
    if not call.op.startswith("aten."):
        return False
    is_tagged = torch.Tag.pointwise in getattr(call.target, "tags", ())
    return is_tagged or RULES.get(call.name) is elementwise
