"""Blocks that run again in the backward pass, instead of keeping what they computed."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshwright.api.dynamic_mode.wrapping import wrapping_forward
from meshwright.capture.precision import mixed_precision
from meshwright.dynamic.scope import Products, Scope
from meshwright.errors import UnsupportedError
from meshwright.introspection.origins import repeated_modules
from meshwright.introspection.python_state import PythonState
from meshwright.strategy import Strategy

_CONTAINERS = (list, dict, set)


@contextmanager
def recomputing(model: nn.Module, strategy: Strategy, scope: Scope, device: str) -> Iterator[None]:
    """With no repeated module, the model is the one block."""
    with ExitStack() as stack:
        for path in repeated_modules(model) or [""] if strategy.recompute != "none" else ():
            block = _Block(model.get_submodule(path), path or "the model", strategy, scope, device)
            stack.enter_context(wrapping_forward(block.module, block.call))
        yield


class _Block:
    def __init__(
        self, module: nn.Module, name: str, strategy: Strategy, scope: Scope, device: str
    ) -> None:
        self.module, self._name, self._scope = module, name, scope
        self._selective = strategy.recompute == "selective"
        self._precision = partial(mixed_precision, strategy, device)

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The second run starts from the first one's state, and leaves no trace."""
        state = PythonState(self.module)
        self._scope.states.append(state)
        arguments, tensors = _copy_of_arguments((args, kwargs))
        versions = [tensor._version for tensor in tensors]
        products = Products(deque()) if self._selective else None
        first = [(args, kwargs)]

        def run() -> Any:
            if first:
                given, options = first.pop()
                with self._keeping(products):
                    return forward(*given, **options)
            if versions != [tensor._version for tensor in tensors]:
                raise UnsupportedError(
                    f"an argument of {self._name} is changed in place, so it cannot be recomputed. "
                    'Compute a new tensor instead, or give recompute="none".'
                )
            given, options = _copy_of_arguments(arguments)[0]
            now = state.changes()
            state.load()
            try:
                with self._precision(), self._keeping(products and products.taken()):
                    return forward(*given, **options)
            finally:
                state.load(now)

        return checkpoint(run, use_reentrant=False, preserve_rng_state=False)

    @contextmanager
    def _keeping(self, products: Products | None) -> Iterator[None]:
        outer, self._scope.products = self._scope.products, products
        try:
            yield
        finally:
            self._scope.products = outer


def _change_items(container: Any, change: Callable[[Any], Any]) -> None:
    if isinstance(container, list):
        container[:] = map(change, container)
    elif isinstance(container, dict):
        for key, item in list(container.items()):
            container[key] = change(item)


def _copy_of_arguments(arguments: Any) -> tuple[Any, list[Tensor]]:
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
