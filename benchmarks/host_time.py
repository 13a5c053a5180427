"""The host's time for one Llama layer's forward and backward pass, beside torch's own DTensor.

    torchrun --nproc-per-node 2 benchmarks/host_time.py

The tensors are too small to matter. A time is the processor time of the thread that runs the model,
so waiting for the other rank does not count. It is the median step of a deep model, less that of a
shallow one, over the layers between them. The contenders take turns. Set PYTHONHASHSEED to see the
times without the hashes that ranks with different seeds compare.
"""

import time
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor.experimental import implicit_replication
from transformers import AttentionInterface, LlamaConfig, LlamaModel

import meshwright as mw

SETTLING, STEPS, DEPTHS, WIDTH = 4, 20, (2, 10), 16
COLUMNS, ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj")


class Layers(nn.Module):
    def __init__(self, depth):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
        body = LlamaModel(LlamaConfig(num_hidden_layers=depth, vocab_size=8, **sizes))
        self.layers, self.angles = body.layers, body.rotary_emb(hidden(), torch.arange(4)[None])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, position_embeddings=self.angles)
        return x.sum()


def hidden():
    return torch.ones(2, 4, WIDTH)


def placed(model, axis, distribute):
    """Megatron's layout on `tp`, or split rows on `dp`. Gives the model's input."""
    for name, module in model.named_modules():
        for key, weight in module.named_parameters(recurse=False):
            is_split = axis == "tp" and name.endswith(COLUMNS + ROWS)
            place = mw.Shard(int(name.endswith(ROWS))) if is_split else mw.Replicate()
            setattr(module, key, nn.Parameter(distribute(weight.detach(), [place])))
    return distribute(hidden(), [mw.Shard(0) if axis == "dp" else mw.Replicate()])


def passes(model, x):
    model.zero_grad()
    start = time.thread_time()
    model(x).backward()
    return time.thread_time() - start


def plain(model, mesh):
    return partial(passes, model, hidden())


def local_attention(module, *tensors, **options):
    """DTensor has no rule for the CPU's fused attention, so that runs on the local pieces."""
    local = F.scaled_dot_product_attention(*(t.to_local() for t in tensors[:3]), is_causal=True)
    whole = dtensor.DTensor.from_local(local, tensors[0].device_mesh, tensors[0].placements)
    return whole.transpose(1, 2).contiguous(), None


def with_dtensor(model, mesh):
    AttentionInterface.register("local", local_attention)
    model.layers[0].self_attn.config._attn_implementation = "local"
    theirs = mw.shard_tensor(torch.ones(1), mesh, []).device_mesh
    x = placed(model, mesh.dim_names[0], lambda t, at: dtensor.distribute_tensor(t, theirs, at))
    return implicit_replication()(partial(passes, model, x))


def with_marks(model, mesh):
    x = placed(model, mesh.dim_names[0], lambda t, at: mw.shard_tensor(t, mesh, at))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def step():
        seconds = passes(model, x)
        optimizer.step()  # Updates end the first steps, in which the ranks compare more.
        return seconds

    return step


def in_dynamic_mode(model, mesh):
    """A whole call, with its update and all that a run does for each parameter."""
    optimizer, loss_fn = torch.optim.SGD(model.parameters(), lr=0.0), lambda output, batch: output
    run = mw.distribute(model, optimizer, hidden(), mesh, loss_fn=loss_fn, mode="dynamic")

    def step():
        start = time.thread_time()
        run(hidden())
        return time.thread_time() - start

    return step


CONTENDERS = {
    "plain PyTorch": plain,
    "DTensor": with_dtensor,
    "marks": with_marks,
    "dynamic mode": in_dynamic_mode,
}


def main():
    for axis in "dp", "tp":
        mesh = mw.init_mesh(**{axis: 2})
        steps = {
            (name, depth): make(Layers(depth), mesh)
            for name, make in CONTENDERS.items()
            for depth in DEPTHS
        }
        turns = [{key: step() for key, step in steps.items()} for _ in range(SETTLING + STEPS)]
        shallow, deep = (
            {name: median(turn[name, depth] for turn in turns[SETTLING:]) for name in CONTENDERS}
            for depth in DEPTHS
        )
        each = {name: (deep[name] - shallow[name]) / (DEPTHS[1] - DEPTHS[0]) for name in deep}
        for name, seconds in each.items() if mesh.is_main else ():
            ratio = seconds / each["DTensor"]
            print(f"{axis}, {name}: {seconds * 1e3:.1f} ms, {ratio:.2f} of DTensor")


if __name__ == "__main__":
    main()
