"""The device's kernels: the CPU's own, but for those whose CUDA form has other rules or types."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from emulated import loader, waits

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")

_VIEWS = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("resize_", "set_", "is_set_to"),
}
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique"),
    *("_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
"""Their result, or its size, is read by the host."""
_NO_HOST_SCALARS = ("_fused_", "_amp_", "cat", "gather", "index_select", "searchsorted")
_ONLY_ON_CPU = ("cpu", "mkldnn", "_fused_sdp_choice")


def install():
    """Every operation that has a CPU kernel, and by now no CUDA one, gets the former."""
    has, library = torch._C._dispatch_has_kernel_for_dispatch_key, loader.library()
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition(".")[0].partition("::")
        if space != "aten" or has(full, "CUDA") or any(word in name for word in _ONLY_ON_CPU):
            continue
        if name in _VIEWS and has(full, "CPU"):
            library.add_view_kernel(full.encode())
        elif has(full, "CPU"):
            takes_host_scalars = not name.startswith(_NO_HOST_SCALARS)
            library.add_kernel(full.encode(), name in _WAITING, takes_host_scalars)


def host_alias(tensor):
    """The same memory as a CPU tensor, with no wait counted."""
    return torch.ops.emulated.host_alias(tensor) if tensor.is_cuda else tensor


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def raw_kernel(*names):
    """Registers a function, which runs below torch's modes as a kernel in C++ does."""

    def register(function):
        def run(*args, **kwargs):
            with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
                return function(*args, **kwargs)

        for name in names:
            _library.impl(name, run, "CUDA")
        return function

    return register


def kernel(*names, ignored=()):
    """Registers a function of CPU tensors. The arguments at `ignored` may be on any device."""

    def register(function):
        @raw_kernel(*names)
        def run(*args, **kwargs):
            args = [None if at in ignored else value for at, value in enumerate(args)]
            devices = {x.device for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
            found = " and ".join(sorted(map(str, devices)))
            require(len(devices) == 1, f"Expected all tensors to be on the same device: {found}")
            out, (device,) = kwargs.pop("out", None), devices
            args, kwargs = tree_map_only(torch.Tensor, host_alias, (args, kwargs))
            results = function(*args, **kwargs)
            if out is None:
                return tree_map_only(torch.Tensor, functools.partial(_on, device), results)
            require(out.dtype == results.dtype, f"Expected out to be {results.dtype}")
            host_alias(out.resize_(results.shape)).copy_(results)
            return out

        return function

    return register


def _on(device, tensor):
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    host_alias(result).copy_(tensor)
    return result


@raw_kernel("copy_")
def _copy(target, source, non_blocking=False):
    if target.is_cuda == source.is_cuda or not target.numel():
        host_alias(target).copy_(host_alias(source))
        return target
    host, way = (source, "from") if target.is_cuda else (target, "to")
    if non_blocking and host.is_pinned():
        start = waits.start_upload if target.is_cuda else waits.start_download
        start(host_alias(target), host_alias(source))
    else:
        waits.host_waits(f"copy {way} {'pageable memory' if non_blocking else 'the host'}")
        host_alias(target).copy_(host_alias(source))
    return target


@raw_kernel("record_stream")
def _record_stream(tensor, stream):
    """Memory is never reused early here."""


@kernel("_assert_async.msg")
def _assert_async(condition, message):
    require(len(message.encode()) < 255, "Message length must be smaller than 255")
    require(condition.item(), f"CUDA error: device-side assert triggered: {message}")


@raw_kernel("native_dropout")
def _dropout(x, p, train):
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _wide(tensor):
    """CUDA's kernels compute in at least fp32."""
    return tensor if tensor is None or tensor.itemsize >= 4 else tensor.float()


def _one_type(*tensors):
    types = {tensor.dtype for tensor in tensors if tensor is not None}
    require(len(types) == 1, f"expected one scalar type, but found {sorted(map(str, types))}")
    return types.pop()


def _product(a, b, out_dtype=None):
    dtype = _one_type(a, b)
    require(dtype.is_floating_point or dtype.is_complex, f"addmm_cuda not implemented for {dtype}")
    allowed = (None, dtype, _wide(a[:0]).dtype)
    require(out_dtype in allowed, "out_dtype must be the inputs' type, or fp32 for 16-bit inputs")
    return _wide(a) @ _wide(b)


@kernel(*(f"{op}{form}" for op in ("mm", "bmm") for form in ("", ".out", ".dtype", ".dtype_out")))
def _mm(a, b, out_dtype=None):
    return _product(a, b, out_dtype).to(out_dtype or a.dtype)


@kernel("addmm.dtype", "addmm.dtype_out", "baddbmm.dtype", "baddbmm.dtype_out")
def _addmm(term, a, b, out_dtype, beta=1, alpha=1):
    require(term.dtype in (out_dtype, a.dtype), "self must have out_dtype, or the type of mat1")
    product = alpha * _product(a, b, out_dtype)
    return (product + beta * _wide(term) if beta else product).to(out_dtype)


@kernel("_scaled_mm", "_scaled_mm.out")
def _scaled_mm(
    a, b, a_scales, b_scales, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False
):
    """With one scale for each factor, or one for each row of `a` and each column of `b`."""
    capability = torch.cuda.get_device_capability()
    require(capability >= (8, 9), "torch._scaled_mm needs compute capability >= 9.0 or 8.9")
    require(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0], "the shapes cannot be multiplied")
    require(not (b.shape[0] % 16 or b.shape[1] % 16), "mat2's shape must be divisible by 16")
    types = {a.dtype, b.dtype}
    require(types <= {torch.float8_e4m3fn, torch.float8_e5m2}, "Expected Float8 matrices")
    require(types != {torch.float8_e5m2}, "two Float8_e5m2 matrices are not supported")
    require(a.stride(1) == b.stride(0) == 1, "mat1 must be row-major, and mat2 column-major")
    edges = a.data_ptr(), b.data_ptr(), a.stride(0) * (len(a) > 1), b.stride(1)
    require(not any(edge % 16 for edge in edges), "rows must be aligned to 16 bytes")
    require(_one_type(a_scales, b_scales) == torch.float32, "scales must be float")
    if not a_scales.numel() == b_scales.numel() == 1:
        shapes = tuple(a_scales.shape), tuple(b_scales.shape)
        require(shapes == ((len(a), 1), (1, b.shape[1])), "Invalid scaling configuration")
        require(a_scales.is_contiguous() and b_scales.is_contiguous(), "scales must be contiguous")
        require(b.dtype == torch.float8_e4m3fn, "row-wise scaling needs mat2 in e4m3")
        require(out_dtype == torch.bfloat16, "row-wise scaling gives only bf16")
    product = a.float() @ b.float() * a_scales * b_scales
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


