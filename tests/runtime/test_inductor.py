"""Faults of Inductor that must not reach a run."""

import pytest
import torch
from support.diffusion import tiny_dit

from meshwright._torch import without_tiled_outer_fusion


@pytest.mark.slow
def test_the_gradient_of_a_norm_of_a_transposed_tensor():
    """Without the guard, torch 2.13 is off by 6% here on a CPU with AVX2."""
    torch.manual_seed(0)
    block, condition = tiny_dit().blocks[0], torch.randn(8, 32)
    x, seed = (torch.randn(8, 32, 16).transpose(1, 2) for _ in range(2))
    wanted = torch.autograd.grad(block(x.requires_grad_(), condition), x, seed)
    with without_tiled_outer_fusion():
        found = torch.autograd.grad(torch.compile(block)(x, condition), x, seed)
    torch.testing.assert_close(found, wanted)
