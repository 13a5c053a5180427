"""A model's list of modules, kept between steps for as long as the model does not change."""

from functools import cached_property
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from meshwright.errors import InputError
from meshwright.introspection.original_tensors import Originals
from meshwright.introspection.origins import Locator

_TABLES = attrgetter("_modules", "_parameters")


class Structure:
    """A model's modules and parameters at one time."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.named = model, list(model.named_modules())
        self.modules = [module for _, module in self.named]
        for path, module in self.named:
            if isinstance(module, ScriptModule):
                raise InputError(
                    f"{path or 'the model'} is a TorchScript module, whose weights cannot be "
                    "sharded. Give the module from before `torch.jit.script` or `trace`."
                )
        self._parts = self._parts_now()

    def _parts_now(self) -> list[Any]:
        tables = list(chain.from_iterable(map(_TABLES, self.modules)))
        return [*chain.from_iterable(tables), *chain.from_iterable(t.values() for t in tables if t)]

    def is_current(self) -> bool:
        """Whether no module or parameter has been added, removed, renamed or replaced."""
        now = self._parts_now()
        return len(now) == len(self._parts) and all(map(is_, now, self._parts))

    @cached_property
    def originals(self) -> Originals:
        return Originals(self.model)

    @cached_property
    def locator(self) -> Locator:
        return Locator(self.model)