@kernel("convolution")
def _convolution(*arguments):
    """Without cuDNN, CUDA's results are contiguous, and torch's fake tensors count on that."""
    return aten.convolution(*arguments).contiguous()


@kernel("convolution_backward")
def _convolution_backward(*arguments):
    return tuple(g if g is None else g.contiguous() for g in aten.convolution_backward(*arguments))


def _softmaxes(name):
    forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward_data")

    @kernel(name)
    def _forward(x, dim, half_to_float):
        require(not half_to_float or x.dtype == torch.float16, "conversion is for Half only")
        return forward(x.float() if half_to_float else x, dim, False)

    @kernel(f"{name}_backward_data")
    def _backward(grad, out, dim, input_dtype):
        return backward(grad, out, dim, _one_type(grad, out)).to(input_dtype)


_softmaxes("_softmax")
_softmaxes("_log_softmax")


@kernel("native_layer_norm")
def _layer_norm(x, shape, weight, bias, eps):
    """The statistics stay in fp32, and weights of another type than `x` are refused."""
    dtype = _one_type(x, weight, bias)
    out, mean, rstd = aten.native_layer_norm(_wide(x), shape, _wide(weight), _wide(bias), eps)
    return out.to(dtype), mean, rstd


@kernel("native_layer_norm_backward")
def _layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    dtype = _one_type(grad, x, weight, bias)
    _one_type(_wide(x), mean, rstd)
    operands = (_wide(grad), _wide(x), shape, mean, rstd, _wide(weight), _wide(bias), wanted)
    found = aten.native_layer_norm_backward(*operands)
    return tuple(g if g is None else g.to(dtype) for g in found)


@kernel("_fused_rms_norm")
def _rms_norm(x, shape, weight, eps):
    dtype, x, dims = _one_type(x, weight), _wide(x), tuple(range(-len(shape), 0))
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(dtype).contiguous(), rstd


@kernel("_fused_rms_norm_backward")
def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    dtype, dims = _one_type(grad, x, weight), tuple(range(-len(shape), 0))
    unit, scaled = x * rstd, _wide(grad) * (1 if weight is None else weight)
    dx = rstd * (scaled - unit * (scaled * unit).mean(dims, keepdim=True))
    found = dx, (grad * unit).sum_to_size(shape)
    return tuple(g.to(dtype).contiguous() if on else None for g, on in zip(found, wanted))
