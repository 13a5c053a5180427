"""The run's optimizer, its parameter groups and its learning-rate schedule."""

import math
from typing import Any

from torch import nn, optim

from meshwright.errors import InputError
from meshwright.introspection.origins import repeated_modules
from meshwright.runtime.optimizer_kinds import Optimizers, each_of
from meshwright.train.config.run_config import RunConfig
from meshwright.train.trainer.ema import DECAY, attach_ema


def make_optimizer(model: nn.Module, config: RunConfig, fused: bool | None = None) -> Optimizers:
    """AdamW, or a list of Muon and, if any weights are left for it, AdamW."""
    keys = config.optimizer
    hidden = _hidden_matrices(model) if keys.optimizer == "muon" else set()

    def groups(of_muon: bool) -> list[dict[str, Any]]:
        found: dict[bool, list[nn.Parameter]] = {True: [], False: []}
        for name, parameter in model.named_parameters():
            if (parameter in hidden) == of_muon:
                found[not any(word in name for word in keys.no_decay)].append(parameter)
        return [{"params": own, "decays": key} for key, own in found.items() if own]

    made: list[optim.Optimizer] = []
    if hidden:  # Its updates are scaled to the size of AdamW's, so that one rate serves both.
        made.append(optim.Muon(groups(True), adjust_lr_fn="match_rms_adamw"))
    if rest := groups(False):
        made.append(optim.AdamW(rest, fused=fused))
    prepare_update(made, config, 1)
    for each in made if keys.use_ema else ():
        attach_ema(each)
    return made if hidden else made[0]


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The matrices that are trained inside the model's repeated blocks."""
    blocks = (model.get_submodule(path) for path in repeated_modules(model))
    modules = (m for block in blocks for m in block.modules() if not isinstance(m, nn.Embedding))
    found = {p for m in modules for p in m.parameters(False) if p.ndim == 2 and p.requires_grad}
    if not found:
        raise InputError(
            "optimizer is muon, but no matrix in the model's layers is trained. Give adamw."
        )
    return found


def prepare_update(optimizer: Optimizers, config: RunConfig, update: int) -> float:
    """Set every hyperparameter, whatever a checkpoint has brought. Gives the learning rate."""
    keys, lr = config.optimizer, learning_rate(config, update)
    for each in each_of(optimizer):
        for group in each.param_groups:
            group["lr"] = lr
            group["weight_decay"] = keys.weight_decay if group.get("decays", True) else 0.0
            if not isinstance(each, optim.Muon):
                group["betas"] = (keys.adam_beta1, keys.adam_beta2)
                group["eps"] = keys.adam_epsilon
            if keys.use_ema:
                group[DECAY] = min(keys.ema_decay, (1 + update) / (10 + update))
    return lr


def learning_rate(config: RunConfig, update: int) -> float:
    """The rate of an update, which counts from 1. A step that overflows in fp16 makes none."""
    keys = config.optimizer
    warmup, end = _warmup(config), keys.decay_steps or config.training.steps
    if update <= warmup:
        return keys.lr * update / warmup
    if keys.lr_schedule == "constant":
        return keys.lr
    if update > end:
        return keys.min_lr
    past = (update - warmup) / (end - warmup)
    left = 1 - past if keys.lr_schedule == "linear" else (1 + math.cos(math.pi * past)) / 2
    return keys.min_lr + left * (keys.lr - keys.min_lr)


def schedule_by_steps(config: RunConfig) -> dict[str, Any]:
    """The schedule's warm-up and end, which follow from `steps` unless they are given."""
    decays = config.optimizer.lr_schedule != "constant"
    end = (config.optimizer.decay_steps or config.training.steps) if decays else None
    return {"learning-rate schedule": [_warmup(config), end]}


def _warmup(config: RunConfig) -> float:
    return config.optimizer.warmup_steps or config.optimizer.warmup_ratio * config.training.steps
