"""The origin of each node of a Graph: the module, the block and the source line that made it."""

from collections.abc import Iterator
from itertools import accumulate

from torch import nn

from meshwright._torch import autograd_node_number, next_autograd_node_number
from meshwright.introspection.callsite import running_modules, source_line
from meshwright.ir.node import Origin, Phase


def repeated_modules(model: nn.Module) -> list[str]:
    """The paths of the outermost repeated modules: a model's layers.

    Such a module has parts and weights, and sits in a `ModuleList`, or in another container
    beside one of its own class. But a `ModuleDict` may also hold whole models under names, such as
    a teacher and a student.
    """

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        kinds = [type(child) for child in module.children()]
        is_container = isinstance(module, nn.Sequential | nn.ModuleDict)
        for name, child in module.named_children():
            repeats = isinstance(module, nn.ModuleList) or (
                is_container and kinds.count(type(child)) > 1
            )
            is_called = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            is_named = isinstance(module, nn.ModuleDict) and not any(map(str.isdigit, name))
            if (
                repeats
                and is_called
                and not (is_named and any(search(child, "")))
                and any(True for _ in child.children())
                and _has_weights(child)
            ):
                yield prefix + name
            else:
                yield from search(child, f"{prefix}{name}.")

    return list(search(model, ""))


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


class Locator:
    """Reads the origin of each call of the forward pass off the Python stack."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._weighty = {path for path, module in model.named_modules() if _has_weights(module)}
        self._blocks = set(repeated_modules(model))

    def after(self, last: Origin, inside: str | None) -> Origin:
        """The origin of the running call. `inside` is a module to take as running."""
        stack = [self._paths[id(m)] for m in running_modules() if id(m) in self._paths]
        stack += [] if inside is None else [inside]
        module = stack[-1] if stack else ""
        block = next((path for path in stack if path in self._blocks), "")
        passed = self._weighty.intersection(_lineage(last.module) ^ _lineage(module))
        return Origin(module, source_line(), block, last.position + len(passed))


def _lineage(path: str) -> set[str]:
    return set(accumulate(path.split("."), "{}.{}".format)) - {""}


class Origins:
    """Gives nodes the origin of the running call, and backward nodes that of their forward node."""

    def __init__(self) -> None:
        self.call = Origin()
        self.in_backward = False
        self._of_node: dict[int, Origin] = {}
        self._last = Origin()

    @property
    def module(self) -> str:
        return self.call.module

    def update(self) -> None:
        """Call this before each operation of the model."""
        if self.in_backward:
            self._last = self._of_node.get(autograd_node_number(), self._last)
        else:
            self._last = self.call
            self._of_node.setdefault(next_autograd_node_number() - 1, self._last)

    def current(self) -> tuple[Origin, Phase]:
        return self._last, "backward" if self.in_backward else "forward"
