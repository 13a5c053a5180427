"""Capturing a model that branches on its data, by computing what it reads for the example batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.capture.recording.recorder import Recorder
from meshwright.ir.graph import Input
from meshwright.ir.node import Value, needed_for

aten = torch.ops.aten
_CPU = torch.device("cpu")


def follow_example(recorder: Recorder, numbers_of: Callable[[Input], Tensor]) -> None:
    """Where the model reads values, have the recorder compute them from its tape, and go on.

    The graph is then true of that batch alone, which is enough to plan the weights from.
    """
    recorder.on_numbers = _Answers(recorder, numbers_of)


class _Answers:
    def __init__(self, recorder: Recorder, numbers_of: Callable[[Input], Tensor]) -> None:
        self._recorder, self._numbers_of = recorder, numbers_of
        self._values: dict[Value, Tensor] = {}

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A selection by a mask stays an operation, since gradients pass through it."""
        with self._recorder:
            if func is aten.masked_select.default:
                tensor, mask = torch.broadcast_tensors(*args)
                return aten.index.Tensor(tensor, self._positions(mask))
            if func is aten.index.Tensor:
                return func(args[0], [p for index in args[1] for p in self._positions(index)])
            args, kwargs = _torch.tree_map_only(Tensor, self._numbers, (args, kwargs))
            with _torch.outside_dispatch_modes():
                result = func(*args, **kwargs)
            return _torch.tree_map_only(Tensor, aten.lift_fresh.default, result)

    def _positions(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        mask = self._numbers(index)
        with _torch.outside_dispatch_modes():
            found = [positions.contiguous() for positions in mask.nonzero().unbind(1)]
        return list(map(aten.lift_fresh.default, found))

    def _numbers(self, tensor: Tensor) -> Tensor:
        value, tape, values = self._recorder.value_of(tensor), self._recorder.tape, self._values
        nodes = [node for node in needed_for([value], tape.nodes) if node.outputs[0] not in values]
        read = {value, *(source for node in nodes for source in node.inputs)}
        with _torch.outside_dispatch_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for source in tape.inputs:
                if source.value in read and source.value not in values:
                    is_constant = source.kind == "constant"
                    real = (
                        self._recorder.constants[source.name]
                        if is_constant
                        else self._numbers_of(source)
                    )
                    values[source.value] = real.detach().to(_CPU, source.value.type.dtype)
            for node in nodes:
                results = node.call.evaluate([values[source] for source in node.inputs], _CPU)
                values.update(zip(node.outputs, results))
        return values[value]
