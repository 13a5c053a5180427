"""The model's real tensors, as its own code may still hold them, and the hooks on them.

Once a model is distributed its modules hold other parameters, but a list, a closure or a hook
still refers to those that it was built with. So each capture adds to what the earlier ones saw.
"""

import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from meshwright._torch import gradient_hooks
from meshwright.errors import CaptureError
from meshwright.introspection.tensor_swap import tensor_slots
from meshwright.ir.graph import Graph

_REMEDY = "Read the parameter from its module, in `forward`"


@dataclass
class _Seen:
    name: str
    tensor: weakref.ref[Tensor]
    hooks: Mapping[int, Callable[..., Any]]
    late_hooks: Mapping[int, Callable[..., Any]]


_SEEN: weakref.WeakKeyDictionary[nn.Module, list[_Seen]] = weakref.WeakKeyDictionary()


class Originals:
    """Make it before the model's tensors are swapped for stand-ins."""

    def __init__(self, model: nn.Module) -> None:
        self._now = {name: table[key] for name, ((table, key), *_) in tensor_slots(model).items()}
        current = set(map(id, self._now.values()))
        self._parameters = _SEEN[model] = [
            *(
                seen
                for seen in _SEEN.get(model, ())
                if id(seen.tensor()) not in current
                and (seen.tensor() is not None or seen.hooks or seen.late_hooks)
            ),
            *(_Seen(n, weakref.ref(p), *gradient_hooks(p)) for n, p in model.named_parameters()),
        ]
        self._alive = [(s.name, t) for s in self._parameters if (t := s.tensor()) is not None]

    def replaced_by(self, stand_ins: Mapping[str, Tensor]) -> dict[int, Tensor]:
        """The stand-in for each real tensor, by its id."""
        named = (*self._alive, *self._now.items())
        return {id(tensor): stand_ins[name] for name, tensor in named if name in stand_ins}

    @cached_property
    def names(self) -> dict[int, str]:
        """The name of each parameter, by the ids of all the objects that it has been."""
        return {id(tensor): name for name, tensor in self._alive}

    def has_hooks(self, name: str) -> bool:
        return any(True for _ in self.hooks({name}))

    def hand_hooks_to(self, trained: Mapping[str, Tensor]) -> None:
        for name, hook in self.hooks(trained):
            Tensor.register_hook(trained[name], hook)

    def hooks(self, trained: Container[str]) -> Iterator[tuple[str, Callable[..., Any]]]:
        for seen in self._parameters:
            if seen.name not in trained:
                continue
            tensor = seen.tensor()
            hooks, late = (
                (seen.hooks, seen.late_hooks) if tensor is None else gradient_hooks(tensor)
            )
            if late and any(_users(late)):
                raise CaptureError(
                    f"{seen.name} has a hook from `register_post_accumulate_grad_hook`, which "
                    "would never run. Use `register_hook`, or a hook on the optimizer"
                )
            if hooks:
                yield from ((seen.name, hook) for hook in _users(hooks))

    def lead_to(self, tensor: Tensor) -> bool:
        """Whether a real tensor's gradient would go on to a parameter."""
        return any(id(leaf) in self.names for leaf in autograd_leaves(tensor) if leaf is not tensor)

    def refuse_parameters_among(self, leaves: list[Tensor]) -> None:
        """`leaves` are the real tensors that the backward pass would end at."""
        ids = set(map(id, leaves))
        for name, parameter in self._alive:
            if id(parameter) in ids:
                raise CaptureError(
                    f"it reaches {name} through a tensor that it kept from before the call, "
                    f"so that part of the gradient would be lost. {_REMEDY}"
                )

    def refuse_aliases_in(self, graph: Graph, inputs: Mapping[str, Tensor]) -> None:
        """A kept view of a parameter would not follow the training."""
        owners = {memory_of(parameter): name for name, parameter in self._alive}
        for source in graph.inputs:
            tensor = inputs.get(source.name) if source.kind in ("constant", "buffer") else None
            if tensor is None or (source.kind == "buffer" and isinstance(tensor, nn.Parameter)):
                continue
            if name := owners.get(memory_of(tensor)):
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


def memory_of(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else object()


def _users(hooks: Mapping[int, Callable[..., Any]]) -> Iterator[Callable[..., Any]]:
    """The hooks, less those with which dynamic mode moves gradients between ranks."""
    for hook in hooks.values():
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not home.startswith("meshwright."):
            yield hook
