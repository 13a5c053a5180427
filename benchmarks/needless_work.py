"""What masked attention and ignored labels cost, beside the fastest form in stock PyTorch.

    python benchmarks/needless_work.py [WORKLOAD ...]

Each workload is a training step of a model of two layers, in fp32, compiled, in one process with
one thread. The contenders take turns, and a time is the median of the processor's seconds. Stock
PyTorch gets our kernels for products, and is timed both eagerly and compiled.
"""

import sys
import time
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import meshwright as mw
from meshwright.backends.registry import backend_of
from meshwright.bench.measuring import added_bytes
from meshwright.bench.stock_kernels import with_our_kernels

ROUNDS, CPU = 7, torch.device("cpu")


def model_of(kind="llama", width=256, vocabulary=1000, **options):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": vocabulary}
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // 64)
    config = AutoConfig.for_model(
        kind, num_hidden_layers=2, head_dim=64, **sizes, **heads, **options
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def batch_of(rows, length, ignored=0.0, document=None):
    ids, targets = torch.randint(1000, (2, rows, length))
    targets[:, : int(ignored * length)] = -100
    batch = {"input_ids": ids, "targets": targets}
    return batch | ({"position_ids": torch.arange(length)[None] % document} if document else {})


def on_all_rows(model, batch):
    inputs = {name: tensor for name, tensor in batch.items() if name != "targets"}
    logits = model(**inputs, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch["targets"].flatten())


def on_counted_rows(model, batch):
    counted = batch["targets"] >= 0
    hidden = model.model(input_ids=batch["input_ids"], use_cache=False).last_hidden_state
    return F.cross_entropy(model.lm_head(hidden[counted]), batch["targets"][counted])


def ours(model, batch):
    optimizer = torch.optim.AdamW(model.parameters())
    run = mw.distribute(model, optimizer, batch, mw.init_mesh(dp=1), forward_fn=on_all_rows)
    return partial(run, batch)


def stock(model, batch, loss, compiled):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loss = torch.compile(loss, dynamic=False) if compiled else loss
    kernel = backend_of("cpu").matmul_kernel(torch.float32)

    def step():
        with with_our_kernels(kernel):
            loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def contenders(name, make_model, batch, loss=on_all_rows):
    return {
        name: ours(make_model(), batch),
        f"{name}, stock": stock(make_model(), batch, loss, compiled=False),
        f"{name}, stock compiled": stock(make_model(), batch, loss, compiled=True),
    }


def report(steps):
    """The first line is what the others are compared with."""
    seconds = {name: [] for name in steps}
    for _ in range(2 + ROUNDS):
        for name, step in steps.items():
            start = time.process_time()
            step()
            seconds[name].append(time.process_time() - start)
    base = median(next(iter(seconds.values()))[2:])
    for name, own in seconds.items():
        print(f"{name:50}{median(own[2:]):7.3f} s{median(own[2:]) / base:7.2f}", flush=True)


def memory():
    batch, logits = batch_of(1, 4096), 4 * 4096 * 100_000
    for name, step in contenders("memory", partial(model_of, "llama", 64, 100_000), batch).items():
        step()
        print(f"{name:50}{added_bytes(step, CPU) / logits:7.2f} times the logits", flush=True)


def labels():
    model = partial(model_of, vocabulary=32_000)
    report(
        contenders("all labels counted", model, batch_of(1, 1024))
        | contenders("three quarters ignored", model, batch_of(1, 1024, 0.75), on_counted_rows)
    )


def documents():
    report(
        contenders("16 rows of 256", model_of, batch_of(16, 256))
        | contenders("16 documents in one row", model_of, batch_of(1, 4096, document=256))
    )


def window():
    full, narrow = (partial(model_of, "mistral", sliding_window=size) for size in (None, 256))
    batch = batch_of(1, 4096)
    report(contenders("causal", full, batch) | contenders("window of 256", narrow, batch))


WORKLOADS = {each.__name__: each for each in (memory, labels, documents, window)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for workload in sys.argv[1:] or WORKLOADS:
        WORKLOADS[workload]()
