"""Context parallelism: a step's time and memory with each exchange, and how evenly work is shared.

torchrun --nproc-per-node 2 benchmarks/long_sequences.py
"""

import time
from statistics import mean, median

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import meshwright as mw
from meshwright.bench.measuring import added_bytes
from meshwright.layout import cuts

TOKENS_A_RANK, ROUNDS = 2048, 5


def step_of(mesh, exchange, document):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 2}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", use_cache=False, **sizes, **heads)
    )
    ids = torch.randint(512, (1, TOKENS_A_RANK * len(mesh.process_ids)))
    batch = {"input_ids": ids, "labels": ids}
    batch |= {"position_ids": torch.arange(ids.shape[1])[None] % document} if document else {}
    strategy = mw.Strategy(compile=False, recompute="full", context_exchange=exchange)
    run = mw.distribute(model, torch.optim.SGD(model.parameters()), batch, mesh, strategy=strategy)
    return lambda: run(batch)


def imbalance(length, ranks, document):
    """The busiest rank's scores over the mean, for rows of documents of random lengths."""
    held = [cuts.held(cuts.striped(length, ranks), length, rank) for rank in range(ranks)]
    random, at, found = np.random.default_rng(0), np.arange(length), []
    for _ in range(100):
        seen = at + 1 - np.maximum.accumulate(at * (random.random(length) < 1 / document))
        scores = [sum(seen[start:stop].sum() for start, stop in runs) for runs in held]
        found.append(max(scores) / mean(map(int, scores)))
    return mean(found)


def main():
    mesh = mw.init_mesh(cp=len(mw.init_mesh().process_ids))
    cases = [(e, document) for document in (None, 700) for e in ("all_gather", "all_to_all")]
    steps, seconds = {case: step_of(mesh, *case) for case in cases}, {case: [] for case in cases}
    for _ in range(1 + ROUNDS):
        for case, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[case].append(time.perf_counter() - start)
    for (exchange, document), step in steps.items():
        took, added = median(seconds[exchange, document][1:]), added_bytes(step, mesh.device)
        if mesh.is_main:
            print(f"{exchange}, documents of {document}: {took:.2f} s, {added / 2**20:.0f} MiB")
    for document in (1 << 10, 1 << 12, 1 << 14, 1 << 16) if mesh.is_main else ():
        found = imbalance(1 << 17, 8, document)
        print(f"all_gather, 131,072 tokens on 8 ranks, documents of about {document}: {found:.2f}")


if __name__ == "__main__":
    main()
