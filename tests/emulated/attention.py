"""CUDA's three fused attention kernels, with the shapes, strides and types that each demands."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from emulated.kernels import aten, kernel, raw_kernel, require

_NAME = "_scaled_dot_product_{}_attention"
_FLASH, _EFFICIENT, _CUDNN = map(_NAME.format, ("flash", "efficient", "cudnn"))
_HALVES = (torch.float16, torch.bfloat16)


def _forward(q, k, v, bias, dropout, causal, scale):
    require(not dropout, "the emulated device has no dropout inside attention")
    run, bias = aten._scaled_dot_product_flash_attention_for_cpu, _in_fp32(bias)[0]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    out, lse = run(*_one_width(q, k, v), 0.0, causal, attn_mask=bias, scale=scale)
    return out[..., : v.shape[3]].to(q.dtype), lse.contiguous()


def _backward(grad, q, k, v, out, lse, bias, causal, scale):
    require(lse.dtype == torch.float32, "the log-sum-exp must be fp32")
    run, bias = aten._scaled_dot_product_flash_attention_for_cpu_backward, _in_fp32(bias)[0]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    operands = *_one_width(grad, q, k, v, out), lse.contiguous()
    found = run(*operands, 0.0, causal, attn_mask=bias, scale=scale)
    return tuple(_like(x, g[..., : x.shape[3]]) for x, g in zip((q, k, v), found))


def _in_fp32(*tensors):
    return [x if x is None else x.float() for x in tensors]


def _one_width(*tensors):
    width = max(x.shape[3] for x in tensors)
    return [F.pad(x, (0, width - x.shape[3])) for x in _in_fp32(*tensors)]


def _like(model, values):
    same = model.shape == values.shape
    return torch.empty_like(model).copy_(values) if same else values.contiguous()


def _heads_inside_rows(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _check(types, *tensors):
    for x in (x for x in tensors if x is not None):
        require(x.dtype == tensors[0].dtype in types, f"this kernel does not take {x.dtype} here")
        strides = [stride for stride, size in zip(x.stride()[:3], x.shape) if size > 1]
        is_aligned = not any(n * x.itemsize % 16 for n in (x.storage_offset(), *strides))
        require(x.ndim == 4 and x.stride(3) == 1 and is_aligned, "rows must be dense and aligned")


def _check_flash(q, k, v, causal):
    _check(_HALVES, q, k, v)
    require(q.shape[3] == v.shape[3] <= 256 and q.shape[3] % 8 == 0, "unsupported head width")
    require(not causal or q.shape[2] == k.shape[2], "flash aligns its mask to the lower right")


@kernel(_FLASH)
def _flash(q, k, v, dropout=0.0, causal=False, debug=False, scale=None):
    _check_flash(q, k, v, causal)
    out, lse = _forward(q, k, v, None, dropout, causal, scale)
    state = [torch.zeros(shape, dtype=torch.uint64) for shape in ((2,), ())]
    return _like(q, out), lse, None, None, q.shape[2], k.shape[2], *state, q.new_empty(0)


@kernel(f"{_FLASH}_backward", ignored=(12, 13))
def _flash_backward(grad, q, k, v, out, lse, *rest, scale=None):
    causal = rest[5]
    _check_flash(q, k, v, causal)
    require(lse.is_contiguous(), "the log-sum-exp must be contiguous")
    return _backward(grad, q, k, v, out, lse, None, causal, scale)


def _sequences(q, k, v, query_edges, key_edges, most_queries, most_keys, causal, left, right):
    """Each one's queries, keys and bias. A causal mask and a window align to the lower right."""
    _check_flash(*(x.unsqueeze(0) for x in (q, k, v)), False)
    for edges, tokens, most in (query_edges, q, most_queries), (key_edges, k, most_keys):
        require(edges.dtype == torch.int32 and edges.is_contiguous(), "edges must be dense int32")
        require(len(edges) == len(query_edges) > 1, "there must be as many edges, and a sequence")
        require(edges[0] == 0 and edges[-1] == len(tokens), "tokens would be left unwritten")
        require(0 < edges.diff().min() <= edges.diff().max() <= most, "a wrong or empty length")
    require(most_queries > 1 or q.shape[1] == k.shape[1], "this is decoding, with another layout")
    left, right = (most_keys if n is None or n < 0 else n for n in (left, 0 if causal else right))
    require(causal or min(left, right) >= most_keys, "only causal windows are emulated")
    for (a, b), (c, d) in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist())):
        ahead = torch.arange(c - d, 0, device="cpu") - torch.arange(a - b, 0, device="cpu")[:, None]
        is_seen = (ahead >= -left) & (ahead <= right) | (not causal)
        require(is_seen.any(1).all(), "a query with no key gets a log-sum-exp of +inf")
        yield slice(a, b), slice(c, d), torch.where(is_seen, 0.0, -torch.inf)


def _batched(tokens):
    return tokens.transpose(0, 1).unsqueeze(0)


@kernel("_flash_attention_forward")
def _varlen(q, k, v, *rest, scale=None, window_size_left=None, window_size_right=None):
    *lengths, dropout, causal, _ = rest
    out, lse = torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    window = window_size_left, window_size_right
    for rows, keys, bias in _sequences(q, k, v, *lengths, causal, *window):
        own = _forward(*map(_batched, (q[rows], k[keys], v[keys])), bias, dropout, False, scale)
        out[rows], lse[:, rows] = own[0][0].transpose(0, 1), own[1][0]
    state = [torch.zeros(shape, dtype=torch.uint64) for shape in ((2,), ())]
    return out, lse, *state, q.new_empty(0)


