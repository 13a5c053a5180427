"""Mixed precision in both modes: CUDA's autocast on any device, with norms and losses in fp32."""

import difflib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright._torch import tree_map_only, without_autocast, without_override_check
from meshwright.backends.autocast import casting_as_cuda, fp32_operations
from meshwright.capture.marks import capturing
from meshwright.errors import InputError
from meshwright.strategy import Strategy

LOW_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
"""The type of activations. With fp8, the compiler rounds the factors of some products further."""
_NORMS = frozenset({"layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm"})
_LOSSES = frozenset({"cross_entropy", "binary_cross_entropy"})
"""CUDA's table rounds the log-probabilities of the first to 16 bits, and refuses the second."""
_OPERATORS = {"__rpow__": "pow", "__rmatmul__": "matmul", "__rsub__": "sub", "__rdiv__": "div"}
"""Those that torch passes on under another name than their function's."""
_STATISTICS_AT = {F.batch_norm: 1, F.instance_norm: 1, torch.batch_norm: 3, torch.instance_norm: 3}
_BACKWARD = {f: without_override_check(f) for f in (Tensor.backward, torch.autograd.backward)}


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


def check_autocast(strategy: Strategy, device_type: str) -> None:
    """A run stores, sends and scales by its strategy, so it cannot follow its caller's autocast."""
    if torch.is_autocast_enabled(device_type):
        asked = torch.get_autocast_dtype(device_type)
        if asked != LOW_TYPES.get(strategy.precision):
            name = next((name for name, dtype in LOW_TYPES.items() if dtype == asked), "fp32")
            raise InputError(
                f'the run is called under autocast, and its precision is "{strategy.precision}". '
                f'Give Strategy(precision="{name}", autocast=True), or call it outside autocast.'
            )


@contextmanager
def mixed_precision(
    strategy: Strategy, device_type: str, on_region: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Run a model's forward pass as the strategy asks.

    `on_region` is called where a model's own autocast for CUDA acts on the CPU.
    """
    low = LOW_TYPES.get(strategy.precision)
    with ExitStack() as stack:
        if low is not None:
            # With the cache, every use of a tied weight would add to one low-precision gradient.
            stack.enter_context(torch.autocast(device_type, low, cache_enabled=False))
        if capturing():
            stack.enter_context(_as_under_cuda_autocast(low))
        else:
            follows = low is not None and device_type == "cpu"
            stack.enter_context(casts(strategy, device_type, on_region if follows else None))
        yield


@contextmanager
def casts(
    strategy: Strategy, device_type: str, on_region: Callable[[], None] | None = lambda: None
) -> Iterator[None]:
    """What happens to each call, beside autocast. A capture applies it as it records the call.

    With no `on_region`, a model's own autocast for CUDA does not act on the CPU.
    """
    low = LOW_TYPES.get(strategy.precision)
    with ExitStack() as stack:
        stack.enter_context(casting_as_cuda(device_type))
        if on_region is not None:
            stack.enter_context(_CudaAutocastOnCpu(low, on_region))
        if low is not None:
            stack.enter_context(_Forced(strategy, device_type))
        yield


@contextmanager
def _as_under_cuda_autocast(low: torch.dtype | None) -> Iterator[None]:
    before = _cuda_autocast()
    _set_cuda_autocast(low is not None, low or before[1])
    try:
        yield
    finally:
        _set_cuda_autocast(*before)


@contextmanager
def backward_precision(strategy: Strategy, device_type: str, has_regions: bool) -> Iterator[None]:
    """A module that the model checkpoints runs again in the backward pass, and is cast as it was.

    Following regions for CUDA slows every operation, so it is only for a model that has some.
    """
    with ExitStack() as stack:
        stack.enter_context(casting_as_cuda(device_type))
        if capturing():
            stack.enter_context(_as_under_cuda_autocast(LOW_TYPES.get(strategy.precision)))
        elif has_regions:
            stack.enter_context(_CudaAutocastOnCpu(LOW_TYPES.get(strategy.precision), lambda: None))
        yield


class _CudaAutocastOnCpu(TorchFunctionMode):
    """A model's own `autocast("cuda", ...)` acts on CPU tensors too, such as those of a capture.

    `low` is the type of the autocast that the whole model is under, if any.
    """

    def __init__(self, low: torch.dtype | None, on_region: Callable[[], None]) -> None:
        super().__init__()
        self._low, self._on_region = low, on_region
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
        if func in _BACKWARD:  # Otherwise this mode would be off for as long as it takes.
            with _CudaAutocastOnCpu(self._low, self._on_region):
                return _BACKWARD[func](*args, **(kwargs or {}))
        enabled, dtype = _cuda_autocast()
        if (enabled, dtype) == self._outside or not (enabled or torch.is_autocast_enabled("cpu")):
            return func(*args, **(kwargs or {}))
        self._on_region()
        with torch.autocast("cpu", dtype, enabled, cache_enabled=False):
            return func(*args, **(kwargs or {}))


def _cuda_autocast() -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")


def _set_cuda_autocast(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", dtype)


class _Forced(TorchFunctionMode):
    """With fp32 weights and autocast turned off by the model, only the user's lists hold."""

    def __init__(self, strategy: Strategy, device_type: str) -> None:
        super().__init__()
        self._device_type, self._has_low_weights = device_type, not strategy.autocast
        self._low = LOW_TYPES[strategy.precision]
        self._asked = {
            **dict.fromkeys(strategy.high_precision_ops, torch.float32),
            **dict.fromkeys(strategy.low_precision_ops, self._low),
        }
        self._types = dict.fromkeys((*_NORMS, *_LOSSES), torch.float32) | self._asked
        # A norm hands on the type that it was given, unless the weights are fp32 and CUDA's widens.
        widening = _NORMS.intersection(fp32_operations()) if strategy.autocast else frozenset()
        self._keeping_type = _NORMS - widening

    def _is_autocast_on(self) -> bool:
        return all(map(torch.is_autocast_enabled, {self._device_type, "cuda"}))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, called = kwargs or {}, getattr(func, "__name__", "")
        name = _OPERATORS.get(called, called.strip("_"))
        dtype = self._types.get(name)
        writes = called == f"{name}_" or kwargs.get("out") is not None or kwargs.get("inplace")
        if dtype is None or writes:
            return func(*args, **kwargs)
        if not (name in self._asked or self._has_low_weights or self._is_autocast_on()):
            return func(*args, **kwargs)

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.dtype in (self._low, torch.float32) else tensor

        cast_args, cast_kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        with without_autocast():
            result = func(*cast_args, **cast_kwargs)
        statistics = zip(_statistics(func, args, kwargs), _statistics(func, cast_args, cast_kwargs))
        for kept, updated in statistics:
            if updated is not kept:
                kept.detach().copy_(updated)
        return result.to(args[0].dtype) if name in self._keeping_type and args else result


def _statistics(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The running mean and variance that a norm updates in place, and so in a cast's copies."""
    first = _STATISTICS_AT.get(func)
    if first is None:
        return []
    return [*args[first : first + 2], kwargs.get("running_mean"), kwargs.get("running_var")]
