"""A small model of our own, and batches for it."""

import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from support.compare import sgd

EAGER = mw.Strategy(compile=False)


class Block(nn.Module):
    def __init__(self, width, bias, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias), nn.Linear(2 * width, width, bias)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(F.gelu(self.up(x))))


class Mlp(nn.Module):
    def __init__(self, seed=0, blocks=2, width=6, bias=True, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block(width, bias, dropout) for _ in range(blocks))

    def forward(self, x, y=None):
        for block in self.blocks:
            x = block(x)
        return x


def vectors(count=3, rows=5, width=6):
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(2, rows, width, generator=generator)) for _ in range(count)]


def mse(output, batch):
    return F.mse_loss(output, batch[1])


def start(mesh, make_optimizer=sgd, dropout=0.0, mode="static", **strategy):
    model, options = Mlp(dropout=dropout), mw.Strategy(**{"compile": False, **strategy})
    optimizer = make_optimizer(model)
    return mw.distribute(
        model, optimizer, vectors()[0], mesh, loss_fn=mse, strategy=options, mode=mode
    )


class OwnStep(torch.optim.Adafactor):
    """A run cannot know what a `step` of the user's own looks at."""

    def step(self, closure=None):
        return super().step(closure)
