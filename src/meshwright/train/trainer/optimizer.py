"""The run's AdamW, its groups and its learning rates."""

import math
from typing import Any

from torch import nn, optim

from meshwright.train.config.run_config import RunConfig
from meshwright.train.trainer.ema import DECAY, attach_ema


def make_optimizer(
    model: nn.Module, config: RunConfig, fused: bool | None = None
) -> optim.Optimizer:
    groups: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for name, parameter in model.named_parameters():
        groups[not any(word in name for word in config.no_decay)].append(parameter)
    optimizer = optim.AdamW(
        ({"params": own, "decays": key} for key, own in groups.items() if own), fused=fused
    )
    prepare_update(optimizer, config, 1)
    if config.use_ema:
        attach_ema(optimizer)
    return optimizer


def prepare_update(optimizer: optim.Optimizer, config: RunConfig, update: int) -> float:
    """Set every hyperparameter, whatever a checkpoint has brought. Gives the learning rate."""
    lr = learning_rate(config, update)
    for group in optimizer.param_groups:
        group["lr"], group["eps"] = lr, config.adam_epsilon
        group["betas"] = (config.adam_beta1, config.adam_beta2)
        group["weight_decay"] = config.weight_decay if group.get("decays", True) else 0.0
        if config.use_ema:
            group[DECAY] = min(config.ema_decay, (1 + update) / (10 + update))
    return lr


def learning_rate(config: RunConfig, update: int) -> float:
    """That of an update, which counts from 1. A step that overflows in fp16 makes none."""
    warmup, end = _warmup(config), config.decay_steps or config.steps
    if update <= warmup:
        return config.lr * update / warmup
    if config.lr_schedule == "constant":
        return config.lr
    if update > end:
        return config.min_lr
    past = (update - warmup) / (end - warmup)
    left = 1 - past if config.lr_schedule == "linear" else (1 + math.cos(math.pi * past)) / 2
    return config.min_lr + left * (config.lr - config.min_lr)


def schedule_by_steps(config: RunConfig) -> dict[str, Any]:
    decays = config.lr_schedule != "constant"
    end = (config.decay_steps or config.steps) if decays else None
    return {"learning-rate schedule": [_warmup(config), end]}


def _warmup(config: RunConfig) -> float:
    return config.warmup_steps or config.warmup_ratio * config.steps
