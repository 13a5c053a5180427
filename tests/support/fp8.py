"""A model whose sums are exact in any order, so that only fp8's own rounding decides its bits."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from meshwright.job.simulator import simulate
from support.compare import on_mesh

LAYOUTS = {
    "one device": ({"dp": 1}, {}),
    "dp": ({"dp": 3}, {"sharding_stage": 3, "autocast": True}),
    "tp": ({"tp": 2}, {"recompute": "full"}),
    "uneven tp, by sequence": ({"tp": 3}, {"sequence_parallel": True}),
    "cp": ({"cp": 2}, {"micro_batches": 3}),
    "pp": ({"pp": 2}, {"micro_batches": 2, "schedule": "zero_bubble"}),
}
WIDTH, HIDDEN = 20, 24


def rounded(rows):
    """Each row is scaled by the power of two that brings its largest number into [128, 256)."""
    peaks = rows.double().abs().amax(-1, keepdim=True).clamp(min=2.0**-60)
    scales = 2 ** (peaks.log2().floor() - 7)
    return (rows / scales).float().to(torch.float8_e4m3fn).double() * scales


class LinearInFp8(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (rounded(x) @ rounded(weight).T).bfloat16()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        of_x = (rounded(gradient) @ rounded(weight.T).T).bfloat16()
        return of_x, gradient.flatten(0, 1).T @ x.flatten(0, 1)


def numbers(*shape, generator):
    """They span so many powers of two that the scale decides which of them lose digits."""
    powers = torch.randint(-24, 1, shape, generator=generator)
    return (torch.randn(shape, generator=generator) * 2.0**powers).bfloat16().float()


class Exact(nn.Module):
    """Each matrix has one number in a row and in a column at most, so no sum has two terms.

    The gradient of `head` shows the result of both layers, and that of `shift` the gradient of
    their input.
    """

    def __init__(self, by_hand=False):
        super().__init__()
        generator, self.by_hand = torch.Generator().manual_seed(0), by_hand
        self.shift = nn.Parameter(torch.zeros(WIDTH))
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False)
        self.head = nn.Linear(WIDTH, WIDTH, False)
        places = torch.eye(HIDDEN)[torch.randperm(HIDDEN, generator=generator), :WIDTH]
        self.up.weight.data = places * (1 + torch.rand(WIDTH, generator=generator)).bfloat16()
        self.down.weight.data = self.up.weight.detach().T.flip(0).contiguous()
        self.head.weight.data = torch.eye(WIDTH)

    def forward(self, x, slope):
        x = x + self.shift
        for layer in self.up, self.down:
            x = LinearInFp8.apply(x, layer.weight) if self.by_hand else layer(x)
        return (self.head(x).float() * slope).sum()


def exact_batch():
    """One token has a slope, so each gradient is a product of that token's numbers alone.

    The others are larger, and would change its scales if it shared any with them.
    """
    generator = torch.Generator().manual_seed(1)
    x, slope = numbers(2, 6, 4, WIDTH, generator=generator)
    is_chosen = F.one_hot(torch.tensor(13), 24).view(6, 4, 1).bool()
    return torch.where(is_chosen, x, 1024 * x), slope * is_chosen


def assert_exactly_fp8(sizes, options, device="cpu"):
    x, slope = exact_batch()
    batch, expected = (x.bfloat16(), slope), {}
    for by_hand in False, True:
        model = Exact(by_hand).bfloat16()
        model(*batch).backward()
        expected[by_hand] = {name: p.grad for name, p in model.named_parameters()}
    assert not any(torch.equal(expected[True][name], g) for name, g in expected[False].items())
    run = partial(on_mesh, make_model=Exact, batches=[batch], precision="fp8", **options)
    for record in simulate(sizes, run, device=device):
        found = {name: gradient.bfloat16() for name, gradient in record.gradients[0].items()}
        torch.testing.assert_close(found, expected[True], rtol=0, atol=0)
