"""Attention: what capture makes of a mask, and the kernels that a CPU can run."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import Applied, check_capture
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshwright.backends.cpu.backend import CpuBackend
from meshwright.backends.cuda.attention import unfused_backward, unfused_forward
from meshwright.ir import attention


def visible(offset=0):
    return torch.ones(5, 5, dtype=torch.bool).tril(offset)


def added(mask, hidden):
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(~mask, hidden)


# A mask, and what attention then gets: whether there is still a mask, and `is_causal`.
MASKS = {
    "causal": (visible, (False, True)),
    "causal by addition": (lambda: added(visible(), -torch.inf), (False, True)),
    "hiding nothing": (lambda: visible(5), (False, False)),
    "looking ahead": (lambda: visible(1), (True, False)),
    "a row with no key": (lambda: visible(-1), (True, False)),
    "a window": (lambda: visible() & ~visible(-2), (True, False)),
    "a soft penalty": (lambda: added(visible(), -3), (True, False)),
    "the first row for all": (lambda: visible()[:1], (True, False)),
    "transposed": (lambda: visible().T, (True, False)),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_causal_or_empty_mask_is_folded(name):
    mask, expected = MASKS[name]
    torch.manual_seed(0)
    tensors = torch.randn(3, 2, 2, 5, 4).double()
    graph = check_capture(Applied(lambda *x: F.scaled_dot_product_attention(*x, mask()), *tensors))
    (call,) = (node.call for node in graph.nodes if node.call.name == "attention")
    assert (call.args[3] is not None, call.args[4]) == expected


def use_unfused_kernels(monkeypatch):
    """Those that a GPU falls back on."""
    monkeypatch.setattr(CpuBackend, "attention", staticmethod(unfused_forward))
    monkeypatch.setattr(CpuBackend, "attention_backward", staticmethod(unfused_backward))


def with_blind_row():
    mask = torch.rand(2, 1, 19, 21) < 0.7
    mask[0, 0, 3] = False
    return mask


GIVEN = {
    "no mask": (lambda: None, False),
    "causal": (lambda: None, True),
    "a row with no key": (with_blind_row, False),
    "transposed": (lambda: (torch.rand(2, 4, 21, 19) < 0.7).mT, False),
    "transposed bias": (lambda: torch.randn(1, 4, 21, 19).double().mT, False),
    "every other column": (lambda: torch.randn(2, 1, 1, 42).double()[..., ::2], False),
    "one number for each row": (lambda: torch.randn(2, 1, 19, 1).double(), False),
}


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize("kernel", ["fused", "unfused"])
def test_a_kernel_gives_torchs_result_whatever_the_strides(kernel, given, kv_heads, monkeypatch):
    torch.manual_seed(0)
    if kernel == "unfused":
        use_unfused_kernels(monkeypatch)
    mask, causal = GIVEN[given][0](), GIVEN[given][1]
    q, gradient = torch.randn(2, 2, 19, 4, 6).double().transpose(2, 3)
    k, v = torch.randn(2, 2, kv_heads, 6, 21).double().mT
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(
            *leaves, mask, is_causal=causal, scale=0.3, enable_gqa=True
        )
    out, lse = attention.forward(q, k, v, mask, causal, 0.3)
    torch.testing.assert_close(out, expected)
    for saved in (out, lse), (out.contiguous(), lse.contiguous()):
        found = attention.backward(gradient, q, k, v, *saved, mask, causal, 0.3)
        wanted = torch.autograd.grad(expected, leaves, gradient, retain_graph=True)
        torch.testing.assert_close(tuple(found), wanted)


def test_unfused_attention_averages_a_row_that_the_lowest_number_hides():
    """As transformers masks padding. The row's log-sum-exp is too large to hold its length."""
    torch.manual_seed(0)
    *leaves, gradient = (x.requires_grad_() for x in torch.randn(4, 1, 2, 5, 4).double())
    mask = added(visible(-1), torch.finfo(torch.float64).min)
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*leaves, mask, scale=0.3)
    out, lse = unfused_forward(*leaves, mask, False, 0.3)
    found = unfused_backward(gradient, *leaves, out, lse, mask, False, 0.3)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, gradient))


def test_unfused_attention_serves_some_rows_of_a_causal_sequence(monkeypatch):
    torch.manual_seed(0)
    q, k, v, gradient = torch.randn(4, 1, 2, 8, 4).double()
    runs, rows = ((2, 4), (6, 8)), [2, 3, 6, 7]
    q, gradient = q[:, :, rows], gradient[:, :, rows]
    saved = attention.forward(q, k, v, None, runs, 0.3)
    wanted = attention.backward(gradient, q, k, v, *saved, None, runs, 0.3)
    use_unfused_kernels(monkeypatch)
    torch.testing.assert_close(attention.forward(q, k, v, None, runs, 0.3), saved)
    torch.testing.assert_close(
        attention.backward(gradient, q, k, v, *saved, None, runs, 0.3), wanted
    )
