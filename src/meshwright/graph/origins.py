"""Which module, block and source line is running while the model is captured."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import FrameType

import torch
from torch import nn

from meshwright._torch import autograd_node_number, next_autograd_node_number
from meshwright.ir.node import Origin, Phase

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = (
    os.path.dirname(torch.__file__) + os.sep,
    *(os.path.join(_PACKAGE, part) for part in ("graph", "api", "dynamic", "ir", "_torch")),
    "<",  # code that Python generated, such as a dataclass's __init__
)


def repeated_modules(model: nn.Module) -> list[str]:
    """The paths of the outermost repeated modules: a model's layers.

    Such a module has parts and weights, and sits in a `ModuleList`, or in another container
    beside one of its own class.
    """

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        kinds = [type(child) for child in module.children()]
        is_container = isinstance(module, nn.Sequential | nn.ModuleDict)
        for name, child in module.named_children():
            repeats = isinstance(module, nn.ModuleList) or (
                is_container and kinds.count(type(child)) > 1
            )
            is_called = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            if (
                repeats
                and is_called
                and any(True for _ in child.children())
                and _has_weights(child)
            ):
                yield prefix + name
            else:
                yield from search(child, f"{prefix}{name}.")

    return list(search(model, ""))


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def source_line() -> str:
    """The innermost line of the caller's own code, outside torch and our machinery."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and own_file(frame.f_code.co_filename) is None:
        frame = frame.f_back
    return f"{own_file(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


@lru_cache(maxsize=1024)
def own_file(path: str) -> str | None:
    """A short name for a file of the caller's; None for one of torch or of our machinery."""
    if path.startswith(_MACHINERY) and path not in ("<string>", "<stdin>"):
        return None
    return path.rpartition(f"site-packages{os.sep}")[2]


class Origins:
    """Follows the forward pass by hooks, and the backward pass by autograd's node numbers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._blocks = set(repeated_modules(model))
        self._stack: list[tuple[str, str]] = [("", "")]
        self._position = 0
        self._of_node: dict[int, Origin] = {}
        self._last = Origin()
        self.in_backward = False

    @property
    def module(self) -> str:
        return self._stack[-1][0]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in self._model.named_modules():
                weighty = int(_has_weights(module))
                enter, leave = partial(self._enter, path, weighty), partial(self._leave, weighty)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    @contextmanager
    def inside(self, path: str) -> Iterator[None]:
        self._enter(path, 0)
        try:
            yield
        finally:
            self._leave(0)

    def _enter(self, path: str, weighty: int, *_: object) -> None:
        self._stack.append((path, self._stack[-1][1] or (path if path in self._blocks else "")))
        self._position += weighty

    def _leave(self, weighty: int, *_: object) -> None:
        self._stack.pop()
        self._position += weighty

    def update(self) -> None:
        """Call this before each operation of the model."""
        if self.in_backward:
            self._last = self._of_node.get(autograd_node_number(), self._last)
        else:
            module, block = self._stack[-1]
            self._last = Origin(module, source_line(), block, self._position)
            self._of_node.setdefault(next_autograd_node_number() - 1, self._last)

    def current(self) -> tuple[Origin, Phase]:
        return self._last, "backward" if self.in_backward else "forward"