@kernel("_flash_attention_backward")
def _varlen_backward(
    grad, q, k, v, out, lse, *rest, scale=None, window_size_left=None, window_size_right=None
):
    *lengths, _, causal, _, _ = rest
    require(lse.shape == q.shape[1::-1] and lse.is_contiguous(), "the log-sum-exp is by heads")
    totals, window = list(map(torch.empty_like, (q, k, v))), (window_size_left, window_size_right)
    for rows, keys, bias in _sequences(q, k, v, *lengths, causal, *window):
        tensors = map(_batched, (grad[rows], q[rows], k[keys], v[keys], out[rows]))
        terms = _backward(*tensors, lse[None, :, rows], bias, False, scale)
        for total, at, term in zip(totals, (rows, keys, keys), terms):
            total[at] = term[0].transpose(0, 1)
    return tuple(totals)


def _check_efficient(q, k, v, bias):
    _check((*_HALVES, torch.float32), q, k, v, bias)
    require(q.shape[1] == k.shape[1], "keys must have as many heads as queries")
    require(bias is None or bias.shape == (*q.shape[:3], k.shape[2]), "the bias must be expanded")


@kernel(_EFFICIENT)
def _efficient(q, k, v, bias, with_lse, dropout=0.0, causal=False, scale=None):
    _check_efficient(q, k, v, bias)
    out, lse = _forward(q, k, v, bias, dropout, causal, scale)
    lse = F.pad(lse, (0, -q.shape[2] % 32), value=torch.inf) if with_lse else lse[..., :0]
    return _heads_inside_rows(out), lse, torch.tensor(0), torch.tensor(0)


@kernel(f"{_EFFICIENT}_backward", ignored=(7, 8))
def _efficient_backward(
    grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, scale=None
):
    _check_efficient(q, k, v, bias)
    require(not wanted[3], "the emulated device has no gradient for the bias")
    require(lse.shape[2] % 32 == 0, "the log-sum-exp must be padded to a multiple of 32")
    require(out.transpose(1, 2).is_contiguous(), "the output must lie as the forward left it")
    found = _backward(grad, q, k, v, out, lse[..., : q.shape[2]], bias, causal, scale)
    return *map(_heads_inside_rows, found), None


def _check_cudnn(q, k, v):
    _check(_HALVES, q, k, v)
    require(all(x.shape[3] <= 256 and x.shape[3] % 8 == 0 for x in (q, v)), "unsupported width")
    require(k.shape[2] > 1, "cuDNN takes no single key")


@kernel(_CUDNN)
def _cudnn(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, scale=None):
    _check_cudnn(q, k, v)
    out, lse = _forward(q, k, v, bias, dropout, causal, scale)
    lse, state = lse.unsqueeze(-1) if with_lse else None, (torch.tensor(0), torch.tensor(0))
    return _like(q, out), lse, None, None, q.shape[2], k.shape[2], *state, None


@kernel(f"{_CUDNN}_backward")
def _cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, *rest, scale=None):
    _check_cudnn(q, k, v)
    require(lse.is_contiguous(), "the log-sum-exp must be contiguous")
    require(lse.shape == (*q.shape[:3], 1), "the log-sum-exp must have the forward's shape")
    strides = {tuple(n for n, size in zip(x.stride(), x.shape) if size > 1) for x in (grad, out)}
    require(len(strides) == 1, "the output and its gradient must lie alike")
    return _backward(grad, q, k, v, out, lse.view(q.shape[:3]), bias, rest[5], scale)


def _takes_halves(q, k, v):
    return all(x.is_cuda and x.dtype in _HALVES and x.stride(3) == 1 for x in (q, k, v))


def _flash_serves(q, k, v, bias, causal):
    """Torch would pad the width of a head to a multiple of 8."""
    fits = q.shape[3] == v.shape[3] <= 256 and (not causal or q.shape[2] == k.shape[2])
    return cuda.flash_sdp_enabled() and _takes_halves(q, k, v) and bias is None and fits


@raw_kernel("_fused_sdp_choice")
def _choice(q, k, v, bias=None, dropout=0.0, causal=False, scale=None, enable_gqa=False):
    """In the order of an H100."""
    is_grouped, width = q.shape[1] != k.shape[1], q.shape[3]
    is_allowed = cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    fits = width % 8 == 0 and width <= (128 if q.requires_grad else 256) and k.shape[2] > 1
    if (enable_gqa or not is_grouped) and is_allowed and _takes_halves(q, k, v) and fits:
        return SDPBackend.CUDNN_ATTENTION.value
    if (enable_gqa or not is_grouped) and _flash_serves(q, k, v, bias, causal):
        return SDPBackend.FLASH_ATTENTION.value
    if cuda.mem_efficient_sdp_enabled() and not is_grouped and q.itemsize <= 4:
        return SDPBackend.EFFICIENT_ATTENTION.value
    require(cuda.math_sdp_enabled(), "No available kernel. Aborting execution.")
    return SDPBackend.MATH.value


torch._C._can_use_flash_attention = lambda call, debug=False: _flash_serves(
    call.query, call.key, call.value, call.attn_mask, call.is_causal
)
