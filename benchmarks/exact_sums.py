"""What it costs to make sums independent of their order, in the ways that bitwise could.

    python benchmarks/exact_sums.py

The products are those of the model of `meshwright bench`, in fp32, in one process with one thread.
A time is the median of the processor's seconds, and the ways take turns.
"""

import time
from statistics import median

import torch

from meshwright.runtime.exact_sums import FixedPoint

SHAPES = 4 * [*4 * [(512, 512)], *3 * [(1408, 512)]]
TOKENS, MICRO_BATCHES, ROUNDS = 256, 4, 7


def buffers(dtype):
    return [torch.zeros(shape, dtype=dtype) for shape in SHAPES]


def plain(totals, factors):
    for micro in range(MICRO_BATCHES):
        for total, (dy, x) in zip(totals, factors):
            total.addmm_(dy.T, x, beta=bool(micro))


def tree(levels, factors):
    """Pairs, and then pairs of pairs. It holds a further set of gradients for each level."""
    for micro in range(MICRO_BATCHES):
        for *sums, (dy, x) in zip(*levels, factors):
            if micro % 2:
                sums[micro // 2].add_(dy.T @ x)
            else:
                torch.mm(dy.T, x, out=sums[micro // 2])
            if micro == 3:
                sums[0].add_(sums[1])


def fixed_point(scale, totals, factors):
    scale.begin_step()
    for micro in range(MICRO_BATCHES):
        for total, (dy, x) in zip(totals, factors):
            scale.add(total, dy.T @ x, adds=micro > 0)
    for total in totals:
        scale.as_floats(total.view(-1), torch.float32)


def layers(x, weights, blocks):
    """The three products of each layer. One of them sums over a dimension that `tp` would split."""
    for w in weights:
        y = x @ w.T
        y.T @ x
        if blocks == 1:
            y @ w
            continue
        terms = [a @ b for a, b in zip(y.chunk(blocks, 1), w.chunk(blocks))]
        while len(terms) > 1:
            terms = [a.add_(b) for a, b in zip(terms[::2], terms[1::2])]


def report(title, ways):
    seconds = {name: [] for name in ways}
    for _ in range(1 + ROUNDS):
        for name, work in ways.items():
            began = time.process_time()
            work()
            seconds[name].append(time.process_time() - began)
    times = {name: median(own[1:]) for name, own in seconds.items()}
    print(title, *(f"  {name:30}{own * 1000:6.0f} ms" for name, own in times.items()), sep="\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    factors = [tuple(torch.randn(TOKENS, size) / 100 for size in shape) for shape in SHAPES]
    floats, integers = [buffers(torch.float32) for _ in range(2)], buffers(torch.int64)
    scale = FixedPoint(torch.device("cpu"), compiles=True)
    report(
        "the weights' gradients of 4 micro-batches",
        {
            "in any order": lambda: plain(floats[0], factors),
            "by a fixed tree": lambda: tree(floats, factors),
            "in fixed point": lambda: fixed_point(scale, integers, factors),
        },
    )
    x, weights = torch.randn(2 * TOKENS, 512), [torch.randn(shape) for shape in SHAPES]
    report(
        "all products, with each sum that tp splits cut into fixed blocks",
        {f"{n} blocks": lambda n=n: layers(x, weights, n) for n in (1, 2, 8)},
    )
