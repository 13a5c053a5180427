"""What a decomposition can ask of the capture, and the table that decompositions are entered in."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from torch import Tensor

from meshwright.ir.call import TensorType

F = TypeVar("F", bound=Callable[..., Any])


class Context(Protocol):
    def emit(self, op: str, args: Sequence[Any], results: Sequence[TensorType]) -> list[Tensor]:
        """Call one of our kernels, or an ATen operation that must not be decomposed again."""

    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        """`target.copy_(source)`."""

    def numbers(self, tensor: Tensor) -> Tensor | None:
        """The real numbers of a tensor that depends on shapes alone; otherwise None."""

    def require_none(self, violations: Tensor, message: str) -> None:
        """The step fails with `message` if any element of this boolean tensor is true."""

    def random_key(self) -> Tensor:
        """The key of the next random operation."""


class Table(dict[str, Callable[..., Any]]):
    """Functions `(context, *arguments of the operation)`, by operation or by overload.

    A function gives NotImplemented to keep the operation as it is.
    """

    def of(self, *names: str) -> Callable[[F], F]:
        def enter(function: F) -> F:
            self.update(dict.fromkeys(names, function))
            return function

        return enter
