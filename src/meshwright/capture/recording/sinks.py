"""Recording attention with sinks as fused attention. Torch has no function for it, so models write:

    scores = cat([q @ k.mT * scale + mask, sinks], -1)
    out = softmax(scores - scores.max(-1), -1)[..., :-1] @ v

At the last product we look back at the calls that led to it. Those stay on the tape, and are
dropped with their scores unless something else reads them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright._torch import gradient_hooks, outside_dispatch_modes
from meshwright.capture.recording.recorder import Recorder
from meshwright.errors import CaptureError
from meshwright.ir.node import Value
from meshwright.rules.decompositions.attention import Emitter, with_sinks

_SPELLINGS: dict[str, tuple[Callable[..., Any], ...]] = {
    "matmul": (torch.matmul, Tensor.matmul, Tensor.__matmul__),
    "mul": (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__),
    "div": (torch.div, Tensor.div, Tensor.__truediv__),
    "add": (torch.add, Tensor.add, Tensor.__add__),
    "sub": (torch.sub, Tensor.sub, Tensor.__sub__),
    "masked_fill": (torch.masked_fill, Tensor.masked_fill),
    "cat": (torch.cat, torch.concat),
    "softmax": (F.softmax, torch.softmax, Tensor.softmax),
    "index": (Tensor.__getitem__,),
    "dropout": (F.dropout,),
    "cast": (Tensor.to, Tensor.float, Tensor.type_as),
}
_NAMES = {function: name for name, functions in _SPELLINGS.items() for function in functions}


class _Made(NamedTuple):
    """A call, with the values that its tensors and its result had then."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[tuple[Tensor, Value]]
    with_grad: bool

    def is_along_keys(self) -> bool:
        return (*self.args[1:], self.kwargs.get("dim"))[0] in (-1, 3)


class Sinks:
    """It has to see each call that the model makes."""

    def __init__(self, recorder: Recorder, emitter: Emitter) -> None:
        self._recorder, self._emitter = recorder, emitter
        self._made: dict[int, _Made] = {}
        self._bypassed: list[Tensor] = []

    def forget_tensors(self) -> None:
        self._made.clear()
        self._bypassed.clear()

    def refuse_late_hooks(self) -> None:
        if any(map(_is_watched, self._bypassed)):
            raise CaptureError(
                "it asks for the gradient of the scores of attention with sinks, which runs fused. "
                'Ask before they are multiplied with the values, or use mode="dynamic"'
            )

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, name = func(*args, **kwargs), _NAMES.get(func)
        if name is None or not args or getattr(result, "ndim", 0) != 4 or result is args[0]:
            return result
        operands = [x for x in (args[0] if name == "cat" else args) if isinstance(x, Tensor)]
        if name != "matmul" and not any(id(x) in self._made for x in operands[:1]):
            return result
        if (
            name == "matmul"
            and not kwargs
            and (out := self._fused(args[0], args[1], result)) is not None
        ):
            return out
        tensors = [(x, self._recorder.value_of(x)) for x in (*operands, result)]
        self._made[id(result)] = _Made(name, args, kwargs, tensors, torch.is_grad_enabled())
        return result

    def _history(self, tensor: Tensor, dtype: torch.dtype) -> list[_Made]:
        """The calls that led to it by their first operands, as far as they may be left out."""
        found = []
        while (made := self._made.get(id(tensor))) and made.with_grad == torch.is_grad_enabled():
            is_changed = any(self._recorder.value_of(x) is not then for x, then in made.tensors)
            if (
                is_changed
                or _is_watched(tensor)
                or torch.promote_types(tensor.dtype, dtype) != tensor.dtype
            ):
                break
            found.append(made)
            if made.name == "matmul":
                break
            tensor = made.tensors[0][0]
        return found

    def _fused(self, weights: Tensor, v: Tensor, plain: Tensor) -> Tensor | None:
        history = self._history(weights, plain.dtype)
        steps = [made for made in reversed(history) if not self._changes_nothing(made)]
        if [made.name for made in (*steps[:1], *steps[-3:])] != [
            "matmul",
            "cat",
            "softmax",
            "index",
        ]:
            return None
        product, *between, joined, softmax, index = steps
        (q, _), (turned, _), (scores, _) = product.tensors
        _, *added, _ = (tensor for tensor, _ in joined.tensors)
        if (
            product.kwargs
            or scores.dtype != plain.dtype
            or not (joined.is_along_keys() and softmax.is_along_keys())
            or [x.shape for x in added] != [(*scores.shape[:3], 1)]
            or not _drops_the_last(index.args[1], scores.shape[3])
        ):
            return None
        scale, mask = 1.0, None
        if between and (mask := self._mask(between[-1])) is not None:
            between.pop()
        for made in between:
            if (
                made.name not in ("mul", "div")
                or made.kwargs
                or type(made.args[1]) not in (int, float)
            ):
                return None
            scale = scale * made.args[1] if made.name == "mul" else scale / made.args[1]
        q, k, v = (x.to(plain.dtype) for x in (q, turned.mT, v))
        out = (
            with_sinks(self._emitter, q, k, v, mask, scale, added[0].squeeze(3))
            if scale > 0
            else None
        )
        if out is not None:
            self._bypassed += [made.tensors[-1][0] for made in history]
        return None if out is None else out.contiguous()

    def _changes_nothing(self, made: _Made) -> bool:
        """That includes taking each row's maximum from it, before the softmax."""
        if made.name == "dropout":
            return made.kwargs.get("p") == 0 or made.kwargs.get("training") is False
        if made.name != "sub" or len(made.tensors) != 3 or made.kwargs:
            return made.name == "cast"
        (row, of_row), (shift, value), _ = made.tensors
        node, before = self._recorder.tape.producer.get(value), self._made.get(id(row))
        while before is not None and before.name == "cast":
            before = self._made.get(id(before.tensors[0][0]))
        is_maximum = (
            node is not None and node.call.name in ("max", "amax") and node.inputs == (of_row,)
        )
        return (
            is_maximum and shift.shape[3:] == (1,) and before is not None and before.name == "cat"
        )

    def _mask(self, made: _Made) -> Tensor | None:
        """Beside a sink, the lowest number hides a key just as a boolean mask does."""
        if made.kwargs or len(made.tensors) != 3:
            return None
        recorder, (mask, value) = self._recorder, made.tensors[1]
        if made.name == "masked_fill":
            return ~mask if made.args[2] <= torch.finfo(made.args[0].dtype).min else None
        if made.name != "add" or not mask.is_floating_point():
            return None
        node = recorder.tape.producer.get(value)
        if (
            node is None
            or node.call.name != "where"
            or [x.shape for x in node.inputs[1:]] != [(), ()]
        ):
            return mask
        shown, hidden = map(recorder.known, node.inputs[1:])
        with outside_dispatch_modes():
            is_plain = bool(
                shown == 0 and hidden is not None and hidden <= torch.finfo(mask.dtype).min
            )
        return recorder.tensor_of(node.inputs[0]) if is_plain else mask


def _is_watched(tensor: Tensor) -> bool:
    return tensor.retains_grad or bool(gradient_hooks(tensor)[0])


def _drops_the_last(index: Any, keys: int) -> bool:
    everything = slice(None)
    if not isinstance(index, tuple) or not all(type(i) is slice or i is ... for i in index):
        return False
    if index[:-1] not in ((...,), (everything,) * 3) or index[-1] is ...:
        return False
    return index[-1].indices(keys + 1) == (0, keys, 1)
