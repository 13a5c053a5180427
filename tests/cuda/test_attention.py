"""Attention on CUDA's kernels, against plain PyTorch in double precision."""

import pytest
import torch
import torch.nn.functional as F
from support.compare import distance
from support.cuda import attention_kernels
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshwright.ir import attention

pytestmark = pytest.mark.cuda

# The kernel expected, the type, the width of a head, the KV heads of 4, and the mask.
PATHS = [
    ("cudnn", torch.bfloat16, 128, 2, "causal"),
    ("cudnn", torch.float16, 64, 4, None),
    ("flash", torch.bfloat16, 64, 4, "causal"),
    ("flash", torch.float16, 64, 2, None),
    ("flash", torch.bfloat16, 128, 1, "causal"),
    ("efficient", torch.bfloat16, 64, 2, "causal"),
    ("efficient", torch.float32, 64, 4, None),
    ("efficient", torch.float32, 32, 2, "causal"),
    ("efficient", torch.float32, 32, 4, "padding"),
    ("efficient", torch.float16, 64, 2, "padding"),
    ("efficient", torch.bfloat16, 64, 4, "bias"),
    ("unfused", torch.float32, 12, 2, "causal"),
    ("unfused", torch.float64, 16, 4, "padding"),
]
LENGTH = 37  # no multiple of any kernel's tile
ALLOWED = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def mask_of(kind, dtype):
    if kind == "bias":
        return torch.randn(1, 4, LENGTH, LENGTH, device="cuda").to(dtype)
    if kind == "padding":
        return (torch.arange(LENGTH) < torch.tensor([LENGTH, 20]).view(2, 1, 1, 1)).cuda()
    return None


def in_double_precision(tensors, gradient, mask, causal):
    leaves = [x.to(torch.float64, copy=True).requires_grad_() for x in tensors]
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    with sdpa_kernel(SDPBackend.MATH):
        out = F.scaled_dot_product_attention(
            *leaves, mask, is_causal=causal, scale=0.2, enable_gqa=True
        )
    return out, *torch.autograd.grad(out, leaves, gradient.double())


@pytest.mark.parametrize("moved", [False, True], ids=["as saved", "with other strides"])
@pytest.mark.parametrize(("kernel", "dtype", "width", "kv_heads", "masked"), PATHS)
def test_attention_is_exact_to_the_precision_of_its_type(
    kernel, dtype, width, kv_heads, masked, moved
):
    if torch.cuda.get_device_capability() < (8, 0) and dtype.itemsize == 2:
        pytest.skip("needs an Ampere GPU or a later one")
    torch.manual_seed(0)
    margin = 3 if moved else 0  # rows that start at odd places
    q, gradient, k, v = (
        torch.randn(2, LENGTH, heads, margin + width, device="cuda")
        .to(dtype)[..., margin:]
        .transpose(1, 2)
        for heads in (4, 4, kv_heads, kv_heads)
    )
    mask, causal = mask_of(masked, dtype), masked == "causal"
    allowed = [ALLOWED.get(kernel, SDPBackend.EFFICIENT_ATTENTION), SDPBackend.MATH]
    with attention_kernels() as used, sdpa_kernel(allowed, set_priority=True):
        saved = attention.forward(q, k, v, mask, causal, 0.2)
        saved = [x.contiguous() if moved else x for x in saved]
        found = saved[0], *attention.backward(gradient, q, k, v, *saved, mask, causal, 0.2)
    assert used == (set() if kernel == "unfused" else {kernel})

    exact = in_double_precision((q, k, v), gradient, mask, causal)
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5 if dtype == torch.float32 else 1e-12)
    for actual, wanted in zip(found, exact, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, dtype)
        assert distance(actual, wanted) <= tolerance * wanted.norm().item()


@pytest.mark.parametrize(("width", "keys"), [(64, 128), (128, 128), (256, 128), (64, 1)])
def test_the_kernel_is_the_one_that_torch_prefers(width, keys):
    q, k = (torch.randn(2, 4, n, width, device="cuda").bfloat16() for n in (128, keys))
    preferred = SDPBackend(torch._fused_sdp_choice(q.detach().requires_grad_(), k, k))
    with attention_kernels() as used:
        saved = attention.forward(q, k, k, None, False, 0.2)
        attention.backward(q, q, k, k, *saved, None, False, 0.2)
    assert used == {preferred.name.partition("_")[0].lower()}
