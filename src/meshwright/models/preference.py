"""The loss of direct preference optimisation (DPO, Rafailov et al., 2023), packed or padded."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.capture.loss import Mean
from meshwright.models.causal_lm import token_losses
from meshwright.models.reference import WithReference


def log_ratios(model: WithReference, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
    """For each token, its log-probability under the policy less that under the reference.

    Also gives the policy's balance loss, if it has one.
    """
    inputs = {name: batch[name] for name in batch if name not in ("answers", "is_answer")}
    with torch.no_grad():
        before, _ = token_losses(model.reference, inputs, "none")
    now, balance = token_losses(model.policy, inputs, "none")
    return (before - now).view_as(batch["targets"]), balance


def dpo_loss(
    beta: float, output: tuple[Tensor, Tensor | None], batch: Mapping[str, Tensor]
) -> dict[str, Mean]:
    """The mean over the pairs of `-log sigmoid(chosen reward - rejected reward)`, and metrics."""
    ratios, balance = output
    rows, slots = batch["is_answer"].shape
    sums = ratios.new_zeros(rows, slots).scatter_add(1, batch["answers"], ratios)
    in_pairs = (-1, max(slots // 2, 1), 2)  # With one slot, a pair is two rows.
    chosen, rejected = (beta * sums).view(in_pairs).unbind(2)
    is_pair = batch["is_answer"].view(in_pairs)[:, :, 0]

    def mean(values: Tensor) -> Mean:
        return Mean((values * is_pair).sum(), is_pair.sum())

    loss = mean(-F.logsigmoid(chosen - rejected))
    return {
        "loss": loss if balance is None else loss + balance,
        "reward_margin": mean(chosen - rejected),
        "reward_accuracy": mean((chosen > rejected).to(sums.dtype)),
        "chosen_reward": mean(chosen),
        "rejected_reward": mean(rejected),
    }


def without_own_dropout(model: nn.Module) -> nn.Module:
    """Dropout in the policy alone would be noise in the rewards. An adapter's was asked for."""
    assert isinstance(model, WithReference)
    for name, module in model.policy.named_modules():
        module.training = "lora_dropout" in name or hasattr(module, "lora_dropout")
    return model
