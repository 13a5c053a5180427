"""Mixed precision: torch's autocast, with norms and the user's lists held to their types."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright._torch import tree_map_only
from meshwright.errors import InputError
from meshwright.graph.marks import capturing
from meshwright.strategy import Strategy

LOW_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NORMS = frozenset({"layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm"})
_LOSSES = frozenset({"cross_entropy", "nll_loss", "mse_loss", "log_softmax", "logsumexp"})


def compute_type(strategy: Strategy, master: torch.dtype) -> torch.dtype:
    """The type in which the model reads a parameter whose master copy has the type `master`."""
    if strategy.autocast or not master.is_floating_point:
        return master
    return LOW_TYPES.get(strategy.precision, master)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in LOW_TYPES.values() else tensor


def check_op_names(strategy: Strategy) -> None:
    known = {*dir(torch), *dir(torch.nn.functional), *dir(Tensor)}
    for field in ("high_precision_ops", "low_precision_ops"):
        for name in getattr(strategy, field):
            if name not in known or name.endswith("_"):
                (near,) = difflib.get_close_matches(name.rstrip("_"), sorted(known), 1, 0)
                raise InputError(
                    f'{field} names "{name}", which is no torch function that makes a new '
                    f'tensor. The nearest is "{near}".'
                )


@contextmanager
def mixed_precision(strategy: Strategy, device_type: str) -> Iterator[None]:
    """Run a model's forward pass as the strategy asks."""
    if strategy.precision == "fp32":
        with _CudaAutocastOnCpu() if capturing() else nullcontext():
            yield
        return
    low = LOW_TYPES[strategy.precision]
    # With the cache, every use of a tied weight would add to one low-precision gradient.
    with (
        torch.autocast(device_type, low, cache_enabled=False),
        _CudaAutocastOnCpu(low) if capturing() else nullcontext(),
        _Forced(strategy, device_type),
    ):
        yield


class _CudaAutocastOnCpu(TorchFunctionMode):
    """A capture runs on the CPU, so a model's own `autocast("cuda", ...)` must act there too.

    `low` is the type of the autocast that the whole model is under, if any.
    """

    def __init__(self, low: torch.dtype | None = None) -> None:
        super().__init__()
        self._outside = (low is not None, low or torch.get_autocast_dtype("cuda"))

    def __enter__(self) -> "_CudaAutocastOnCpu":
        self._before = _cuda_autocast()
        _set_cuda_autocast(*self._outside)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        _set_cuda_autocast(*self._before)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        enabled, dtype = _cuda_autocast()
        if (enabled, dtype) == self._outside:
            return func(*args, **(kwargs or {}))
        with torch.autocast("cpu", dtype, enabled, cache_enabled=False):
            return func(*args, **(kwargs or {}))


def _cuda_autocast() -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")


def _set_cuda_autocast(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", dtype)


class _Forced(TorchFunctionMode):
    def __init__(self, strategy: Strategy, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type
        self._low = LOW_TYPES[strategy.precision]
        self._types = {
            **dict.fromkeys((*_NORMS, *_LOSSES, *strategy.high_precision_ops), torch.float32),
            **dict.fromkeys(strategy.low_precision_ops, self._low),
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        dtype = self._types.get(name)
        if dtype is None or func.__name__ == f"{name}_":
            return func(*args, **(kwargs or {}))

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.dtype in (self._low, torch.float32) else tensor

        cast_args, cast_kwargs = tree_map_only(Tensor, cast, (args, kwargs or {}))
        with torch.autocast(self._device_type, enabled=False):
            result = func(*cast_args, **cast_kwargs)
        # A norm takes its statistics in fp32, and hands on the type that it was given.
        return result.to(args[0].dtype) if name in _NORMS and args else result
