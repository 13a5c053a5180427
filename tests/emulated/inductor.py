"""Inductor on the emulated device. Triton's interpreter runs the kernels that it writes."""

import dataclasses
import os

import numpy as np
import torch

_NAMES = {"nearbyint": "round", "isfinited": "isfinite", "finitef": "isfinite"}


class _Driver:
    """Of a driver, compiling needs only the target and its shared memory."""

    @property
    def utils(self):
        return self

    def get_device_properties(self, index):
        size = torch.cuda.get_device_properties(index).shared_memory_per_block_optin
        return {"max_shared_mem": size}

    @staticmethod
    def is_active():
        return True

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        major, minor = torch.cuda.get_device_capability()
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_device(self):
        return torch.cuda.current_device()


def _elementwise(name):
    """A function of CUDA's libdevice, which the interpreter lacks, by torch's of the same name."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def call(*operands):
        arrays = [x.handle.data if isinstance(x, tl.tensor) else x for x in operands]
        function = getattr(torch, _NAMES.get(name, name))
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            values = function(*(torch.as_tensor(x) for x in arrays)).numpy()
        first = next(x for x in operands if isinstance(x, tl.tensor))
        scalar = tl.int1 if values.dtype == np.bool_ else first.dtype
        shape = any(getattr(x, "shape", None) for x in operands) and list(values.shape)
        values = values if scalar == tl.int1 else values.astype(first.handle.data.dtype)
        kind = tl.block_type(scalar, shape) if shape else scalar
        return tl.tensor(TensorHandle(values, scalar), kind)

    return call


def _reduce_in_pairs(self, operands):
    """The interpreter's own reduction calls the combining function once for each element."""
    rank = len(operands[0].shape)
    operands, axis = self.unravel(operands, self.axis)
    arrays, types = [x.handle.data for x in operands], [x.dtype for x in operands]
    while (size := arrays[0].shape[axis]) > 1:  # a power of two
        halves = [
            self.to_tensor(array.take(range(first, size, 2), axis), dtype)
            for first in (0, 1)
            for array, dtype in zip(arrays, types)
        ]
        joined = self.combine_fn.fn(*halves)
        arrays = [x.handle.data for x in (joined if len(arrays) > 1 else [joined])]
    if not self.keep_dims:
        arrays = [array.squeeze(axis) for array in arrays]
    elif self.axis is None:
        arrays = [array.reshape((1,) * rank) for array in arrays]
    return list(map(self.to_tensor, arrays, types))


def _rounding_to_nearest_even(convert):
    """The interpreter's own conversion to fp8 rounds ties up, and loses a carry."""

    def converted(numbers, source, target, rounding):
        if not (source.is_fp32() and target.is_fp8e4nv()):
            return convert(numbers, source, target, rounding)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return torch.tensor(numbers).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    return converted


def install():
    interprets = os.environ.setdefault("TRITON_INTERPRET", "1") == "1"
    import triton
    from triton.language.extra import libdevice

    backends = triton.backends.backends
    backends["nvidia"] = dataclasses.replace(backends["nvidia"], driver=_Driver)
    torch._C._dynamo.guards._empty_strided_cuda = lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device="cuda"
    )
    if not interprets:
        return
    from triton.runtime import interpreter
    from triton.runtime.interpreter import GridExecutor, ReduceOps

    # The interpreter would copy each tensor to the host and back, and it is there already.
    GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    interpreter._convert_float = _rounding_to_nearest_even(interpreter._convert_float)
    ReduceOps.generic_reduce = _reduce_in_pairs
    for name in dir(libdevice):
        if not name.startswith("_") and hasattr(torch, _NAMES.get(name, name)):
            setattr(libdevice, name, _elementwise(name))
