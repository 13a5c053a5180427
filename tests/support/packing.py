"""Checks the trial of packing on any architecture, by another way than the trial's own."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from meshwright.data.chat.collation import Collator
from meshwright.data.chat.encoding import Tokens
from meshwright.data.chat.packing import Packer
from meshwright.models.causal_lm import next_token_loss
from meshwright.models.isolation import isolation_of
from support.chats import sft_loss_alone
from support.multimodal import vision_language_model
from support.zoo import shrunk_model

LENGTHS = (17, 4, 30, 9, 2, 13, 21)
TOLERANCE = 1e-4


def model_of(architecture, sees=False):
    return (vision_language_model if sees else shrunk_model)(architecture)


def trial_of(model, sees=False):
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    return isolation_of(auto, model.config, max(LENGTHS), 64)


def error_of(model, packed):
    """How far the loss and gradients of a batch are from those of its sequences run alone."""
    draw = np.random.default_rng(1)
    examples = [[Tokens(draw.integers(3, 200, n), np.arange(n) >= n // 3)] for n in LENGTHS]
    alone = [
        (torch.tensor(ids)[None], torch.tensor(np.where(counted, ids, -100))[None])
        for ((ids, counted, *_),) in examples
    ]
    batch = Collator(Packer(64, 2 if packed else None)).batch(examples)

    def outcome(loss):
        found = torch.autograd.grad(loss, trained, allow_unused=True, materialize_grads=True)
        return loss.detach(), torch.cat([each.flatten() for each in found])

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    wanted, found = outcome(sft_loss_alone(model, alone)), outcome(next_token_loss(model, batch))
    return max(float((a - b).norm() / b.norm()) for a, b in zip(found, wanted))
