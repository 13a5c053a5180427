"""What a new length costs in static mode, as a ratio to a plain eager step on one device.

    python benchmarks/changing_shapes.py [STEPS]
    torchrun --nproc-per-node 2 benchmarks/changing_shapes.py [STEPS]

A Llama of 12 layers of width 384 trains with the default strategy, on 4 padded rows whose length
is drawn from 97 to 160. Each process has one thread. Rank 0 also steps a plain copy on each batch.
"""

import random
import sys
import time
from statistics import median

import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw
from meshwright.job.process_transport import job_size

FIRST = (128, 112, 144)
"""These wait for the compiler. The first of them stands for a run of fixed shape."""


def llama():
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=4096, num_hidden_layers=12, **sizes))


def batch_of(length):
    ids = torch.randint(4096, (4, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) < length - 5 * torch.arange(4)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def main(steps="60"):
    torch.set_num_threads(1)
    mesh, model, plain = mw.init_mesh(dp=job_size()), llama(), llama()
    run = mw.distribute(model, torch.optim.AdamW(model.parameters()), batch_of(FIRST[0]), mesh)
    optimizer = torch.optim.AdamW(plain.parameters())

    def ratio(length):
        batch, start = batch_of(length), time.perf_counter()
        if mesh.is_main:
            plain(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        middle = time.perf_counter()
        mesh.transport.largest(0)
        begun = time.perf_counter()
        run(batch)
        return (time.perf_counter() - begun) / (middle - start)

    for length in FIRST:
        ratio(length)
    found, seen, lengths = {}, set(FIRST), random.Random(0)
    for step in range(int(steps)):
        length, background = lengths.randint(97, 160), run._engine._background
        is_compiled = background.generation and not background._jobs
        kind = "known" if length in seen else "new"
        found.setdefault(f"{kind}, {'compiled' if is_compiled else 'while compiling'}", []).append(
            ratio(length)
        )
        if length not in seen and is_compiled:
            found.setdefault("known, compiled", []).append(ratio(length))
        seen.add(length)
        if step % 4 == 0 and is_compiled:
            found.setdefault("fixed shape", []).append(ratio(FIRST[0]))
    if mesh.is_main:
        for name, ratios in sorted(found.items()):
            print(
                f"{name}: {median(ratios):.2f}, at most {max(ratios):.2f}, of {len(ratios)} steps"
            )
        print(f"{len(seen)} shapes, {psutil.Process().memory_info().rss >> 20} MiB resident")


if __name__ == "__main__":
    main(*sys.argv[1:])
