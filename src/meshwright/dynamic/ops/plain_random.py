"""In a run, random operations on plain tensors draw our numbers too, as in static mode."""

from typing import Any

from torch import Tensor

from meshwright import _torch
from meshwright.comm.transport import Transport
from meshwright.dynamic.ops import dispatch, operands
from meshwright.dynamic.ops.eager import Eager
from meshwright.dynamic.tensors import MeshTensor
from meshwright.ir.call import tensors_among
from meshwright.ir.schemas import draws_numbers


class PlainRandomMode(_torch.TorchDispatchMode):
    def __init__(self, transport: Transport) -> None:
        super().__init__()
        self._context = Eager(transport, None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would wrap each operation. It compiles nothing under a mode anyway."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types == (MeshTensor,) and not _torch.dispatch_mode_count():
            return dispatch.run(func, args, kwargs)  # which saves a second trip through torch
        _torch.allow_lazy_conjugation()
        if not draws_numbers(func, args, kwargs):
            return func(*args, **kwargs)
        tensors = tensors_among(args, kwargs)
        if operands.first_distributed(tensors) is not None:
            return func(*args, **kwargs)
        result = dispatch.operate(self._context, func, args, kwargs)
        device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        return result.to(device) if isinstance(result, Tensor) else result
