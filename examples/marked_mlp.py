"""A two-stage MLP with three marks, trained eagerly and then compiled.

torchrun --nproc-per-node 4 examples/marked_mlp.py [--no-compile]
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw

stage0 = mw.ProcessMesh([0, 1], dim_names=["tp"])
stage1 = mw.ProcessMesh([2, 3], dim_names=["tp"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a = mw.shard_tensor(nn.Parameter(torch.randn(8, 16) / 3), stage0, [mw.Shard(1)])
        self.b = mw.shard_tensor(nn.Parameter(torch.randn(16, 4) / 4), stage1, [mw.Shard(0)])

    def forward(self, x):
        hidden = mw.reshard(torch.relu(x @ self.a), stage1, [mw.Shard(1)])  # a pipeline hop
        return hidden @ self.b


torch.manual_seed(1)
loader = [(torch.randn(6, 8), torch.randn(6, 4))] * 5

# Dynamic mode: your own loop, in which a debugger and `print` work.
net = Net()
optimizer = mw.shard_optimizer(torch.optim.SGD(net.parameters(), lr=0.1))
dynamic = []
for x, y in loader:
    optimizer.zero_grad()
    loss = F.mse_loss(net(x), y)
    loss.backward()
    optimizer.step()
    dynamic.append(loss.item())  # every rank reads it

# Static mode: the same marks, and each call is one whole update.
net = Net()
optimizer = mw.shard_optimizer(torch.optim.SGD(net.parameters(), lr=0.1))
strategy = mw.Strategy(compile="--no-compile" not in sys.argv)
run = mw.to_static(net, loader, F.mse_loss, optimizer, strategy)
static = [run(x, y).item() for x, y in loader]

if stage0.is_main:
    print(mw.draw_layout(net.a))
    print(run.collectives())
    print("dynamic", dynamic)
    print("static ", static)
