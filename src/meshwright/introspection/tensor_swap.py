"""Swapping a model's tensors for others while it is captured, and putting everything back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

Slot = tuple[dict[str, Any], str]
_TORCH_OWN = frozenset(vars(nn.Module())) - {"training"}


def tensor_slots(model: nn.Module) -> dict[str, list[Slot]]:
    """Every place that holds a tensor, under the tensor's first name. Tied ones have several.

    Plain tensor attributes are among them, since they are buffers in all but name.
    """
    names: dict[int, str] = {}
    slots: dict[str, list[Slot]] = {}
    for table in (lambda m: m._parameters, lambda m: m._buffers, vars):
        for path, module in model.named_modules():
            for key, item in table(module).items():
                if isinstance(item, Tensor):
                    name = names.setdefault(id(item), f"{path}.{key}" if path else key)
                    slots.setdefault(name, []).append((table(module), key))
    return slots


def setting_slots(model: nn.Module) -> list[Slot]:
    """The numbers, strings and flags on the modules, whose values a capture takes as fixed."""
    return [
        (vars(module), key)
        for module in model.modules()
        for key, item in vars(module).items()
        if key not in _TORCH_OWN and isinstance(item, bool | int | float | str)
    ]


@contextmanager
def standing_in(model: nn.Module, make: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Replace each tensor with `make(name, tensor)`. Afterwards every attribute is as it was."""
    tables: list[dict[str, Any]] = []
    for module in model.modules():
        tables += [vars(module), module._parameters, module._buffers]
    saved = [dict(table) for table in tables]
    try:
        for name, slots in tensor_slots(model).items():
            table, key = slots[0]
            stand_in = make(name, table[key])
            for table, key in slots:
                table[key] = stand_in
        yield
    finally:
        for table, content in zip(tables, saved):
            table.clear()
            table.update(content)
