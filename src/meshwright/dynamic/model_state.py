"""What a forward pass may change besides its results, so that it can be run again from there."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_TORCH_OWN = frozenset(vars(nn.Module()))
_CONTAINERS = (list, dict, set)


@dataclass
class ModelState:
    """The attributes, parameters and buffers of a module's parts, and the host's generators."""

    tables: list[dict[str, Any]]
    contents: list[dict[str, Any]]
    generators: tuple[Any, Any, Tensor]

    @classmethod
    def of(cls, *owners: object) -> "ModelState":
        """Owners that are not modules, such as a plain `loss_fn`, are passed over."""
        modules = {m: None for o in owners if isinstance(o, nn.Module) for m in o.modules()}
        tables: list[Any] = [t for m in modules for t in (vars(m), m._parameters, m._buffers)]
        return cls(tables, list(map(dict, tables)), _generators())

    def copied(self) -> "ModelState":
        """With buffers, lists and dicts of its own."""
        copies: dict[int, Any] = {}

        def own(item: Any) -> Any:
            if id(item) not in copies:
                copies[id(item)] = item
                if isinstance(item, _CONTAINERS):
                    twin = copies[id(item)] = copy.copy(item)
                    _change_items(twin, own)
                elif isinstance(item, Tensor) and not (
                    isinstance(item, nn.Parameter) or item.requires_grad
                ):
                    copies[id(item)] = item.clone()
                elif isinstance(item, torch.Generator):
                    copies[id(item)] = item.clone_state()
                elif isinstance(item, random.Random | np.random.Generator | np.random.RandomState):
                    copies[id(item)] = copy.deepcopy(item)
            return copies[id(item)]

        contents = [
            {key: item if key in _TORCH_OWN else own(item) for key, item in content.items()}
            for content in self.contents
        ]
        return ModelState(self.tables, contents, self.generators)

    def load(self) -> None:
        for table, content in zip(self.tables, self.contents):
            table.clear()
            table.update(content)
        random.setstate(self.generators[0])
        np.random.set_state(self.generators[1])
        torch.set_rng_state(self.generators[2])

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Afterwards this has the changes that were made, and the model keeps them too."""
        self.load()
        try:
            yield
        finally:
            self.contents, self.generators = list(map(dict, self.tables)), _generators()


def _generators() -> tuple[Any, Any, Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _change_items(container: Any, change: Callable[[Any], Any]) -> None:
    if isinstance(container, list):
        container[:] = map(change, container)
    elif isinstance(container, dict):
        for key, item in list(container.items()):
            container[key] = change(item)


def copy_of_arguments(arguments: Any) -> tuple[Any, list[Tensor]]:
    """A copy of all that a call could add to, such as a cache, and the tensors, which it shares."""
    copies: dict[int, Any] = {}
    tensors: list[Tensor] = []

    def own(item: Any) -> Any:
        if id(item) in copies:
            return copies[id(item)]
        if isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, tuple):
            return getattr(item, "_make", type(item))(list(map(own, item)))
        elif isinstance(item, _CONTAINERS):
            _change_items(copies.setdefault(id(item), copy.copy(item)), own)
        elif hasattr(item, "__dict__") and not (
            callable(item) or isinstance(item, Enum | ModuleType)
        ):
            _change_items(vars(copies.setdefault(id(item), copy.copy(item))), own)
        return copies.get(id(item), item)

    return own(arguments), tensors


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
