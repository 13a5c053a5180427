"""The run's AdamW optimizer, its parameter groups and its learning-rate schedule."""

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
        groups[not any(word in name for word in config.optimizer.no_decay)].append(parameter)
    optimizer = optim.AdamW(
        ({"params": own, "decays": key} for key, own in groups.items() if own), fused=fused
    )
    prepare_update(optimizer, config, 1)
    if config.optimizer.use_ema:
        attach_ema(optimizer)
    return optimizer


def prepare_update(optimizer: optim.Optimizer, config: RunConfig, update: int) -> float:
    """Set every hyperparameter, whatever a checkpoint has brought. Gives the learning rate."""
    keys, lr = config.optimizer, learning_rate(config, update)
    for group in optimizer.param_groups:
        group["lr"], group["eps"] = lr, keys.adam_epsilon
        group["betas"] = (keys.adam_beta1, keys.adam_beta2)
        group["weight_decay"] = keys.weight_decay if group.get("decays", True) else 0.0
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
