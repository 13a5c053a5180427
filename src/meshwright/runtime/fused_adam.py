"""Switching torch's Adam and AdamW to their fused kernels, which pass over the weights once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import optim


@contextmanager
def fused(optimizer: optim.Optimizer) -> Iterator[None]:
    """Around its `step`. A group that names an implementation keeps it, and none stays changed."""
    is_known = type(optimizer) in (optim.Adam, optim.AdamW)
    groups = [group for group in optimizer.param_groups if is_known and _is_free(group)]
    for group in groups:
        group["fused"] = True
        for parameter in (parameter for parameter in group["params"] if parameter.is_cuda):
            if state := optimizer.state.get(parameter):  # one from a checkpoint counts on the host
                state["step"] = state["step"].to(parameter.device, torch.float32)
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = None


def _is_free(group: dict[str, Any]) -> bool:
    return (
        (group["fused"], group["foreach"]) == (None, None)
        and not (group["capturable"] or group["differentiable"])
        and not any(map(torch.is_tensor, (group["lr"], *group["betas"])))
        and all(p.dtype == torch.float32 or p.grad is None for p in group["params"])
    )
