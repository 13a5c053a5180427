"""Where a model keeps its tensors, and swapping those, or a module's `forward`, for a while."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor, nn


class Slot(NamedTuple):
    """A place where a module keeps a parameter, a buffer or an attribute."""

    module: nn.Module
    table: dict[str, Any]
    key: str
    path: str

    @property
    def tensor(self) -> Any:
        """None once it has been deleted. The tables of a TorchScript module have no `get`."""
        return self.table[self.key] if self.key in self.table else None  # noqa: SIM401

    def put(self, tensor: Tensor) -> None:
        self.table[self.key] = tensor


_TORCH_OWN = frozenset(vars(nn.Module())) - {"training"}


def tensor_slots(
    model: nn.Module, tables: Sequence[str] = ("_parameters", "_buffers", "__dict__")
) -> dict[str, list[Slot]]:
    """Every place that holds a tensor, under the tensor's first name. Tied ones have several.

    Plain tensor attributes are among them, since they are buffers in all but name.
    """
    names: dict[int, str] = {}
    slots: dict[str, list[Slot]] = {}
    for kind, (path, module) in product(tables, list(model.named_modules())):
        for key, item in (table := getattr(module, kind)).items():
            if isinstance(item, Tensor):
                slot = Slot(module, table, key, f"{path}.{key}" if path else key)
                slots.setdefault(names.setdefault(id(item), slot.path), []).append(slot)
    return slots


def setting_slots(model: nn.Module) -> list[tuple[dict[str, Any], str]]:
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
            stand_in = make(name, slots[0].tensor)
            for slot in slots:
                slot.put(stand_in)
        yield
    finally:
        for table, content in zip(tables, saved):
            table.clear()
            table.update(content)


@contextmanager
def wrapping_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, the module's hooks surround `wrapper(forward, *args, **kwargs)`."""
    own, forward = vars(module).get("forward"), module.forward
    vars(module)["forward"] = lambda *args, **kwargs: wrapper(forward, *args, **kwargs)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
