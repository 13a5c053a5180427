"""What micro-batches give a loss that couples rows, on a pipeline of two processes.

    torchrun --nproc-per-node 2 benchmarks/coupled_losses.py

Each loss runs with 8 micro-batches and with one, in turns, beside the same model's plain loss. Peak
activations are those of the fuller stage, from the predictor's walk over the real Program.
"""

import time
from statistics import median

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import meshwright as mw
from meshwright.api.preview import Predictor
from meshwright.api.specification import Specification
from meshwright.predict.hardware import named

ROWS, LENGTH, STEPS = 16, 128, 5
SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "vocab_size": 1024}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "use_cache": False}


def dpo(output, batch):
    losses = F.cross_entropy(
        output.logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten(), reduction="none"
    )
    chosen, rejected = (-losses.view(ROWS, -1).sum(1)).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


CASES = {
    "DPO": ("llama", {}, dpo),
    "balance loss": ("mixtral", {"output_router_logits": True}, None),
}


def started(mesh, architecture, options, loss_fn, count):
    """Gives what takes a step, and the peak bytes of activations."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **SIZES, **HEADS, **options)
    model, ids = AutoModelForCausalLM.from_config(config), torch.randint(1024, (ROWS, LENGTH))
    batch = {"input_ids": ids} | ({} if loss_fn else {"labels": ids})
    strategy = mw.Strategy(micro_batches=count, compile=False)
    optimizer = torch.optim.AdamW(model.parameters())
    predictor = Predictor.of(Specification(model, optimizer, loss_fn, None, strategy), batch)
    prediction = predictor.predict(predictor.preview(mesh.grid, strategy), named("h100"))
    peak = max(span.fullest.activations for line in prediction.timelines for span in line.spans)
    run = mw.distribute(model, optimizer, batch, mesh, loss_fn=loss_fn, strategy=strategy)
    return lambda: run(batch), peak


def main():
    torch.set_num_threads(1)
    mesh = mw.init_mesh(pp=2)
    for name, (architecture, options, loss_fn) in CASES.items():
        runs = [
            started(mesh, architecture, options, loss_fn, 8),
            started(mesh, architecture, options, loss_fn, 1),
            started(mesh, architecture, {}, None, 8),
        ]
        seconds = [[], [], []]
        for _ in range(STEPS + 1):
            for own, (step, _) in zip(seconds, runs):
                start = time.perf_counter()
                step()
                own.append(time.perf_counter() - start)
        ours, whole, plain = (median(own[1:]) for own in seconds)
        ratios = [runs[0][1] / peak for _, peak in (runs[2], runs[1])]
        if mesh.is_main:
            print(
                f"{name}, over the plain loss and over one micro-batch: time {ours / plain:.2f} "
                f"and {ours / whole:.2f}, activations {ratios[0]:.2f} and {ratios[1]:.2f}"
            )


if __name__ == "__main__":
    main()
