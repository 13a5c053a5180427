"""Direct preference optimisation (DPO) on a pipeline, with a frozen reference model.

    torchrun --nproc-per-node 2 examples/dpo.py

The loss is written as for one device. Each pair of answers shares a micro-batch, and each stage
holds half of the policy and half of the reference.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshwright as mw

NAME, BETA = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.1
PAIRS = [
    ("What is 2 + 3?", "It is 5.", "It is a vegetable."),
    ("Name a colour.", "Blue.", "Tuesday, or perhaps a little later."),
    ("Which planet do we live on?", "We live on Earth.", "Mars."),
    ("What do bees make?", "Bees make honey.", "They make shoes."),
]


def batch_of(tokenizer, pairs):
    """The chosen answers, and then the rejected ones. Only the answers' tokens count."""
    prompts = [f"{prompt}\n" for prompt, *_ in pairs] * 2
    answers = [pair[1] for pair in pairs] + [pair[2] for pair in pairs]
    options = {"padding": True, "return_token_type_ids": True, "return_tensors": "pt"}
    batch = tokenizer(prompts, answers, **options)
    batch["counted"] = batch.pop("token_type_ids") * batch["attention_mask"]
    return dict(batch)


def log_probability(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"], use_cache=False).logits[:, :-1]
    picked = logits.log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None]).squeeze(2)
    return (picked * batch["counted"][:, 1:]).sum(1)


def rewards(models, batch):
    with torch.no_grad():
        reference = log_probability(models["reference"], batch)
    return BETA * (log_probability(models["policy"], batch) - reference)


def dpo_loss(rewards, batch):
    chosen, rejected = rewards.chunk(2)
    return {"loss": -F.logsigmoid(chosen - rejected).mean(), "margin": (chosen - rejected).mean()}


def with_reference(policy):
    reference = copy.deepcopy(policy).eval().requires_grad_(False)
    return nn.ModuleDict({"policy": policy.train(), "reference": reference})


def main():
    mesh = mw.init_mesh(pp=2)
    models = with_reference(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
    optimizer = torch.optim.AdamW(models["policy"].parameters(), lr=1e-5)
    batch = batch_of(AutoTokenizer.from_pretrained(NAME), PAIRS)
    strategy = mw.Strategy(micro_batches=4, compile=False)
    run = mw.distribute(
        models, optimizer, batch, mesh, forward_fn=rewards, loss_fn=dpo_loss, strategy=strategy
    )
    for step in range(3):
        loss = run(batch)
        if mesh.is_main:
            print(f"step {step}: loss {loss:.4f}, margin {run.metrics['margin']:.4f}")


if __name__ == "__main__":
    main()
