"""Parameters that a model keeps outside its modules: in a list, in a closure or as keys."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright import _torch
from meshwright.errors import UnsupportedError
from meshwright.introspection import callsite
from meshwright.introspection.python_state import PythonState
from meshwright.ir.schemas import is_in_place
from meshwright.runtime.earlier_views import VIEW_OF
from meshwright.runtime.optimizer_state import LENT_FOR

_HOOKING = ("register_hook", "register_post_accumulate_grad_hook")
_OURS = frozenset({"_shards", "_is_param", *_HOOKING})


def stand_for(lent: Tensor, parameter: Tensor) -> None:
    """`lent` lasts for one step. Its hooks and its optimizer state are the parameter's."""
    vars(lent)[LENT_FOR] = weakref.ref(parameter)
    # Through these, a snapshot that reaches `lent` also reaches the parameter and its hooks.
    vars(lent).update({name: partial(_unreplaced, getattr(parameter, name)) for name in _HOOKING})


def _unreplaced(register: Callable[..., Any], hook: Callable[..., Any]) -> Any:
    with _torch.without_function_modes():
        return register(hook)


@contextmanager
def in_place_of(
    parameters: Mapping[str, Tensor], lent: Mapping[str, Tensor], state: PythonState
) -> Iterator[None]:
    """Inside, each distributed tensor has the attributes of its parameter, and all its places.

    So `fisher[p]`, `id(p) in ids` and `p is q` give what they give on one device.
    """
    pairs = [(parameters[name], tensor) for name, tensor in lent.items()]
    for parameter, tensor in pairs:
        vars(tensor).update(_users_attributes(parameter))
    try:
        with state.substituting(pairs):
            yield
    finally:
        for parameter, tensor in pairs:
            vars(parameter).update(_users_attributes(tensor))


def _users_attributes(tensor: Tensor) -> dict[str, Any]:
    return {
        name: item
        for name, item in vars(tensor).items()
        if name not in _OURS and not name.startswith("_meshwright")
    }


class LentParameters(TorchFunctionMode):
    """For the references that no search finds. Operations get the distributed tensor instead."""

    def __init__(self, replacements: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = list(map(self._replaced, args))
        options = {name: self._replaced(item) for name, item in kwargs.items()} if kwargs else {}
        if not torch.is_grad_enabled() and _writes_to_inference_tensor(func, args, options):
            with torch.inference_mode():  # The run has left its caller's inference mode.
                return func(*given, **options)
        return func(*given, **options)

    def _replaced(self, item: Any) -> Any:
        if (kind := type(item)) is list or kind is tuple:
            return kind(map(self._replaced, item))
        if kind is Tensor and (name := getattr(item, VIEW_OF, None)):
            raise UnsupportedError(
                f"the code {callsite.here()} reads a tensor that shared its memory with {name}, "
                "and that would not follow the training. Read the parameter from its module."
            )
        return self._replacements.get(id(item), item)


def _writes_to_inference_tensor(func: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    in_place = is_in_place(getattr(func, "__name__", ""), kwargs)
    target = args[0] if args and in_place else kwargs.get("out")
    targets = target if isinstance(target, list | tuple) else [target]
    return any(type(each) is Tensor and each.is_inference() for each in targets)
