"""Activation checkpointing in dynamic mode. Each block runs again in the backward pass."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshwright import _torch
from meshwright.capture.precision import mixed_precision
from meshwright.dynamic.scope import KeptMatmuls, Scope
from meshwright.errors import UnsupportedError
from meshwright.introspection.origins import repeated_modules
from meshwright.introspection.python_state import PythonState
from meshwright.introspection.tensor_swap import wrapping_forward
from meshwright.strategy import Strategy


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
        """The second run starts from the first one's state, a cache too, and leaves no trace."""
        state, tensors = (
            PythonState(self.module, args, kwargs),
            list(_tensors_in((args, kwargs), set())),
        )
        self._scope.states.append(state)
        versions = list(map(_torch.write_count, tensors))
        matmuls, runs = KeptMatmuls(deque()) if self._selective else None, itertools.count()

        def run() -> Any:
            if not next(runs):
                with self._keeping(matmuls):
                    return forward(*args, **kwargs)
            if versions != list(map(_torch.write_count, tensors)):
                raise UnsupportedError(
                    f"an argument of {self._name} is changed in place, so it cannot be recomputed. "
                    'Compute a new tensor instead, or give recompute="none".'
                )
            now = state.changes()
            state.load()
            try:
                with self._precision(), self._keeping(matmuls and matmuls.taken()):
                    return forward(*args, **kwargs)
            finally:
                state.load(now)

        return checkpoint(run, use_reentrant=False, preserve_rng_state=False)

    @contextmanager
    def _keeping(self, matmuls: KeptMatmuls | None) -> Iterator[None]:
        outer, self._scope.matmuls = self._scope.matmuls, matmuls
        try:
            yield
        finally:
            self._scope.matmuls = outer


def _tensors_in(item: Any, seen: set[int]) -> Iterator[Tensor]:
    """Those in containers and in plain objects, such as a cache. Code is not looked into."""
    if id(item) in seen or callable(item) or isinstance(item, Enum | ModuleType):
        return
    seen.add(id(item))
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, tuple | list | dict):
        for inner in item.values() if isinstance(item, dict) else item:
            yield from _tensors_in(inner, seen)
    elif hasattr(item, "__dict__"):
        yield from _tensors_in(vars(item), seen)
