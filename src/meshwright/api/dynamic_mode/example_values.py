"""Capturing a model that branches on its weights, by computing what it reads for the example."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.capture.recording.host_values import computed, query_of
from meshwright.capture.recording.recorder import Recorder
from meshwright.ir.graph import Input
from meshwright.ir.node import Value

aten = torch.ops.aten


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
        recorder = self._recorder
        query = query_of([recorder.value_of(tensor)], recorder.tape, recorder.constants)
        with _torch.outside_dispatch_modes():
            return computed(query, self._numbers_of, self._values)[0]
