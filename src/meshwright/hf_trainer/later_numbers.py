"""`.item()` in a trainer's `compute_loss`, whose result static mode knows only after the step.

    self._metrics["accuracy"].append((correct / count).item())

Such a number is only logged. So `.item()` gives a stand-in, which takes part in arithmetic, and
gets its value when the step has been computed. Whatever needs the value sooner, such as an `if`,
reads the tensor as it would have without the stand-in.
"""

import operator
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from meshwright._torch import tree_map_only
from meshwright.capture.marks import capturing
from meshwright.errors import UnsupportedError

_DEPTH = 4
_GRAD: Any = Tensor.grad


class LaterNumber:
    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    def value(self) -> Any:
        number = self._read()
        self._read = lambda: number
        return number

    def __repr__(self) -> str:
        return repr(self.value())


def _value_of(item: Any) -> Any:
    return item.value() if isinstance(item, LaterNumber) else item


def _now(function: Callable[..., Any], *operands: Any) -> Any:
    return function(*map(_value_of, operands))


def _later(function: Callable[..., Any], *operands: Any) -> Any:
    if capturing() and all(isinstance(each, Real | None) for each in operands):
        return LaterNumber(partial(_now, function, *operands))
    return _now(function, *operands)


def _define(name: str, when: Callable[..., Any], function: Callable[..., Any]) -> None:
    setattr(LaterNumber, f"__{name}__", lambda *operands: when(function, *operands))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _define(_name, _later, _function := getattr(operator, _name))
    _define(f"r{_name}", _later, lambda a, b, function=_function: function(b, a))
for _function in (operator.neg, abs, round):
    _define(_function.__name__, _later, _function)
for _function in (bool, int, float, hash, format, operator.index):
    _define(_function.__name__, _now, _function)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, _now, getattr(operator, _name))
Real.register(LaterNumber)


class TrainersCode(TorchFunctionMode):
    """Around the trainer's own code in a step. The model's code sees no stand-in.

    Attributes:
        in_model: How many calls of the model are under way.
        made: Whether it has given out a stand-in.
    """

    def __init__(self) -> None:
        super().__init__()
        self.in_model, self.made = 0, False

    def _item(self, tensor: Tensor) -> Any:
        self.in_model += 1
        try:
            return tensor.item()
        finally:
            self.in_model -= 1

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func == _GRAD.__get__ and isinstance(args[0], nn.Parameter):
            raise UnsupportedError(
                "`training_step` reads a parameter's `grad`, and on a mesh the backward pass comes "
                "after it. Read the gradients in a callback's `on_pre_optimizer_step`."
            )
        if func is Tensor.item and not self.in_model and capturing():
            self.made = True
            return LaterNumber(partial(self._item, args[0].detach().clone()))
        if self.made:
            args, kwargs = tree_map_only(LaterNumber, _value_of, (args, kwargs))
        return func(*args, **(kwargs or {}))


def fill_in(holder: Any, depth: int = _DEPTH) -> None:
    """After the step, put numbers in the place of the stand-ins in nested dicts and lists."""
    for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(item, LaterNumber):
            holder[key] = item.value()
        elif isinstance(item, dict | list) and depth > 1 and not str(key).endswith("_dataset"):
            fill_in(item, depth - 1)
