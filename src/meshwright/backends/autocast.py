"""CUDA's autocast table, for CPU tensors.

Torch's table for the CPU leaves `pow`, `sum`, `exp` and many more in 16 bits, where CUDA's takes
them in fp32. A capture is on the CPU whatever the device of the run, and a run on CPUs should
compute what it will on GPUs. So while the CPU's autocast is on, these rules stand in for its own.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch

LOW = """
    _convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
    _cudnn_rnn miopen_rnn
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution cudnn_convolution cudnn_convolution_transpose
    einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu
    rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
FP32 = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 pow reciprocal rsqrt sinh softplus tan
    group_norm layer_norm native_layer_norm rms_norm
    cdist cosine_similarity dist frobenius_norm logsumexp norm nuclear_norm pdist renorm
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss
    huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    nll_loss nll_loss2d poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
"""CUDA refuses `binary_cross_entropy`, which is safe only in fp32."""
FP32_UNLESS_ASKED = """
    cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum
"""
WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""
NOT_CAST = """
    _addmm_activation _native_multi_head_attention adaptive_avg_pool3d adaptive_max_pool3d
    cat conv1d conv2d conv3d cross_entropy_loss fractional_max_pool2d
    fractional_max_pool3d grid_sampler_2d grid_sampler_3d max_pool3d max_unpool2d max_unpool3d
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d stack
"""
"""Of the overloads that only the CPU's table casts. The others, such as linear algebra and FFTs,
lack a 16-bit kernel there in some release of torch that we support, and stay in fp32."""

_REGISTERING = threading.Lock()


@contextmanager
def casting_as_cuda(device_type: str) -> Iterator[None]:
    """This does not turn autocast on. It decides what autocast does, wherever it is on."""
    if device_type != "cpu":
        yield
        return
    with _REGISTERING:
        _register()
    with _torch.before_cpu_autocast():
        yield


@cache
def _register() -> None:
    _torch.register_before_cpu_autocast(rules())


def rules() -> dict[Any, Callable[..., Any] | None]:
    """The installed torch says which overloads have a rule, and the lists say which rule it is."""
    kinds = {LOW: _low, FP32: _fp32, FP32_UNLESS_ASKED: _fp32_unless_asked, WIDEST: _widest}
    rule_of = {name: rule for names, rule in kinds.items() for name in names.split()}
    found: dict[Any, Callable[..., Any] | None] = {
        op: None for op in _torch.autocast_operations("cpu") if _name(op) in NOT_CAST.split()
    }
    for op in _torch.autocast_operations("cuda"):
        if _name(op) in rule_of:
            found[op] = partial(rule_of[_name(op)], op)
    return found


@cache
def fp32_operations() -> frozenset[str]:
    """Those that the installed torch always takes in fp32 on CUDA."""
    return frozenset(map(_name, _torch.autocast_operations("cuda"))).intersection(FP32.split())


def _name(op: Any) -> str:
    return op.overloadpacket.__name__


def _is_cast(item: Any) -> bool:
    return (
        isinstance(item, Tensor)
        and item.is_floating_point()
        and item.dtype != torch.float64
        and item.device.type == "cpu"
    )


def _call_in(dtype: torch.dtype, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def cast(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return list(map(cast, item))
        return item.to(dtype) if _is_cast(item) else item

    return op(*map(cast, args), **{name: cast(item) for name, item in kwargs.items()})


def _low(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call_in(torch.get_autocast_dtype("cpu"), op, args, kwargs)


def _fp32(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call_in(torch.float32, op, args, kwargs)


def _fp32_unless_asked(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(item, torch.dtype) for item in (*args, *kwargs.values())):
        return op(*args, **kwargs)
    return _fp32(op, *args, **kwargs)


def _widest(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    types = {item.dtype for item in _torch.tree_leaves((args, kwargs)) if _is_cast(item)}
    return _fp32(op, *args, **kwargs) if len(types) > 1 else op(*args, **kwargs)
