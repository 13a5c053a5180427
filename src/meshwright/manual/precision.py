"""Mixed precision in the manual run: it computes in bf16, and keeps its weights in fp32."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.backends.autocast import casting_as_cuda
from meshwright.manual.family import ModelPart
from meshwright.strategy import Strategy

Slot = tuple[nn.Module, str, nn.Parameter]


def read_dtype(strategy: Strategy) -> torch.dtype:
    """The type in which the model reads its weights, which is that of its residual stream."""
    low = strategy.precision == "bf16" and not strategy.autocast
    return torch.bfloat16 if low else torch.float32


def run_under_autocast(part: ModelPart, device: torch.device) -> None:
    """Put only the forward pass under autocast, even where a pipeline schedule calls both."""
    forward = part.module.forward

    def casting(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, torch.bfloat16):
            return forward(*args, **kwargs)

    part.module.forward = casting


@contextmanager
def with_cudas_table(device: torch.device) -> Iterator[None]:
    """Have the CPU's autocast cast what CUDA's does. Enter it around both passes, since a
    checkpointed block runs under autocast in the backward pass.
    """
    if device.type != "cpu":
        yield
        return
    # The compiler's cache does not know the table, and may hold the same block under the CPU's.
    config: Any = torch.compiler.config
    tag = f"{config.cache_key_tag} CUDA's autocast"
    with casting_as_cuda(device.type), config.patch(cache_key_tag=tag):
        yield


class Bf16Copies:
    """What FSDP2's `param_dtype` does, for a model without FSDP2.

    As a unit starts, its weights are cast, and the copies hide the parameters until `drop`.
    Autograd widens each gradient before it is added to `.grad`, so DDP sees fp32 alone.
    """

    def __init__(self, parts: Sequence[ModelPart]) -> None:
        self._slots: list[Slot] = []
        seen: set[nn.Module] = set()
        for unit in (unit for part in parts for unit in part.units):
            modules = [module for module in unit.modules() if module not in seen]
            seen.update(modules)
            slots = [(m, *named) for m in modules for named in m.named_parameters(recurse=False)]
            unit.register_forward_pre_hook(partial(_cast, slots))
            self._slots += slots

    def drop(self) -> None:
        for module, name, _ in self._slots:
            vars(module).pop(name, None)


def _cast(slots: list[Slot], *_: Any) -> None:
    copies: dict[int, Tensor] = {}
    for module, name, parameter in slots:
        if name not in vars(module):
            if id(parameter) not in copies:
                copies[id(parameter)] = parameter.to(torch.bfloat16)
            vars(module)[name] = copies[id(parameter)]
