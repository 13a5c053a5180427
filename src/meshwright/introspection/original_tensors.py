"""The model's real parameters while others stand in for them: their hooks, and stray uses."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright._torch import gradient_hooks
from meshwright.errors import CaptureError
from meshwright.ir.graph import Graph

_REMEDY = "Read the parameter from its module, in `forward`"


class Originals:
    """Make it before the model's tensors are swapped for stand-ins."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self.names = {id(parameter): name for name, parameter in self._parameters.items()}

    def has_hooks(self, name: str) -> bool:
        return any(True for _ in self.hooks({name}))

    def hand_hooks_to(self, trained: Mapping[str, Tensor]) -> None:
        for name, hook in self.hooks(trained):
            Tensor.register_hook(trained[name], hook)

    def hooks(self, trained: Container[str]) -> Iterator[tuple[str, Callable[..., Any]]]:
        for name in filter(trained.__contains__, self._parameters):
            hooks, late = gradient_hooks(self._parameters[name])
            if late and any(_users(late)):
                raise CaptureError(
                    f"{name} has a hook from `register_post_accumulate_grad_hook`, which "
                    "would never run. Use `register_hook`, or a hook on the optimizer"
                )
            if hooks:
                yield from ((name, hook) for hook in _users(hooks))

    def lead_to(self, tensor: Tensor) -> bool:
        """Whether a real tensor's gradient would go on to a parameter."""
        return any(id(leaf) in self.names for leaf in autograd_leaves(tensor) if leaf is not tensor)

    def refuse_gradients(self) -> None:
        """After a backward pass on stand-ins, which must not have reached the real parameters."""
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                raise CaptureError(
                    f"it reaches {name} through a tensor that it kept from before the call, "
                    f"so that part of the gradient would be lost. {_REMEDY}"
                )

    def refuse_aliases_in(self, graph: Graph, inputs: Mapping[str, Tensor]) -> None:
        """A kept view of a parameter would not follow the training."""
        owners = {storage_of(parameter): name for name, parameter in self._parameters.items()}
        for source in graph.inputs:
            tensor = inputs.get(source.name) if source.kind in ("constant", "buffer") else None
            if tensor is None or (source.kind == "buffer" and isinstance(tensor, nn.Parameter)):
                continue
            if name := owners.get(storage_of(tensor)):
                raise CaptureError(
                    f"it reads a tensor that shares its memory with {name}, and that would not "
                    f"follow the training. {_REMEDY}"
                )


def autograd_leaves(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors at which a backward pass from this one would end."""
    if tensor.grad_fn is None:
        yield tensor
    pending: list[Any] = [tensor.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable") and not node.next_functions:
                yield node.variable


def storage_of(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else object()


def _users(hooks: Mapping[int, Callable[..., Any]]) -> Iterator[Callable[..., Any]]:
    """The hooks, less those with which dynamic mode moves gradients between ranks."""
    for hook in hooks.values():
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not home.startswith("meshwright."):
            yield hook
