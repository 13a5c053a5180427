"""Our implementation of the experts of transformers' mixture-of-experts models.

transformers lets a library register the forward pass of its expert modules. Its own ones loop over
the experts, or copy a matrix for each token. Ours multiplies each row by its expert's matrix in one
operation, `routed_mm`, so no shape depends on the routing, and the planner can split the experts.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.errors import UnsupportedError
from meshwright.ir import experts

_OURS = "meshwright"
_REGISTRY = "transformers.integrations.moe"
_OPTIONS = ("is_transposed", "is_concatenated", "has_bias", "has_gate", "has_post_expert_norm")
"""Those of `use_experts_implementation` that `_forward` carries out."""


@contextmanager
def routing_experts(modules: Iterable[nn.Module], implementation: str = _OURS) -> Iterator[None]:
    """The modules that take their forward pass from transformers' registry get ours from it."""
    registry = getattr(sys.modules.get(_REGISTRY), "ALL_EXPERTS_FUNCTIONS", None)
    configs = {
        module: vars(module)["config"]
        for module in (modules if registry is not None else ())
        if "is_transposed" in vars(module) and "config" in vars(module)
    }
    if registry is not None:
        registry.register(_OURS, _forward)
    try:
        for module, config in configs.items():
            vars(module)["config"] = _Overlay(config, _experts_implementation=implementation)
        yield
    finally:
        for module, config in configs.items():
            vars(module)["config"] = config


class _Overlay:
    """An object with some attributes replaced."""

    def __init__(self, under: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _under=under)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_under"), name)


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    _refuse_unknown_options(module)
    ids, device = top_k_index.reshape(-1), hidden_states.device.type

    def project(name: str, rows: Tensor) -> Tensor:
        weights = getattr(module, name) if module.is_transposed else getattr(module, name).mT
        if torch.is_autocast_enabled(device) and weights.dtype != torch.float64:
            weights = weights.to(torch.get_autocast_dtype(device))
        rows = experts.routed_mm(rows.to(weights.dtype), weights, ids)
        return (
            (rows + getattr(module, f"{name}_bias")[ids]).to(rows.dtype)
            if module.has_bias
            else rows
        )

    rows = hidden_states.repeat_interleave(top_k_index.shape[-1], dim=0)
    if getattr(module, "has_gate", True):
        rows = project("down_proj", module._apply_gate(project("gate_up_proj", rows)))
    else:
        rows = project("down_proj", module.act_fn(project("up_proj", rows)))
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, ids)
    weighted = rows.view(*top_k_index.shape, -1) * top_k_weights.unsqueeze(-1)
    return weighted.sum(1).to(rows.dtype).to(hidden_states.dtype)


def _refuse_unknown_options(module: nn.Module) -> None:
    """A later transformers may describe experts in a way that `_forward` would pass over."""
    options = inspect.signature(sys.modules[_REGISTRY].use_experts_implementation).parameters
    for name, option in options.items():
        if name not in _OPTIONS and vars(module).get(name, option.default) != option.default:
            raise UnsupportedError(
                f"{type(module).__name__} has the option {name} of transformers' experts, which "
                "this meshwright does not carry out. Upgrade meshwright."
            )
